"""The proof of a push through vLLM's own weight loaders."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from families import family_checkpoint
from instar.engines.vllm import layouts
from instar.engines.vllm.worker import _Pushes
from instar.weights.proof import WrongWeights
from instar.weights.shards import Piece
from instar_protocol.messages import TensorSpec
from instar_services.broadcaster.service import Broadcaster
from instar_services.engine.service import EngineService
from planted_faults import FAULTS, NORM, SKIPPED, assert_stops_the_run, tied_moe
from tiny import saved, tiny_model
from vllm_models import DEVICE, InspectableWorker, fingerprints, inspectable_engine, rehearse, vllm_model

pytestmark = pytest.mark.any_device


def skip_in_loader(model, skipped):
    load = type(model).load_weights
    model.load_weights = lambda tensors: load(model, (pair for pair in tensors if pair[0] != skipped))


class FaultyWorker(InspectableWorker):
    def test_plant(self, fault):
        """Also mends the one before."""
        model, head = self.get_model(), self.get_model().lm_head
        skip_in_loader(model, SKIPPED.get(fault))
        vars(self.instar_pushes).pop("load", None)
        if fault == "ignored push":
            self.instar_pushes.load = lambda *_: None
        elif fault == "stale tied head" and self.device.type == "cpu":  # as vLLM's own reload leaves it
            head.quant_method.process_weights_after_loading = lambda _: None
        elif fault == "stale tied head":
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)


def test_each_planted_fault_stops_a_bfloat16_run_at_once(cluster, tmp_path, monkeypatch):
    cluster.add("broadcaster", Broadcaster)
    with inspectable_engine(saved(tied_moe(seed=99), tmp_path / "model"), monkeypatch, FaultyWorker) as engine:
        cluster.add("engine-0", EngineService, lambda: engine)

        def plant(fault):
            planting = engine._llm.collective_rpc("test_plant", args=(fault,))
            asyncio.run_coroutine_threadsafe(planting, cluster.loop).result(60)

        for fault in FAULTS:
            plant("none")
            assert_stops_the_run(cluster, fault, lambda fault=fault: plant(fault))


def tensors_in(folder):
    return {name: tensor.to(DEVICE) for name, tensor in load_file(f"{folder}/model.safetensors").items()}


def specs_in(folder):
    return [TensorSpec(name, "bfloat16", list(tensor.shape)) for name, tensor in tensors_in(folder).items()]


@pytest.fixture
def folders(tmp_path):
    return [saved(tied_moe(seed).bfloat16(), tmp_path / str(seed)) for seed in (0, 1)]


def pushes_of(model, config):
    return _Pushes(SimpleNamespace(get_model=lambda: model, vllm_config=config, device=DEVICE, rank=0), "127.0.0.1")


def test_the_rehearsal_names_a_parameter_that_no_push_would_write(folders):
    with vllm_model(folders[0]) as (model, config), pytest.raises(WrongWeights, match=f"would not write {NORM}"):
        skip_in_loader(model, NORM)
        rehearse(model, config, folders[0])


def test_the_rehearsal_names_a_tensor_that_the_loader_reads_only_in_part(tmp_path):
    """vLLM's Qwen2 knows no `head_dim`, and cuts each projection down to the size that it expects."""
    folder = saved(tiny_model("qwen2", hidden_size=128, head_dim=64).bfloat16(), tmp_path)
    with vllm_model(folder) as (model, config), pytest.raises(WrongWeights, match=r"all or part of.*k_proj"):
        pushes_of(model, config).rehearse(specs := specs_in(folder), [spec.name for spec in specs])


def test_the_rehearsal_names_a_vision_tensor_that_the_loader_drops_from_a_fused_parameter(tmp_path):
    specs = specs_in(folder := family_checkpoint("Gemma 3", tmp_path))
    dropped = next(spec.name for spec in specs if "vision" in spec.name and spec.name.endswith("k_proj.weight"))
    with vllm_model(folder) as (model, config), pytest.raises(WrongWeights, match=f"all or part of {dropped}"):
        skip_in_loader(model, dropped)
        pushes_of(model, config).rehearse(specs, required=[])


def test_the_rehearsal_names_a_parameter_that_ends_in_another_layout_than_from_disk(folders, monkeypatch):
    def shuffle_twice(module, process=layouts._process):
        process(module)
        if hasattr(module, "w2_weight"):
            module.w2_weight.data.copy_(module.w2_weight.flip(0))

    monkeypatch.setattr(layouts, "_process", shuffle_twice)
    with vllm_model(folders[0]) as (model, config), pytest.raises(WrongWeights, match=r"other bits.*w2_weight"):
        rehearse(model, config, folders[0])


@pytest.mark.parametrize("fault", ["untied head", "lost tensor"])
def test_a_fault_after_the_rehearsal_is_named(folders, fault):
    with vllm_model(folders[0]) as (model, config):
        reloader = rehearse(model, config, folders[0])
        tensors = tensors_in(folders[1])
        if fault == "untied head":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
        else:
            del tensors[NORM]
        with pytest.raises(WrongWeights, match="lm_head.weight" if fault == "untied head" else NORM):
            reloader.load(tensors.items())


def test_values_that_a_loader_computes_must_be_written_again(tmp_path):
    """vLLM's Mamba stores -exp(A_log)."""
    name = "backbone.layers.0.mixer.A_log"
    folders = [saved(tiny_model("mamba", seed).bfloat16(), tmp_path / str(seed)) for seed in (0, 1)]
    with vllm_model(folders[1]) as (model, _):
        expected = fingerprints(model)
    with vllm_model(folders[0]) as (model, config):
        reloader = rehearse(model, config, folders[0])
        reloader.load(tensors_in(folders[1]).items())
        assert fingerprints(model) == expected
        skip_in_loader(model, name)
        with pytest.raises(WrongWeights, match=r"did not write backbone\.layers\.0\.mixer\.A"):
            reloader.load(tensors_in(folders[1]).items())


def test_a_quantized_engine_takes_pushes_by_vllms_own_reload(tmp_path):
    folders = [saved(tiny_model("qwen3", seed, head_dim=32).bfloat16(), tmp_path / str(seed)) for seed in (0, 1)]
    with vllm_model(folders[1]) as (model, _):
        expected = fingerprints(model)
    with vllm_model(folders[0]) as (model, config):
        pieces = [Piece(spec, 0, tuple(spec.shape), 0, 0) for spec in specs_in(folders[1])]
        pushes_of(model, config)._load_quantized(zip(pieces, tensors_in(folders[1]).values(), strict=True))
        assert fingerprints(model) == expected

"""The estimate of memory and disk: against measurements, and for the shipped configs with their models' real shapes."""

import collections
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import measured_memory
from engine_contract import complete, request
from instar import InstarError
from instar.engines.builtin.engine import BuiltinEngine
from instar.models.loading import load_model
from instar.policy import logprobs
from instar_services.config import load_config
from instar_services.launch import launcher, memory, sizes, survey
from instar_services.launch.facts import Question
from instar_services.launch.helm import helm_values
from instar_services.launch.machine import Machine
from instar_services.launch.memory import GIB
from instar_services.launch.plan import Node, plan_services
from instar_services.trainer.setup import load_policy, make_optimizer
from ranks_program import train_on_ranks
from tiny import batch_of, saved, segment, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[3]
ADDITION, ONE_GPU = ROOT / "examples/addition/addition.toml", ROOT / "examples/maths/one_gpu.toml"
H100 = 81559 * 2**20
QWEN = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
QWEN |= {"max_position_embeddings": 40960}
QWEN_4B = QWEN | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "tie_word_embeddings": True}
QWEN_32B = QWEN | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
QWEN_30B = QWEN | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4, "moe_intermediate_size": 768}
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
# Each model's type, shape and billions of parameters.
SHAPES = {
    "Qwen/Qwen3-4B": ("qwen3", QWEN_4B, 4.0),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", QWEN_4B, 4.0),
    "Qwen/Qwen3-8B": ("qwen3", QWEN | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}, 8.2),
    "Qwen/Qwen3-32B": ("qwen3", QWEN_32B, 32.8),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", QWEN_30B | {"num_experts": 128, "num_experts_per_tok": 8}, 30.5),
    "Qwen/Qwen3-VL-4B-Instruct": (
        "qwen3_vl",
        {"text_config": QWEN_4B, "vision_config": TOWER, "tie_word_embeddings": True},
        4.4,
    ),
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """For each hub id, a folder with its config and no weights."""
    root = tmp_path_factory.mktemp("shapes")
    for name, (model_type, settings, _) in SHAPES.items():
        named = {"architectures": ["Qwen3MoeForCausalLM"]} if model_type == "qwen3_moe" else {}  # AutoModel goes by it
        AutoConfig.for_model(model_type, **settings, **named).save_pretrained(root / name)
    return {name: str(root / name) for name in SHAPES}


@pytest.fixture(autouse=True)
def survey_in_this_process(monkeypatch):
    monkeypatch.setattr(sizes, "survey_model", survey.survey)


def facts_of(config):
    return survey.survey(Question(config, "builtin", trains=True))


def sized(shapes, path, *overrides, nodes=1, gpus=1, gpu_bytes=H100, host_bytes=0):
    config = load_config(path, overrides)
    config.model.name = shapes[config.model.name]
    config.frozen.model = shapes.get(config.frozen.model)
    places = [Node(64, gpus, gpu_bytes, host_bytes)] * nodes
    return config, sizes.size_plan_elsewhere(config, plan_services(config, places), places)


@pytest.mark.parametrize("name", SHAPES)
def test_a_config_alone_gives_the_number_of_parameters(shapes, name):
    assert round(facts_of(load_config(ADDITION, [f"model.name={shapes[name]}"])).parameters / 1e9, 1) == SHAPES[name][2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/gpu.toml")), ids=lambda path: path.parent.name)
def test_each_shipped_gpu_config_fits_and_has_room_to_stage_its_pushes(shapes, path):
    config, found = sized(shapes, path, nodes=2, gpus=8)
    assert not found.problems and not found.warnings and found.disk < 500 * GIB
    beside_vllm = H100 * (1 - config.engine.vllm["gpu_memory_utilization"])
    assert 2 * facts_of(config).parameters + 2 * GIB < beside_vllm < H100 / 5


@pytest.mark.parametrize("model", ["Qwen/Qwen3-4B", "Qwen/Qwen3-8B"])
def test_lora_and_vllm_share_one_gpu_with_no_setting(shapes, model):
    config, found = sized(shapes, ONE_GPU, f"model.name={model}")
    assert not found.problems and not found.warnings
    engine, trainer = config.engine.vllm["gpu_memory_utilization"], config.train.gpu_memory_utilization
    assert engine + trainer < 1 and found.gpu["trainer"] < trainer * H100
    assert config.engine.vllm["kv_cache_memory_bytes"] > 100_000 * 2 * 36 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("overrides", "place", "remedy"),
    [
        (["lora.rank=0", "lora.alpha=32"], {}, "Try lora.rank=32, train.offload_optimizer=true"),
        (["train.activation_checkpointing=false"], {}, "Try train.activation_checkpointing=true"),
        (["engine.vllm.gpu_memory_utilization=0.9"], {}, "Lower it, or leave it for Instar to set"),
        (["engine.vllm.gpu_memory_utilization=0.1"], {}, "Raise that"),
        (["frozen.model=Qwen/Qwen3-32B"], {"gpus": 3, "gpu_bytes": 50 * GIB}, "a higher frozen.tensor_parallel"),
        ([], {"host_bytes": 16 * GIB}, "Try train.ranks=2"),
        ([], {"gpu_bytes": 24 * GIB}, "Try a GPU for each, or a smaller model"),
        (["train.gpu_memory_utilization=0.1"], {}, "train.gpu_memory_utilization gives it"),
        (["train.gpu_memory_utilization=0.9"], {}, "a trainer rank needs 72"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_a_setting_that_helps(shapes, overrides, place, remedy):
    with pytest.raises(InstarError, match=r"run\.check_sizes=false") as refusal:
        sized(shapes, ONE_GPU, *overrides, **place)[1].refuse_problems()
    assert remedy in str(refusal.value)
    assert not sized(shapes, ONE_GPU, *overrides, "run.check_sizes=false", **place)[1].problems


def test_a_longer_limit_never_takes_memory_from_the_trainer_and_is_only_a_warning(shapes):
    shares = []
    for length in (8192, 40960, 49152, 50000, 65536, 131072):
        config, found = sized(shapes, ONE_GPU, f"rollout.max_length={length}")
        assert not found.problems
        shares.append(config.train.gpu_memory_utilization)
    assert shares == sorted(shares)
    assert re.search(r"a segment of about \d\d,\d+ tokens.*rollout.max_length=131072", found.warnings[0])


@pytest.mark.parametrize(("model", "gib", "length"), [("Qwen/Qwen3-8B", 24, 4096), ("Qwen/Qwen3-4B", 24, 40960)])
def test_an_evaluation_on_a_small_card_keeps_no_room_for_pushes(shapes, model, gib, length):
    config = load_config(ADDITION, [f"model.name={shapes[model]}", f"rollout.max_length={length}"])
    places = [Node(8, 1, sizes.assumed_gpu_bytes(gib))]
    found = sizes.size_plan(config, {"model.name": "vllm"}, plan_services(config, places, "eval"), places)
    assert not found.problems and not config.engine.vllm


def test_a_shortfall_within_the_guesses_is_only_a_warning(shapes):
    _, roomy = sized(shapes, ONE_GPU, "rollout.max_length=4096", gpu_bytes=1)
    _, found = sized(shapes, ONE_GPU, "rollout.max_length=4096", gpu_bytes=sum(roomy.gpu.values()) - GIB)
    assert not found.problems and "may not fit" in found.warnings[-1]


def test_a_vllm_setting_that_is_no_number_is_named(shapes):
    with pytest.raises(InstarError, match="kv_cache_memory_bytes must be a plain number, not '10G'"):
        sized(shapes, ONE_GPU, 'engine.vllm.kv_cache_memory_bytes="10G"')


def test_a_loop_of_the_users_is_neither_refused_nor_capped(shapes):
    config, found = sized(shapes, ONE_GPU, "lora.rank=0", f"train.loop={ROOT}/examples/own_loop.py")
    assert not found.problems and config.train.gpu_memory_utilization is None and not config.engine.vllm


def test_the_large_example_of_the_docs_fits_its_gpus_and_tells_the_chart_its_disk(shapes, tmp_path):
    text = (ROOT / "docs" / "scaling.md").read_text().partition("```toml\n# big.toml")[2].partition("```")[0]
    (path := tmp_path / "big.toml").write_text("#" + text)
    config, found = sized(shapes, path, nodes=2, gpus=8)
    assert not found.problems and round(found.disk / 1e12, 1) == 1.1
    values = helm_values(config, 8, [], print)
    assert values["plan"]["diskGiB"] == 1024 and tomllib.loads(values["config"])["model"]["name"] == config.model.name
    with pytest.raises(InstarError, match="their GPU has"):
        helm_values(config, 8, [], print, gpu_memory=24)


@pytest.fixture
def one_gpu_machine(monkeypatch):
    machine = Machine()
    machine.nodes = [Node(8, 1, H100, 2**40)]
    monkeypatch.setattr(launcher, "engine_backend", lambda *_: "builtin")
    return machine


def test_a_launch_on_gpus_is_refused_for_its_disk_before_anything_is_written(
    shapes, one_gpu_machine, tmp_path, monkeypatch
):
    monkeypatch.setattr(sizes.shutil, "disk_usage", lambda _: collections.namedtuple("usage", "free")(10 * GIB))
    config = load_config(ADDITION, [f"model.name={shapes['Qwen/Qwen3-4B']}", "lora.rank=8", f"run.dir={tmp_path}/run"])
    with pytest.raises(InstarError, match=r"need 15\.\d GiB, and the disk of .* has 10\.0 GiB free"):
        launcher.launch(config, "train", one_gpu_machine)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "overrides", "images", "refusal"),
    [
        ("qwen3_5", [], True, "the built-in engine takes no images"),
        ("qwen3", [], True, "takes none"),
        ("qwen3", ["engine.tensor_parallel=3"], False, "does not divide"),
        ("qwen3", ["train.routing_replay=true"], False, "needs a mixture of experts"),
        ("qwen3", ["train.freeze_vision=true"], False, "no vision tower"),
        ("qwen3", ["lora.rank=4", 'lora.targets=["nothing"]'], False, "LoRA cannot adapt"),
        ("phi3", ["rollout.max_length=4097"], False, "rollout.max_length to 4096"),
    ],
)
def test_an_unsupported_pair_is_refused_from_the_config_alone(tmp_path, model, overrides, images, refusal):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "rope_type": "longrope"}
    AutoConfig.for_model(model, **{"rope_parameters": factors} if model == "phi3" else {}).save_pretrained(tmp_path)
    with pytest.raises(InstarError, match=refusal):
        survey.survey(Question(load_config(ADDITION, [f"model.name={tmp_path}", *overrides]), "builtin", True, images))


def test_a_dry_run_prints_the_sizes_and_refuses_a_smaller_gpu(shapes, tmp_path):
    def dry_run(*more):
        command = [sys.executable, "-m", "instar_services", "run", ONE_GPU, "--dry-run", "--gpus", "1", *more]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200, env=environment)

    refused = dry_run(f"model.name={shapes['Qwen/Qwen3-8B']}", "--gpu-memory", "40")
    assert refused.returncode == 1 and "their GPU has 39.6 GiB" in refused.stderr
    assert "on each GPU" in refused.stdout and "GiB of disk" in refused.stdout
    unknown = dry_run()
    assert unknown.returncode == 0 and "the sizes are unknown" in unknown.stdout and not list(tmp_path.iterdir())


# On a GPU, the models must be large enough for their tensors to outweigh the libraries' own workspaces.
SCALES = {"cpu": {"width": 256, "layers": 4, "vocabulary": 8192, "tokens": 512}}
SCALES["cuda"] = {"width": 1024, "layers": 8, "vocabulary": 65536, "tokens": 8192}
UPDATES = {
    "float32": ("qwen3", ["model.dtype=float32"]),
    "bfloat16": ("qwen3", []),
    "recomputed": ("qwen3", ["train.activation_checkpointing=true"]),
    "lora": ("qwen3", ["lora.rank=8", "train.activation_checkpointing=true"]),
    "experts": ("qwen3_moe", []),
    "four norms": ("gemma3_text", []),
    "linear attention": ("qwen3_5_text", []),
    "linear attention, recomputed": ("qwen3_5_text", ["lora.rank=8", "train.activation_checkpointing=true"]),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def config_to_measure(folder, device, case, *more):
    (family, overrides), scale = UPDATES[case], SCALES[device]
    shape = {"hidden_size": scale["width"], "intermediate_size": 3 * scale["width"], "head_dim": scale["width"] // 8}
    shape |= {"num_attention_heads": 8, "num_hidden_layers": scale["layers"], "vocab_size": scale["vocabulary"]}
    shape |= {"moe_intermediate_size": scale["width"], "initializer_range": 0.02}
    if family == "qwen3_5_text":  # with heads of the published size
        shape |= {"linear_num_key_heads": scale["width"] // 128, "linear_num_value_heads": scale["width"] // 64}
    name = saved(tiny_model(family, **shape).bfloat16(), folder / family)
    settings = [f"model.name={name}", f"model.device={device}", "model.dtype=bfloat16", "train.loader=transformers"]
    return load_config(ADDITION, [*settings, f"train.micro_batch_tokens={scale['tokens']}", *overrides, *more])


def assert_estimated(config, measured):
    """It may err upwards by more than downwards, since a GPU's split rests on it."""
    on_gpu = config.model.device == "cuda"
    estimate = memory.trainer_memory(config, facts_of(config), config.train.micro_batch_tokens, on_gpu).peak
    print(f"estimate / measured = {estimate / measured:.2f}")
    assert 0.95 < estimate / measured < 1.3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", UPDATES)
def test_the_trainers_estimate_is_near_its_measured_peak(tmp_path, case, device):
    assert {kind == "cuda": size for kind, size in logprobs.LOGITS_PER_CHUNK.items()} == memory._LOGITS_PER_CHUNK
    config = config_to_measure(tmp_path, device, case)
    assert_estimated(config, measured_memory.peak_of_an_update(config))


@pytest.mark.parametrize("device", DEVICES)
def test_so_is_that_of_each_of_two_ranks(tmp_path, device):
    cases = {
        case: config_to_measure(tmp_path, device, case, "train.ranks=2") for case in ("bfloat16", "recomputed", "lora")
    }
    measured = train_on_ranks(2, tmp_path / "two", cases, measured_memory.__file__, device)
    for case, config in cases.items():
        assert_estimated(config, measured[case])


async def test_the_engines_weights_and_cache_are_as_estimated(tmp_path):
    config = config_to_measure(tmp_path, "cpu", "experts")
    engine = BuiltinEngine(
        model := load_model(config.model.name, torch.bfloat16, "cpu"), tiny_tokenizer(), cache_tokens=99
    )
    await engine.keep_loaded_weights()
    await complete(engine, request())
    estimate = memory.engine_memory(config, facts_of(config), "builtin", on_gpu=False)
    assert estimate.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert 99 * estimate.per_cached_token == sum(t.nbytes for pair in engine._forward._storage.values() for t in pair)


@pytest.mark.parametrize("case", ["float32", "lora"])
def test_a_checkpoint_and_the_final_model_take_the_estimated_disk(tmp_path, case):
    config = config_to_measure(tmp_path, "cpu", case, "train.steps=1", *["lora.rank=128"] * (case == "lora"))
    policy = load_policy(config)
    policy.logprobs(next(policy.pack(batch_of(segment([3, 4], [0, 1]))))).sum().backward()
    policy.step(optimizer := make_optimizer(policy, config, 1e-5))
    policy.save_checkpoint(tmp_path / "run" / "checkpoint", optimizer)
    policy.save(tmp_path / "run" / "final")
    written = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert memory.disk_bytes(config, facts_of(config)) == pytest.approx(written, rel=0.02)

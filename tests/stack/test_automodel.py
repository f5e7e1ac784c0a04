"""NeMo AutoModel as the loader: the same log-probs, gradients and pushes as with Transformers."""

import pytest
import torch
from safetensors.torch import load_file

import automodel_on_cpu
from adapters import saved_adapter
from automodel_on_cpu import automodel_anywhere
from instar import Policy
from ranks_program import train, train_on_ranks, weights_in
from replay import assert_replay_restores_the_engines_experts, sampled_batch
from tiny import saved, tiny_model

pytestmark = pytest.mark.any_device

GPUS = torch.cuda.device_count()
MODELS = {
    "qwen3_moe": lambda seed=0: tiny_model(
        "qwen3_moe", seed, num_experts=8, norm_topk_prob=True, router_aux_loss_coef=1.0
    ),
    "llama": lambda seed=0: tiny_model("llama", seed),
    "granitemoe": lambda seed=0: tiny_model("granitemoe", seed),  # AutoModel has no implementation of its own
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The routes come from other weights, so that they differ from the router's own choice."""
    root, routed = tmp_path_factory.mktemp("models"), {}
    for family, build in MODELS.items():
        batch = sampled_batch(MODELS["qwen3_moe" if family == "llama" else family](seed=1))
        for _, segment in batch.segments():
            segment.experts = None if family == "llama" else segment.experts
        routed[family] = {"model": saved(build(), root / family), "batch": batch, "max_tokens": 70}
    routed["qwen3_moe"]["balance"] = True
    return routed


def assert_trained_alike(result, folder, case, scratch):
    plain = train(scratch, case["model"], case["batch"], balance=case.get("balance", False))
    assert result["norm"] == pytest.approx(plain["norm"], rel=1e-3)
    torch.testing.assert_close(weights_in(folder), weights_in(scratch), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_one_rank_trains_as_with_transformers(cases, family, tmp_path):
    with automodel_anywhere():
        result = train(tmp_path / "a", **cases[family], loader="automodel", activation_checkpointing=True)
    assert_trained_alike(result, tmp_path / "a", cases[family], tmp_path / "b")


@pytest.mark.parametrize("family", MODELS)
def test_mixed_precision_follows_the_float32_gradient(cases, family, tmp_path):
    with automodel_anywhere():
        rough = train(tmp_path / "a", **cases[family], loader="automodel", dtype="bfloat16")
    assert rough["norm"] == pytest.approx(train(tmp_path / "b", **cases[family])["norm"], rel=0.1)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_run_from_an_adapter_trains_as_with_transformers(cases, family, tmp_path):
    case = cases[family] | {"model": saved_adapter(cases[family]["model"], tmp_path / "adapter")[0]}
    with automodel_anywhere():
        result = train(tmp_path / "a", **case, loader="automodel")
    assert_trained_alike(result, tmp_path / "a", case, tmp_path / "b")


def test_a_native_classs_checkpoint_becomes_a_model_without_automodel(cases, on_two_ranks, tmp_path):
    _, folder = on_two_ranks
    policy = Policy.load(cases["qwen3_moe"]["model"], device="cpu", loader="transformers")
    policy.load_checkpoint(folder / "expert parallel" / "checkpoint")
    policy.save(tmp_path / "final")
    torch.testing.assert_close(weights_in(tmp_path), weights_in(folder / "expert parallel"), atol=0, rtol=0)


def test_the_native_qwen3_moe_replays_experts_and_pushes_under_checkpoint_names(cases):
    name, batch = cases["qwen3_moe"]["model"], sampled_batch(MODELS["qwen3_moe"]())
    with automodel_anywhere():
        policy = Policy.load(name, dtype="float32", loader="automodel")
        assert type(policy.model).__module__.startswith("nemo_automodel.components.models.qwen3_moe")
        assert next(policy.pack(batch)).layout.subtree_ends is not None
        assert_replay_restores_the_engines_experts(policy, batch)
    stored = {key: list(tensor.shape) for key, tensor in load_file(name + "/model.safetensors").items()}
    assert {spec.name: spec.shape for spec in policy.backbone.weights.specs()} == stored


LAYOUTS = {
    "sharded moe": ("qwen3_moe", {"activation_checkpointing": True}),
    "sharded dense": ("llama", {}),
    "tensor parallel": ("llama", {"tensor_parallel": 2}),
    "context parallel": ("llama", {"context_parallel": 2}),
    "context parallel moe": ("granitemoe", {"context_parallel": 2}),
    "expert parallel": ("qwen3_moe", {"expert_parallel": 2}),
}


@pytest.fixture(scope="module")
def on_two_ranks(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    layouts = {name: cases[family] | settings | {"loader": "automodel"} for name, (family, settings) in LAYOUTS.items()}
    return train_on_ranks(2, folder, layouts, automodel_on_cpu.__file__, "cuda" if GPUS else "cpu"), folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_train_as_one_with_transformers(cases, on_two_ranks, layout, tmp_path):
    results, folder = on_two_ranks
    assert results[layout]["share"] < 0.6
    assert_trained_alike(results[layout], folder / layout, cases[LAYOUTS[layout][0]], tmp_path)

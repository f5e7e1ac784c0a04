"""Two ranks under FSDP2 must train as one does."""

import itertools

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from adapters import saved_adapter
from instar import Batch, Lora, Policy
from mixtures import moe
from ranks_program import train, train_on_ranks, weights_in
from replay import sampled_batch
from tiny import batch_of, picture, plain_logprobs, saved, segment, tiny_model, tiny_vision_model


def text(*token_ids):
    return segment(token_ids, [0, *[1] * (len(token_ids) - 1)])


def in_groups(batch, *sizes):
    (group,), ends = batch.groups, itertools.accumulate(sizes, initial=0)
    cuts = itertools.pairwise(ends)
    groups = [replace(group, task_id=f"t{start}", episodes=group.episodes[start:end]) for start, end in cuts]
    return Batch(batch.step, batch.version, groups, batch.max_lag)


THREE = batch_of(text(3, 4), text(5, 6, 7, 8), text(9, 10, 11, 12))
LONG = batch_of(*(text(*range(3, 13), last, 4) for last in range(20, 24)), text(5, 6))
IMAGE, IMAGE_IDS, PIXELS = picture(0)
WITH_IMAGE = segment([3, *IMAGE_IDS, 4, 5, 6], [0] * (IMAGE.end + 1) + [1, 1], images=[IMAGE])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trained(request, tmp_path_factory):
    """The cases, and what two ranks made of them. They all run in one pair of processes."""
    root, device = tmp_path_factory.mktemp("ranks"), request.param
    llama, (vision, processor) = saved(tiny_model(), root / "llama"), tiny_vision_model()
    train(root / "earlier", llama, THREE, device=device)
    train(root / "adam", llama, THREE, offload=True, device=device)
    train(root / "lora", llama, THREE, lora=Lora(3, 6), device=device)
    cases = {
        "three micro-batches": {"model": llama, "batch": THREE, "max_tokens": 1},
        "one micro-batch": {"model": llama, "batch": batch_of(text(3, 4, 5))},
        "even": {"model": llama, "batch": batch_of(*(text(*range(n, n + 6)) for n in range(3, 11)))},
        "long": {"model": llama, "batch": LONG, "max_tokens": 4},
        "restored": {"model": llama, "batch": THREE, "restore": root / "earlier" / "checkpoint"},
        "padded rows": {"model": saved(tiny_model("lfm2"), root / "lfm2"), "batch": THREE},
        "replay": {
            "model": saved(moe(), root / "moe"),
            "batch": sampled_batch(moe(seed=1)),
            "activation_checkpointing": True,
        },
        "load balance": {
            "model": str(root / "moe"),
            "batch": THREE,
            "max_tokens": 1,
            "balance": True,
            "activation_checkpointing": True,
        },
        "one image": {
            "model": saved(vision, root / "vision", processor),
            "batch": batch_of(WITH_IMAGE, text(5, 6, 7), text(8, 9)),
        },
        "shares": {"model": llama, "batch": in_groups(LONG, 4, 1), "max_tokens": 11, "shares": True},
        "shares, one image": {
            "model": str(root / "vision"),
            "batch": in_groups(batch_of(WITH_IMAGE, text(5, 6, 7), text(8, 9)), 1, 2),
            "shares": True,
        },
        "offloaded": {"model": llama, "batch": THREE, "offload": True, "restore": root / "adam" / "checkpoint"},
        "lora": {"model": llama, "batch": THREE, "lora": Lora(3, 6), "restore": root / "lora" / "checkpoint"},
        "from an adapter": {"model": saved_adapter(llama, root / "adapter")[0], "batch": THREE, "lora": Lora(3, 6)},
        "values": {"model": llama, "batch": THREE, "value_head": True},
        "bfloat16": {"model": llama, "batch": THREE, "dtype": "bfloat16"},
    }
    cases = {name: case | {"device": device} for name, case in cases.items()}
    return cases, train_on_ranks(2, root / "two", cases, device=device), root / "two"


@pytest.mark.parametrize(
    "name",
    [
        "three micro-batches",
        "load balance",
        "one micro-batch",
        "even",
        "long",
        "restored",
        "padded rows",
        "replay",
        "one image",
        "shares",
        "shares, one image",
        "offloaded",
        "lora",
        "from an adapter",
        "values",
    ],
)
def test_two_ranks_give_the_gradients_of_one(trained, name, tmp_path):
    cases, results, folder = trained
    alone = train(tmp_path, **cases[name])
    assert results[name]["norm"] == pytest.approx(alone["norm"], rel=1e-3) and alone["norm"] > 0.1
    torch.testing.assert_close(weights_in(folder / name), weights_in(tmp_path), atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(vars(results[name]["scores"]), vars(alone["scores"]), atol=0.02, rtol=0.02)
    assert results[name]["share"] < 1.2 / len(results[name]["sizes"])


@pytest.mark.parametrize("trained", ["cpu"], indirect=True)
def test_ranks_get_equally_many_micro_batches_of_like_size(trained):
    _, results, _ = trained
    assert results["three micro-batches"]["sizes"] == [[3, 1], [3, 0]]
    assert results["even"]["sizes"] == [[20], [20]]
    assert results["long"]["sizes"] == [[14], [1]]
    assert results["shares"]["sizes"] == [[11] * 4, [1, 0, 0, 0]]
    assert results["shares, one image"]["sizes"] == [[3, 0], [0, IMAGE.end + 2]]
    assert results["one image"]["sizes"] == [[2, IMAGE.end + 2], [1, 0]]


def test_two_ranks_save_an_adapter_that_includes_the_one_that_they_started_from(trained):
    _, _, folder = trained
    merged = Policy.load(str(folder / "from an adapter" / "final" / "adapter"), device="cpu")
    torch.testing.assert_close(merged.state, weights_in(folder / "from an adapter"))


def test_mixed_precision_follows_the_float32_gradient(trained):
    cases, _, folder = trained
    start = load_file(cases["bfloat16"]["model"] + "/model.safetensors")
    rough, exact = (
        torch.cat([(weights_in(folder / case)[name] - start[name]).flatten() for name in start])
        for case in ("bfloat16", "three micro-batches")
    )
    assert torch.cosine_similarity(rough, exact, dim=0) > 0.99 and not torch.equal(rough, exact)


def test_a_checkpoint_of_two_ranks_goes_on_with_one(trained, tmp_path):
    cases, _, folder = trained
    train(tmp_path / "first", **cases["three micro-batches"])
    for name, first in [("two", folder / "three micro-batches"), ("one", tmp_path / "first")]:
        train(tmp_path / name, **cases["three micro-batches"], restore=first / "checkpoint")
    torch.testing.assert_close(weights_in(tmp_path / "two"), weights_in(tmp_path / "one"), atol=1e-3, rtol=1e-3)


def test_an_image_is_scored_as_transformers_scores_it():
    model, processor = tiny_vision_model()
    policy = Policy.wrap(model, processor)
    (micro_batch,) = policy.pack(batch_of(WITH_IMAGE))
    torch.testing.assert_close(policy.logprobs(micro_batch), plain_logprobs(model, WITH_IMAGE.token_ids, **PIXELS)[-2:])

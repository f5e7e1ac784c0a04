"""Checkpoint names, buckets, files and sharded checkpoints, on one rank."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from gradients import packed_losses
from instar import InstarError, OffloadedAdamW, Policy
from instar.weights import files, shards
from instar.weights.table import WeightTable
from tiny import batch_of, segment, tiny_model, tiny_tokenizer

BATCH = batch_of(segment([3, 4, 5, 6], [0, 1, 1, 1]), segment([3, 4, 7, 8], [0, 1, 1, 1]))


def train(policy, optimizer, steps):
    for _ in range(steps):
        for loss in packed_losses(policy, BATCH, torch.tensor([1.0, -1.0])):
            loss.backward()
        policy.step(optimizer)
    return torch.cat([parameter.detach().flatten() for parameter in policy.parameters()])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe", "mixtral"])
def test_a_push_carries_exactly_the_tensors_of_the_models_checkpoint(family, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BUCKET_BYTES", 16_992)
    source, target = tiny_model(family), tiny_model(family, seed=1)
    source.save_pretrained(tmp_path)
    ours, theirs = WeightTable(source), WeightTable(target)
    pieces = []
    for bucket in shards.plan_buckets(ours.specs()):
        data = ours.gather(bucket).clone()
        assert len(data) <= 16_992
        pieces += [(piece, piece.view(data)) for piece in bucket]
    torch.testing.assert_close(
        dict(shards.whole_tensors(pieces)), load_file(tmp_path / "model.safetensors"), atol=0, rtol=0
    )
    for piece, rows in pieces:
        theirs.write(piece.spec.name, rows, piece.first_row)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)


def test_a_conversion_that_is_more_than_cutting_keeps_the_in_memory_form():
    table = WeightTable(torch.nn.Linear(4, 4, bias=False), lambda name, tensor: [("doubled", tensor * 2)])
    assert [spec.name for spec in table.specs()] == ["weight"]


def test_a_model_saved_in_several_files_loads_in_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 50_000)
    Policy.wrap(model := tiny_model("qwen3_moe"), tiny_tokenizer()).save(tmp_path / "model")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_optimizer_takes_the_same_steps_also_after_a_checkpoint(device, tmp_path):
    def start(kind, seed=0):
        policy = Policy.wrap(tiny_model(seed=seed).to(device), tiny_tokenizer(), dtype="float32")
        return policy, kind(policy.parameters(), lr=1e-2, fused=True)

    policy, optimizer = start(OffloadedAdamW)
    train(policy, optimizer, steps=2)
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {"cpu"}
    policy.save_checkpoint(tmp_path / "checkpoint", optimizer)
    policy, optimizer = start(OffloadedAdamW, seed=1)
    policy.load_checkpoint(tmp_path / "checkpoint", optimizer)
    torch.testing.assert_close(train(policy, optimizer, 1), train(*start(torch.optim.AdamW), 3), atol=1e-4, rtol=0)


def test_a_checkpoint_of_another_model_is_refused_by_name(tmp_path):
    policy, other = (Policy.wrap(tiny_model(intermediate_size=size), tiny_tokenizer()) for size in (64, 32))
    optimizer = torch.optim.AdamW(policy.parameters())
    policy.save_checkpoint(tmp_path / "checkpoint", optimizer)
    with pytest.raises(InstarError, match=r"down_proj\.weight differs"):
        other.load_checkpoint(tmp_path / "checkpoint", optimizer)
    with pytest.raises(InstarError, match="not a checkpoint"):
        policy.load_checkpoint(tmp_path, optimizer)


def test_activation_checkpointing_keeps_fewer_activations_for_the_same_step():
    results = []
    for recompute in (False, True):
        policy, saved = Policy.wrap(tiny_model(), tiny_tokenizer(), activation_checkpointing=recompute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            results.append((train(policy, torch.optim.SGD(policy.parameters(), lr=1), 1), len(saved)))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / 2


def test_a_quantized_checkpoint_is_refused(tmp_path):
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "fp8"}
    model.config.save_pretrained(tmp_path)
    with pytest.raises(InstarError, match="is quantized"):
        Policy.load(str(tmp_path))


def test_a_checkpoint_restores_state_only_for_what_still_trains(tmp_path):
    policy = Policy.wrap(tiny_model("qwen3_moe"), tiny_tokenizer())
    train(policy, optimizer := torch.optim.AdamW(policy.parameters()), 1)
    policy.save_checkpoint(tmp_path / "checkpoint", optimizer)
    policy.freeze_router()
    policy.load_checkpoint(tmp_path / "checkpoint", optimizer := torch.optim.AdamW(policy.parameters()))
    assert len(optimizer.state_dict()["state"]) == len(policy.parameters())

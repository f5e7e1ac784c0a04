"""Staged pushes and deltas: the bits that arrive, and when a full push is sent."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster import metric
from instar import Lora, Policy
from instar.weights import shards, transfer
from instar.weights.deltas import apply_changes, changes
from instar.weights.memory import free_bytes
from instar.weights.receiver import Receiver
from instar.weights.sender import Sender
from instar.weights.table import WeightTable
from instar_protocol.messages import PushPlan
from instar_services.broadcaster.service import Broadcaster
from tiny import tiny_model, tiny_tokenizer

CPU = torch.device("cpu")


@given(st.integers(1, 200), st.sampled_from([0, 0.001, 0.02, 0.6, 0.7, 1]), st.integers(0, 2**31))
def test_a_delta_gives_the_very_bits_and_is_never_larger(blocks, share, seed):
    generator = torch.Generator().manual_seed(seed)
    old, other = torch.randint(256, (2, 16 * blocks), dtype=torch.uint8, generator=generator)
    new = torch.where((torch.rand(8 * blocks, generator=generator) < share).repeat_interleave(2), other, old)
    delta = changes(old, new)
    apply_changes(old, delta)
    assert torch.equal(old, new) and len(delta) <= len(new)


@pytest.fixture
def policy(cluster, monkeypatch):
    monkeypatch.setattr(shards, "BUCKET_BYTES", 10_000)
    cluster.add("broadcaster", Broadcaster)
    return Policy.wrap(tiny_model(), tiny_tokenizer(), dtype="bfloat16")


def add_engine(cluster, name):
    return cluster.add_engine(name, tiny_model(seed=99).bfloat16())


def publish(run, policy, *engines):
    """Changes one value in a hundred and pushes. Returns the share of the weights' bytes that was sent."""
    for parameter in policy.parameters():
        parameter.data += 0.01 * (torch.rand_like(parameter) < 0.01)
    sent = getattr(run._publisher._sender, "sent_bytes", 0)
    version = run.publish(policy)
    for engine in engines:
        assert engine.version == version
        for name, tensor in policy.model.named_parameters():
            theirs = engine._model.get_parameter(name)
            assert torch.equal(theirs.view(torch.int16), tensor.bfloat16().view(torch.int16)), name
    return (run._publisher._sender.sent_bytes - sent) / (2 * policy.model.num_parameters())


def test_only_changes_travel_unless_an_engine_lacks_the_base(cluster, policy):
    first = add_engine(cluster, "first")
    with cluster.connect() as run:
        assert publish(run, policy, first) >= 1
        assert publish(run, policy, first) < 1 / 15
        joiner, actor = add_engine(cluster, "joiner"), run._actor
        actor.call(actor.wait_for_engines(2))
        assert publish(run, policy, first, joiner) >= 1
        assert publish(run, policy, first, joiner) < 1 / 15
    with cluster.connect(engines=2, dir=cluster.folder / "next") as run:  # a new trainer has no base
        assert publish(run, policy, first, joiner) >= 1
    assert metric(cluster.actors["broadcaster"], "pushes_total", outcome="failed") == 0


@pytest.mark.parametrize("cause", ["no room", "switched off", "one engine does not stage"])
def test_every_push_is_whole_and_the_trainer_keeps_no_copy(cluster, policy, monkeypatch, cause):
    if cause == "no room":  # enough for one rank's copy, but three share the machine
        monkeypatch.setattr(transfer, "free_bytes", lambda _: 4 * 2 * policy.model.num_parameters())
    engines = add_engine(cluster, "first"), add_engine(cluster, "second")
    if cause == "one engine does not stage":
        cluster.actors["second"]._settings.staging = "none"
    with cluster.connect(engines=2, delta_pushes=cause != "switched off") as run:
        assert min(publish(run, policy, *engines) for _ in range(3)) >= 1
        assert not run._publisher._sender._copy


def test_a_delta_on_a_damaged_base_never_serves_and_a_full_push_follows(cluster, policy, caplog):
    engine = add_engine(cluster, "engine")
    with cluster.connect() as run:
        publish(run, policy, engine)
        engine._receiver._copy[1][2:200] += 1
        publish(run, policy)
        assert engine.version == 0 and "a delta gave other weights" in caplog.text
        assert publish(run, policy, engine) >= 1


def publish_lora(run, policy, *engines):
    """Changes the adapters and pushes. Returns the bytes sent, as a multiple of the adapters' own."""
    adapters = list(policy.state.values())
    for tensor in adapters:
        tensor.data.normal_(std=0.1)
    sent = getattr(run._publisher._sender, "sent_bytes", 0)
    version = run.publish(policy)
    table = policy.backbone.weights
    rounding = {"atol": 1e-6 if policy.dtype == torch.float32 else 0.01, "rtol": 0}
    for engine in engines:
        assert engine.version == version
        for pieces in shards.plan_buckets(table.specs()):
            bucket = table.gather(pieces)
            for piece in pieces:
                torch.testing.assert_close(engine._weights.view(piece).float(), piece.view(bucket), **rounding)
    return (run._publisher._sender.sent_bytes - sent) / sum(each.numel() * policy.dtype.itemsize for each in adapters)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_lora_only_the_adapters_travel_while_engines_have_the_frozen_weights(cluster, policy, monkeypatch, dtype):
    monkeypatch.setattr(shards, "BUCKET_BYTES", 1000)  # so that a weight's rows lie in several buckets
    policy = Policy.wrap(tiny_model(), tiny_tokenizer(), dtype=dtype, lora=Lora(2, 6))
    first = cluster.add_engine("first", tiny_model(seed=99).to(policy.dtype))
    with cluster.connect() as run:
        assert publish_lora(run, policy, first) > 10
        assert publish_lora(run, policy, first) < 1.02
        joiner = cluster.add_engine("joiner", tiny_model(seed=98).to(policy.dtype))
        run._actor.call(run._actor.wait_for_engines(2))
        assert publish_lora(run, policy, first, joiner) > 10
        assert publish_lora(run, policy, first, joiner) < 1.02
        assert not run._publisher._sender._copy

        policy.model.model.norm.weight.data[3] += 0.5  # frozen, and yet changed
        assert publish_lora(run, policy, first, joiner) > 10
        assert publish_lora(run, policy, first, joiner) < 1.02

        policy.model.model.norm.weight.requires_grad_()
        assert publish_lora(run, policy, first, joiner) > 10
        policy.model.model.norm.weight.requires_grad_(False)
        assert publish_lora(run, policy, first, joiner) > 10
        assert publish_lora(run, policy, first, joiner) < 1.02
    assert metric(cluster.actors["broadcaster"], "pushes_total", outcome="failed") == 0


def test_an_adapted_layer_of_one_row_does_not_make_a_push_whole():
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "shared_expert_intermediate_size": 8}
    policy = Policy.wrap(tiny_model("qwen2_moe", moe_intermediate_size=8, **experts), tiny_tokenizer(), lora=Lora(2))
    assert any("shared_expert_gate" in spec.name for spec in policy.backbone.weights.adapter_specs())


def test_adapters_on_damaged_frozen_weights_never_serve(cluster, policy, caplog):
    policy = Policy.wrap(tiny_model(), tiny_tokenizer(), dtype="bfloat16", lora=Lora(2, 6))
    engine = add_engine(cluster, "engine")
    with cluster.connect() as run:
        publish_lora(run, policy, engine)
        engine._receiver._copy[-1][2:200] += 1
        publish_lora(run, policy)
        assert engine.version == 0 and "a delta gave other weights" in caplog.text
        assert publish_lora(run, policy, engine) > 10


def test_a_receiver_refuses_a_delta_on_another_base():
    table, sender = WeightTable(tiny_model().bfloat16()), Sender("127.0.0.1", CPU)

    def push(version, receiver):
        offer = sender.offer(version, table.specs(), timeout=10)
        plan = PushPlan("push", offer, f"group-{version}", "gloo", 2, {}, delta=offer.base is not None)
        with ThreadPoolExecutor() as threads:
            threads.submit(sender.send, plan, map(table.gather, shards.plan_buckets(offer.tensors)), True)
            return receiver.stage(plan, 1, "auto")

    assert push(0, Receiver("127.0.0.1", CPU))
    with pytest.raises(RuntimeError, match="needs version 0"):
        push(1, Receiver("127.0.0.1", CPU))


def test_free_memory_is_that_of_the_tightest_control_group(tmp_path):
    assert free_bytes(CPU, tmp_path) > 10**6
    files = {"proc/self/cgroup": "0::/job/step\n"}
    for group, limit in [("job", 5000), ("job/step", "max")]:
        files[f"sys/fs/cgroup/{group}/memory.max"] = limit
        files[f"sys/fs/cgroup/{group}/memory.stat"] = "anon 1500\nfile 3400\nshmem 500\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_bytes(CPU, tmp_path) == 3000

"""A push is proved bit for bit, and at the start engine and trainer are checked against plain Transformers."""

import asyncio
import itertools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster import Letters, wait_until
from instar import InstarError, Policy, SamplingParams
from instar.engines.builtin import engine as builtin
from instar.engines.builtin.engine import BuiltinEngine
from instar.models import settings as model_settings
from instar.policy.plain import PlainModel
from instar.weights import shards, transfer
from instar.weights.group import PushGroup
from instar.weights.proof import checksum
from instar.weights.table import WeightTable
from instar_protocol import roster
from instar_services.broadcaster.service import Broadcaster
from instar_services.engine.service import EngineService
from planted_faults import FAULTS, SKIPPED, assert_stops_the_run, tied_moe
from tiny import CHATML, batch_of, plain_logprobs, segment, tiny_model, tiny_tokenizer, tiny_vision_model

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 32,
}


def phi_3():
    return tiny_model("phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=32)


@pytest.fixture
def policy(cluster):
    cluster.add("broadcaster", Broadcaster)
    return Policy.wrap(tiny_model(), tiny_tokenizer())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(st.integers(2, 20_000), st.integers(0, 3), st.data())
def test_a_checksum_sees_one_step_up_with_one_step_down_but_not_where_the_tensor_lies(device, size, offset, data):
    bits = torch.full((size,), 1.0, dtype=torch.bfloat16, device=device).view(torch.int16)  # as a norm starts
    before = checksum(bits)
    assert checksum(torch.cat([bits[:1].repeat(offset), bits])[offset:]) == before == checksum(bits.cpu()).to(device)
    up = data.draw(st.integers(0, size - 2))
    bits[up] += 1
    bits[data.draw(st.integers(up + 1, min(size - 1, up + 2000)))] -= 1
    assert checksum(bits) != before


def test_a_broadcaster_that_restarts_while_an_engine_swaps_is_no_fault_of_the_engine(cluster, policy):
    swapping = threading.Event()

    class SlowToPause(BuiltinEngine):
        async def pause(self):
            if self.version is not None:
                swapping.set()
                await asyncio.sleep(3)
            await super().pause()

    def restart():
        assert swapping.wait(60)
        cluster.kill("broadcaster")
        cluster.add("broadcaster", Broadcaster)

    engine = cluster.add_engine(kind=SlowToPause)
    with cluster.connect() as run:
        run.publish(policy)
        threading.Thread(target=restart).start()
        run.publish(policy)
        publisher = run._publisher
        wait_until(lambda: publisher.catch_up() or not publisher._unproved)
        assert engine.version == publisher.version


def test_an_engine_of_a_release_without_receipts_is_refused_by_name(cluster, policy):
    engine = BuiltinEngine(tiny_model(), tiny_tokenizer())
    engine.max_length = None
    cluster.add("engine-0", EngineService, lambda: engine)
    with pytest.raises(InstarError, match="engine-0 runs an older Instar"), cluster.connect() as run:
        run.publish(policy)


def test_the_check_at_the_start_stays_within_a_models_learned_positions(cluster):
    cluster.add("broadcaster", Broadcaster)
    model, served = (tiny_model("gpt2", seed, max_position_embeddings=64) for seed in (0, 1))
    cluster.add_engine(model=served)
    with cluster.connect() as run:
        assert run.publish(Policy.wrap(model, tiny_tokenizer())) == 0


def test_a_vision_model_may_have_a_template_for_text_alone(cluster):
    cluster.add("broadcaster", Broadcaster)
    (model, processor), (served, _) = tiny_vision_model(), tiny_vision_model(1)
    processor.chat_template = processor.tokenizer.chat_template = CHATML
    cluster.add_engine(model=served, processor=processor)
    with cluster.connect() as run:
        assert run.publish(Policy.wrap(model, processor)) == 0


def test_a_checksum_sees_values_that_swap_places():
    values = torch.arange(515)
    for first, second in itertools.combinations([*range(8), 506, 507, 508], 2):
        swapped = values.clone()
        swapped[[first, second]] = values[[second, first]]
        assert checksum(swapped) != checksum(values)


@pytest.mark.parametrize("staging", ["auto", "none"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_stops_a_bfloat16_run_at_once(cluster, monkeypatch, fault, staging):
    cluster.add("broadcaster", Broadcaster)
    engine = cluster.add_engine(model=tied_moe(seed=99).bfloat16())
    cluster.actors["engine-0"]._settings.staging = staging
    write = engine._weights.write

    async def only_take_the_version(plan, rank):
        await asyncio.to_thread(list, engine._receiver._pieces(plan, rank))
        engine.version = plan.offer.version

    def plant():
        if fault in SKIPPED:
            monkeypatch.setattr(engine._weights, "write", lambda name, *a: name == SKIPPED[fault] or write(name, *a))
        elif fault == "ignored push":
            monkeypatch.setattr(engine, "load_weights", only_take_the_version)
        else:
            engine._model.lm_head.weight = torch.nn.Parameter(engine._model.lm_head.weight.clone())

    assert_stops_the_run(cluster, fault, plant)
    assert fault == "ignored push" or engine.version is None


@pytest.mark.parametrize("staging", ["auto", "none"])
def test_bytes_that_change_on_the_way_never_serve_and_the_push_is_tried_again(
    cluster, policy, monkeypatch, caplog, staging
):
    engine, broadcast = cluster.add_engine(), PushGroup.broadcast
    cluster.actors["engine-0"]._settings.staging = staging

    def damaging(group, data):
        broadcast(group, data)[100] ^= 1
        return data

    with cluster.connect() as run:
        with monkeypatch.context() as patch:
            patch.setattr(PushGroup, "broadcast", damaging)
            run.publish(policy)
        assert engine.version is None and "the transfer gave other weights" in caplog.text
        assert run.publish(policy) == engine.version


def test_an_engine_that_is_up_and_leaves_its_probe_unanswered_stops_the_run(cluster, policy):
    class Mute(BuiltinEngine):
        async def generate(self, request):
            yield await asyncio.Event().wait()

    cluster.add_engine(kind=Mute)
    with cluster.connect(timeout=2) as run, pytest.raises(InstarError, match=r"engine-0 cannot sample.*no answer"):
        run.publish(policy)


def test_an_engine_that_was_away_for_its_probe_is_checked_when_it_is_back(cluster, monkeypatch):
    class Away(BuiltinEngine):
        async def resume(self):
            await super().resume()
            cluster.actors["away"].state = "up" if back.is_set() else "draining"

    back, policy = threading.Event(), Policy.wrap(tiny_model(), tiny_tokenizer())
    monkeypatch.setattr(roster, "MISSED_BEATS", 100)
    cluster.start(Letters, engines=0)
    cluster.add_engine("away", tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 10.0}), Away)
    with cluster.connect() as run:
        run.publish(policy)
        assert run._publisher.gap != 0
        back.set()
        cluster.actors["away"].state = "up"
        with pytest.raises(InstarError, match=r"away and the trainer disagree"):
            for _ in run.batches(["a", "b"], groups=1, samples=2, sampling=SamplingParams(2), steps=200):
                pass


def test_a_trainer_that_runs_out_of_memory_in_a_push_says_so(cluster, policy, monkeypatch):
    cluster.add_engine()
    monkeypatch.setattr(policy.backbone.weights, "gather", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with cluster.connect() as run, pytest.raises(InstarError, match="trainer ran out of memory in the push"):
        run.publish(policy)


def test_a_bug_in_the_trainers_half_of_a_push_is_not_taken_for_a_lost_peer(cluster, policy, monkeypatch):
    cluster.add_engine()
    monkeypatch.setattr(policy.backbone.weights, "gather", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"), cluster.connect() as run:
        run.publish(policy)


def test_an_engine_that_runs_out_of_memory_in_a_push_says_so(cluster, policy, monkeypatch, caplog):
    engine = cluster.add_engine()
    monkeypatch.setattr(engine._weights, "write", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with cluster.connect() as run:
        run.publish(policy)
    assert "engine-0: it ran out of memory in the push. Lower engine." in caplog.text


def test_a_copy_that_cannot_be_allocated_after_all_only_turns_staging_off():
    assert transfer._allocate([16, 2**60], torch.device("cpu"), pinned=False) == []


def test_engine_and_trainer_that_agree_on_another_function_are_caught(cluster, monkeypatch):
    """LongRoPE without its own guard: both score a short prompt with the frequencies of the long one beside it."""
    for module in (model_settings, builtin):
        monkeypatch.setattr(module, "longest_sequence", lambda _: None)
    cluster.add("broadcaster", Broadcaster)
    cluster.add_engine(model=phi_3())
    policy = Policy.wrap(phi_3(), tiny_tokenizer())
    with cluster.connect(reference_check=False) as run:
        run.publish(policy)
    wrong = r"sequence of 28 tokens.*those of engine-0 by \d.* and those of the trainer by \d"
    with cluster.connect(dir=cluster.folder / "next") as run, pytest.raises(InstarError, match=wrong):
        run.publish(policy)


def test_longrope_trains_up_to_its_switch_and_is_refused_beyond(cluster):
    cluster.start(Letters, engines=0)
    cluster.add_engine(model=phi_3())
    policy, settings = (
        Policy.wrap(phi_3(), tiny_tokenizer()),
        {"groups": 2, "samples": 2, "sampling": SamplingParams(8)},
    )
    with cluster.connect() as run:
        run.publish(policy)
        with pytest.raises(InstarError, match=r"rollout\.max_length to 32"):
            next(run.batches(["what"], **settings, max_length=33))
        batch = next(run.batches(["what", "what is the answer"], **settings, max_length=32))
    alone = torch.cat([plain_logprobs(phi_3(), s.token_ids)[s.loss_mask] for _, s in batch.segments()])
    torch.testing.assert_close(policy.score(batch).logprobs, alone)
    torch.testing.assert_close(batch.tokens().behaviour_logprobs, alone)
    with pytest.raises(InstarError, match="beyond 32 tokens"):
        policy.pack(batch_of(segment(range(3, 15), [0] + [1] * 11), segment(range(3, 48), [0] + [1] * 44)))


def test_a_window_that_both_sides_ignore_is_caught_however_wide(cluster, monkeypatch):
    for module in ("instar.policy.backbone", "instar.engines.builtin.engine"):
        monkeypatch.setattr(f"{module}.attention_windows", lambda _: {"sliding_attention": None})
    cluster.add("broadcaster", Broadcaster)
    cluster.add_engine(model=tiny_model("mistral", sliding_window=300))
    with cluster.connect() as run, pytest.raises(InstarError, match="sequence of 318 tokens"):
        run.publish(Policy.wrap(tiny_model("mistral", sliding_window=300), tiny_tokenizer()))


def test_the_plain_model_holds_one_layer_at_a_time():
    model, held = tiny_model(num_hidden_layers=6), []
    table = WeightTable(model)

    def fetch(specs):
        held.append(sum(parameter.numel() for parameter in plain._model.parameters() if not parameter.is_meta))
        for pieces in shards.plan_buckets(specs):
            bucket = table.gather(pieces)
            yield from ((piece, piece.view(bucket)) for piece in pieces)

    plain = PlainModel(model, table.specs(), fetch, torch.float32, torch.device("cpu"))
    (logprobs,) = plain.logprobs([segment([3, 4, 5, 6], [0, 0, 1, 1])], None)
    torch.testing.assert_close(logprobs, plain_logprobs(model, [3, 4, 5, 6])[2:])
    layer = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
    assert max(held) == model.num_parameters() - 5 * layer

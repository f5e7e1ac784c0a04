"""Routing replay, from the engine's record to the trainer's gradient."""

import asyncio
import copy
import threading
import tracemalloc

import numpy as np
import pytest
import torch

from engine_contract import PROMPT, complete, push, request
from gradients import gradient, packed_losses
from instar import InstarError, Policy, Prompt, SamplingParams
from instar.agents import Env, Result
from instar.engines.builtin.engine import BuiltinEngine
from instar.engines.builtin.forward import SharedForward
from instar.models.experts import expert_blocks
from instar.policy.packing import pack
from loops import learn
from mixtures import MOE, moe
from replay import assert_replay_restores_the_engines_experts, nudge_routers, plain_routes, routers_of, sampled_batch
from tiny import batch_of, segment, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", MOE)
def test_replay_restores_the_engines_experts(family, device):
    policy = Policy.wrap(moe(family).to(device), tiny_tokenizer(), dtype="float32")
    assert_replay_restores_the_engines_experts(policy, sampled_batch(moe(family).to(device)))


@pytest.mark.parametrize("family", MOE)
def test_replaying_a_routers_own_choice_leaves_every_gradient_as_it_is(family):
    policy, batch = Policy.wrap(moe(family), tiny_tokenizer()), sampled_batch(moe(family))
    replayed = gradient(policy, packed_losses(policy, batch, torch.ones(8)))
    assert all(router.grad.abs().sum() > 0 for router in routers_of(policy))
    for _, sampled in batch.segments():
        sampled.experts = None
    torch.testing.assert_close(replayed, gradient(policy, packed_losses(policy, batch, torch.ones(8))))


@pytest.mark.parametrize("family", MOE)
def test_experts_that_the_router_would_never_choose_still_get_their_weight(family):
    policy, weights = Policy.wrap(moe(family), tiny_tokenizer()), []
    block = next(iter(expert_blocks(policy.model).values()))
    block.experts.register_forward_pre_hook(lambda _, args: weights.append(args[2]))
    routes = np.tile(np.array([0, 7], np.uint8), (2, policy.routing.shape[0], 1))  # one from each group
    policy.logprobs(next(policy.pack(batch_of(segment([3, 4, 5], [0, 1, 1], experts=routes)))))
    assert (weights[0] > 0).all()


def test_recomputed_layers_replay_their_own_micro_batch_even_after_another_was_forwarded():
    batch, gradients = sampled_batch(moe()), []
    for recompute in (False, True):
        policy = Policy.wrap(moe(), tiny_tokenizer(), activation_checkpointing=recompute)
        nudge_routers(policy)
        losses = list(packed_losses(policy, batch, torch.ones(8), max_tokens=50))
        gradients += [gradient(policy, [sum(losses[:2]), *losses[2:]])]
    assert len(losses) > 2
    torch.testing.assert_close(*gradients)


def test_samples_share_a_node_only_while_their_routes_agree():
    routes = np.tile(np.array([0, 1], np.uint8), (4, 2, 1))
    reordered, different = routes[..., ::-1], routes.copy()
    different[2, 1] = [0, 5]
    policy = Policy.wrap(moe(), tiny_tokenizer())
    segments = [segment([3, 4, 5, 6, 7], [0, 1, 1, 1, 1], experts=r) for r in (routes, reordered, different)]
    (together,) = policy.pack(batch_of(*segments))
    assert together.layout.input_ids.tolist() == [[3, 4, 5, 6, 5, 6]]
    alone = [policy.logprobs(next(policy.pack(batch_of(s)))) for s in segments]
    torch.testing.assert_close(policy.logprobs(together), torch.cat(alone))
    assert not torch.allclose(alone[0], alone[2], atol=1e-3)


def test_packing_keeps_few_bytes_for_the_routes_of_micro_batches_that_are_yet_to_come():
    """With the 48 layers and 8 experts of Qwen3-30B-A3B."""
    rng, count, length = np.random.default_rng(0), 200, 250
    routes = rng.integers(128, size=(count, length - 1, 48, 8), dtype=np.uint8)
    batch = batch_of(*(segment(range(length), np.arange(length) > 0, experts=own) for own in routes))
    tracemalloc.start()
    next(pack(batch, [True] * count, length, True, False, torch.device("cpu"), grammars=None))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak / (count * length) < 100


def test_routes_that_do_not_fit_the_model_are_refused():
    policy = Policy.wrap(moe(), tiny_tokenizer())
    for routes in (np.array([[[0, 1], [2, 8]]], np.uint8), np.array([[[0, 1]]], np.uint8)):
        with pytest.raises(InstarError, match="do not fit"):
            policy.logprobs(next(policy.pack(batch_of(segment([3, 4], [0, 1], experts=routes)))))


def test_a_frozen_router_stays_while_the_rest_trains():
    policy = Policy.wrap(moe(), tiny_tokenizer())
    policy.freeze_router()
    before, optimizer = copy.deepcopy(policy.model.state_dict()), torch.optim.AdamW(policy.parameters())
    gradient(policy, packed_losses(policy, sampled_batch(moe()), torch.ones(8)))
    policy.step(optimizer)
    same = [name for name, tensor in policy.model.state_dict().items() if torch.equal(tensor, before[name])]
    assert same == ["model.layers.1.mlp.gate.weight", "model.layers.2.mlp.gate.weight"]
    with pytest.raises(InstarError, match="no router"):
        Policy.wrap(tiny_model(), tiny_tokenizer()).freeze_router()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
async def test_across_a_swap_each_input_keeps_the_route_under_which_its_token_was_sampled(family):
    engine = BuiltinEngine(moe(family, seed=9), tiny_tokenizer())
    await push(engine, moe(family), version=0)
    await complete(engine, request())  # the prompt's routes must come from the cache too
    reply = asyncio.ensure_future(complete(engine, request(max_tokens=200, seed=1, experts_from=3)))
    while engine.stats.computed_tokens < 40:
        await asyncio.sleep(0.001)
    await push(engine, moe(family, seed=1), version=1)
    reply = await reply

    inputs, swap = (PROMPT + reply.token_ids)[:-1], len(PROMPT) - 1 + reply.versions.index(1)
    old, new = (plain_routes(moe(family, seed), inputs) for seed in (0, 1))
    assert reply.experts.dtype == np.uint8 and (old != new).any()
    np.testing.assert_array_equal(reply.experts, np.concatenate([old[3:swap], new[swap:]]))


class ThreeTurns(Env):
    turns = 0

    async def step(self, state):
        self.turns += 1
        return Result(len(state["action_text"]), [{"role": "user", "content": "again"}], self.turns == 3)


def test_routes_travel_with_multi_turn_episodes(cluster):
    cluster.start(ThreeTurns, engines=0)
    cluster.add_engine(model=moe(seed=9))
    policy = Policy.wrap(moe(), tiny_tokenizer())
    with cluster.connect() as run:
        run.publish(policy)
        batch = next(run.batches([Prompt("hi")], groups=1, samples=8, sampling=SamplingParams(6)))
    for _, sampled in batch.segments():
        np.testing.assert_array_equal(sampled.experts, plain_routes(moe(), sampled.token_ids[:-1].tolist()))
    assert_replay_restores_the_engines_experts(policy, batch)


def test_replay_trains_on_through_episodes_that_span_a_push(cluster):
    pushed = threading.Event()

    class Waiting(ThreeTurns):
        def step(self, state):
            if state["label"] == "slow":
                pushed.wait(30)
            return asyncio.run(super().step(state))

    cluster.start(Waiting, engines=0)
    cluster.add_engine(model=moe(seed=9))
    policy, prompts = Policy.wrap(moe(), tiny_tokenizer()), [Prompt("a", "slow"), Prompt("b")]
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(iter(prompts), groups=1, samples=8, sampling=SamplingParams(6)):
            learn(policy, batch, optimizer)
            run.publish(policy)
            pushed.set()
    assert batch.step == 2 and all(set(s.versions[s.loss_mask]) == {0, 1} for _, s in batch.segments())
    assert all(len(s.experts) == len(s.token_ids) - 1 for _, s in batch.segments())


def test_expert_ids_that_are_all_zero_are_rejected(cluster, monkeypatch):
    routes = SharedForward.routes
    monkeypatch.setattr(SharedForward, "routes", lambda *arguments: 0 * routes(*arguments))
    cluster.start(ThreeTurns, engines=0)
    cluster.add_engine(model=moe())
    with cluster.connect() as run, pytest.raises(InstarError, match="same expert twice"):
        run.publish(Policy.wrap(moe(), tiny_tokenizer()))


def test_replay_on_an_engine_that_cannot_report_is_refused_if_asked_for_and_else_warned_of(cluster, caplog):
    cluster.start(ThreeTurns, engines=0)
    engine = BuiltinEngine(moe(), tiny_tokenizer())
    engine.has_experts = False
    cluster.add_engine(kind=lambda *_: engine)
    with cluster.connect(routing_replay=True) as run, pytest.raises(InstarError, match="cannot report experts"):
        run.publish(Policy.wrap(moe(), tiny_tokenizer()))
    with cluster.connect() as run:
        run.publish(Policy.wrap(moe(), tiny_tokenizer()))
    assert "routing replay is off" in caplog.text

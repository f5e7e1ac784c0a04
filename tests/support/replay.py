"""The test of routing replay that every loader must pass."""

import asyncio

import torch

from engine_contract import PROMPT, complete, request
from instar.engines.builtin.engine import BuiltinEngine
from instar.models.experts import Routing, expert_blocks, router_of
from instar.run.checks.consistency import compare, probe_batch
from instar.run.commands import RankState
from tiny import tiny_tokenizer


def sampled_batch(model):
    """Returns a batch of eight replies from the built-in engine, with their routes."""

    async def sample():
        engine = BuiltinEngine(model, tiny_tokenizer())
        engine.version = 0
        return await asyncio.gather(*(complete(engine, generate) for generate in requests))

    requests = [request(PROMPT, 20, seed, experts_from=0) for seed in range(8)]
    return probe_batch(requests, {"engine": asyncio.run(sample())}, version=0)


def plain_routes(model, token_ids):
    """Returns the experts that the model's own forward pass chooses for each token."""
    routing = Routing(model)
    model(torch.tensor([token_ids]))
    return routing.used().numpy()


def routers_of(policy):
    """Returns the weight of each expert layer's router."""
    return [router_of(block).weight for block in expert_blocks(policy.model).values()]


def nudge_routers(policy):
    """Adds enough noise to the routers that some tokens go to other experts."""
    torch.manual_seed(0)
    for weight in routers_of(policy):
        weight.data += 0.15 * weight.data.std() * torch.randn_like(weight)


def assert_replay_restores_the_engines_experts(policy, batch):
    """With its routers nudged, the policy must still use the batch's experts under replay, and others without."""
    local = RankState()
    local.set_policy(policy)
    assert compare(local, batch)[0].gap < 1e-4
    nudge_routers(policy)
    (replayed,) = compare(local, batch)
    (free,) = compare(local, batch, replay=False)
    assert replayed.expert_agreement == 1 and free.expert_agreement < 0.95
    assert replayed.gap < free.gap

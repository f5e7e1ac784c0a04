"""Pushes between processes, over gloo and over NCCL: what arrives, and what a peer's death costs the others."""

import itertools
import uuid

import numpy as np
import pytest
import torch

from instar.weights.group import PushBroken
from instar_protocol.messages import PushPlan
from push_ranks import RemoteRank, weights

TIMEOUT = 8
FAULTS = ["dies", "freezes", "dies while connecting", "never comes"]
VERSIONS = itertools.count()


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    """The backend, a trainer, an engine that survives, and one to lose for each fault that needs a process."""
    started = [RemoteRank(min(index, 2), 3, "cuda" if request.param == "nccl" else "cpu") for index in range(5)]
    for rank in started:
        rank.call("offer", 0, TIMEOUT)  # so that no timeout runs while one is still importing
    yield request.param, *started
    for rank in started:
        rank.process.kill()


def start_push(backend, trainer, engine, group, size=2, staging="none", delta=False, timeout=60):
    offer = trainer.call("offer", next(VERSIONS), timeout)
    plan = PushPlan(uuid.uuid4().hex, offer, group, backend, size, {}, delta)
    trainer.start("send", plan)
    engine.start("receive", plan, 1, staging)
    return plan


def assert_arrived(plan, trainer, engine):
    """Returns the bytes sent and where the engine staged them."""
    sent, received = trainer.result(), engine.result()
    assert isinstance(sent, int) and isinstance(received, tuple), (sent, received)
    expected = {
        name: t.detach().view(torch.int16).numpy() for name, t in weights(plan.offer.version).named_parameters()
    }
    np.testing.assert_equal(received[0], expected)
    return sent, received[1]


def test_a_push_arrives_bit_for_bit_whole_staged_and_as_a_delta(ranks):
    backend, trainer, engine, other, *_ = ranks

    def push(receiver, staging, delta=False):
        plan = start_push(backend, trainer, receiver, f"group-{id(receiver)}", staging=staging, delta=delta)
        return assert_arrived(plan, trainer, receiver)

    whole, place = push(engine, "none")
    assert place is None
    for receiver, staging in [(engine, "auto"), (other, "host")]:
        expected_place = "cuda" if (backend, staging) == ("nccl", "auto") else "cpu"
        assert push(receiver, staging) == (whole, expected_place)
        assert push(receiver, staging, delta=True)[0] < whole / 10


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lost_peer_costs_the_others_one_timeout_and_not_their_lives(ranks, fault):
    backend, trainer, engine, *victims = ranks
    plan = start_push(backend, trainer, engine, fault, size=3, timeout=TIMEOUT)
    if fault != "never comes":
        victims[FAULTS.index(fault)].start("receive", plan, 2, "none", fault)
    # NCCL buffers what it sends, so a small push may end well for those whom the lost peer does not feed.
    outcomes = [trainer.result(), engine.result()]
    assert all(isinstance(outcome, PushBroken | int | tuple) for outcome in outcomes), outcomes
    assert any(isinstance(outcome, PushBroken) for outcome in outcomes)
    assert max(trainer.seconds, engine.seconds) < 3 * TIMEOUT
    assert_arrived(start_push(backend, trainer, engine, f"after it {fault}"), trainer, engine)

"""A loop that stands still is shown and ended, and one that is slow or waits is not. The clock runs fast."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from cluster import Letters
from instar import Policy
from instar.run import watchdog
from loops import PROMPTS, SHORT
from tiny import tiny_model, tiny_tokenizer

TIMEOUT = 2.0


@pytest.fixture
def exits(monkeypatch):
    """Has the code with which the watchdog would have ended the process, and an event that frees the hung loop."""
    seen = SimpleNamespace(codes=[], event=threading.Event())

    def record(code):
        seen.codes.append(code)
        seen.event.set()

    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(watchdog, "os", SimpleNamespace(_exit=record))
    return seen


def loop(cluster, second_step, stall_timeout):
    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    with cluster.connect(stall_timeout=stall_timeout, reference_check=False) as run:
        run.resume(policy, torch.optim.SGD(policy.parameters()))
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, steps=2, ahead=0):
            if batch.step == 2:
                second_step()


def test_a_hang_is_shown_with_its_stack_and_ends_the_process(cluster, exits, caplog):
    def my_estimator():
        deadline = time.monotonic() + 60
        while not exits.codes and time.monotonic() < deadline:
            time.sleep(0.1)

    cluster.start(Letters)
    loop(cluster, my_estimator, TIMEOUT)
    assert exits.codes[0] == watchdog.STALLED
    warning = next(message for message in caplog.messages if "stood still in step 2" in message)
    assert "restarts after 2 (train.stall_timeout)" in warning and "in my_estimator" in warning


def test_sigterm_ends_a_hung_loop_that_has_no_timeout(cluster, exits):
    def hang():
        os.kill(os.getpid(), signal.SIGTERM)
        exits.event.wait(60)

    cluster.start(Letters)
    with contextlib.suppress(SystemExit):
        loop(cluster, hang, stall_timeout=0)
    assert exits.codes[0] == 128 + signal.SIGTERM


def test_a_slow_step_is_not_ended(cluster, exits):
    def ask_a_judge():
        time.sleep(TIMEOUT / 10)

    def work_slowly():
        for _ in range(20):
            ask_a_judge()

    cluster.start(Letters)
    loop(cluster, work_slowly, TIMEOUT)
    assert exits.codes == []


def test_a_wait_for_slow_episodes_is_no_standstill(cluster, exits):
    class Slow(Letters):
        async def step(self, state):
            await asyncio.sleep(1.5 * TIMEOUT)
            return await super().step(state)

    cluster.start(Slow)
    loop(cluster, lambda: None, TIMEOUT)
    assert exits.codes == []

"""Engines and a trainer that only take time, so that the services around them can be measured."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

from instar.engines.interface import EngineStats
from instar_protocol.actor import Placement
from instar_protocol.messages import Generate, Sampling, StepEvent, TensorSpec, Tokens, VersionReady

MAX_LAG = 8
_YIELD_SECONDS = 2.0  # an engine that yielded each token would spend the cores that the services need
_PROMPT_TOKENS = 64  # at most


class SimulatedEngine:
    """An engine with no model. It decodes `slots` requests at a time, while the others wait.

    `reply` gives a request's token ids, and each token takes `token_seconds`. Prefill takes no time, also after a
    swap. A push is staged in `push_seconds` while decoding goes on, and then pauses decoding for `swap_seconds`.
    """

    def __init__(
        self,
        tokenizer,
        reply: Callable[[Generate], list[int]],
        token_seconds: float = 0.0,
        slots: int = 65536,
        push_seconds: float = 0.0,
        swap_seconds: float = 0.0,
    ) -> None:
        self.version = 0
        self.gpus = [None]
        self.keeps_kv = False
        self.has_experts = False
        self.takes_images = False
        self.max_length = 2**20
        self.tokenizer = tokenizer
        self.stats = EngineStats()
        self._reply = reply
        self._token_seconds = token_seconds
        self._slots = slots
        self._push_seconds = push_seconds
        self._swap_seconds = swap_seconds
        self._free_slots = asyncio.Semaphore(slots)
        self._paused_seconds = 0.0  # in all swaps so far

    async def generate(self, request: Generate) -> AsyncIterator[Tokens]:
        """Yields the reply in chunks, each when its last token would have been sampled."""
        reply = self._reply(request)
        chunk_size = math.ceil(_YIELD_SECONDS / self._token_seconds) if self._token_seconds else len(reply)
        slot = contextlib.nullcontext() if request.urgent else self._free_slots
        async with slot:
            started = self._decoding_clock()
            for offset in range(0, len(reply), chunk_size):
                ids = reply[offset : offset + chunk_size]
                due = started + (offset + len(ids)) * self._token_seconds
                while (seconds_left := due - self._decoding_clock()) > 0:
                    await asyncio.sleep(seconds_left)
                self.stats.computed_tokens += len(ids)
                self.stats.busy_seconds += len(ids) * self._token_seconds / self._slots
                finish = "stop_token" if offset + chunk_size >= len(reply) else None
                yield Tokens(request.request_id, offset, ids, [-1.0] * len(ids), [self.version] * len(ids), finish)

    def check_weights(self, tensors) -> None:
        """Accepts any tensors."""

    async def stage_weights(self, plan, first_rank, staging) -> bool:
        """Takes the time of a push, while decoding goes on."""
        await asyncio.sleep(self._push_seconds)
        return True

    async def load_weights(self, plan, first_rank) -> None:
        """Takes the time of a swap, which delays every running request."""
        self._paused_seconds += self._swap_seconds
        await asyncio.sleep(self._swap_seconds)
        self.version = plan.offer.version

    async def _do_nothing(self) -> None:
        pass

    prepare_for_pushes = pause = resume = close = _do_nothing

    def _decoding_clock(self) -> float:
        """Returns a time in seconds that leaves out the swaps."""
        return time.monotonic() - self._paused_seconds


def long_tailed(median: int, longest: int, words: list[int]) -> Callable[[Generate], list[int]]:
    """Returns a `reply` function that repeats `words`, to lengths that are log-normal with a sigma of 1."""
    text = words * (longest // len(words) + 1)

    def reply(request: Generate) -> list[int]:
        length = random.Random(request.seed).lognormvariate(math.log(median), 1)
        return text[: min(math.ceil(length), longest, request.sampling.max_tokens)]

    return reply


def simulated_steps(
    placement: Placement,
    folder: Path,
    *,
    engines: int,
    groups: int,
    samples: int,
    max_tokens: int,
    ahead: int | str,
    train_seconds: float,
) -> Iterator[dict[str, float]]:
    """Yields each step's metrics. It has the real trainer's tasks, checks and messages, but no model and no shards."""
    # These need torch, which the processes of the engines and the agent pool should not import.
    from instar.batch import Batch
    from instar.run.actor import TrainerActor
    from instar.run.ahead import AutoAhead
    from instar.run.alerts import Alerts
    from instar.run.checks.consistency import probe_requests
    from instar.run.lineage import Lineage
    from instar.run.metrics import batch_metrics
    from instar.run.settings import RolloutSettings
    from instar.run.tasks import Tasks
    from instar.tokens.token_tree import check_token_identity

    rollout = RolloutSettings(samples, Sampling(max_tokens), max_length=max_tokens + _PROMPT_TOKENS)
    actor = TrainerActor(placement, folder, timeout=120, retention=2**30)
    actor.open()
    try:
        actor.call(actor.wait_for_engines(engines))
        publisher = SimpleNamespace(version=0, replays_routing=False, catch_up=_do_nothing, lineage=Lineage())
        tasks = Tasks(actor, publisher, Alerts(folder), seed=0, timeout=300)
        tasks.train_on([f"Write essay number {number}." for number in range(10_000)])
        auto = AutoAhead(MAX_LAG)
        while True:
            started = time.monotonic()
            batches_ahead = auto.batches if ahead == "auto" else ahead
            selection = tasks.take(groups, round((1 + batches_ahead) * groups), rollout, while_waiting=_do_nothing)
            wait_seconds = time.monotonic() - started
            assert not selection.dropped, selection.dropped[0].failed[0].error
            check_token_identity(selection.taken)
            batch = Batch(publisher.version + 1, publisher.version, selection.taken, MAX_LAG)
            metrics = batch_metrics(batch, dropped=[])
            time.sleep(train_seconds)

            publisher.version += 1
            offer = VersionReady(publisher.version, [TensorSpec("weight", "bfloat16", [1])], "unused", 0, None, 60)
            plan = actor.call(actor.plan_push(offer))
            outcome = actor.call(actor.push_outcome(plan))
            assert len(outcome.loaded) == engines, outcome.failed
            requests = probe_requests([1, 2], publisher.version, Sampling(2), experts=False)
            actor.call(actor.probe(outcome.loaded, requests))

            metrics |= {"seconds": time.monotonic() - started, "wait_seconds": wait_seconds, "ahead": batches_ahead}
            metrics |= actor.call(actor.take_load())
            if batch.step > 1:
                auto.note_step(metrics)
            trained = [group.task_id for group in batch.groups]
            event = StepEvent(batch.step, publisher.version, trained, {}, metrics)
            actor.call(actor.record_step(event, f"step-{batch.step}"))
            tasks.finish_step()
            yield metrics
    finally:
        actor.shut_down()


def _do_nothing() -> None:
    pass

"""Engines and a trainer that only take time, so that the services around them can be measured."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from types import SimpleNamespace

from instar.engines.interface import EngineStats
from instar_protocol.messages import Generate, TensorSpec, Tokens, VersionReady

_YIELD_SECONDS = 2.0  # an engine that yielded each token would spend the cores that the services need


class SimulatedEngine:
    """It decodes `slots` requests at a time, each at one token in `token_seconds`. The others wait.

    Prefill takes no time, also after a swap.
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
        self.version, self.gpus, self.keeps_kv, self.has_experts = 0, [None], False, False
        self.max_length = 2**20
        self.takes_images = False
        self.tokenizer, self.stats = tokenizer, EngineStats()
        self._reply, self._token_seconds, self._slots = reply, token_seconds, slots
        self._push_seconds, self._swap_seconds = push_seconds, swap_seconds
        self._free, self._paused_seconds = asyncio.Semaphore(slots), 0.0

    async def generate(self, request: Generate):
        reply = self._reply(request)
        stride = math.ceil(_YIELD_SECONDS / self._token_seconds) if self._token_seconds else len(reply)
        async with asyncio.Semaphore() if request.urgent else self._free:
            started, paused = time.monotonic(), self._paused_seconds
            for offset in range(0, len(reply), stride):
                ids = reply[offset : offset + stride]
                due = started - paused + (offset + len(ids)) * self._token_seconds
                while (left := due + self._paused_seconds - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                self.stats.computed_tokens += len(ids)
                self.stats.busy_seconds += len(ids) * self._token_seconds / self._slots
                finish = "stop_token" if offset + stride >= len(reply) else None
                yield Tokens(request.request_id, offset, ids, [-1.0] * len(ids), [self.version] * len(ids), finish)

    def check_weights(self, tensors) -> None:
        pass

    async def stage_weights(self, plan, first_rank, staging) -> bool:
        await asyncio.sleep(self._push_seconds)
        return True

    async def load_weights(self, plan, first_rank) -> None:
        self._paused_seconds += self._swap_seconds
        await asyncio.sleep(self._swap_seconds)
        self.version = plan.offer.version

    async def pause(self) -> None:
        pass

    prepare_for_pushes = resume = close = pause


def long_tailed(median: int, longest: int, words: list[int]) -> Callable[[Generate], list[int]]:
    """Log-normal lengths with a sigma of 1."""
    text = words * (longest // len(words) + 1)

    def reply(request: Generate) -> list[int]:
        length = random.Random(request.seed).lognormvariate(math.log(median), 1)
        return text[: min(math.ceil(length), longest, request.sampling.max_tokens)]

    return reply


def simulated_steps(placement, folder, engines: int, groups: int, orders, ahead: int, train_seconds: float):
    """Yields each step's batch. It has the real trainer's tasks, checks and messages, but no model and no shards."""
    from instar.batch import Batch
    from instar.run import consistency
    from instar.run.actor import TrainerActor
    from instar.run.metrics import batch_metrics
    from instar.run.tasks import Tasks
    from instar.tokens.token_tree import check_token_identity
    from instar_protocol.messages import StepEvent

    actor = TrainerActor(placement, folder, timeout=120, retention=2**30)
    actor.open()
    try:
        actor.call(actor.wait_for_engines(engines))
        publisher = SimpleNamespace(version=0, replays=False, catch_up=lambda: None)
        tasks = Tasks(actor, publisher, seed=0, timeout=300)
        tasks.train_on([f"Write essay number {number}." for number in range(10_000)])
        while True:
            taken, dropped = tasks.take(groups, (1 + ahead) * groups, orders)
            assert not dropped, dropped[0].failed[0].error
            check_token_identity(taken)
            batch = Batch(publisher.version + 1, publisher.version, taken, max_lag=8)
            metrics = batch_metrics(batch, [])
            time.sleep(train_seconds)

            publisher.version += 1
            offer = VersionReady(publisher.version, [TensorSpec("weight", "bfloat16", [1])], "unused", 0, None, 60)
            outcome = actor.call(actor.push_outcome(actor.call(actor.plan_push(offer))))
            assert len(outcome.loaded) == engines, outcome.failed
            actor.call(actor.probe(outcome.loaded, consistency.probe_requests([1, 2], publisher.version, 2, False)))
            event = StepEvent(batch.step, publisher.version, [group.task_id for group in taken], {}, metrics)
            actor.call(actor.record_step(event, f"step-{batch.step}"))
            tasks.finish_step()
            yield batch, metrics
    finally:
        actor.shut_down()

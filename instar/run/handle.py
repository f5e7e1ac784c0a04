"""What a training loop holds: batches come out of it, and weights go into it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

from instar import ranks
from instar.batch import Batch
from instar.policy.policy import Policy
from instar.run.crew import Crew
from instar.run.leader import Leader, RunSettings
from instar.run.tasks import Orders
from instar.sampling_params import SamplingParams
from instar_protocol.actor import Placement
from instar_protocol.bus import BusAddress
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt


def connect(
    bus_url: str | None = None,
    *,
    name: str | None = None,
    dir: str | Path | None = None,
    token: str | None = None,
    seed: int = 0,
    engines: int = 1,
    host: str = "127.0.0.1",
    port: int = 0,
    timeout: float = 1800.0,
    consistency_tolerance: float | None = None,
    routing_replay: bool | None = None,
) -> "Run":
    """Joins a run as its trainer.

    The first four default to INSTAR_BUS_URL, INSTAR_RUN_NAME, INSTAR_RUN_DIR and INSTAR_BUS_TOKEN. The first
    publish waits for `engines` engines, which reach this process at `host`; `port` serves its metrics.
    `timeout` bounds each wait for a service or for the next group. By default, routing is replayed if the
    model has experts and the engines can report them.
    """

    def setting(value: str | Path | None, argument: str, variable: str) -> str:
        if not (found := value or os.environ.get(variable)):
            raise InstarError(f"instar.connect() needs `{argument}`, or {variable} in the environment")
        return str(found)

    url, name = setting(bus_url, "bus_url", "INSTAR_BUS_URL"), setting(name, "name", "INSTAR_RUN_NAME")
    address = BusAddress(url, name, token or os.environ.get("INSTAR_BUS_TOKEN"))
    folder = Path(setting(dir, "dir", "INSTAR_RUN_DIR"))
    settings = RunSettings(folder, seed, engines, timeout, consistency_tolerance, routing_replay)
    return Run(Placement(address, "trainer", host, port), settings)


class Run:
    """Made by `connect`. Use it as a context manager, from one thread.

    On several ranks, all make the same calls and get the same results. Only rank 0's arguments count.
    """

    def __init__(self, placement: Placement, settings: RunSettings) -> None:
        ranks.join()
        self.dir = settings.folder
        self._crew = Crew()
        self._leader: Leader  # on rank 0 alone

        def start() -> None:
            self._leader = Leader(placement, settings, self._crew)

        self._crew.lead(start)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif ranks.rank() == 0:  # the open step never finished, so it is not recorded
            self._leader.actor.shut_down()

    def close(self) -> None:
        self._crew.lead(lambda: self._leader.close())

    def publish(self, policy: Policy) -> int:
        """Puts the policy's weights on every engine as a new version, checks them, and returns its number."""
        if getattr(self._crew, "policy", policy) is not policy:
            raise InstarError("a run trains one policy, and another was published before")
        if policy.unfinished:
            raise InstarError(
                "with tensor or expert parallelism, update the weights with policy.step(optimizer)"
            )
        self._crew.policy = policy
        policy.backbone.release()
        return self._crew.lead(lambda: self._leader.publish())

    def batches(
        self,
        prompts: Iterable[Prompt],
        *,
        groups: int,
        samples: int,
        ahead: int = 1,
        steps: int | None = None,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        max_lag: int = 8,
    ) -> Iterator[Batch]:
        """Yields batches of `groups` prompts with `samples` episodes each, in the order that groups finish.

        Engines work `ahead` batches ahead of the loop; with 0, every token is on-policy. A list of prompts
        is shuffled and repeated, and a later call with the same list goes on where this one stopped. Any
        other iterable is taken once, in order. A step is recorded when the loop asks for the next batch
        or closes the run.
        """
        orders = Orders(samples, (sampling or SamplingParams()).checked(), max_length)
        if groups < 1 or not 0 <= ahead <= max_lag or orders.sampling.temperature == 0:
            raise InstarError("training needs groups and temperature above 0, and 0 <= ahead <= max_lag")
        source = (
            self._leader.batches(prompts, orders, groups, ahead, steps, max_lag)
            if ranks.rank() == 0
            else iter(())
        )
        while batch := self._crew.lead(lambda: next(source, None)):
            self._crew.batch = batch
            yield batch

    def evaluate(
        self,
        prompts: Iterable[Prompt],
        *,
        samples: int = 1,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
    ) -> float:
        """The mean reward of the last published version, which also goes to the run's metrics."""
        orders = Orders(samples, (sampling or SamplingParams()).checked(), max_length)
        return self._crew.lead(lambda: self._leader.evaluate(prompts, orders))

    def log(self, **values: float) -> None:
        """Adds numbers to the current step's line of metrics."""
        if ranks.rank() == 0:
            self._leader.log(values)

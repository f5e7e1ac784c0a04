"""What a training loop holds: batches come out of it, and weights go into it."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self

import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.run.crew import Crew
from instar.run.hosting import Host
from instar.run.leader import Leader
from instar.run.resume import Schedule
from instar.run.settings import RunSettings
from instar.run.tasks import Orders
from instar.sampling_params import SamplingParams
from instar.weights import ranks
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import Placement
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt

preset: dict[str, Any] = {}  # connect's arguments, from the trainer service that runs a user's loop file
_VARIABLES = {"bus_url": "INSTAR_BUS_URL", "name": "INSTAR_RUN_NAME", "dir": "INSTAR_RUN_DIR"}


def connect(
    bus_url: str | None = None,
    *,
    name: str | None = None,
    dir: str | Path | None = None,
    token: str | None = None,
    seed: int | None = None,
    engines: int | None = None,
    host: str | None = None,
    port: int | None = None,
    timeout: float | None = None,
    consistency_tolerance: float | None = None,
    routing_replay: bool | None = None,
    push_timeout: float | None = None,
    delta_pushes: bool | None = None,
    retention_gb: float | None = None,
    reference_check: bool | None = None,
) -> "Run":
    """Joins a run as its trainer. In a `train.loop` file, every argument comes from the config.

    Elsewhere the first four default to INSTAR_BUS_URL, INSTAR_RUN_NAME, INSTAR_RUN_DIR and INSTAR_BUS_TOKEN.
    The first publish waits for `engines` engines (1), which reach this process at `host` (loopback); `port`
    serves its metrics. `timeout` (1800) bounds each wait for a service or for the next group. By default,
    routing is replayed if the model has experts and the engines can report them. The last four are as in the config.
    """
    given = {argument: value for argument, value in locals().items() if value is not None}
    return _open({key: os.environ.get(name) for key, name in _VARIABLES.items()} | preset | given)


def launch(config: str | Path, *overrides: str) -> "Run":
    """Starts a bus and all services but the trainer, and joins them as that. They end when the run closes."""
    host = Host(config, overrides)
    try:
        torch.set_num_threads(host.settings.pop("threads") or torch.get_num_threads())
        run = _open(host.settings)
    except BaseException:
        host.stop()
        raise
    run._cleanup.callback(host.stop)
    host.on_failure(run._leader.actor.abort)
    return run


def _open(arguments: dict[str, Any]) -> "Run":
    for argument, variable in _VARIABLES.items():
        if not arguments.get(argument):
            raise InstarError(f"instar.connect() needs `{argument}`, or {variable} in the environment")
    credentials = Credentials(**arguments.pop("credentials", None) or vars(Credentials.from_environment()))
    credentials = dataclasses.replace(credentials, token=arguments.pop("token", credentials.token))
    address = BusAddress(arguments.pop("bus_url"), arguments.pop("name"), credentials)
    placement = Placement(address, "trainer", arguments.pop("host", "127.0.0.1"), arguments.pop("port", 0))
    sections = {name: SimpleNamespace(**keys) for name, keys in arguments.pop("config", {}).items()}
    return Run(placement, RunSettings(Path(arguments.pop("dir")), **arguments), SimpleNamespace(**sections))


class Run:
    """Made by `connect` or `launch`. Use it as a context manager, from one thread.

    On several ranks, all make the same calls and get the same results. Only rank 0's arguments count.
    """

    def __init__(self, placement: Placement, settings: RunSettings, config: SimpleNamespace) -> None:
        ranks.join()
        self.dir = settings.folder
        self.config = config  # as in run.config.train.lr; empty after a connect with no config behind it
        self.step = 0  # of the latest batch, or of the checkpoint that was restored
        self._crew = Crew()
        self._leader: Leader  # on rank 0 alone
        self._cleanup = contextlib.ExitStack()

        def start() -> None:
            self._leader = Leader(placement, settings, self._crew)

        self._crew.lead(start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._cleanup:
            if kind is None:
                self.close()
            elif ranks.rank() == 0:  # the open step never finished, so it is not recorded
                self._leader.actor.shut_down()

    def close(self) -> None:
        with self._cleanup:
            self._crew.lead(lambda: self._leader.close())

    def resume(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        *stateful: Any,
        checkpoint_every: int = 50,
        keep: int = 2,
    ) -> int:
        """Restores the run's latest checkpoint, if any, and returns its step. Call it before `publish`.

        From then on a checkpoint is written after each so many steps and after the last; with 0, never. It
        also holds the random generators, the place in the prompts, and the `state_dict()` of each of
        `stateful`, such as a scheduler.
        """
        if checkpoint_every < 0 or keep < 1:
            raise InstarError("checkpoint_every must be 0 or more, and keep 1 or more")
        self._adopt(policy)
        self._crew.optimizer, self._crew.stateful = optimizer, stateful
        self.step = self._crew.lead(lambda: self._leader.restore(Schedule(checkpoint_every, keep)))
        if checkpoint_every and threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, self._on_sigterm)
            self._cleanup.callback(signal.signal, signal.SIGTERM, earlier)
        return self.step

    def publish(self, policy: Policy) -> int:
        """Puts the policy's weights on every engine as a new version, checks them, and returns its number."""
        self._adopt(policy)
        if policy.unfinished:
            raise InstarError("with tensor or expert parallelism, update the weights with policy.step(optimizer)")
        policy.backbone.release()
        return self._crew.lead(lambda: self._leader.publish())

    def batches(
        self,
        prompts: Iterable[Any],
        *,
        groups: int,
        samples: int | Callable[[Prompt], int],
        ahead: int = 1,
        steps: int | None = None,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        max_lag: int = 8,
        keep: Callable[[Group], bool] | None = None,
    ) -> Iterator[Batch]:
        """Yields batches of `groups` prompts with `samples` episodes each, until the run has had `steps`.

        Engines work `ahead` batches ahead of the loop; with 0, every token is on-policy. Groups come in the
        order that they finish, and one that `keep` refuses is replaced. A list of prompts is shuffled and
        repeated, and a later call with the same list goes on where this one stopped. Any other iterable, such
        as a `Mix`, is taken once, in order. Rows, strings and chats also serve as prompts. A step is recorded
        when the loop asks for the next batch or closes the run.
        """
        orders = Orders(samples, (sampling or SamplingParams()).checked(), max_length, keep)
        if groups < 1 or not 0 <= ahead <= max_lag or orders.sampling.temperature == 0:
            raise InstarError("training needs groups and temperature above 0, and 0 <= ahead <= max_lag")
        source = self._leader.batches(prompts, orders, groups, ahead, steps, max_lag) if ranks.rank() == 0 else iter(())
        while batch := self._crew.lead(lambda: next(source, None)):
            self._crew.batch, self.step = batch, batch.step
            yield batch

    def teacher_logprobs(self, batch: Batch) -> torch.Tensor:
        """The frozen model's log-prob, at temperature 1, for each of `batch.tokens()`."""
        return self._crew.lead(lambda: self._leader.teacher_logprobs(batch)).to(self._crew.policy.device)

    def evaluate(
        self,
        prompts: Iterable[Any],
        *,
        samples: int = 1,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        teacher: bool = False,
    ) -> float:
        """The mean reward of the last published version.

        It goes to the run's metrics, with pass@k and, if `teacher`, the reverse KL from the frozen model.
        """
        orders = Orders(samples, (sampling or SamplingParams()).checked(), max_length)
        return self._crew.lead(lambda: self._leader.evaluate(prompts, orders, teacher))

    def log(self, **values: float) -> None:
        """Adds numbers to the current step's line of metrics. Outside a step they get their own."""
        if ranks.rank() == 0:
            self._leader.log(values)

    def _on_sigterm(self, *_: object) -> None:
        self._crew.signalled = True
        if ranks.rank() == 0:  # it hears of the others' at the step's end
            self._leader.stop_soon()

    def _adopt(self, policy: Policy) -> None:
        if getattr(self._crew, "policy", policy) is not policy:
            raise InstarError("a run trains one policy, and it has had another")
        self._crew.policy = policy

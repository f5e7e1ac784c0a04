"""How rank 0 directs the other ranks, while all of them run the same training loop.

Only rank 0 talks to the bus. During a call on the run, the other ranks wait for its commands. So rank 0 can have
them gather weights or score a probe at any moment, even while it waits for data.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.weights import ranks
from instar.weights.shards import Piece
from instar_protocol.errors import InstarError, OutOfMemory

P = ParamSpec("P")
T = TypeVar("T")


class Stopped(SystemExit):
    """The run ends on SIGTERM, with all that it could save on disk."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class RankState:
    """What each rank has its own copy or shard of. A command works on the state of the rank that runs it."""

    policy: Policy  # set by the first `resume` or `publish`
    optimizer: torch.optim.Optimizer  # set by `resume`
    batch: Batch  # the latest that the loop got

    def __init__(self) -> None:
        self.stateful: tuple[Any, ...] = ()  # other objects whose `state_dict()` goes into a checkpoint
        self.got_sigterm = False

    def set_policy(self, policy: Policy) -> None:
        """Remembers the policy, and refuses a second one."""
        if getattr(self, "policy", policy) is not policy:
            raise InstarError("a run trains one policy, and it has had another")
        self.policy = policy

    def gather_bucket(self, pieces: list[Piece], merge: bool = True) -> torch.Tensor:
        """Returns these pieces of the policy's weights as one bucket, whole on rank 0. Every rank must call."""
        return self.policy.backbone.weights.gather(pieces, merge)

    def gather_adapters(self, pieces: list[Piece]) -> torch.Tensor:
        """Returns these pieces of the policy's adapters as one bucket. Every rank must call."""
        return self.policy.backbone.weights.gather_adapters(pieces)


@dataclass(frozen=True)
class _Call:
    """Run this function, and wait for the next command."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class _Return:
    """Rank 0 is done, with this result."""

    result: Any


@dataclass(frozen=True)
class _Raise:
    """Rank 0 has raised an InstarError."""

    message: str


class _Stop:
    """Rank 0 has raised Stopped."""


class Coordinator:
    """Runs work on rank 0 alone, or from there on all ranks. With a single rank, both are plain calls."""

    def __init__(self) -> None:
        self.local = RankState()

    def on_rank_zero(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `work` on rank 0. Every rank must call, and gets rank 0's result or its InstarError."""
        if ranks.rank() != 0:
            return self._follow_commands()
        try:
            result = work(*args, **kwargs)
        except OutOfMemory:  # the other ranks may be inside a collective, where no command reaches them
            raise
        except InstarError as error:
            ranks.broadcast(_Raise(error.args[0]))
            raise
        except Stopped:
            ranks.broadcast(_Stop())
            raise
        ranks.broadcast(_Return(result))
        return result

    def on_all_ranks(self, function: Callable[Concatenate[RankState, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `function(state, ...)` on every rank, and returns rank 0's result.

        Only work inside `on_rank_zero` may call this. The function is pickled, so it must be at a module's top level.
        """
        ranks.broadcast(_Call(function, args, kwargs))
        return function(self.local, *args, **kwargs)

    def _follow_commands(self) -> Any:
        while True:
            match ranks.broadcast():
                case _Call(function, args, kwargs):
                    function(self.local, *args, **kwargs)
                case _Return(result):
                    return result
                case _Raise(message):
                    raise InstarError(message)
                case _Stop():
                    raise Stopped

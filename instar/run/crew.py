"""How one rank talks to the bus while all ranks run the same loop."""

import signal
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.weights import ranks
from instar_protocol.errors import InstarError, OutOfMemory

P = ParamSpec("P")
T = TypeVar("T")


class Stopped(SystemExit):
    """The run ends on SIGTERM, with all that it could save on disk."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Crew:
    """Inside `lead`, rank 0 does the work, and the other ranks stand by for what needs them all.

    So rank 0 can push weights or score a probe at any moment, even while it waits for data.
    """

    def __init__(self) -> None:
        self.policy: Policy  # set by the first publish
        self.optimizer: Any  # these two by `resume`
        self.stateful: tuple[Any, ...] = ()
        self.signalled = False  # whether this rank has had SIGTERM
        self.batch: Batch  # this rank's copy of the current one

    def lead(self, work: Callable[[], T]) -> T:
        """Every rank must call, and gets rank 0's result."""
        if ranks.rank() == 0:
            try:
                result = work()
            except OutOfMemory:  # the others may be inside a collective, where they cannot hear us
                raise
            except InstarError as error:
                ranks.broadcast(("raise", error.args[0]))
                raise
            except Stopped:
                ranks.broadcast(("stop",))
                raise
            ranks.broadcast(("return", result))
            return result
        while True:
            match ranks.broadcast():
                case ("call", function, args, kwargs):
                    function(self, *args, **kwargs)
                case ("raise", message):
                    raise InstarError(message)
                case ("stop",):
                    raise Stopped
                case ("return", result):
                    return result

    def together(self, function: Callable[Concatenate["Crew", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For rank 0, inside `lead`: runs a module-level function on every rank."""
        ranks.broadcast(("call", function, args, kwargs))
        return function(self, *args, **kwargs)

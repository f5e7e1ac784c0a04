"""How the `instar` command ends, and what a service's exit code tells the supervisor."""

import contextlib
import sys
from collections.abc import Iterator

from instar.records.terminal import printable
from instar_protocol.errors import InstarError
from instar_services.launch.logs import ERROR_PREFIX

FINISHED = 0
FAILED = 1  # as Python exits on any exception. Users, torchrun, Slurm and Kubernetes get this for each error.
LOST = 2  # stands for a process whose own code is unknown or would mislead
EXPLAINED = 78  # only from a supervised service: it has printed an error that a restart would repeat (EX_CONFIG)
_SIGNAL_OFFSET = 128


def for_signal(number: int) -> int:
    """Returns the code by which shells know that a program stopped on this signal."""
    return _SIGNAL_OFFSET + number


def of_exit(stop: SystemExit) -> int:
    """Returns the code with which Python would end on this `sys.exit`."""
    if isinstance(stop.code, int):
        return stop.code
    return FINISHED if stop.code is None else FAILED


def is_explained(error: BaseException) -> bool:
    """Whether the error's text tells the user what to change, so that neither a traceback nor a restart would help."""
    if isinstance(error, ConnectionError | TimeoutError):  # these are OSErrors too, but they pass
        return False
    return isinstance(error, InstarError | OSError)


def print_error(error: BaseException) -> None:
    """Shows an explained error, with no traceback."""
    text = str(error) or repr(error)
    print(ERROR_PREFIX + printable(text), file=sys.stderr)


@contextlib.contextmanager
def supervised() -> Iterator[None]:
    """Wraps a service that the supervisor started, so that it exits with EXPLAINED for explained errors alone."""
    try:
        yield
    except SystemExit as stop:
        if stop.code == EXPLAINED:  # a user's `train.loop` means something else by this number
            sys.exit(LOST)
        raise
    except Exception as error:
        if not is_explained(error):
            raise
        print_error(error)
        sys.exit(EXPLAINED)

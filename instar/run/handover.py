"""How the trainer service gives its settings to a training loop, which calls `instar.connect()` with no arguments.

As under torchrun, the loop finds them through its environment. But the settings include the bus's credentials, which
must not be saved, nor reach the programs that a loop starts. So the variable only points to them: it holds the
descriptor of a file that has no name, and which other programs do not inherit.
"""

import os
import pickle
import tempfile
from typing import Any

VARIABLE = "INSTAR_CONNECT_FD"  # "DESCRIPTOR:INODE"


def hand_over(arguments: dict[str, Any]) -> None:
    """Makes these the defaults of `instar.connect()`, for as long as this process lives."""
    descriptor = _create_nameless_file()
    with open(descriptor, "wb", closefd=False) as file:
        pickle.dump(arguments, file)  # JSON would turn the config's tuples into lists
    os.environ[VARIABLE] = f"{descriptor}:{os.fstat(descriptor).st_ino}"


def handed_over_arguments() -> dict[str, Any]:
    """Returns what `hand_over` was given in this process, or an empty dict."""
    descriptor, _, inode = os.environ.get(VARIABLE, "").partition(":")
    try:
        status = os.fstat(int(descriptor))
    except (ValueError, OSError):
        return {}
    # A program that the loop starts inherits the variable, and may have another file under the same descriptor.
    if str(status.st_ino) != inode:
        return {}
    return pickle.loads(os.pread(int(descriptor), status.st_size, 0))


def _create_nameless_file() -> int:
    """Returns the descriptor of a new file, which lies in memory where Python can do that."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("instar-connect")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

"""Child processes that cannot outlive their launcher."""

import contextlib
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from instar_services.launch.logs import NEW_LIFE

# Ignores signals, and leaves a subshell behind that reads stdin to its end and then kills the process group.
_GUARD_SCRIPT = "trap '' HUP INT TERM; exec 3<&0; (read _ <&3; kill -9 0) &"
_KILL_SECONDS = 30  # the longest wait for a killed process to be gone
_POLL_SECONDS = 0.05


class Process(Protocol):
    """As much of `subprocess.Popen` as a process on another machine can offer."""

    @property
    def pid(self) -> int | None:
        """The id on the process's own machine, once that is known."""

    def poll(self) -> int | None:
        """Returns the exit code, which is negative for a signal, or None while the process runs."""

    def wait(self, timeout: float) -> int:
        """Returns the exit code, or raises `subprocess.TimeoutExpired`."""

    def terminate(self) -> None:
        """Sends SIGTERM."""

    def kill(self) -> None:
        """Sends SIGKILL."""


class RemoteProcess(ABC):
    """The base of a `Process` on another machine, whose end can only be polled for."""

    pid: int | None = None
    code: int | None = None

    @abstractmethod
    def poll(self) -> int | None:
        """Takes in the other machine's news, and returns `code`."""

    def wait(self, timeout: float) -> int:
        """Returns the exit code, or raises `subprocess.TimeoutExpired`."""
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(_POLL_SECONDS)
        return code


@dataclass(frozen=True)
class _Program:
    command: Sequence[str]
    environment: Mapping[str, str]


class Children:
    """Starts processes, each with a log file, and ends them all when this process ends.

    All children, and their children, share a process group with a guard. The guard waits for the end of a pipe
    that only we hold, and then kills the group. That also works when we die by `kill -9`. The group is not our own,
    so it gets no Ctrl-C from the terminal. The guard is no direct child of ours, since Ray kills the direct children
    of an actor that it ends.
    """

    def __init__(self, logs: Path) -> None:
        self.running: dict[str, Process] = {}  # by name; the supervisor adds processes on other machines
        self._programs: dict[str, _Program] = {}
        self._logs = logs
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self.stop(self.running, grace=0)
        self._guard.communicate(timeout=_KILL_SECONDS)

    def log(self, name: str) -> Path:
        """Returns the file that gets the process's stdout and stderr."""
        return self._logs / f"{name}.log"

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        """Starts a process, adds it to `running`, and remembers how for `restart`."""
        self._programs[name] = _Program(command, environment)
        return self.restart(name)

    def restart(self, name: str) -> Process:
        """Runs the command that `start` was given under this name again."""
        program = self._programs[name]
        self.running[name] = self.spawn(name, program.command, program.environment)
        return self.running[name]

    def spawn(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Starts a process under the guard, with `environment` added to ours. The caller keeps track of it."""
        self._logs.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("ab", buffering=0) as log:
            log.write(NEW_LIFE.encode())
            return subprocess.Popen(
                command,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )

    def stop(self, names: Iterable[str], grace: float) -> None:
        """Sends SIGTERM to these processes, and kills any that takes longer than `grace` seconds to end."""
        processes = [self.running[name] for name in names]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + grace
        for process in processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_KILL_SECONDS)

"""Child processes that cannot outlive their launcher."""

import contextlib
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self

from instar_services.launch.logs import NEW_LIFE


class Process(Protocol):
    """As much of `Popen` as a process on another machine can offer."""

    @property
    def pid(self) -> int | None: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class RemoteProcess(ABC):
    pid: int | None = None
    code: int | None = None

    @abstractmethod
    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.05)
        return code


class Children:
    """All children, and theirs, share a process group with a guard.

    The guard waits for the end of a pipe that only we hold, and then kills the group. That also works
    when we die by `kill -9`. Being another group than ours, it gets no Ctrl-C from the terminal. It is
    no direct child of ours either, since Ray kills those of an actor that it ends.
    """

    def __init__(self, logs: Path) -> None:
        self.running: dict[str, Process] = {}  # also those on other machines
        self._orders: dict[str, tuple[Sequence[str], Mapping[str, str]]] = {}
        self._logs = logs
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; exec 3<&0; (read _ <&3; kill -9 0) &"],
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
        self._guard.communicate(timeout=30)

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        self._orders[name] = command, environment
        return self.restart(name)

    def restart(self, name: str) -> Process:
        self.running[name] = self.spawn(name, *self._orders[name])
        return self.running[name]

    def spawn(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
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
        """Asks with SIGTERM, and kills those that take longer than `grace` seconds."""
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
                    process.wait(30)

"""Child processes that cannot outlive their launcher."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from instar_services.logs import NEW_LIFE


class Children:
    """All children, and theirs, share a process group with a guard.

    The guard waits for the end of a pipe that only we hold, and then kills the group. That also works
    when we die by `kill -9`. Being another group than ours, it gets no Ctrl-C from the terminal.
    """

    def __init__(self, logs: Path) -> None:
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._orders: dict[str, tuple[Sequence[str], dict[str, str]]] = {}
        self._logs = logs
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -9 0"],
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
        for process in self.running.values():
            process.wait(30)
        self._guard.communicate(timeout=30)

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        self._orders[name] = command, {**os.environ, **environment}
        return self.restart(name)

    def restart(self, name: str) -> subprocess.Popen[bytes]:
        command, environment = self._orders[name]
        self._logs.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("ab", buffering=0) as log:
            log.write(NEW_LIFE.encode())
            self.running[name] = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )
        return self.running[name]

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

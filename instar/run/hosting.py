"""Starts a run's services from a script. They are the launcher's children, so they end with this process."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Thread, Timer
from typing import Any

from instar_protocol.errors import InstarError

_START_SECONDS = 900.0


class Host:
    """The launcher writes a line of JSON when ready, and another if it fails. It ends with its stdin."""

    def __init__(self, config: str | Path, overrides: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", "instar_services", "host", "--", str(config), *overrides]
        # In a group of its own, so that interrupting a notebook's cell does not end the services.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        limit = Timer(_START_SECONDS, self._process.terminate)
        limit.start()
        try:
            self.settings: dict[str, Any] = self._read()
        except BaseException:
            self.stop()
            raise
        finally:
            limit.cancel()

    def on_failure(self, tell: Callable[[InstarError], None]) -> None:
        def watch() -> None:
            try:
                self._read()
            except InstarError as error:
                tell(error)

        Thread(target=watch, name="host", daemon=True).start()

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        line = json.loads(self._process.stdout.readline() or '{"error": "the services have ended"}')
        if "error" in line:
            raise InstarError(line["error"])
        return line

"""Starts a run's services from a script, for `instar.launch`."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Thread, Timer
from typing import Any

from instar_protocol.errors import InstarError

_START_SECONDS = 900.0
_STOP_SECONDS = 30.0


class HostedServices:
    """A launcher in a child process, which runs the bus and every service but the trainer.

    The launcher writes a line of JSON when the services are ready, and another if they fail. It ends when its stdin
    closes, so the services never outlive this process.
    """

    def __init__(self, config: str | Path, overrides: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", "instar_services", "host", "--", str(config), *overrides]
        # In a process group of its own, so that interrupting a notebook's cell does not end the services.
        self._launcher = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        time_limit = Timer(_START_SECONDS, self._launcher.terminate)
        time_limit.start()
        try:
            self.connect_arguments = self._read_line()
            self.trainer_threads: int = self.connect_arguments.pop("threads")  # 0 leaves torch's setting alone
        except BaseException:
            self.stop()
            raise
        finally:
            time_limit.cancel()

    def on_failure(self, report: Callable[[InstarError], None]) -> None:
        """Calls `report` from another thread if the services fail or end."""

        def watch() -> None:
            try:
                self._read_line()
            except InstarError as error:
                report(error)

        Thread(target=watch, name="host", daemon=True).start()

    def stop(self) -> None:
        """Ends the services, and waits until they have gone."""
        assert self._launcher.stdin
        self._launcher.stdin.close()
        try:
            self._launcher.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._launcher.kill()

    def _read_line(self) -> dict[str, Any]:
        assert self._launcher.stdout
        line = self._launcher.stdout.readline()
        if not line:
            raise InstarError("the services have ended")
        message = json.loads(line)
        if "error" in message:
            raise InstarError(message["error"])
        return message

"""The launcher's end of `instar.launch`: runs all services but the trainer, which is the calling script.

The script reads lines of JSON from our stdout: first the arguments of `instar.connect`, and then any error.
It ends the run by closing our stdin.
"""

import json
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from instar_protocol.access import BusAddress
from instar_protocol.errors import InstarError
from instar_services.config import Config, load_config, run_arguments
from instar_services.launch.launcher import launch, stop_on_signals
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Service


def host_services(config_path: Path, overrides: Sequence[str]) -> None:
    """Returns once the script has closed our stdin, or has been sent an error."""
    pipe = sys.stdout
    sys.stdout = sys.stderr  # nothing else may get into the pipe
    try:
        config = load_config(config_path, overrides)
        if config.train.ranks > 1:
            raise InstarError("instar.launch() has one rank; for more, name the loop in train.loop")
        stop_on_signals()
        launch(config, "train", Machine(), outside=_Script(config, pipe))
    except (InstarError, OSError) as error:
        _send(pipe, {"error": str(error)})


class _Script:
    """The calling script, as the supervisor's `OutsideTrainer`."""

    def __init__(self, config: Config, pipe: TextIO) -> None:
        self._config = config
        self._pipe = pipe
        self._stdin_reader = threading.Thread(target=sys.stdin.read, daemon=True)
        self._stdin_reader.start()

    def start(self, address: BusAddress, service: Service) -> None:
        _send(self._pipe, run_arguments(self._config, address) | {"threads": _threads(service)})

    def has_ended(self) -> bool:
        return not self._stdin_reader.is_alive()


def _threads(trainer: Service) -> int:
    """Returns how many threads the script should compute with, or 0 if the user has chosen."""
    if "OMP_NUM_THREADS" in os.environ:
        return 0
    if trainer.contends:
        # It is too late to keep the script's threads from spinning, so they leave half the cores to the engines.
        return max(1, trainer.threads // 2)
    return trainer.threads


def _send(pipe: TextIO, line: dict[str, Any]) -> None:
    print(json.dumps(line), file=pipe, flush=True)

"""Starts the bus and the services, watches them, and ends them."""

import asyncio
import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from instar.run import records
from instar_protocol.bus import BusAddress
from instar_protocol.errors import InstarError
from instar_services import logs
from instar_services.config import Config, dump_config
from instar_services.launch import preflight, status
from instar_services.launch.display import Display, Follower
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import Service, plan_services, usable_cores, visible_gpus
from instar_services.launch.processes import Children

_AGENT_IMPORT_SECONDS = 600.0
_GRACE_SECONDS = 3.0
_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
}


def launch(config: Config) -> None:
    """Returns only if the run finished."""
    folder, display = Path(config.run.dir), Display(config.train.steps)
    preflight.check_files(config)
    preflight.check_model(config.model.name)
    server = None if config.bus.url else find_server(config.bus.server, display.say)
    gpus = [] if config.model.device == "cpu" else visible_gpus()
    services = plan_services(config, usable_cores(), gpus)

    with _claim(folder), Children(folder / "logs") as children:
        (folder / "config.toml").write_text(dump_config(config), encoding="utf-8")
        if server:
            address = start_server(server, folder / "bus", config.run.name, children)
        else:
            address = BusAddress(config.bus.url or "", config.run.name, os.environ.get("INSTAR_BUS_TOKEN"))
        display.say(f"Training {config.model.name} in {folder}")
        with status.advertise(folder, address, children.running["bus"].pid if server else None), display:
            try:
                _Supervisor(folder, address, children, display).run(services)
            finally:
                children.stop([name for name in children.running if name != "bus"], _GRACE_SECONDS)
                children.stop(children.running, _GRACE_SECONDS)
    display.say(f"Finished. The model is in {folder / 'final'}")


class _Supervisor:
    def __init__(self, folder: Path, address: BusAddress, children: Children, display: Display) -> None:
        self._folder = folder
        self._address = address
        self._children = children
        self._display = display
        self._metrics = Follower(folder / records.METRICS)
        self._logs: dict[str, Follower] = {}

    def run(self, services: list[Service]) -> None:
        # The pool imports the agent before its first heartbeat, so a broken file fails before models load.
        pool, *others = services
        self._start(pool)
        deadline = time.monotonic() + _AGENT_IMPORT_SECONDS
        while pool.id not in [beat.id for beat in asyncio.run(status.listen(self._address, 0.6))]:
            self._look()
            if time.monotonic() > deadline:
                raise InstarError(f"importing the agent file took over {_AGENT_IMPORT_SECONDS:g} seconds")
        for service in others:
            self._start(service)
        while not self._look():
            time.sleep(0.2)

    def _start(self, service: Service) -> None:
        command = [sys.executable, "-P", "-m", "instar_services", "serve", service.role]
        command += [str(self._folder / "config.toml"), "--id", service.id]
        bus = {"INSTAR_BUS_URL": self._address.url, "INSTAR_BUS_TOKEN": self._address.token or ""}
        self._children.start(service.id, command, _QUIET_LIBRARIES | service.environment | bus)
        self._logs[service.id] = Follower(self._children.log(service.id))

    def _look(self) -> bool:
        """Shows what is new. Returns whether the trainer has finished, and raises if a service has died."""
        codes = {name: process.poll() for name, process in self._children.running.items()}
        for line in self._metrics.read():
            self._display.show_metrics(line)
        for name, log in self._logs.items():
            for warning in logs.warnings(log.read()):
                self._display.say(f"warning from {name}: {warning}", "yellow")
        if codes.get("trainer") == 0:
            return True
        for name, code in codes.items():
            if code is not None:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "stopped"
                path = self._children.log(name)
                raise InstarError(f"{name} {how}{logs.cause(path) if code > 0 else ''}\nIts log is {path}")
        return False


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Takes the folder for this run, unless that would overwrite another's work."""
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "run.lock").exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "run.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InstarError(f"a run is live in {folder}") from None
        if steps := records.trained_steps(folder):
            raise InstarError(
                f"{folder} already holds {steps} steps of a run; choose another run.dir, or remove it"
            )
        for leftover in (
            records.METRICS,
            records.TRAJECTORIES,
        ):  # of a start that never reached its first step
            (folder / leftover).unlink(missing_ok=True)
        yield

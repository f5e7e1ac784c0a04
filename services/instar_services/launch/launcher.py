"""Starts the bus and the services, watches them, and ends them."""

import asyncio
import contextlib
import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from instar.run import records
from instar_protocol.bus import BusAddress
from instar_protocol.errors import InstarError
from instar_services import logs
from instar_services.backends import engine_backend
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.launch import preflight, status
from instar_services.launch.display import Display, Follower
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import Service, plan_services, usable_cores, visible_gpus, vllm_memory_share
from instar_services.launch.processes import Children

_AGENT_IMPORT_SECONDS = 600.0
_GRACE_SECONDS = 3.0
_RENDEZVOUS = "ranks.store"
_QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Outside:
    """A trainer that is not ours to start."""

    ready: Callable[[BusAddress, Service], None]
    ended: threading.Event


def launch(config: Config, job: str = "train", outside: Outside | None = None) -> None:
    """Returns only if the trainer finished its job: "train", "check" or "eval"."""
    folder, display = Path(config.run.dir), Display(config.train.steps, plain=outside is not None)
    gpus = [] if config.model.device == "cpu" else visible_gpus()
    preflight.check_files(config)
    preflight.check_trainer(config, gpus)
    services = plan_services(config, usable_cores(), gpus, job)
    models = {"model.name": config} | ({"frozen.model": config.for_frozen()} if config.frozen.model else {})
    for key, served in reversed(models.items()):
        preflight.check_model(served.model.name, key)
        backend = engine_backend(served, on_gpu=bool(gpus))
        if backend == "vllm" and (share := vllm_memory_share(config, gpus, job)):
            served.engine.vllm.setdefault("gpu_memory_utilization", share)
    server = None if config.bus.url else find_server(config.bus.server, display.say)

    with _claim(config), Children(folder / "logs") as children:
        (folder / "config.toml").write_text(dump_config(config), encoding="utf-8")
        if server:
            address = start_server(server, folder / "bus", config.run.name, children)
        else:
            address = BusAddress(config.bus.url or "", config.run.name, os.environ.get("INSTAR_BUS_TOKEN"))
        verb = {"train": "Training", "check": "Checking", "eval": "Evaluating"}[job]
        display.say(f"{verb} {config.model.name} with the {backend} engine in {folder}")
        with status.advertise(folder, address, children.running["bus"].pid if server else None), display:
            try:
                _Supervisor(folder, address, children, display).run(services, outside)
            finally:
                children.stop([name for name in children.running if name != "bus"], _GRACE_SECONDS)
                children.stop(children.running, _GRACE_SECONDS)


class _Supervisor:
    def __init__(self, folder: Path, address: BusAddress, children: Children, display: Display) -> None:
        self._folder = folder
        self._address = address
        self._children = children
        self._display = display
        self._metrics = Follower(folder / records.METRICS)
        self._logs: dict[str, Follower] = {}

    def run(self, services: list[Service], outside: Outside | None) -> None:
        for service in services:
            if outside and service.role == "trainer":
                outside.ready(self._address, service)
                continue
            self._start(service)
            if service.role == "agent-pool":
                self._wait_for_agent(service)
        while not (self._look() or (outside and outside.ended.is_set())):
            time.sleep(0.2)

    def _wait_for_agent(self, pool: Service) -> None:
        """A pool imports the agent before its first heartbeat, so a broken file fails before models load."""
        deadline = time.monotonic() + _AGENT_IMPORT_SECONDS
        while pool.id not in [beat.id for beat in asyncio.run(status.listen(self._address, 0.6))]:
            self._look()
            if time.monotonic() > deadline:
                raise InstarError(f"importing the agent file took over {_AGENT_IMPORT_SECONDS:g} seconds")

    def _start(self, service: Service) -> None:
        command = [sys.executable, "-P", "-m", "instar_services", "serve", service.role]
        command += [str(self._folder / "config.toml"), "--id", service.id, "--job", service.job]
        bus = {"INSTAR_BUS_URL": self._address.url, "INSTAR_BUS_TOKEN": self._address.token or ""}
        meeting = {"INSTAR_RENDEZVOUS": f"file://{self._folder / _RENDEZVOUS}"}  # a store would listen publicly
        self._logs[service.id] = Follower(self._children.log(service.id))
        self._children.start(service.id, command, _QUIET_LIBRARIES | service.environment | bus | meeting)

    def _look(self) -> bool:
        """Shows what is new. Returns whether the trainer has finished, and raises if a service has died."""
        codes = {name: process.poll() for name, process in self._children.running.items()}
        for line in self._metrics.read():
            self._display.show_metrics(line)
        for name, log in self._logs.items():
            for warning in logs.warnings(log.read()):
                self._display.say(f"warning from {name}: {warning}", "yellow")
        trainers = [name for name in codes if name.startswith("trainer")]
        if trainers and all(codes[name] == 0 for name in trainers):
            return True
        if any(code or (code == 0 and name not in trainers) for name, code in codes.items()):
            raise InstarError(self._first_death())
        return False

    def _first_death(self) -> str:
        time.sleep(0.5)  # one death brings on others, and the first to be seen need not be the cause
        codes = {name: process.poll() for name, process in self._children.running.items()}
        ended, log = {name: code for name, code in codes.items() if code is not None}, self._children.log
        name = min(ended, key=lambda n: (ended[n] >= 0, not logs.has_error(log(n)), ended[n] == 0))
        how = f"was killed by {signal.Signals(-ended[name]).name}" if ended[name] < 0 else "stopped"
        return f"{name} {how}{logs.cause(log(name)) if ended[name] > 0 else ''}\nIts log is {log(name)}"


@contextlib.contextmanager
def _claim(config: Config) -> Iterator[None]:
    """Takes the folder for this run, unless that would overwrite another's work."""
    folder = Path(config.run.dir)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "run.lock").exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "run.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InstarError(f"a run is live in {folder}") from None
        if records.checkpoints(folder):
            check_resume(config, load_config(folder / "config.toml"))
        elif (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")
        (folder / _RENDEZVOUS).unlink(missing_ok=True)
        yield

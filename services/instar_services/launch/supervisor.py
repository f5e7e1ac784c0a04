"""Keeps a run's processes alive: restarts those that die or hang, scales them, and gives up on a crash loop."""

import asyncio
import json
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from instar.run import records
from instar_protocol.access import BusAddress
from instar_protocol.actor import DRAIN_SECONDS
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_services import logs
from instar_services.launch import status
from instar_services.launch.display import Display, Follower
from instar_services.launch.plan import Service
from instar_services.launch.processes import Children

MAX_RESTARTS = 5  # in a row that bring the run no further
_START_SECONDS = 900.0
_TICK = 0.2
_RENDEZVOUS = "ranks.store"
_QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Outside:
    """A trainer that is not ours to start."""

    ready: Callable[[BusAddress, Service], None]
    ended: threading.Event


@dataclass
class _Life:
    """Of one process, and of those that it replaced."""

    deaths: int = 0
    restart_at: float | None = None
    leave_by: float | None = None
    silence: float | None = None  # counted in our own ticks, from its first heartbeat on
    up_at_step: int | None = None
    first_beat_by: float = field(default_factory=lambda: time.monotonic() + _START_SECONDS)


@dataclass
class Supervisor:
    folder: Path
    address: BusAddress
    children: Children
    display: Display
    plan: Callable[[dict[str, int]], list[Service]]  # for these changes to the replicas
    hang_seconds: float
    restarts: bool
    outside: Outside | None

    def __post_init__(self) -> None:
        self._lives = {name: _Life() for name in self.children.running}
        self._metrics = Follower(self.folder / records.METRICS)
        self._logs: dict[str, Follower] = {}
        self._furthest_step = 0
        self._deafness: float | None = None  # since any heartbeat at all

    async def run(self) -> None:
        """Returns once the trainer has finished."""
        bus = Bus(self.address)
        try:
            await bus.connect()
            await bus.subscribe(bus.subjects.heartbeats("*"), self._hear)
            (self.folder / _RENDEZVOUS).unlink(missing_ok=True)
            for service in self.plan({}):
                self._start(service)
                # A pool tries the agent file before its first heartbeat, so a broken one fails before models load.
                while service.id == "agent-pool-0" and self._lives[service.id].silence is None:
                    await self._tick(bus)
            while not await self._tick(bus):
                self._scale()
        finally:
            await bus.close()

    def _start(self, service: Service) -> None:
        if self.outside and service.role == "trainer":
            self.outside.ready(self.address, service)
            return
        command = [sys.executable, "-P", "-m", "instar_services", "serve", service.role]
        command += [str(self.folder / "config.toml"), "--id", service.id, "--job", service.job]
        bus = {"INSTAR_BUS_URL": self.address.url, **self.address.credentials.environment()}
        meeting = {"INSTAR_RENDEZVOUS": f"file://{self.folder / _RENDEZVOUS}"}  # a store would listen publicly
        self._lives[service.id], self._logs[service.id] = _Life(), Follower(self.children.log(service.id))
        self.children.start(service.id, command, _QUIET_LIBRARIES | service.environment | bus | meeting)

    async def _hear(self, beat: Message, _: str) -> None:
        if isinstance(beat, Heartbeat) and beat.id in self._lives and beat.pid == self.children.running[beat.id].pid:
            life = self._lives[beat.id]
            # A loop may work on for long after it has closed its run.
            life.silence = None if (beat.role, beat.state) == ("trainer", "draining") else 0
            self._deafness = 0.0
            if life.up_at_step is None and beat.state == "up":
                life.up_at_step = self._furthest_step

    async def _tick(self, bus: Bus) -> bool:
        await asyncio.sleep(_TICK)
        codes = {name: process.poll() for name, process in self.children.running.items()}
        self._show_news()
        trainers = [name for name in codes if name.startswith("trainer")]
        if (trainers and all(codes[name] == 0 for name in trainers)) or (self.outside and self.outside.ended.is_set()):
            return True
        hearing = self._watch_bus() and bus.connected
        for name, life in list(self._lives.items()):
            process = self.children.running[name]
            if life.leave_by:
                if process.poll() is not None:
                    del self._lives[name], self.children.running[name]
                elif time.monotonic() > life.leave_by:
                    process.kill()
            elif life.restart_at:
                if time.monotonic() > life.restart_at:
                    self._lives[name] = _Life(life.deaths, up_at_step=self._furthest_step if name == "bus" else None)
                    self.children.restart(name)
            elif codes[name] and name in trainers:
                await asyncio.sleep(0.5)  # one rank's death brings on others', and may not be the first to be seen
                self._on_death(trainers)
                break
            elif codes[name] is not None and name not in trainers:
                self._on_death([name])
            elif life.silence is not None and (hearing or life.silence < 3):
                life.silence += _TICK
                if life.silence > self.hang_seconds:
                    self.display.say(f"{name} has hung for {self.hang_seconds:g} seconds", "yellow")
                    process.kill()
            elif life.silence is None and name not in ("bus", *trainers) and time.monotonic() > life.first_beat_by:
                process.kill()
        return False

    def _watch_bus(self) -> bool:
        """Returns whether anyone is heard. If nobody is, it is the bus that is away."""
        beating = sum(life.silence is not None for life in self._lives.values())
        if self._deafness is not None and beating > 1:
            self._deafness += _TICK
            if self._deafness > self.hang_seconds and "bus" in self.children.running:
                self._deafness = None
                self.children.running["bus"].kill()
        return self._deafness is not None and self._deafness < 3

    def _on_death(self, names: list[str]) -> None:
        """Several names are a trainer's ranks, which live and die together."""
        ended = {name: code for name in names if (code := self.children.running[name].poll()) is not None}
        name = min(ended, key=lambda n: (ended[n] >= 0, not logs.has_error(self.children.log(n)), ended[n] == 0))
        code, log, life = ended[name], self.children.log(name), self._lives[names[0]]
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "stopped"
        deaths = 1 if life.up_at_step is not None and self._furthest_step > life.up_at_step else life.deaths + 1
        full = shutil.disk_usage(self.folder).free < 2**20
        # An error that it could put into words would only come again, as would a bug before the first step.
        hopeless = code == 1 and (logs.has_error(log) or (name.startswith("trainer") and not self._furthest_step))
        if full or hopeless or not self.restarts or deaths > MAX_RESTARTS:
            times = f" {deaths} times in a row" if deaths > MAX_RESTARTS else ""
            disk = f"\nThe disk of {self.folder} is full." if full else ""
            problem = f"{name} {how}{times}{logs.cause(log) if code > 0 else ''}{disk}\nIts log is {log}"
            if full or name.startswith("trainer") or not self.restarts or not self._has_sibling(name):
                raise InstarError(problem)
            self.display.say(f"{problem}\nThe run goes on without it.", "yellow")
            del self._lives[name], self.children.running[name]
            return
        pause = 0.25 * 2 ** (deaths - 1)
        self.display.say(f"{name} {how}, and starts again in {pause:g} s. Its log is {log}", "yellow")
        self.children.stop(names, grace=0)
        if name.startswith("trainer"):
            (self.folder / _RENDEZVOUS).unlink(missing_ok=True)
        for each in names:
            self._lives[each] = _Life(deaths, restart_at=time.monotonic() + pause)

    def _has_sibling(self, name: str) -> bool:
        kind = name.rpartition("-")[0]
        others = [life for other, life in self._lives.items() if other != name and other.rpartition("-")[0] == kind]
        return bool(kind) and any(life.up_at_step is not None and not life.leave_by for life in others)

    def _scale(self) -> None:
        if any(life.leave_by for life in self._lives.values()):  # a new one could take a leaver's id or GPU
            return
        with status.scale_request(self.folder) as counts:
            if counts is None:
                return
            wanted = {service.id: service for service in self.plan(counts) if service.role != "trainer"}
            for name in self._lives.keys() - wanted.keys():
                if name != "bus" and not name.startswith("trainer"):
                    self._lives[name].leave_by = time.monotonic() + DRAIN_SECONDS + 5
                    self.children.running[name].terminate()
            for name in wanted.keys() - self._lives.keys():
                self._start(wanted[name])

    def _show_news(self) -> None:
        for text in self._metrics.read():
            try:
                line = json.loads(text)
                self._furthest_step = max(self._furthest_step, line["step"])
            except (ValueError, TypeError):  # read across the cut that a resuming trainer makes
                continue
            self.display.show_metrics(line)
        for name, log in self._logs.items():
            for warning in logs.warnings(log.read()):
                self.display.say(f"warning from {name}: {warning}", "yellow")

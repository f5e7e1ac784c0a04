"""Keeps a run's processes alive: restarts those that die or hang, scales them, and gives up on a crash loop."""

import asyncio
import json
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from instar.records import run_files
from instar_protocol.access import BusAddress
from instar_protocol.actor import DRAIN_SECONDS
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_services.launch import logs, status
from instar_services.launch.display import Display, Follower
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Service
from instar_services.launch.processes import Children

MAX_RESTARTS = 5  # in a row that bring the run no further
_START_SECONDS = 900.0
_TICK = 0.2
_ANNOUNCE_SECONDS = 3.0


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
    target: Machine
    display: Display
    plan: Callable[[dict[str, int]], list[Service]]  # for these changes to the replicas
    hang_seconds: float
    restarts: bool
    outside: Outside | None

    def __post_init__(self) -> None:
        self._lives = {name: _Life() for name in self.children.running}
        self._metrics = Follower(self.folder / run_files.METRICS)
        self._services: dict[str, Service] = {}
        self._guests: set[str] = set()
        self._logs: dict[str, Follower] = {}
        self._beats: dict[str, Heartbeat] = {}
        self._announce_at = 0.0
        self._furthest_step = 0
        self._deafness: float | None = None  # since any heartbeat at all

    async def run(self) -> None:
        """Returns once the trainer has finished."""
        bus = Bus(self.address)
        try:
            await bus.connect()
            await bus.subscribe(bus.subjects.heartbeats("*"), self._hear)
            self._new_meeting()
            for service in self.plan({}):
                self._start(service)
                # A pool tries the agent file before its first heartbeat, so a broken one fails before models load.
                while service.id == "agent-pool-0" and self._lives[service.id].silence is None:
                    await self._tick(bus)
            while not await self._tick(bus):
                self._scale()
                self._follow_guests()
        finally:
            status.write_targets(self.folder, self.address.run, [])
            await bus.close()

    def _start(self, service: Service, deaths: int = 0) -> None:
        if self.outside and service.role == "trainer":
            self.outside.ready(self.address, service)
            return
        self._logs.setdefault(service.id, Follower(self.children.log(service.id)))
        bus = {"INSTAR_BUS_URL": self.address.url, **self.address.credentials.environment()}
        self.children.running[service.id] = self.target.start(service, bus | {"INSTAR_RENDEZVOUS": self._meeting})
        self._services[service.id], self._lives[service.id] = service, _Life(deaths)

    def _restart(self, name: str, deaths: int) -> None:
        if name == "bus":
            self._lives[name] = _Life(deaths, up_at_step=self._furthest_step)
            self.children.restart(name)
            return
        try:
            self._start(self._services[name], deaths)
        except InstarError as error:
            self._give_up(name, str(error))

    def _new_meeting(self) -> None:
        """Ranks meet in a file, since a store would listen publicly. A new name gets past NFS's caches."""
        for old in self.folder.glob("ranks-*.store"):
            old.unlink(missing_ok=True)
        self._meeting = f"file://{self.folder}/ranks-{secrets.token_hex(4)}.store"

    async def _hear(self, beat: Message, _: str) -> None:
        if not isinstance(beat, Heartbeat):
            return
        self._beats[beat.id] = beat
        if beat.id in self._lives and beat.pid == self.children.running[beat.id].pid:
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
        self._announce_targets()
        trainers = [name for name in codes if name.startswith("trainer")]
        if (trainers and all(codes[name] == 0 for name in trainers)) or (self.outside and self.outside.ended.is_set()):
            return True
        hearing = self._watch_bus() and bus.connected
        for name, life in list(self._lives.items()):
            process = self.children.running[name]
            if life.leave_by:
                if process.poll() is not None:
                    self._forget(name)
                elif time.monotonic() > life.leave_by:
                    process.kill()
            elif life.restart_at:
                if time.monotonic() > life.restart_at:
                    self._restart(name, life.deaths)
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
            if full:
                raise InstarError(problem)
            self._give_up(name, problem)
            return
        pause = 0.25 * 2 ** (deaths - 1)
        self.display.say(f"{name} {how}, and starts again in {pause:g} s. Its log is {log}", "yellow")
        self.children.stop(names, grace=0)
        if name.startswith("trainer"):
            self._new_meeting()
        for each in names:
            self._lives[each] = _Life(deaths, restart_at=time.monotonic() + pause)

    def _give_up(self, name: str, problem: str) -> None:
        """The run ends, unless another replica does the same job."""
        kinds = {other: (service.role, service.job) for other, service in self._services.items()}
        siblings = [self._lives[other] for other in kinds if other != name and kinds[other] == kinds.get(name)]
        covered = any(life.up_at_step is not None and not life.leave_by for life in siblings)
        if name.startswith("trainer") or not self.restarts or not (covered or name in self._guests):
            raise InstarError(problem)
        self.display.say(f"{problem}\nThe run goes on without it.", "yellow")
        self._forget(name)

    def _forget(self, name: str) -> None:
        self.target.free(self._services.pop(name))
        del self._lives[name], self.children.running[name], self._logs[name]

    def _dismiss(self, name: str) -> None:
        self._lives[name].leave_by = time.monotonic() + DRAIN_SECONDS + 5
        self.children.running[name].terminate()

    def _follow_guests(self) -> None:
        present = {service.id: service for service in self.target.guests()}
        for name in sorted(present.keys() - self._guests):
            self.display.say(f"{name} joins")
            self._start(present[name])
        for name in sorted((self._guests - present.keys()) & self._lives.keys()):
            self.display.say(f"{name} leaves")
            self._dismiss(name)
        self._guests = set(present)

    def _scale(self) -> None:
        if any(life.leave_by for life in self._lives.values()):  # a new one could take a leaver's id or GPU
            return
        with status.scale_request(self.folder) as counts:
            if counts is None:
                return
            wanted = {service.id: service for service in self.plan(counts) if service.role != "trainer"}
            for name in self._lives.keys() - wanted.keys() - self._guests:
                if name != "bus" and not name.startswith("trainer"):
                    self._dismiss(name)
            for name in wanted.keys() - self._lives.keys():
                self._start(wanted[name])

    def _announce_targets(self) -> None:
        """Every few seconds, for those that were heard in them: also services that we did not start."""
        if time.monotonic() > self._announce_at:
            if self._beats:
                status.write_targets(self.folder, self.address.run, list(self._beats.values()))
            self._beats, self._announce_at = {}, time.monotonic() + _ANNOUNCE_SECONDS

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

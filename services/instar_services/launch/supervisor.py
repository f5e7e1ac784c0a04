"""Keeps a run's processes alive: restarts any that dies or hangs, scales them, and gives up on a crash loop."""

import asyncio
import secrets
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from instar_protocol.access import BusAddress
from instar_protocol.actor import DRAIN_SECONDS
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_services.launch import exit_codes, logs, restarts, scaling, status
from instar_services.launch.disk import DiskWatch
from instar_services.launch.display import Display
from instar_services.launch.machine import Machine
from instar_services.launch.news import News
from instar_services.launch.plan import Service, is_trainer
from instar_services.launch.problems import Problems
from instar_services.launch.processes import Children

BUS = "bus"  # the name of a private bus's process
_TICK_SECONDS = 0.2
_FIRST_BEAT_SECONDS = 900.0  # from a service's start
_QUIET_SECONDS = 3  # a silence this long is more than the usual gap between heartbeats
_LEAVE_SECONDS = DRAIN_SECONDS + 5
_RANKS_FOLLOW_SECONDS = 0.5  # in which the death of one rank brings on the others'
_ANNOUNCE_SECONDS = 3.0


class OutsideTrainer(Protocol):
    """A trainer that is no child of the launcher's, such as a script that called `instar.launch`."""

    def start(self, address: BusAddress, service: Service) -> None:
        """Tells the trainer that the other services are starting, and what the plan has set aside for it."""

    def has_ended(self) -> bool:
        """Whether the run is over."""


@dataclass
class _Health:
    """What the supervisor knows of one process. Points in time are `time.monotonic()`'s."""

    deaths: int = 0  # of its predecessors, in a row
    restart_at: float | None = None  # set while it is dead
    leave_by: float | None = None  # set once it has been told to leave
    silence: float | None = None  # seconds since its last heartbeat, counted in our own ticks; None before its first
    up_at_step: int | None = None  # the run's furthest step when it came up
    first_beat_by: float = field(default_factory=lambda: time.monotonic() + _FIRST_BEAT_SECONDS)


@dataclass(kw_only=True)
class Supervisor:
    """Starts the layout's services on the target, and looks at each process five times a second."""

    folder: Path
    address: BusAddress
    children: Children
    target: Machine
    display: Display
    layout: scaling.Layout
    fixed_memory: bool  # see `Layout.scale`
    hang_seconds: float  # without a heartbeat, after which a process is killed
    may_restart: bool  # or else any death ends the run
    outside: OutsideTrainer | None

    def __post_init__(self) -> None:
        self._health = {name: _Health() for name in self.children.running}  # so far the private bus, if any
        self._services: dict[str, Service] = {}
        self._guests: set[str] = set()  # engines on nodes that are lent to the run
        self._newcomers: list[Service] = []  # that wait for the id or the GPUs of a service that is leaving
        self._news = News(self.folder, self.display)
        self._problems = Problems(self.display)
        self._disk = DiskWatch(self.folder, self.display)
        self._recent_beats: dict[str, Heartbeat] = {}
        self._announce_at = 0.0
        self._bus_silence: float | None = None  # seconds since any heartbeat of our processes

    async def run(self) -> None:
        """Returns once the trainer has finished. Raises InstarError if the run cannot go on."""
        bus = Bus(self.address)
        try:
            await bus.connect()
            await bus.subscribe(bus.subjects.heartbeats("*"), self._hear)
            self._new_rendezvous()
            for service in self.layout.services:
                self._start(service)
                # A pool tries the agent file before its first heartbeat, so a broken file fails before models load.
                while service.id == "agent-pool-0" and self._health[service.id].silence is None:
                    await self._tick(bus)
            while not await self._tick(bus):
                self._answer_scale_request()
                self._start_waiting_newcomers()
                self._follow_guests()
        finally:
            status.write_targets(self.folder, self.address.run, [])
            await bus.close()

    async def _tick(self, bus: Bus) -> bool:
        """Waits a moment, and attends to each process. Returns whether the trainer has finished."""
        await asyncio.sleep(_TICK_SECONDS)
        self._watch_disk()  # before the news, which may be of a full disk's consequences
        codes = {name: process.poll() for name, process in self.children.running.items()}
        self._news.show()
        self._announce_targets()
        ranks = [name for name in codes if is_trainer(name)]
        if ranks and all(codes[name] == exit_codes.FINISHED for name in ranks):
            return True
        if self.outside and self.outside.has_ended():
            return True

        self._kill_bus_if_hung()
        bus_works = bus.connected and self._bus_silence is not None and self._bus_silence < _QUIET_SECONDS
        for name, health in list(self._health.items()):
            if health.leave_by:
                self._see_off(name, health.leave_by)
            elif health.restart_at:
                if time.monotonic() > health.restart_at:
                    self._restart(name, health.deaths)
            elif name in ranks and codes[name] not in (None, exit_codes.FINISHED):
                await asyncio.sleep(_RANKS_FOLLOW_SECONDS)  # the rank that died first may not be the first seen
                self._on_death(ranks)
                break
            elif name not in ranks and codes[name] is not None:
                self._on_death([name])
            else:
                self._kill_if_hung(name, health, bus_works)
        return False

    def _watch_disk(self) -> None:
        """Once a write has failed, nats-server stores nothing more until it is restarted."""
        was_full = self._disk.is_full
        self._disk.look()
        if was_full and not self._disk.is_full and BUS in self.children.running:
            self.children.stop([BUS], grace=0)
            self._restart(BUS, deaths=0)

    # Starting

    def _start(self, service: Service, deaths: int = 0) -> None:
        if self.outside and service.role == "trainer":
            self.outside.start(self.address, service)
            return
        self._news.follow(service.id, self.children.log(service.id))
        environment = {
            "INSTAR_BUS_URL": self.address.url,
            **self.address.credentials.environment(),
            "INSTAR_RENDEZVOUS": self._rendezvous,
        }
        self.children.running[service.id] = self.target.start(service, environment)
        self._services[service.id] = service
        self._health[service.id] = _Health(deaths)

    def _restart(self, name: str, deaths: int) -> None:
        if name == BUS:  # it sends no heartbeat, so it counts as up at once
            self._health[name] = _Health(deaths, up_at_step=self._news.furthest_step)
            self.children.restart(name)
            return
        try:
            self._start(self._services[name], deaths)
        except InstarError as error:
            self._give_up(name, str(error))

    def _new_rendezvous(self) -> None:
        """A trainer's ranks meet in a file, since a TCP store would listen publicly. A new name evades NFS's caches."""
        for old in self.folder.glob("ranks-*.store"):
            old.unlink(missing_ok=True)
        self._rendezvous = f"file://{self.folder}/ranks-{secrets.token_hex(4)}.store"

    # Heartbeats and hangs

    async def _hear(self, beat: Message, _: str) -> None:
        if not isinstance(beat, Heartbeat):
            return
        self._recent_beats[beat.id] = beat
        self._problems.hear(beat)
        is_ours = beat.id in self._health and beat.pid == self.children.running[beat.id].pid
        if not is_ours:
            return
        self._bus_silence = 0.0
        health = self._health[beat.id]
        # A user's loop may work on for long after it has closed its run.
        has_closed_run = beat.role == "trainer" and beat.state == "draining"
        health.silence = None if has_closed_run else 0
        if health.up_at_step is None and beat.state == "up":
            health.up_at_step = self._news.furthest_step

    def _announce_targets(self) -> None:
        """Every few seconds, lists the services that were heard in that time, also any that we did not start."""
        if time.monotonic() <= self._announce_at:
            return
        if self._recent_beats:
            status.write_targets(self.folder, self.address.run, list(self._recent_beats.values()))
        self._recent_beats = {}
        self._announce_at = time.monotonic() + _ANNOUNCE_SECONDS

    def _kill_bus_if_hung(self) -> None:
        """If several services fall silent and no other is heard, the fault is the bus's."""
        expected = sum(health.silence is not None for health in self._health.values())
        if self._bus_silence is None or expected <= 1:
            return
        self._bus_silence += _TICK_SECONDS
        if self._bus_silence > self.hang_seconds and BUS in self.children.running:
            self._bus_silence = None
            self.children.running[BUS].kill()

    def _kill_if_hung(self, name: str, health: _Health, bus_works: bool) -> None:
        process = self.children.running[name]
        if health.silence is None:
            # The bus never beats, nor does a rank above 0, and a user's loop may take any time to connect.
            must_beat = name != BUS and not is_trainer(name)
            if must_beat and time.monotonic() > health.first_beat_by:
                process.kill()
        elif bus_works or health.silence < _QUIET_SECONDS:  # a longer silence counts only while others are heard
            health.silence += _TICK_SECONDS
            if health.silence > self.hang_seconds:
                self.display.say(f"{name} has hung for {self.hang_seconds:g} seconds", "yellow")
                process.kill()

    # Deaths

    def _on_death(self, names: list[str]) -> None:
        """Schedules a restart, or gives up. Several names are a trainer's ranks, which live and die together."""
        codes = {name: code for name in names if (code := self.children.running[name].poll()) is not None}
        name = restarts.likeliest_cause(codes)
        code = codes[name]
        deaths = self._deaths_in_a_row(self._health[names[0]])

        self._disk.require_room(self._describe_death(name, code, deaths))
        is_hopeless = restarts.would_fail_again(code, is_trainer(name), has_made_a_step=self._news.furthest_step > 0)
        if is_hopeless or not self.may_restart or deaths > restarts.MAX_RESTARTS:
            self._give_up(name, self._describe_death(name, code, deaths))
            return

        pause = restarts.pause_seconds(deaths)
        log = self.children.log(name)
        self.display.say(f"{name} {_how_it_ended(code)}, and starts again in {pause:g} s. Its log is {log}", "yellow")
        self.children.stop(names, grace=0)
        if is_trainer(name):
            self._new_rendezvous()
        for each in names:
            self._health[each] = _Health(deaths, restart_at=time.monotonic() + pause)

    def _deaths_in_a_row(self, health: _Health) -> int:
        """The count starts anew if the run made a step while the process was up."""
        was_useful = health.up_at_step is not None and self._news.furthest_step > health.up_at_step
        return 1 if was_useful else health.deaths + 1

    def _describe_death(self, name: str, code: int, deaths: int) -> str:
        log = self.children.log(name)
        text = f"{name} {_how_it_ended(code)}"
        if deaths > restarts.MAX_RESTARTS:
            text += f" {deaths} times in a row"
        if code > 0:
            text += logs.cause(log)
        return f"{text}\nIts log is {log}"

    def _give_up(self, name: str, problem: str) -> None:
        """Ends the run with the problem, unless the run can do without this process."""
        is_dispensable = not is_trainer(name) and (name in self._guests or self._has_working_replica(name))
        if not (self.may_restart and is_dispensable):
            raise InstarError(problem)
        self.display.say(f"{problem}\nThe run goes on without it.", "yellow")
        self._forget(name)

    def _has_working_replica(self, name: str) -> bool:
        """Whether another service with the same role and job is up, and stays."""
        if name == BUS:
            return False
        service = self._services[name]
        for other in self._services.values():
            is_replica = other.id != name and other.role == service.role and other.job == service.job
            health = self._health[other.id]
            if is_replica and health.up_at_step is not None and not health.leave_by:
                return True
        return False

    def _forget(self, name: str) -> None:
        self.target.free(self._services.pop(name))
        self._news.unfollow(name)
        del self._health[name]
        del self.children.running[name]

    # Scaling

    def _answer_scale_request(self) -> None:
        counts = scaling.read_request(self.folder)
        if counts is None:
            return
        before = self.layout.services
        try:
            self.layout.scale(counts, self.fixed_memory)
            self._follow_layout()
        except InstarError as error:
            scaling.answer_request(self.folder, str(error))
            return
        notes = scaling.warn_of_emptied_roles(before, self.layout.services)
        for service in self._newcomers:
            notes.append(
                f"{service.id} starts within {_LEAVE_SECONDS:g} seconds, once the replica in its place has left"
            )
        for note in notes:
            self.display.say(note, "yellow")
        scaling.answer_request(self.folder, None, notes)

    def _follow_layout(self) -> None:
        wanted = {service.id: service for service in self.layout.services if service.role != "trainer"}
        staying = {name for name, health in self._health.items() if not health.leave_by}
        for name in staying - wanted.keys() - self._guests:
            if name != BUS and not is_trainer(name):
                self._dismiss(name)
        self._newcomers = []
        for name in sorted(wanted.keys() - staying):
            if self._is_place_taken(wanted[name]):
                self._newcomers.append(wanted[name])
            else:
                self._start(wanted[name])

    def _is_place_taken(self, service: Service) -> bool:
        """Any leaver's GPUs count, since Ray chooses a service's GPUs itself."""
        leavers = [self._services[name] for name, health in self._health.items() if health.leave_by]
        return any(leaver.id == service.id or (leaver.gpus and service.gpus) for leaver in leavers)

    def _start_waiting_newcomers(self) -> None:
        for service in [service for service in self._newcomers if not self._is_place_taken(service)]:
            self._newcomers.remove(service)
            try:
                self._start(service)
            except InstarError as error:
                self.display.say(f"warning: {service.id} cannot start: {error}", "yellow")

    def _follow_guests(self) -> None:
        present = {service.id: service for service in self.target.guests()}
        for name in sorted(present.keys() - self._guests):
            self.display.say(f"{name} joins")
            self._start(present[name])
        for name in sorted(self._guests - present.keys()):
            if name in self._health:  # or we have given up on it
                self.display.say(f"{name} leaves")
                self._dismiss(name)
        self._guests = set(present)

    def _dismiss(self, name: str) -> None:
        """Tells a service to finish its work and end."""
        self._health[name].leave_by = time.monotonic() + _LEAVE_SECONDS
        self.children.running[name].terminate()

    def _see_off(self, name: str, leave_by: float) -> None:
        process = self.children.running[name]
        if process.poll() is not None:
            self._forget(name)
        elif time.monotonic() > leave_by:
            process.kill()


def _how_it_ended(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else "stopped"

"""How other commands find a live run from its folder, and who is in it."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from instar.records.run_files import replace_file
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_protocol.roster import HEARTBEAT_SECONDS

SCALABLE = {"engine": "engine", "frozen": "frozen", "agent-pool": "agent", "router": "router"}  # to their sections
_BUS_FILE, _SCALE_FILE, _TARGETS_FILE = "bus.json", "scale.json", "targets.json"
_SCALE_SECONDS = 60.0


@contextlib.contextmanager
def advertise(folder: Path, address: BusAddress, private: bool) -> Iterator[None]:
    """Only a private bus's token is written down, and only its owner can read it."""
    own = {"token": address.credentials.token, "host": socket.gethostname()} if private else {}
    (folder / _SCALE_FILE).unlink(missing_ok=True)
    replace_file(folder / _BUS_FILE, json.dumps({"url": address.url, "run": address.run, **own}), mode=0o600)
    try:
        yield
    finally:
        (folder / _BUS_FILE).unlink(missing_ok=True)


def find_bus(folder: Path, credentials: Credentials) -> tuple[BusAddress, dict[str, Any]]:
    try:
        entry = json.loads((folder / _BUS_FILE).read_text())
    except (FileNotFoundError, NotADirectoryError):
        raise InstarError(f"no run is live in {folder}") from None
    return BusAddress(
        entry["url"], entry["run"], Credentials(entry["token"]) if "token" in entry else credentials
    ), entry


def write_targets(folder: Path, run: str, beats: list[Heartbeat]) -> None:
    """For Prometheus's file-based discovery."""
    targets = [
        {"targets": [urlsplit(beat.metrics_url).netloc], "labels": {"run": run, "role": beat.role, "instance": beat.id}}
        for beat in sorted(beats, key=lambda beat: beat.id)
    ]
    with contextlib.suppress(OSError):  # a full disk is for the trainer to report
        replace_file(folder / _TARGETS_FILE, json.dumps(targets))


def scale(folder: Path, counts: dict[str, int]) -> None:
    """Leaves a request in the run's folder, and waits for the launcher's answer in its place."""
    find_bus(folder, Credentials())
    path, deadline = folder / _SCALE_FILE, time.monotonic() + _SCALE_SECONDS
    replace_file(path, json.dumps({"counts": counts}))
    try:
        while "error" not in (answer := json.loads(path.read_text())):
            if time.monotonic() > deadline:
                raise InstarError(f"the launcher of {folder} did not answer in {_SCALE_SECONDS:g} seconds")
            time.sleep(0.1)
    finally:
        path.unlink(missing_ok=True)
    if answer["error"]:
        raise InstarError(answer["error"])


@contextlib.contextmanager
def scale_request(folder: Path) -> Iterator[dict[str, int] | None]:
    """The launcher's end. An error in the block is the answer."""
    try:
        counts, problem = json.loads((folder / _SCALE_FILE).read_text()).get("counts"), None
    except OSError:
        counts = problem = None
    try:
        yield counts
    except InstarError as error:
        problem = str(error)
    if counts is not None:
        replace_file(folder / _SCALE_FILE, json.dumps({"error": problem}))


async def listen(address: BusAddress, seconds: float = 2.2 * HEARTBEAT_SECONDS) -> list[Heartbeat]:
    beats: dict[str, Heartbeat] = {}

    async def hear(message: Message, _: str) -> None:
        if isinstance(message, Heartbeat):
            beats[message.id] = message

    bus = Bus(address)
    try:
        await bus.connect(timeout=3)
        await bus.subscribe(bus.subjects.heartbeats("*"), hear)
        await asyncio.sleep(seconds)
    finally:
        await bus.close()
    return [beat for _, beat in sorted(beats.items())]


def services(folder: Path) -> list[dict[str, Any]]:
    address, entry = find_bus(folder, Credentials.from_environment())
    try:
        beats = asyncio.run(listen(address))
    except InstarError as error:
        raise InstarError(f"no run is live in {folder}: {error}") from None
    pid = int((folder / "bus" / "pid").read_text()) if "token" in entry else None
    bus = {"role": "bus", "id": "bus", "host": entry.get("host", address.url), "pid": pid}
    keys = ("role", "id", "host", "pid", "metrics_url", "state")
    return [{**bus, "metrics_url": None, "state": "up"}, *({key: getattr(b, key) for key in keys} for b in beats)]

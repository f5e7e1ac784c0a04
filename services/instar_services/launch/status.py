"""How other commands find a live run from its folder, and which services are in it."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from instar.records.run_files import replace_file
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_protocol.roster import HEARTBEAT_SECONDS

_BUS_FILE = "bus.json"
_TARGETS_FILE = "targets.json"
_LISTEN_SECONDS = 2.2 * HEARTBEAT_SECONDS  # so that one late heartbeat hides no service
_CONNECT_SECONDS = 3
_COLUMNS = ("role", "id", "host", "pid", "metrics_url", "state", "problem")


class LiveBus(NamedTuple):
    """The bus of a live run."""

    address: BusAddress
    private_host: str | None  # the machine on which the launcher started it; None for a bus of the user's


@contextlib.contextmanager
def advertise(folder: Path, address: BusAddress, private: bool) -> Iterator[None]:
    """Keeps the bus's address in the run's folder, readable by its owner alone. Only a private bus's token is added."""
    entry: dict[str, Any] = {"url": address.url, "run": address.run}
    if private:
        entry["token"] = address.credentials.token
        entry["host"] = socket.gethostname()
    replace_file(folder / _BUS_FILE, json.dumps(entry), mode=0o600)
    try:
        yield
    finally:
        (folder / _BUS_FILE).unlink(missing_ok=True)


def find_bus(folder: Path, credentials: Credentials) -> LiveBus:
    """Reads what `advertise` wrote, or raises InstarError. `credentials` are for a bus of the user's."""
    try:
        entry = json.loads((folder / _BUS_FILE).read_text())
    except (FileNotFoundError, NotADirectoryError):
        raise InstarError(f"no run is live in {folder}") from None
    if "token" in entry:
        credentials = Credentials(entry["token"])
    return LiveBus(BusAddress(entry["url"], entry["run"], credentials), entry.get("host"))


def write_targets(folder: Path, run: str, beats: list[Heartbeat]) -> None:
    """Lists the services' metrics endpoints for Prometheus's file-based discovery."""
    targets = []
    for beat in sorted(beats, key=lambda beat: beat.id):
        labels = {"run": run, "role": beat.role, "instance": beat.id}
        targets.append({"targets": [urlsplit(beat.metrics_url).netloc], "labels": labels})
    with contextlib.suppress(OSError):  # a full disk is for the trainer to report
        replace_file(folder / _TARGETS_FILE, json.dumps(targets))


async def listen(address: BusAddress, seconds: float = _LISTEN_SECONDS) -> list[Heartbeat]:
    """Returns the latest heartbeat of each service that is heard in so many seconds, sorted by id."""
    beats: dict[str, Heartbeat] = {}

    async def hear(message: Message, _: str) -> None:
        if isinstance(message, Heartbeat):
            beats[message.id] = message

    bus = Bus(address)
    try:
        await bus.connect(timeout=_CONNECT_SECONDS)
        await bus.subscribe(bus.subjects.heartbeats("*"), hear)
        await asyncio.sleep(seconds)
    finally:
        await bus.close()
    return [beats[service_id] for service_id in sorted(beats)]


def services(folder: Path) -> list[dict[str, Any]]:
    """Returns the rows of `instar status`: the bus, and then each service."""
    bus = find_bus(folder, Credentials.from_environment())
    try:
        beats = asyncio.run(listen(bus.address))
    except InstarError as error:
        raise InstarError(f"no run is live in {folder}: {error}") from None
    rows = [_bus_row(folder, bus)]
    for beat in beats:
        rows.append({column: getattr(beat, column) for column in _COLUMNS})
    for row in rows:
        if row["problem"] and row["state"] == "up":
            row["state"] = "unhealthy"
    return rows


def _bus_row(folder: Path, bus: LiveBus) -> dict[str, Any]:
    row = dict.fromkeys(_COLUMNS) | {"role": "bus", "id": "bus", "host": bus.address.url, "state": "up", "problem": ""}
    if bus.private_host is None:
        return row
    return row | {"host": bus.private_host, "pid": int((folder / "bus" / "pid").read_text())}

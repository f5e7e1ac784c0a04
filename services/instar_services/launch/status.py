"""How other commands find a live run from its folder, and who is in it."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instar_protocol.bus import Bus, BusAddress
from instar_protocol.errors import InstarError
from instar_protocol.messages import Heartbeat, Message
from instar_protocol.roster import HEARTBEAT_SECONDS

_BUS_FILE = "bus.json"


@contextlib.contextmanager
def advertise(folder: Path, address: BusAddress, server_pid: int | None) -> Iterator[None]:
    """Only a private bus's token is written down, and only its owner can read it."""
    private = {"token": address.token, "host": socket.gethostname(), "pid": server_pid} if server_pid else {}
    partial = folder / f"{_BUS_FILE}.partial"
    with open(partial, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        json.dump({"url": address.url, "run": address.run, **private}, file)
    partial.replace(folder / _BUS_FILE)
    try:
        yield
    finally:
        (folder / _BUS_FILE).unlink(missing_ok=True)


def find_bus(folder: Path) -> tuple[BusAddress, dict[str, Any]]:
    try:
        entry = json.loads((folder / _BUS_FILE).read_text())
    except (FileNotFoundError, NotADirectoryError):
        raise InstarError(f"no run is live in {folder}") from None
    return BusAddress(entry["url"], entry["run"], entry.get("token") or os.environ.get("INSTAR_BUS_TOKEN")), entry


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
    address, entry = find_bus(folder)
    try:
        beats = asyncio.run(listen(address))
    except InstarError as error:
        raise InstarError(f"no run is live in {folder}: {error}") from None
    bus = {"role": "bus", "id": "bus", "host": entry.get("host", address.url), "pid": entry.get("pid")}
    keys = ("role", "id", "host", "pid", "metrics_url", "state")
    return [{**bus, "metrics_url": None, "state": "up"}, *({key: getattr(b, key) for key in keys} for b in beats)]

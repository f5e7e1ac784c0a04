"""Runs on a disk of 100 MiB. A private bus stores 60 MiB, restarts, and must still have them and take more."""

import asyncio
import sys
from pathlib import Path

from instar_protocol.bus import Bus
from instar_protocol.messages import Failure
from instar_services.launch.processes import Children
from own_server import OwnServer


async def store(address, keys):
    """Stores half a MiB for each key, and returns how many messages the stream then has."""
    await (bus := Bus(address)).connect()
    await bus.declare()
    for key in keys:
        await bus.append("trajectories", Failure("x" * 2**19), str(key))
    state = (await bus.jetstream.stream_info(bus.subjects.store("trajectories"))).state
    await bus.close()
    return state.messages


disk = Path(sys.argv[1])
with Children(disk) as children:
    server = OwnServer(disk / "bus", children)
    asyncio.run(store(server.address, range(120)))
    server.restart()
    assert asyncio.run(store(server.address, range(120, 130))) == 130

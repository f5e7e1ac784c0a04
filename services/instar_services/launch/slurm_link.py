"""The connection between the launcher and another Slurm node. It is not the bus, which is itself supervised.

The launcher leaves its address and a key in the run's folder, and each end proves that it knows the key.
Then each message is a JSON list. `number` counts the processes that have been started on the node.

    node:      [index, cores, gpus]                       once, first
    launcher:  ["start", number, service, environment]    ["signal", number, signal]
    node:      ["started", number, pid]    ["ended", number, code]    ["leaving"]
"""

import json
import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any

import msgspec

CONTACT_FILE = "nodes.json"
WAIT_SECONDS = 600.0  # for either end to appear
LINK_ERRORS = (OSError, EOFError, ValueError, msgspec.DecodeError, AuthenticationError)
_TIMEOUT_SECONDS = 15  # for one read or write


class Contact(msgspec.Struct):
    """The content of CONTACT_FILE."""

    host: str  # where the launcher listens
    port: int
    key: str
    gpus: int  # of the launcher's node


def as_connection(end: socket.socket) -> Connection:
    """Takes over a connected socket, and returns a connection that carries whole messages."""
    end.setblocking(True)
    timeval = struct.pack("ll", _TIMEOUT_SECONDS, 0)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # a Connection has no timeout of its own
        end.setsockopt(socket.SOL_SOCKET, option, timeval)
    return Connection(end.detach())


def send(connection: Connection, *message: Any) -> None:
    """Sends these values as one message."""
    connection.send_bytes(msgspec.json.encode(message))


def receive(connection: Connection) -> list[Any]:
    """Waits for the next message, and returns its values."""
    return json.loads(connection.recv_bytes())

"""A Slurm allocation as a target. Its first node runs the launcher, and each other node runs slurm_node.py."""

import contextlib
import itertools
import json
import os
import queue
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from threading import Thread
from typing import Any

import msgspec

from instar.records import run_files
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Node, Service, lent_engines, most_engines
from instar_services.launch.processes import Children, Process, RemoteProcess
from instar_services.launch.slurm_link import (
    CONTACT_FILE,
    LINK_ERRORS,
    WAIT_SECONDS,
    Contact,
    as_connection,
    receive,
    send,
)

_KEY_BYTES = 24
_BACKLOG = 1024  # all nodes connect at once
_MAX_ARRIVALS = 4096  # nodes that have connected and wait to be taken in


class Allocation(Machine):
    """The nodes of the `srun` around this process, which must be alike, and any that `instar join` lends to the run."""

    def __init__(self, host: str | None) -> None:
        super().__init__()
        self.host = host or _own_address()
        self.nodes *= int(os.environ["SLURM_STEP_NUM_NODES"])
        self._arrivals: queue.Queue[_RemoteNode] = queue.Queue(_MAX_ARRIVALS)
        # These two are by node index. Lent nodes get the indices after the allocation's own.
        self._remote_nodes: dict[int, _RemoteNode] = {}
        self._lent_engines: dict[int, list[Service]] = {}

    def adapt(self, config: Config) -> None:
        """Fills the allocation's spare GPUs with engines."""
        if config.model.device != "cpu":
            config.engine.replicas = most_engines(config, self.nodes)

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        """Listens for the other nodes, and waits until all have connected."""
        self._config = config
        with super().opened(config, children), socket.create_server((self.host, 0), backlog=_BACKLOG) as server:
            contact = Contact(self.host, server.getsockname()[1], secrets.token_hex(_KEY_BYTES), self.nodes[0].gpus)
            contact_file = self._folder / CONTACT_FILE
            run_files.replace_file(contact_file, json.dumps(msgspec.to_builtins(contact)), mode=0o600)
            Thread(target=self._accept, args=(server, contact.key), name="nodes", daemon=True).start()
            try:
                self._wait_for_nodes()
                yield
            finally:
                contact_file.unlink(missing_ok=True)
                for remote in self._remote_nodes.values():
                    remote.close()

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        """Starts the service on its node. Raises InstarError if that node has left."""
        if service.node == 0:
            return super().start(service, environment)
        return self._remote_nodes[service.node].start(service, environment)

    def guests(self) -> list[Service]:
        """Takes in newly lent nodes, and returns the engines of all lent nodes that stay."""
        while not self._arrivals.empty():
            remote = self._arrivals.get()
            if remote.index is None:
                self._admit_lent(remote)
            else:  # a node of a second launcher's allocation
                remote.close()
        guests = []
        for index, engines in self._lent_engines.items():
            if self._remote_nodes[index].stays():
                guests.extend(engines)
        return guests

    def _wait_for_nodes(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        gpus = self.nodes[0].gpus
        while missing := set(range(1, len(self.nodes))) - self._remote_nodes.keys():
            try:
                remote = self._arrivals.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise InstarError(
                    f"the nodes {sorted(missing)} did not come. All must see {self._folder}, and reach this one at "
                    f"{self.host}; --host names another address"
                ) from None
            if remote.index is None:
                self._admit_lent(remote)
            elif remote.node.gpus < gpus:
                raise InstarError(f"node {remote.index} shows {remote.node.gpus} GPUs, and the first {gpus}")
            else:
                self._remote_nodes[remote.index] = remote

    def _admit_lent(self, remote: "_RemoteNode") -> None:
        index = len(self.nodes) + len(self._lent_engines)
        gpus = 0 if self._config.model.device == "cpu" else remote.node.gpus
        self._remote_nodes[index] = remote
        self._lent_engines[index] = lent_engines(self._config, Node(remote.node.cores, gpus), index)

    def _accept(self, server: socket.socket, key: str) -> None:
        """On a thread of its own, until the server is closed: queues each node that knows the key."""
        while server.fileno() >= 0:
            with contextlib.suppress(*LINK_ERRORS):
                end, _ = server.accept()
                connection = as_connection(end)
                deliver_challenge(connection, key.encode())
                answer_challenge(connection, key.encode())
                index, cores, gpus = receive(connection)
                self._arrivals.put(_RemoteNode(connection, index, Node(cores, gpus)))


class _RemoteNode:
    """The launcher's end of the connection to another node. slurm_link.py lists the messages."""

    def __init__(self, connection: Connection, index: int | None, node: Node) -> None:
        self.index = index  # None for a lent node
        self.node = node
        self._connection = connection
        self._processes: dict[int, _NodeProcess] = {}
        self._numbers = itertools.count()
        self._is_leaving = False

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        if not self.stays():
            raise InstarError(f"the node of {service.id} has left")
        number = next(self._numbers)
        process = _NodeProcess(self, number)
        self._processes[number] = process
        self.command("start", number, service, environment)
        return process

    def stays(self) -> bool:
        self.read_news()
        return not self._is_leaving and not self._connection.closed

    def command(self, *message: Any) -> None:
        try:
            send(self._connection, *message)
        except OSError:
            self.close()

    def read_news(self) -> None:
        try:
            while self._connection.poll():
                match receive(self._connection):
                    case ["started", number, pid]:
                        self._processes[number].pid = pid
                    case ["ended", number, code]:
                        self._processes.pop(number).code = code
                    case ["leaving"]:
                        self._is_leaving = True
        except LINK_ERRORS:
            self.close()

    def close(self) -> None:
        """A node ends its processes when it loses the connection, so they count as killed."""
        self._connection.close()
        for process in self._processes.values():
            process.code = -signal.SIGKILL
        self._processes.clear()


class _NodeProcess(RemoteProcess):
    def __init__(self, remote: _RemoteNode, number: int) -> None:
        self._remote = remote
        self._number = number

    def poll(self) -> int | None:
        self._remote.read_news()
        return self.code

    def terminate(self) -> None:
        self._remote.command("signal", self._number, signal.SIGTERM)

    def kill(self) -> None:
        self._remote.command("signal", self._number, signal.SIGKILL)
        if self.code is None:  # a node that hangs would never report the end
            self.code = -signal.SIGKILL


def _own_address() -> str:
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if not address.startswith("127."):
            return address
    return os.environ["SLURM_LAUNCH_NODE_IPADDR"]  # the batch script's address, and that runs on the first node

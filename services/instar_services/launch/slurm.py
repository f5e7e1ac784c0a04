"""A Slurm allocation as a target. Its first node runs the launcher; the others start processes on its orders.

Orders go over a connection of their own, and not over the bus, which is itself among the supervised.
"""

import contextlib
import itertools
import json
import os
import queue
import secrets
import signal
import socket
import struct
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from threading import Event, Thread
from typing import Any

import msgspec

from instar.records import run_files
from instar_protocol.actor import DRAIN_SECONDS
from instar_protocol.errors import InstarError
from instar_services.config import Config, load_config
from instar_services.launch.machine import Machine, start_service
from instar_services.launch.plan import Node, Service, lent_engines, most_engines, this_node
from instar_services.launch.processes import Children, Process, RemoteProcess

_DOOR = "nodes.json"  # where the launcher listens, and the key
_WAIT_SECONDS = 600.0
_BROKEN = (OSError, EOFError, ValueError, AuthenticationError)


def node_index() -> int:
    if "SLURM_NODEID" not in os.environ or os.environ.get("SLURM_STEP_NUM_NODES") != os.environ.get(
        "SLURM_STEP_NUM_TASKS", ""
    ):
        raise InstarError("--slurm needs `srun --ntasks-per-node=1` before it, as in slurm/train.sbatch")
    return int(os.environ["SLURM_NODEID"])


class Allocation(Machine):
    """Its nodes must be alike."""

    def __init__(self, host: str | None) -> None:
        super().__init__()
        self.host = host or _own_address()
        self.nodes *= int(os.environ["SLURM_STEP_NUM_NODES"])
        self._links: dict[int, _Link] = {}
        self._arrivals: queue.Queue[_Link] = queue.Queue(4096)
        self._guests: dict[int, list[Service]] = {}

    def adapt(self, config: Config) -> None:
        if config.model.device != "cpu":
            config.engine.replicas = most_engines(config, self.nodes)

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        self._config, key = config, secrets.token_hex(24)
        with super().opened(config, children), socket.create_server((self.host, 0), backlog=1024) as server:
            door = {"host": self.host, "port": server.getsockname()[1], "key": key, "gpus": self.nodes[0].gpus}
            run_files.replace_file(self._folder / _DOOR, json.dumps(door), mode=0o600)
            Thread(target=self._accept, args=(server, key), name="nodes", daemon=True).start()
            try:
                self._gather()
                yield
            finally:
                (self._folder / _DOOR).unlink(missing_ok=True)
                for link in self._links.values():
                    link.close()

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        if service.node == 0:
            return super().start(service, environment)
        return self._links[service.node].start(service, environment)

    def guests(self) -> list[Service]:
        while not self._arrivals.empty():
            if (link := self._arrivals.get()).index is None:
                self._admit(link)
            else:  # of a second launcher's allocation
                link.close()
        return [service for index, lent in self._guests.items() if self._links[index].stays() for service in lent]

    def _gather(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while missing := set(range(1, len(self.nodes))) - self._links.keys():
            try:
                link = self._arrivals.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise InstarError(
                    f"the nodes {sorted(missing)} did not come. All must see {self._folder}, and reach this one at "
                    f"{self.host}; --host names another address"
                ) from None
            if link.index is None:
                self._admit(link)
            elif link.node.gpus < self.nodes[0].gpus:
                raise InstarError(f"node {link.index} shows {link.node.gpus} GPUs, and the first {self.nodes[0].gpus}")
            else:
                self._links[link.index] = link

    def _admit(self, link: "_Link") -> None:
        index = len(self.nodes) + len(self._guests)
        node = Node(link.node.cores, 0 if self._config.model.device == "cpu" else link.node.gpus)
        self._links[index], self._guests[index] = link, lent_engines(self._config, node, index)

    def _accept(self, server: socket.socket, key: str) -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(*_BROKEN):
                connection = _connection(server.accept()[0])
                deliver_challenge(connection, key.encode())
                answer_challenge(connection, key.encode())
                index, cores, gpus = json.loads(connection.recv_bytes())
                self._arrivals.put(_Link(connection, index, Node(cores, gpus)))


class _Link:
    """The launcher's end of another node."""

    def __init__(self, connection: Connection, index: int | None, node: Node) -> None:
        self.index, self.node = index, node  # a lent node has no index
        self._connection = connection
        self._processes: dict[int, _NodeProcess] = {}
        self._numbers = itertools.count()
        self._leaving = False

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        if not self.stays():
            raise InstarError(f"the node of {service.id} has left")
        number = next(self._numbers)
        self._processes[number] = process = _NodeProcess(self, number)
        self.send("start", number, service, environment)
        return process

    def stays(self) -> bool:
        self.listen()
        return not (self._leaving or self._connection.closed)

    def send(self, *order: Any) -> None:
        try:
            self._connection.send_bytes(msgspec.json.encode(order))
        except OSError:
            self.close()

    def listen(self) -> None:
        try:
            while self._connection.poll():
                match json.loads(self._connection.recv_bytes()):
                    case ["started", number, pid]:
                        self._processes[number].pid = pid
                    case ["ended", number, code]:
                        self._processes.pop(number).code = code
                    case ["leaving"]:
                        self._leaving = True
        except _BROKEN:
            self.close()

    def close(self) -> None:
        self._connection.close()
        while self._processes:
            self._processes.popitem()[1].code = -signal.SIGKILL


class _NodeProcess(RemoteProcess):
    def __init__(self, link: _Link, number: int) -> None:
        self._link, self._number = link, number

    def poll(self) -> int | None:
        self._link.listen()
        return self.code

    def terminate(self) -> None:
        self._link.send("signal", self._number, signal.SIGTERM)

    def kill(self) -> None:
        self._link.send("signal", self._number, signal.SIGKILL)
        self.code = self.code if self.code is not None else -signal.SIGKILL  # a node that hangs would never say so


def serve_node(folder: Path, index: int | None) -> None:
    """Follows the launcher's orders until it ends. A node with no index is lent, and leaves on SIGTERM."""
    connection, host, door = _find_launcher(folder)
    node, config, leave = this_node(), load_config(folder / run_files.CONFIG), Event()
    if index is None and door["gpus"] and config.model.device != "cpu" and node.gpus < config.engine.ranks:
        raise InstarError(f"an engine of this run needs {config.engine.ranks} GPUs, and this node shows {node.gpus}")
    # Slurm signals all nodes at once, and the trainer's ranks here must live until they have saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: leave.set() if index is None else None)

    def tell(*news: Any) -> None:
        connection.send_bytes(msgspec.json.encode(news))

    processes: dict[int, Process] = {}
    with connection, Children(folder / "logs") as children, contextlib.suppress(EOFError, ConnectionError):
        tell(index, node.cores, node.gpus)
        while not leave.is_set():
            match json.loads(connection.recv_bytes()) if connection.poll(0.2) else None:
                case ["start", order, fields, environment]:
                    service = msgspec.convert(fields, Service)
                    process = start_service(children, folder, service, environment, host)
                    processes[order] = children.running[service.id] = process
                    tell("started", order, process.pid)
                case ["signal", order, number] if order in processes:
                    processes[order].kill() if number == signal.SIGKILL else processes[order].terminate()
            for order in [order for order, process in processes.items() if process.poll() is not None]:
                tell("ended", order, processes.pop(order).poll())
        tell("leaving")
        children.stop(children.running, DRAIN_SECONDS)


def _find_launcher(folder: Path) -> tuple[Connection, str, dict[str, Any]]:
    """Also our own address on the way to it. The file may be missing yet, or be that of a launcher which died."""
    deadline, told = time.monotonic() + _WAIT_SECONDS, False
    while True:
        try:
            door = json.loads((folder / _DOOR).read_text())
            end = socket.create_connection((door["host"], door["port"]), timeout=10)
            host, connection = end.getsockname()[0], _connection(end)
            answer_challenge(connection, door["key"].encode())
            deliver_challenge(connection, door["key"].encode())
            return connection, host, door
        except _BROKEN as error:
            if time.monotonic() > deadline:
                raise InstarError(f"no `instar run --slurm` is live in {folder}: {error}") from None
            if not told and time.monotonic() > deadline - _WAIT_SECONDS + 10:
                told = True
                print(f"Waiting up to {_WAIT_SECONDS:g} seconds for `instar run --slurm` in {folder}", flush=True)
            time.sleep(0.5)


def _connection(end: socket.socket) -> Connection:
    end.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # a Connection has no timeout of its own
        end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 15, 0))
    return Connection(end.detach())


def _own_address() -> str:
    with contextlib.suppress(OSError):
        if not (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return address
    return os.environ["SLURM_LAUNCH_NODE_IPADDR"]  # that of the batch script, which runs on the first node

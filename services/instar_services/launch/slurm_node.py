"""A Slurm node other than the launcher's: it starts and stops services on the launcher's commands."""

import contextlib
import os
import signal
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from threading import Event

import msgspec

from instar.records import run_files
from instar_protocol.actor import DRAIN_SECONDS
from instar_protocol.errors import InstarError
from instar_services.config import load_config
from instar_services.launch.machine import start_service
from instar_services.launch.plan import Service, this_node
from instar_services.launch.processes import Children, Process
from instar_services.launch.slurm_link import (
    CONTACT_FILE,
    LINK_ERRORS,
    WAIT_SECONDS,
    Contact,
    as_connection,
    receive,
    send,
)

_CONNECT_SECONDS = 10
_RETRY_SECONDS = 0.5
_SILENT_WAIT_SECONDS = 10  # after which the user is told what we wait for
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Launcher:
    connection: Connection
    gpus: int  # of its node
    our_host: str  # this node's address on the way to it


def node_index() -> int:
    """Returns this node's place in the `srun` around this process. Raises InstarError unless each node has one task."""
    nodes = os.environ.get("SLURM_STEP_NUM_NODES")
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if "SLURM_NODEID" not in os.environ or nodes != tasks:
        raise InstarError("--slurm needs `srun --ntasks-per-node=1` before it, as in slurm/train.sbatch")
    return int(os.environ["SLURM_NODEID"])


def serve_node(folder: Path, index: int | None) -> None:
    """Follows the launcher's commands until it ends. A node with no index is lent to the run, and leaves on SIGTERM."""
    launcher = _find_launcher(folder)
    node = this_node()
    config = load_config(folder / run_files.CONFIG)
    is_lent = index is None
    run_uses_gpus = launcher.gpus > 0 and config.model.device != "cpu"
    if is_lent and run_uses_gpus and node.gpus < config.engine.ranks:
        raise InstarError(f"an engine of this run needs {config.engine.ranks} GPUs, and this node shows {node.gpus}")

    leave = Event()

    def on_signal(*_: object) -> None:
        # Slurm signals all nodes at once, and the trainer's ranks on the run's own nodes must live until they save.
        if is_lent:
            leave.set()

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)

    connection = launcher.connection
    with connection, Children(folder / "logs") as children, contextlib.suppress(EOFError, ConnectionError):
        send(connection, index, node.cores, node.gpus)
        processes: dict[int, Process] = {}  # by the launcher's numbers
        while not leave.is_set():
            if connection.poll(_POLL_SECONDS):
                _follow_command(launcher, folder, children, processes)
            _report_ended(connection, processes)
        send(connection, "leaving")
        children.stop(children.running, DRAIN_SECONDS)


def _follow_command(launcher: _Launcher, folder: Path, children: Children, processes: dict[int, Process]) -> None:
    match receive(launcher.connection):
        case ["start", number, fields, environment]:
            service = msgspec.convert(fields, Service)
            process = start_service(children, folder, service, environment, launcher.our_host)
            processes[number] = process
            children.running[service.id] = process
            send(launcher.connection, "started", number, process.pid)
        case ["signal", number, signal.SIGKILL] if number in processes:
            processes[number].kill()
        case ["signal", number, _] if number in processes:
            processes[number].terminate()


def _report_ended(connection: Connection, processes: dict[int, Process]) -> None:
    for number, process in list(processes.items()):
        if (code := process.poll()) is not None:
            del processes[number]
            send(connection, "ended", number, code)


def _find_launcher(folder: Path) -> _Launcher:
    """Keeps trying, since the contact file may not be there yet, or may be from a launcher that died."""
    started = time.monotonic()
    has_told_user = False
    while True:
        try:
            return _connect(folder)
        except LINK_ERRORS as error:
            waited = time.monotonic() - started
            if waited > WAIT_SECONDS:
                raise InstarError(f"no `instar run --slurm` is live in {folder}: {error}") from None
            if waited > _SILENT_WAIT_SECONDS and not has_told_user:
                has_told_user = True
                print(f"Waiting up to {WAIT_SECONDS:g} seconds for `instar run --slurm` in {folder}", flush=True)
            time.sleep(_RETRY_SECONDS)


def _connect(folder: Path) -> _Launcher:
    contact = msgspec.json.decode((folder / CONTACT_FILE).read_text(), type=Contact)
    end = socket.create_connection((contact.host, contact.port), timeout=_CONNECT_SECONDS)
    our_host = end.getsockname()[0]
    connection = as_connection(end)
    answer_challenge(connection, contact.key.encode())
    deliver_challenge(connection, contact.key.encode())
    return _Launcher(connection, contact.gpus, our_host)

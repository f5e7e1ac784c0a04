"""Finds, fetches and starts the nats-server of a private bus."""

import json
import os
import platform
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_services.launch.processes import Children, Process

SYSTEM_FOLDERS = ["/usr/local/sbin", "/usr/sbin", "/sbin"]
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install nats-server",
    "brew": "brew install nats-server",
    "dnf": "sudo dnf install nats-server",
    "apk": "sudo apk add nats-server",
}
_FETCH_SECONDS = 300  # for each command
_START_SECONDS = 30
_POLL_SECONDS = 0.02
_ANY_PORT = -1  # nats-server then picks a free one
_MAX_PAYLOAD = 8 * 2**20  # so that few groups of long episodes take the slow way, through the object store
_TOKEN_BYTES = 24
_LOG_END_CHARACTERS = 1000


def find_server(setting: str | None, say: Callable[[str], None]) -> Path:
    """Returns the program that the setting or INSTAR_NATS_SERVER names, or one from PATH, sbin or the user's cache.

    If there is none, this fetches one into that cache, and tells the user so through `say`.
    """
    named = setting or os.environ.get("INSTAR_NATS_SERVER")
    if named:
        if not (os.path.isfile(named) and os.access(named, os.X_OK)):
            raise InstarError(f"the nats-server setting points to {named}, which is not a program")
        return Path(named)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "instar"
    search_path = [*os.get_exec_path(), *SYSTEM_FOLDERS, str(cache)]
    if installed := shutil.which("nats-server", path=os.pathsep.join(search_path)):
        return Path(installed)
    return _fetch_server(cache, say)


def fetch_program(package: str, program: str, cache: Path) -> Path:
    """Downloads a Debian package, moves one of its programs into `cache`, and returns that program's path.

    With package lists of our own, apt needs no root and still checks the archive's signatures.
    """
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:

        def run(*command: str, check: bool = True) -> None:
            subprocess.run(command, cwd=scratch, check=check, capture_output=True, text=True, timeout=_FETCH_SECONDS)

        Path(scratch, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}", "-oDebug::NoLocking=1"]
        run(*apt, "update", check=False)  # an unrelated source may fail
        run(*apt, "download", package)
        for archive in Path(scratch).glob("*.deb"):
            run("dpkg", "-x", str(archive), "unpacked")
        binary = next(Path(scratch).glob(f"unpacked/usr/*bin/{program}"), None)
        if binary is None:
            raise FileNotFoundError(f"the package holds no {program}")
        return binary.replace(cache / program)


def start_server(
    binary: Path, folder: Path, run: str, children: Children, host: str = "127.0.0.1", max_payload: int = _MAX_PAYLOAD
) -> BusAddress:
    """Starts a server on a free port, with its store in `folder`, and returns its address once it listens.

    Its token is in a file in that private folder, so that no process list shows it.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    token = secrets.token_hex(_TOKEN_BYTES)
    settings = folder / "server.conf"
    settings.write_text(_server_settings(host, _ANY_PORT, token, folder, max_payload))
    command = [str(binary), "-c", str(settings), "--pid", str(folder / "pid"), "--ports_file_dir", str(folder)]
    server = children.start("bus", command, {})

    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if url := _announced_url(folder, server):
            port = int(url.rpartition(":")[2])
            # A restart must listen where the clients look.
            settings.write_text(_server_settings(host, port, token, folder, max_payload))
            return BusAddress(url, run, Credentials(token))
        time.sleep(_POLL_SECONDS)
    log_end = children.log("bus").read_text(errors="replace")[-_LOG_END_CHARACTERS:]
    raise InstarError(f"nats-server did not start:\n{log_end}")


def _server_settings(host: str, port: int, token: str, folder: Path, max_payload: int) -> str:
    """JetStream is set up here and not by flags, which the server forgets when SIGHUP has it read this file again."""
    store_dir = "".join(f"\\x{byte:02x}" for byte in os.fsencode(folder))  # so that any name is safe inside quotes
    # By default the limit is 75% of what is free at each start, which can be less than the store already holds.
    store_bytes = shutil.disk_usage(folder).total
    return (
        f'listen: "{host}:{port}"\n'
        f"max_payload: {max_payload}\n"
        f'authorization {{ token: "{token}" }}\n'
        f'jetstream {{ store_dir: "{store_dir}", max_file_store: {store_bytes} }}\n'
    )


def _announced_url(folder: Path, server: Process) -> str | None:
    """Returns the URL from the file that a server writes once it listens, or None until then."""
    for ports_file in folder.glob(f"*_{server.pid}.ports"):
        if text := ports_file.read_text():
            return json.loads(text)["nats"][0]
    return None


def _fetch_server(cache: Path, say: Callable[[str], None]) -> Path:
    cause = "this system has no apt-get to fetch it with"
    if shutil.which("apt-get") and shutil.which("dpkg"):
        say(f"No nats-server is installed. Fetching the system's package into {cache}, without root.")
        try:
            return fetch_program("nats-server", "nats-server", cache)
        except subprocess.CalledProcessError as error:
            message = error.stderr.strip() or "no message"
            cause = f"fetching it failed ({message.splitlines()[-1]})"
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = f"fetching it failed ({error})"
    raise InstarError(f"no nats-server is installed, and {cause}. Install it with:\n  {_install_command()}")


def _install_command() -> str:
    if platform.system() == "Darwin":
        return _INSTALL_COMMANDS["brew"]
    for tool, command in _INSTALL_COMMANDS.items():
        if shutil.which(tool):
            return command
    return "conda install -c conda-forge nats-server"

"""Finding, fetching and starting the nats-server of a private bus."""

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
from instar_services.launch.processes import Children

SYSTEM_FOLDERS = ["/usr/local/sbin", "/usr/sbin", "/sbin"]
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install nats-server",
    "brew": "brew install nats-server",
    "dnf": "sudo dnf install nats-server",
    "apk": "sudo apk add nats-server",
}


def find_server(setting: str | None, say: Callable[[str], None]) -> Path:
    """The binary from the setting, PATH, sbin or the user's cache, into which it is fetched if need be."""
    if setting := setting or os.environ.get("INSTAR_NATS_SERVER"):
        if not (os.path.isfile(setting) and os.access(setting, os.X_OK)):
            raise InstarError(f"the nats-server setting points to {setting}, which is not a program")
        return Path(setting)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "instar"
    if found := shutil.which("nats-server", path=os.pathsep.join([*os.get_exec_path(), *SYSTEM_FOLDERS, str(cache)])):
        return Path(found)
    cause = "this system has no apt-get to fetch it with"
    if shutil.which("apt-get") and shutil.which("dpkg"):
        say(f"No nats-server is installed. Fetching the system's package into {cache}, without root.")
        try:
            return fetch_program("nats-server", "nats-server", cache)
        except subprocess.CalledProcessError as error:
            cause = f"fetching it failed ({(error.stderr.strip() or 'no message').splitlines()[-1]})"
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = f"fetching it failed ({error})"
    raise InstarError(f"no nats-server is installed, and {cause}. Install it with:\n  {_install_command()}")


def _install_command() -> str:
    if platform.system() == "Darwin":
        return _INSTALL_COMMANDS["brew"]
    known = (command for tool, command in _INSTALL_COMMANDS.items() if shutil.which(tool))
    return next(known, "conda install -c conda-forge nats-server")


def fetch_program(package: str, program: str, cache: Path) -> Path:
    """With package lists of our own, apt needs no root and still checks the archive's signatures."""
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:

        def run(*command: str, check: bool = True) -> None:
            subprocess.run(command, cwd=scratch, check=check, capture_output=True, text=True, timeout=300)

        Path(scratch, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}", "-oDebug::NoLocking=1"]
        run(*apt, "update", check=False)  # an unrelated source may fail
        run(*apt, "download", package)
        for archive in Path(scratch).glob("*.deb"):
            run("dpkg", "-x", str(archive), "unpacked")
        for binary in Path(scratch).glob(f"unpacked/usr/*bin/{program}"):
            return binary.replace(cache / program)
    raise FileNotFoundError(f"the package holds no {program}")


def start_server(binary: Path, folder: Path, run: str, children: Children, host: str = "127.0.0.1") -> BusAddress:
    """On a free port, with its store in `folder` and a token that no process list shows."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    token = secrets.token_hex(24)
    settings = folder / "server.conf"
    settings.write_text(f'listen: "{host}:-1"\nauthorization {{ token: "{token}" }}\n')
    command = [str(binary), "-c", str(settings), "-js", "-sd", str(folder), "--ports_file_dir", str(folder)]
    command += ["--pid", str(folder / "pid")]
    server = children.start("bus", command, {})
    deadline = time.monotonic() + 30
    while server.poll() is None and time.monotonic() < deadline:
        for ports in folder.glob(f"*_{server.pid}.ports"):
            if text := ports.read_text():
                url = json.loads(text)["nats"][0]
                # A restart must come back where its clients look for it.
                settings.write_text(settings.read_text().replace(":-1", f":{url.rpartition(':')[2]}"))
                return BusAddress(url, run, Credentials(token))
        time.sleep(0.02)
    raise InstarError(f"nats-server did not start:\n{children.log('bus').read_text(errors='replace')[-1000:]}")

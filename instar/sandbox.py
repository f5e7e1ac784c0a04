"""Runs Python that a model wrote, under bubblewrap."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from instar_protocol.errors import InstarError

OPT_OUT = "INSTAR_UNSAFE_NO_SANDBOX"
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MAX_FILE_BYTES = 2**24  # for one file, and for all of /tmp
_MAX_PROCESSES = 64
_READ_BYTES = 2**16
_KILL_SECONDS = 5
_TRIAL_SECONDS = 60
# The program that starts in the sandbox. It sets the limits, and then runs the code from its standard input.
_BOOTSTRAP = """
import resource, sys
for name, limit in {limits}.items():
    resource.setrlimit(getattr(resource, name), (limit, limit))
exec(compile(sys.stdin.read(), "main.py", "exec"), {{"__name__": "__main__"}})
"""


@dataclass(frozen=True)
class Outcome:
    """What came of running a program."""

    output: str  # stdout and stderr, and a last line that names the limit if one stopped the program
    ok: bool  # whether the program exited with 0, within its limits


class Sandbox:
    """Runs code with no network, a read-only system and Python, and a small /tmp of its own.

    Without a working bubblewrap this refuses, unless INSTAR_UNSAFE_NO_SANDBOX=1 allows the limits alone.
    """

    def __init__(self, *, seconds: float = 5.0, memory: int = 2**29, output: int = 2**14) -> None:
        """Sets the limits of each run. `memory` is in bytes for each process, and `output` in bytes."""
        self._seconds = seconds
        self._max_output = output
        self._free_cores = asyncio.Semaphore(os.cpu_count() or 1)  # a program that waits for a core would time out

        limits = {"RLIMIT_AS": memory, "RLIMIT_FSIZE": _MAX_FILE_BYTES, "RLIMIT_CORE": 0}
        bubblewrap = []
        if os.environ.get(OPT_OUT) != "1":
            bubblewrap = _bubblewrap_command()
            limits["RLIMIT_NPROC"] = _MAX_PROCESSES  # outside bubblewrap, it would count all the user's processes
        self._command = [*bubblewrap, sys.executable, "-I", "-u", "-c", _BOOTSTRAP.format(limits=limits)]

    async def run(self, code: str) -> Outcome:
        """Runs Python source in a new process, until it exits or reaches a limit."""
        async with self._free_cores:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as source:
                source.write(code.encode(errors="replace"))
                source.seek(0)
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=folder,
                    env=_ENVIRONMENT,
                    start_new_session=True,
                )
                return await self._collect_output(process)

    async def _collect_output(self, process: asyncio.subprocess.Process) -> Outcome:
        assert process.stdout
        output = b""
        limit_note = ""
        try:
            async with asyncio.timeout(self._seconds):
                while chunk := await process.stdout.read(_READ_BYTES):
                    output += chunk
                    if len(output) > self._max_output:
                        limit_note = f"\n[stopped after {self._max_output} bytes of output]"
                        break
                if not limit_note:
                    await process.wait()
        except TimeoutError:
            limit_note = f"\n[stopped after {self._seconds:g} seconds]"
        finally:
            await _kill_with_children(process)
        text = output[: self._max_output].decode(errors="replace")
        return Outcome(text + limit_note, ok=not limit_note and process.returncode == 0)


async def _kill_with_children(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), _KILL_SECONDS)


def _bubblewrap_command() -> list[str]:
    """Returns the words to put before a command to run it in the sandbox, once a trial has shown that they work."""
    advice = f"Install bubblewrap, or set {OPT_OUT}=1 to run the model's code with your own rights."
    search_path = [*os.get_exec_path(), str(Path(sys.prefix, "bin"))]
    program = shutil.which("bwrap", path=os.pathsep.join(search_path))
    if program is None:
        raise InstarError(f"there is no sandbox for code. {advice}")

    command = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--dev", "/dev", "--remount-ro", "/dev"]
    command += ["--size", str(_MAX_FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in (*_SYSTEM_PATHS, sys.base_prefix, sys.prefix):
        command += ["--ro-bind-try", path, path]
    command += ["--remount-ro", "/"]

    trial = subprocess.run([*command, sys.executable, "-c", ""], capture_output=True, text=True, timeout=_TRIAL_SECONDS)
    if trial.returncode:
        raise InstarError(f"bubblewrap does not work here ({trial.stderr.strip()}). {advice}")
    return command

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
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_LIMITED = """
import resource, sys
for name, limit in {limits}.items():
    resource.setrlimit(getattr(resource, name), (limit, limit))
exec(compile(sys.stdin.read(), "main.py", "exec"), {{"__name__": "__main__"}})
"""


@dataclass(frozen=True)
class Outcome:
    output: str  # stdout and stderr
    ok: bool  # whether it exited with 0, within its limits


class Sandbox:
    """The code gets no network, a read-only system and Python, and a small /tmp of its own.

    Without a working bubblewrap this refuses, unless INSTAR_UNSAFE_NO_SANDBOX=1 allows the limits alone.
    """

    def __init__(self, *, seconds: float = 5.0, memory: int = 2**29, output: int = 2**14) -> None:
        """`memory` is in bytes for each process, and `output` in bytes."""
        self._seconds, self._output = seconds, output
        self._turns = asyncio.Semaphore(os.cpu_count() or 1)  # a program that waits for a core would time out
        self._jail = [] if os.environ.get(OPT_OUT) == "1" else _jail()
        limits = {"RLIMIT_AS": memory, "RLIMIT_FSIZE": 2**24, "RLIMIT_CORE": 0}
        limits |= {"RLIMIT_NPROC": 64} if self._jail else {}
        self._python = [sys.executable, "-I", "-u", "-c", _LIMITED.format(limits=limits)]

    async def run(self, code: str) -> Outcome:
        async with self._turns:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as source:
                source.write(code.encode(errors="replace"))
                source.seek(0)
                process = await asyncio.create_subprocess_exec(
                    *self._jail,
                    *self._python,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=folder,
                    env={"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
                return await self._watch(process)

    async def _watch(self, process: asyncio.subprocess.Process) -> Outcome:
        assert process.stdout
        data, note = b"", ""
        try:
            async with asyncio.timeout(self._seconds):
                while len(data) <= self._output and (more := await process.stdout.read(2**16)):
                    data += more
                if len(data) > self._output:
                    note = f"\n[stopped after {self._output} bytes of output]"
                else:
                    await process.wait()
        except TimeoutError:
            note = f"\n[stopped after {self._seconds:g} seconds]"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 5)
        return Outcome(data[: self._output].decode(errors="replace") + note, not note and process.returncode == 0)


def _jail() -> list[str]:
    advice = f"Install bubblewrap, or set {OPT_OUT}=1 to run the model's code with your own rights."
    program = shutil.which("bwrap", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.prefix, "bin"))]))
    if program is None:
        raise InstarError(f"there is no sandbox for code. {advice}")
    command = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--size", str(2**24), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in (*_SYSTEM, sys.base_prefix, sys.prefix):
        command += ["--ro-bind-try", path, path]
    command += ["--remount-ro", "/"]
    trial = subprocess.run([*command, sys.executable, "-c", ""], capture_output=True, text=True, timeout=60)
    if trial.returncode:
        raise InstarError(f"bubblewrap does not work here ({trial.stderr.strip()}). {advice}")
    return command

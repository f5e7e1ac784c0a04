"""Takes a folder for one run at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from instar.records import run_files
from instar_protocol.errors import InstarError
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.launch import scaling

_LOCK_FILE = "run.lock"


@contextlib.contextmanager
def claim(config: Config) -> Iterator[None]:
    """Locks `run.dir` and saves the config there, from where the services read it. Refuses to overwrite other work."""
    folder = Path(config.run.dir)
    has_files = folder.is_dir() and any(folder.iterdir())
    if has_files and not (folder / _LOCK_FILE).exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with run_files.lock(folder / _LOCK_FILE, f"a run is live in {folder}"):
        if checkpoints := run_files.checkpoints(folder):
            step = int(checkpoints[-1].name.removeprefix("step-"))
            check_resume(config, load_config(folder / run_files.CONFIG), step)
        elif (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")
        run_files.replace_file(folder / run_files.CONFIG, dump_config(config))
        scaling.discard_request(folder)
        yield

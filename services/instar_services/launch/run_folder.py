"""Takes a folder for one run at a time, and decides what a start may do with the run that the folder holds."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from instar.records import history, run_files
from instar_protocol.errors import InstarError
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.config.changes import Start, describe_changes, edited_paths
from instar_services.config.keys import get_value, set_value
from instar_services.launch import scaling

FINAL = "final"  # the trained model's folder
BEST = "best"  # that of the model with the highest held-out reward
TRAINING_RECORD = "training.json"  # in either: the step after which the stock trainer wrote the model
EVAL_RESULT = "eval.json"  # marks the folder of an `instar eval`
_EVALS = "evals"
_FINAL_STEP = f"{FINAL}/{TRAINING_RECORD}"


@contextlib.contextmanager
def claim(config: Config, warn: Callable[[str], None] = print) -> Iterator[None]:
    """Locks `run.dir` and saves the config there, from where the services read it. Refuses to overwrite other work.

    If the trainer never comes to train with this config, the folder gets its earlier config back.
    """
    folder = Path(config.run.dir)
    has_files = folder.is_dir() and any(folder.iterdir())
    if has_files and not (folder / run_files.RUN_LOCK).exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with run_files.lock(folder / run_files.RUN_LOCK, f"a run is live in {folder}"):
        start = Start.now(config)
        if step := checkpoint_step(folder):
            for warning in _check_resume(start, step):
                warn(warning)
        elif (folder / FINAL).exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")

        if (folder / EVAL_RESULT).exists() and not step and not run_files.trained_steps(folder):
            warn(f"the evaluation that {folder} held is now in {_set_evaluation_aside(folder)}")
        if run_files.trained_steps(folder) and not history.entries(folder):  # the first release kept no history
            history.record(folder, first_step=1)
        scaling.discard_request(folder)
        try:
            run_files.replace_file(folder / run_files.CONFIG, dump_config(config))
            run_files.replace_file(folder / history.INPUTS, json.dumps(start.digests, indent=1))
            yield
        finally:
            with contextlib.suppress(OSError):  # a full disk must not hide why the run ended; the history stays true
                history.restore_latest(folder)


def is_finished(config: Config) -> bool:
    """Whether `run.dir` already holds all that this config asks of the stock trainer. It only reads.

    Raises InstarError if the config is another experiment's, for which the folder's run leaves no step to train.
    """
    folder = Path(config.run.dir)
    step = checkpoint_step(folder)
    if not step or config.train.loop or not (folder / FINAL).exists():
        return False
    earlier = start_of_step(folder, step)
    ending = read_json(folder / _FINAL_STEP) or {}
    ran_to_its_end = ending.get("step") == step
    is_out_of_prompts = ran_to_its_end and ending["out_of_prompts"] and config.data.epochs == earlier.config.data.epochs
    if config.train.steps > step and not is_out_of_prompts:
        return False

    start = Start.now(config)
    if changes := describe_changes(earlier, start):
        raise InstarError(
            f"{folder} holds a finished run of {step} steps, so these changes would train nothing: {changes}. "
            "For a new experiment, choose another run.dir. To go on with them, raise train.steps"
        )
    _check_resume(start, step)
    return ran_to_its_end


def already_finished(config: Config) -> str:
    """Returns what to tell a user whose run `is_finished`."""
    return f"This run has already finished, so nothing is written. The model is in {Path(config.run.dir, FINAL)}"


def mark_finished(folder: Path, step: int, out_of_prompts: bool) -> None:
    """Notes that `final/` is of this step, and that the run has nothing left to write."""
    run_files.replace_file(folder / _FINAL_STEP, json.dumps({"step": step, "out_of_prompts": out_of_prompts}))


def checkpoint_step(folder: Path) -> int:
    """Returns the step of the run's latest checkpoint, or 0."""
    checkpoints = run_files.checkpoints(folder)
    return int(checkpoints[-1].name.removeprefix("step-")) if checkpoints else 0


def start_of_step(folder: Path, step: int) -> Start:
    """Returns the settings that made a step. If they come with no digests, today's files stand in."""
    settings = history.folder_of_step(folder, step)
    config = load_config(settings / run_files.CONFIG)
    digests = read_json(settings / history.INPUTS)
    return Start.now(config) if digests is None else Start(config, digests)


def free_evaluation_folder(folder: Path) -> Path:
    """Returns the first `evals/N` in a folder that does not exist yet."""
    number = 1
    while (folder / _EVALS / str(number)).exists():
        number += 1
    return folder / _EVALS / str(number)


def _set_evaluation_aside(folder: Path) -> Path:
    """Returns where the files went. A run that starts with no checkpoint would empty the folder's records."""
    files = [path for path in folder.iterdir() if path.name not in (run_files.RUN_LOCK, _EVALS)]
    aside = free_evaluation_folder(folder)
    aside.mkdir(parents=True)
    for path in files:
        path.rename(aside / path.name)
    return aside


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the contents of one of the run's small records, or None if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        raise InstarError(f"{path} is damaged. The run can go on without it, so remove it") from None


def _check_resume(start: Start, step: int) -> list[str]:
    """Raises InstarError unless the run can go on from its checkpoint at `step`. Returns warnings for the user."""
    config = start.config
    earlier = start_of_step(Path(config.run.dir), step).moved_to(start)
    warnings = []
    for key in ("model.name", "sft.data"):
        old_path = get_value(earlier.config, key)
        new_path = get_value(config, key)
        is_gone = str(old_path).startswith("/") and not Path(old_path).exists()
        if is_gone and old_path not in earlier.digests and new_path in start.digests:
            warnings.append(f"{old_path} is gone and the run has no digest of it, so {key} is taken to be the same")
            set_value(earlier.config, key, new_path)
    check_resume(config, earlier.config, step)

    # A checkpoint replaces all weights that train, but not an adapter's base or the KL term's reference.
    needs_first_weights = config.lora.rank or config.train.kl_coef or config.train.loop
    if needs_first_weights and config.model.name in edited_paths(earlier, start):
        raise InstarError(
            f"{config.run.dir} cannot resume: {config.model.name} has other weights or another config than when the "
            "run began. Restore them, or choose another run.dir"
        )
    if changes := describe_changes(earlier, start):
        warnings.append(f"the steps after step {step} differ from the earlier ones in {changes}")
    return warnings

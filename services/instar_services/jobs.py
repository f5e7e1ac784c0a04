"""`instar check` and `instar eval`: short runs, each in a folder of its own. A scratch folder stays only on failure."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instar.records import run_files
from instar.records.terminal import printable
from instar_protocol.errors import InstarError
from instar_services.config import Config, load_config
from instar_services.config.overrides import read_overrides
from instar_services.launch.launcher import launch, stop_on_signals
from instar_services.launch.machine import Machine
from instar_services.launch.run_folder import EVAL_RESULT, free_evaluation_folder

_EVAL_PREFIX = "eval_"  # of an evaluation's metrics
_CHECKPOINT_FILE = "instar.json"  # tells a run's checkpoint from a model's folder
_MODEL_FILES = ("config.json", "adapter_config.json")  # a model's folder has the first, and an adapter's the second


def check(config_path: Path, overrides: Sequence[str]) -> None:
    """Tries a config's model on its engines and trainer, and prints each finding. Raises InstarError if any failed."""
    scratch = _scratch_folder("check")
    config = load_config(config_path, [*overrides, *_own_settings(scratch)])
    stop_on_signals()
    launch(config, "check", Machine())

    findings = json.loads((scratch / run_files.FINDINGS).read_text())
    for finding in findings:
        verdict = "ok  " if finding["passed"] else "FAIL"
        print(printable(f"{verdict}  {finding['topic']}: {finding['detail']}"))
    if not all(finding["passed"] for finding in findings):
        raise InstarError(f"the check failed; the services' logs are in {scratch / 'logs'}")
    shutil.rmtree(scratch)


def evaluate(config_path: Path, overrides: Sequence[str], model: str, samples: int | None) -> None:
    """Scores a model on `data.eval`, and prints the metrics as JSON. An empty `model` or `samples` is the config's."""
    scratch = _scratch_folder("eval")
    kept = _folder_to_keep(overrides)
    folder = kept or scratch / "run"
    config = load_config(config_path, [*overrides, *_own_settings(folder)], trains=False)
    if not config.evaluates:
        raise InstarError("instar eval needs prompts in data.eval, or agent.env and eval.seeds")
    model_name = model or config.model.name
    if model:
        config.model.name = _loadable_model(model, config, scratch / "model")
    if samples:
        config.eval.samples_per_prompt = samples
    config.train = config.train.for_eval()
    stop_on_signals()
    launch(config, "eval", Machine())

    line = json.loads((folder / run_files.METRICS).read_text())
    metrics = {name.removeprefix(_EVAL_PREFIX): value for name, value in line.items() if name.startswith(_EVAL_PREFIX)}
    if kept:
        run_files.replace_file(folder / EVAL_RESULT, json.dumps({"model": model_name, **metrics}))
        print(printable(f"The transcripts and logs are in {folder}"))
    else:
        print("To keep the transcripts and logs, add run.dir=FOLDER to the command.")
    print(json.dumps(metrics))
    shutil.rmtree(scratch, ignore_errors=True)  # it need not exist


def _folder_to_keep(overrides: Sequence[str]) -> Path | None:
    """Returns the command line's `run.dir`, or a new folder inside it if it is in use. The file's is the real run's."""
    given = read_overrides(overrides).get("run.dir")
    if not given:
        return None
    folder = Path(given).expanduser().resolve()
    is_in_use = folder.is_dir() and any(folder.iterdir())
    return free_evaluation_folder(folder) if is_in_use else folder


def _loadable_model(model: str, config: Config, converted: Path) -> str:
    """Returns a hub id or an absolute folder for `--model`. A checkpoint is first written to `converted` as a model."""
    path = Path(model)
    if (path / _CHECKPOINT_FILE).exists():
        _convert(path, config, converted)
        return str(converted.resolve())
    is_local = Path(path.parts[0]).exists()
    if is_local and not any((path / name).exists() for name in _MODEL_FILES):
        raise InstarError(f"--model: {model} is neither a model's folder, such as a run's final, nor a checkpoint")
    return str(path.resolve()) if path.is_dir() else model


def _convert(checkpoint: Path, config: Config, converted: Path) -> None:
    """The config of the run that wrote the checkpoint knows its model and adapters best, if that is still there."""
    from instar_services.trainer.converting import convert_checkpoint  # imports torch, which takes seconds

    run_config = checkpoint.resolve().parents[1] / run_files.CONFIG
    trained_with = load_config(run_config) if run_config.exists() else copy.deepcopy(config)
    convert_checkpoint(trained_with, checkpoint, converted)


def _scratch_folder(job: str) -> Path:
    return Path(tempfile.gettempdir(), f"instar-{job}-{os.urandom(6).hex()}")


def _own_settings(folder: Path) -> list[str]:
    """These keep the job apart from the config's real run: from its folder, its name on the bus, and its trackers."""
    return [f"run.dir={folder}", "run.name=", "log.tensorboard=false", "log.wandb="]

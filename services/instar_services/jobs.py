"""`instar check` and `instar eval`: short runs in a scratch folder, which is kept only if they fail."""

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
from instar_services.launch.launcher import launch, stop_on_signals
from instar_services.launch.machine import Machine

_EVAL_PREFIX = "eval_"  # of an evaluation's metrics
_CHECKPOINT_FILE = "instar.json"  # tells a run's checkpoint from a model's folder


def check(config_path: Path, overrides: Sequence[str]) -> None:
    """Tries a config's model on its engines and trainer, and prints each finding. Raises InstarError if any failed."""
    folder = _scratch_folder("check")
    config = load_config(config_path, [*overrides, *_scratch_overrides(folder)])
    stop_on_signals()
    launch(config, "check", Machine())

    findings = json.loads((folder / run_files.FINDINGS).read_text())
    for finding in findings:
        verdict = "ok  " if finding["passed"] else "FAIL"
        print(printable(f"{verdict}  {finding['topic']}: {finding['detail']}"))
    if not all(finding["passed"] for finding in findings):
        raise InstarError(f"the check failed; the services' logs are in {folder / 'logs'}")
    shutil.rmtree(folder)


def evaluate(config_path: Path, overrides: Sequence[str], model: str, samples: int | None) -> None:
    """Scores a model on `data.eval`, and prints the metrics as JSON. An empty `model` or `samples` is the config's."""
    scratch = _scratch_folder("eval")
    config = load_config(config_path, [*overrides, *_scratch_overrides(scratch / "run")], trains=False)
    if not config.data.eval:
        raise InstarError("instar eval needs prompts in data.eval")
    if model:
        config.model.name = _loadable_model(model, config, scratch / "model")
    if samples:
        config.eval.samples_per_prompt = samples
    config.train = config.train.for_eval()
    stop_on_signals()
    launch(config, "eval", Machine())

    line = json.loads((scratch / "run" / run_files.METRICS).read_text())
    metrics = {name.removeprefix(_EVAL_PREFIX): value for name, value in line.items() if name.startswith(_EVAL_PREFIX)}
    print(json.dumps(metrics))
    shutil.rmtree(scratch)


def _loadable_model(model: str, config: Config, converted: Path) -> str:
    """Returns a hub id or an absolute folder for `--model`. A checkpoint is first written to `converted` as a model."""
    path = Path(model)
    if (path / _CHECKPOINT_FILE).exists():
        _convert(path, config, converted)
        return str(converted.resolve())
    is_local = Path(path.parts[0]).exists()
    if is_local and not (path / "config.json").exists():
        raise InstarError(f"--model: {model} is neither a model's folder, such as a run's final, nor a checkpoint")
    return str(path.resolve()) if path.is_dir() else model


def _convert(checkpoint: Path, config: Config, converted: Path) -> None:
    """The config of the run that wrote the checkpoint knows its model and adapters best, if that is still there."""
    from instar_services.trainer.service import convert_checkpoint  # imports torch, which takes seconds

    run_config = checkpoint.resolve().parents[1] / run_files.CONFIG
    trained_with = load_config(run_config) if run_config.exists() else copy.deepcopy(config)
    convert_checkpoint(trained_with, checkpoint, converted)


def _scratch_folder(job: str) -> Path:
    return Path(tempfile.gettempdir(), f"instar-{job}-{os.urandom(6).hex()}")


def _scratch_overrides(folder: Path) -> list[str]:
    """These keep the job apart from the config's real run: from its folder, its name on the bus, and its trackers."""
    return [f"run.dir={folder}", "run.name=", "log.tensorboard=false", "log.wandb="]

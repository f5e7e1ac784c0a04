"""Turns a run's sharded checkpoint into a Hugging Face model, in this one process and on the CPU."""

from collections.abc import Sequence
from pathlib import Path

from instar.records import history, run_files
from instar_protocol.errors import InstarError
from instar_services.config import Config, load_config
from instar_services.config.changes import Start
from instar_services.launch.run_folder import start_of_step
from instar_services.trainer.setup import load_policy


def export_model(run_folder: Path, out: Path, step: int | None, dtype: str, overrides: Sequence[str] = ()) -> Path:
    """Writes the checkpoint of a step, or else the latest, as a model. Returns that checkpoint's folder."""
    checkpoints = {int(path.name.removeprefix("step-")): path for path in run_files.checkpoints(run_folder)}
    if not checkpoints:
        raise InstarError(f"{run_folder} has no checkpoint")
    if step is None:
        step = max(checkpoints)
    if step not in checkpoints:
        kept = ", ".join(map(str, checkpoints))
        raise InstarError(f"{run_folder} has no checkpoint of step {step}, only of {kept}: see train.keep_checkpoints")
    if out.exists():
        raise InstarError(f"{out} already exists; choose another --model")
    config_file = history.folder_of_step(run_folder, step) / run_files.CONFIG
    if not config_file.exists():
        raise InstarError(f"{run_folder} has no {run_files.CONFIG}: use policy.load_checkpoint and policy.save")
    convert_checkpoint(load_config(config_file, overrides), checkpoints[step], out, dtype)
    return checkpoints[step]


def convert_checkpoint(config: Config, checkpoint: Path, folder: Path, dtype: str = "float32") -> None:
    """Writes a checkpoint of a run with this config as a model, however many ranks the run had."""
    if config.lora.rank:
        _require_same_base(config, checkpoint)
    config.model.device = "cpu"
    config.train = config.train.for_eval()
    policy = load_policy(config)
    policy.load_checkpoint(checkpoint)
    policy.save(folder, dtype=dtype)


def _require_same_base(config: Config, checkpoint: Path) -> None:
    """The checkpoint has only adapters, and on other weights those would silently make another model."""
    run_folder = checkpoint.resolve().parents[1]
    step = checkpoint.name.removeprefix("step-")
    if not step.isdigit() or not (run_folder / run_files.CONFIG).exists():  # it has left its run
        return
    then = start_of_step(run_folder, int(step))
    digest = then.digests.get(then.config.model.name)
    if digest and digest != Start.now(config).digests.get(config.model.name):
        raise InstarError(
            f"{config.model.name} is not the model on which the run trained its adapters. Restore that, or for "
            "`instar export` add model.name=FOLDER with a copy of it"
        )

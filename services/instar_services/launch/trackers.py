"""Copies the lines of metrics.jsonl to TensorBoard and Weights & Biases. Neither can hold up or end a run."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event, Thread

import msgspec

from instar.records.run_files import METRICS
from instar_protocol.errors import InstarError, describe
from instar_services.config import Config
from instar_services.launch.display import Display, Follower

WriteLine = Callable[[dict[str, float]], object]  # gives a tracker one line of metrics

_PACKAGES = ("tensorboard", "wandb")  # each is also the key in the config's `log` that turns its tracker on
_POLL_SECONDS = 1
_FINISH_SECONDS = 120.0


def check_trackers(config: Config) -> None:
    """Raises InstarError if the config turns on a tracker whose package is not installed."""
    for name in _enabled_trackers(config):
        if not importlib.util.find_spec(name):
            raise InstarError(f"log.{name} needs its package: pip install {name}")


@contextlib.contextmanager
def tracking(config: Config, say: Callable[[str], object], show_progress: bool = False) -> Iterator[None]:
    """Feeds each of the config's trackers on a thread of its own, while the block runs.

    `say` reports a tracker that fails. `show_progress` adds a tracker that prints each line of metrics.
    """
    names = _enabled_trackers(config)
    if show_progress:
        names.append("progress")
    run_ended = Event()
    threads = []
    for name in names:
        metrics = Follower(Path(config.run.dir, METRICS))
        thread = Thread(target=_feed_tracker, args=(name, config, metrics, run_ended, say), daemon=True)
        thread.start()
        threads.append(thread)
    try:
        yield
    finally:
        run_ended.set()
        for thread in threads:
            thread.join(_FINISH_SECONDS)


def _enabled_trackers(config: Config) -> list[str]:
    return [name for name in _PACKAGES if getattr(config.log, name)]


def _feed_tracker(name: str, config: Config, metrics: Follower, run_ended: Event, say: Callable[[str], object]) -> None:
    open_tracker = {"tensorboard": _open_tensorboard, "wandb": _open_wandb, "progress": _open_progress}[name]
    try:
        with open_tracker(config) as write_line:
            is_last_round = False
            while not is_last_round:
                is_last_round = run_ended.wait(_POLL_SECONDS)
                for line in _new_lines(metrics):
                    write_line(line)
    except Exception as error:
        say(f"log.{name} has stopped, and the run goes on: {describe(error)}")


def _new_lines(metrics: Follower) -> Iterator[dict[str, float]]:
    for text in metrics.read():
        try:
            line = {name: value for name, value in json.loads(text).items() if value is not None}
        except (ValueError, AttributeError):  # the text was read across the cut that a resuming trainer makes
            continue
        yield line


@contextlib.contextmanager
def _open_progress(config: Config) -> Iterator[WriteLine]:
    yield Display(config.train.steps, plain=True).show_metrics


@contextlib.contextmanager
def _open_tensorboard(config: Config) -> Iterator[WriteLine]:
    from tensorboard.summary import Writer

    writer = Writer(str(Path(config.run.dir, "tensorboard")))

    def write_line(line: dict[str, float]) -> None:
        for name in line.keys() - {"step", "sft_step"}:
            step = line.get("sft_step", line["step"])
            writer.add_scalar(name, line[name], int(step))
        writer.flush()

    with contextlib.closing(writer):
        yield write_line


@contextlib.contextmanager
def _open_wandb(config: Config) -> Iterator[WriteLine]:
    import wandb

    with wandb.init(
        project=config.log.wandb,
        id=config.run.name,
        name=config.run.name,
        resume="allow",
        dir=config.run.dir,
        config=msgspec.to_builtins(config),
        settings=wandb.Settings(console="off", silent=True),
    ) as run:
        run.define_metric("*", step_metric="step")  # W&B's own step may never go back, as a resumed run's does
        run.define_metric("sft_loss", step_metric="sft_step")
        yield run.log

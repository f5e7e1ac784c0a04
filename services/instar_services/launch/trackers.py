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

Write = Callable[[dict[str, float]], object]
_FINISH_SECONDS = 120.0


def check_trackers(config: Config) -> None:
    for name in _TRACKERS:
        if getattr(config.log, name) and not importlib.util.find_spec(name):
            raise InstarError(f"log.{name} needs its package: pip install {name}")


@contextlib.contextmanager
def tracking(config: Config, say: Callable[[str], object], show_progress: bool = False) -> Iterator[None]:
    ended = Event()

    def copy(name: str, lines: Follower) -> None:
        try:
            with _TRACKERS.get(name, _progress)(config) as write:
                last = False
                while not last:
                    last = ended.wait(1)
                    for line in _parsed(lines.read()):
                        write(line)
        except Exception as error:
            say(f"log.{name} has stopped, and the run goes on: {describe(error)}")

    names = [name for name in _TRACKERS if getattr(config.log, name)] + ["progress"] * show_progress
    threads = [Thread(target=copy, args=(n, Follower(Path(config.run.dir, METRICS))), daemon=True) for n in names]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join(_FINISH_SECONDS)


def _parsed(texts: list[str]) -> Iterator[dict[str, float]]:
    for text in texts:
        with contextlib.suppress(ValueError, AttributeError):  # read across the cut that a resuming trainer makes
            yield {name: value for name, value in json.loads(text).items() if value is not None}


@contextlib.contextmanager
def _progress(config: Config) -> Iterator[Write]:
    yield Display(config.train.steps, plain=True).show_metrics


@contextlib.contextmanager
def _tensorboard(config: Config) -> Iterator[Write]:
    from tensorboard.summary import Writer

    def write(line: dict[str, float]) -> None:
        for name in line.keys() - {"step", "sft_step"}:
            writer.add_scalar(name, line[name], int(line.get("sft_step", line["step"])))
        writer.flush()

    with contextlib.closing(Writer(str(Path(config.run.dir, "tensorboard")))) as writer:
        yield write


@contextlib.contextmanager
def _wandb(config: Config) -> Iterator[Write]:
    import wandb

    name, settings = config.run.name, wandb.Settings(console="off", silent=True)
    values = msgspec.to_builtins(config)
    with wandb.init(
        project=config.log.wandb,
        id=name,
        name=name,
        resume="allow",
        dir=config.run.dir,
        config=values,
        settings=settings,
    ) as run:
        run.define_metric("*", step_metric="step")  # its own step may never go back, as a resumed run's does
        run.define_metric("sft_loss", step_metric="sft_step")
        yield run.log


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}

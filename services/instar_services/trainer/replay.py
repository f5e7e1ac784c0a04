"""`instar replay`: the stock trainer on a recorded run's batches, with no bus and no engine."""

import itertools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import instar
from instar.records import history, run_files
from instar.records.decoding import load_tokenizer
from instar.run.alerts import MAX_GATED_FRACTION
from instar.run.metrics import batch_metrics, total_statistics, training_metrics
from instar.weights import ranks
from instar_services.config import Config, dump_config, load_config
from instar_services.config.changes import describe_changes
from instar_services.launch.display import Display
from instar_services.launch.run_folder import start_of_step
from instar_services.trainer.loop import warm_start
from instar_services.trainer.update import Learner

_CHANGEABLE_KEYS = ("train.", "lora.", "sft.", "model.", "run.seed")  # prefixes; other keys only shape the data
_COMPARED_METRICS = ("grad_norm", "lr")  # with the recorded run's
_RELATIVE_TOLERANCE = 0.02


def replay(source: Path, out: Path, overrides: Sequence[str]) -> None:
    """Trains on the steps that the run in `source` recorded, and writes metrics and `final/` into `out`."""
    config = _load_replay_config(source, out, overrides)
    torch.manual_seed(config.run.seed)
    run: Any = _OfflineRun(out, steps=min(config.train.steps, run_files.trained_steps(source)))
    learner = Learner(run, config)
    recorded_tokenizer = load_tokenizer(source)
    if learner.policy.tokenizer.get_vocab() != recorded_tokenizer.get_vocab():
        raise instar.InstarError(f"{config.model.name} has another tokenizer than the recorded run")
    if ranks.rank() == 0:
        out.mkdir(parents=True, exist_ok=True)
        run_files.replace_file(out / run_files.CONFIG, dump_config(config))
    expected_metrics = {} if overrides else _recorded_metrics(source)  # other settings are meant to give other figures
    run.warn_of_changed_settings(source)

    if config.sft.data:
        warm_start(run, learner.policy, config)
    batches = instar.recorded_batches(source, max_lag=config.train.max_lag)
    for batch in itertools.islice(batches, config.train.steps):
        started = time.monotonic()
        run.metrics = {"step": batch.step, **batch_metrics(batch, dropped=[])}
        learner.learn(batch)
        statistics = total_statistics(learner.policy, batch)
        seconds = time.monotonic() - started
        run.metrics |= training_metrics(statistics, run.metrics["sampled_tokens"], seconds, probe_gap=0.0)
        del run.metrics["consistency_gap"]  # there is no engine to compare with
        run.write_metrics()
        run.warn_of_trouble(expected_metrics.get(batch.step, {}))
    learner.policy.save(out / "final")


class _OfflineRun:
    """Stands in for an `instar.Run`: collects each step's metrics, and writes and shows them."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.metrics: dict[str, float] = {"step": 0}  # of the current step
        self._folder = folder
        self._display = Display(steps, plain=True)
        self._warned_of: set[str] = set()

    def log(self, **values: float) -> None:
        """Adds numbers to the step's metrics. Each step of a warm start gets a line of its own."""
        self.metrics |= values
        if "sft_step" in values:
            self.write_metrics()

    def write_metrics(self) -> None:
        """Appends the step's metrics to metrics.jsonl, and shows them."""
        if ranks.rank() == 0:
            run_files.append_metrics(self._folder, self.metrics)
            self._display.show_metrics(self.metrics)

    def warn_of_changed_settings(self, source: Path) -> None:
        """Warns if the recorded run changed its settings on a resume, since a replay uses the latest throughout."""
        for earlier, later in itertools.pairwise(history.entries(source)):
            before = start_of_step(source, earlier.first_step)
            after = start_of_step(source, later.first_step)
            changes = describe_changes(before, after)
            if changes and ranks.rank() == 0:
                problem = f"at step {later.first_step} the run changed {changes}"
                self._display.warn(f"{problem}. The replay has the latest settings throughout")

    def warn_of_trouble(self, recorded: dict[str, Any]) -> None:
        """Warns, once for each kind of trouble, if the replay has left the course of the `recorded` step."""
        troubles = {}
        if self.metrics["gated_fraction"] > MAX_GATED_FRACTION:
            troubles["gate"] = "the gate rejects most sequences, since the policy is far from the one that sampled them"
        for name in _COMPARED_METRICS:
            expected = recorded.get(name)
            if expected is not None and not math.isclose(self.metrics[name], expected, rel_tol=_RELATIVE_TOLERANCE):
                troubles["course"] = f"{name} is {self.metrics[name]:.3g}, where the run had {expected:.3g}"
        if ranks.rank() == 0:
            for kind in troubles.keys() - self._warned_of:
                self._display.warn(f"in step {self.metrics['step']}, {troubles[kind]}")
        self._warned_of |= troubles.keys()


def _recorded_metrics(source: Path) -> dict[int, dict[str, Any]]:
    """Returns the metrics of each training step of the run in `source`, by step."""
    return {row["step"]: row for row in run_files.read_metrics(source) if "reward" in row}


def _load_replay_config(source: Path, out: Path, overrides: Sequence[str]) -> Config:
    """Returns the recorded run's config with the overrides, or raises InstarError if a replay cannot work."""
    needed_files = (run_files.CONFIG, run_files.TRAJECTORIES, run_files.TOKENIZER)
    if not all((source / name).exists() for name in needed_files) or not run_files.trained_steps(source):
        raise instar.InstarError(f"{source} is not the folder of an `instar run` that has made a step")
    for override in overrides:
        if not override.startswith(_CHANGEABLE_KEYS):
            problem = f"{override} has no effect on recorded data"
            raise instar.InstarError(f"{problem}; change [train], [lora], [sft] or [model]")
    config = load_config(source / run_files.CONFIG, [*overrides, f"run.dir={out}", "rollout.ahead=0"])
    if config.train.loop or config.train.distills:
        raise instar.InstarError("replay is for the stock loop with no teacher; else use instar.recorded_batches()")

    ranks.join()
    out_is_taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    if any(ranks.gather(out_is_taken)):
        raise instar.InstarError(f"{out} is not empty; choose another --out")
    if ranks.count() == 1:  # the gradient does not depend on how the recorded run was split
        config.train.ranks = 1
        config.train.tensor_parallel = 1
        config.train.expert_parallel = 1
        config.train.context_parallel = 1
    return config

"""The stock trainer on a recorded run's batches, with no bus and no engine."""

import itertools
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

import instar
from instar.records import run_files
from instar.run.metrics import batch_metrics, training_metrics, whole_tally
from instar.weights import ranks
from instar_services.config import Config, dump_config, load_config
from instar_services.launch.display import Display
from instar_services.trainer.loop import warm_start
from instar_services.trainer.update import Learner

_CHANGEABLE = ("train.", "lora.", "sft.", "model.", "run.seed")


class _Recorder:
    """Stands in for the run: collects each step's metrics, and writes and shows them."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder = folder
        self.display = Display(steps, plain=True)
        self.line: dict[str, float] = {"step": 0}
        self._warned: set[str] = set()

    def log(self, **values: float) -> None:
        self.line |= values
        if "sft_step" in values:
            self.write()

    def write(self) -> None:
        if ranks.rank() == 0:
            run_files.append_metrics(self.folder, self.line)
            self.display.show_metrics(self.line)

    def warn_of_trouble(self, recorded: dict[str, Any]) -> None:
        """Warns, once for each kind of trouble, if the replay has left the course of the `recorded` step."""
        troubles = {}
        if self.line["gated_fraction"] > 0.5:
            troubles["gate"] = "the gate rejects most sequences, since the policy is far from the one that sampled them"
        for name in ("grad_norm", "lr"):
            if recorded.get(name) is not None and not math.isclose(self.line[name], recorded[name], rel_tol=0.02):
                troubles["course"] = (
                    f"{name} is {self.line[name]:.3g}, where the run had {recorded[name]:.3g}. "
                    "Did its settings change when it resumed?"
                )
        if ranks.rank() == 0:
            for kind in troubles.keys() - self._warned:
                self.display.say(f"warning: in step {self.line['step']}, {troubles[kind]}", "yellow")
        self._warned |= troubles.keys()


def replay(source: Path, out: Path, overrides: Sequence[str]) -> None:
    """Trains on the steps that the run in `source` recorded, and writes metrics and `final/` into `out`."""
    config = _config(source, out, overrides)
    torch.manual_seed(config.run.seed)
    run: Any = _Recorder(out, min(config.train.steps, run_files.trained_steps(source)))
    learner = Learner(run, config)
    if learner.policy.tokenizer.get_vocab() != Tokenizer.from_file(str(source / run_files.TOKENIZER)).get_vocab():
        raise instar.InstarError(f"{config.model.name} has another tokenizer than the recorded run")
    if ranks.rank() == 0:
        out.mkdir(parents=True, exist_ok=True)
        run_files.replace_file(out / run_files.CONFIG, dump_config(config))
    lines = map(json.loads, (source / run_files.METRICS).read_text().split("\n")[:-1])  # the last may be unfinished
    recorded = {} if overrides else {line["step"]: line for line in lines if "reward" in line}
    if config.sft.data:
        warm_start(run, learner.policy, config)
    for batch in itertools.islice(instar.recorded_batches(source, max_lag=config.train.max_lag), config.train.steps):
        started = time.monotonic()
        sampled = batch_metrics(batch, [])
        run.line = {"step": batch.step, **sampled}
        learner.learn(batch)
        statistics = whole_tally(learner.policy, batch)
        run.log(**training_metrics(statistics, sampled, time.monotonic() - started, 0.0))
        del run.line["consistency_gap"]  # there is no engine to compare with
        run.write()
        run.warn_of_trouble(recorded.get(batch.step, {}))
    learner.policy.save(out / "final")


def _config(source: Path, out: Path, overrides: Sequence[str]) -> Config:
    """Returns the recorded run's config with the overrides, once it is sure that a replay can work."""
    needed = (run_files.CONFIG, run_files.TRAJECTORIES, run_files.TOKENIZER)
    if not (all((source / name).exists() for name in needed) and run_files.trained_steps(source)):
        raise instar.InstarError(f"{source} is not the folder of an `instar run` that has made a step")
    if fixed := [text for text in overrides if not text.startswith(_CHANGEABLE)]:
        raise instar.InstarError(f"{fixed[0]} has no effect on recorded data; change [train], [lora], [sft] or [model]")
    config = load_config(source / run_files.CONFIG, [*overrides, f"run.dir={out}", "rollout.ahead=0"])
    if config.train.loop or config.train.distills:
        raise instar.InstarError("replay is for the stock loop with no teacher; else use instar.recorded_batches()")
    ranks.join()
    if any(ranks.gather(out.exists() and (not out.is_dir() or any(out.iterdir())))):
        raise instar.InstarError(f"{out} is not empty; choose another --out")
    if ranks.count() == 1:  # the gradient does not depend on the split
        train = config.train
        train.ranks = train.tensor_parallel = train.expert_parallel = train.context_parallel = 1
    return config

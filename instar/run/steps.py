"""Where a run stands: how many steps it has finished, and what is known of the step that the loop is in."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from instar.batch import Batch, BatchStatistics
from instar.records import history, run_files
from instar.run.commands import RankState
from instar.run.metrics import total_statistics
from instar_protocol.errors import InstarError

_IDENTIFYING_METRICS = {"step", "reward", "eval_reward"}  # readers of metrics.jsonl tell its lines apart by these
# A loop's own value takes the place of any other of a step's metrics, so that a new metric never breaks a loop.
RESERVED_METRICS = {
    *("step", "version", "reward", "unfiltered_reward", "lag", "max_lag"),
    *("episodes", "failed_episodes", "truncated_episodes", "dropped_groups"),
    *("sampled_tokens", "stale_tokens", "forwarded_tokens", "seconds", "train_seconds", "tokens_per_second"),
    *("logprob_gap", "consistency_gap", "gated_fraction"),
}


@dataclass
class OpenStep:
    """A step whose batch the loop has got, and which is not yet recorded."""

    batch: Batch
    drop_reasons: dict[str, str]  # by task id: why a group that the step used up does not train, if it does not
    batch_metrics: dict[str, float]  # of the batch as it came, before the loop could change it
    logged: dict[str, float]  # the seconds of waiting and pushing, and the values of `run.log`
    starts_on_published_weights: bool  # false if the loop has had a batch since its last publish


class Steps:
    """The state that batches, pushes, evaluations and checkpoints share on rank 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.finished = 0  # also counts the steps of a restored checkpoint
        self.open: OpenStep | None = None
        self.resume_was_called = False
        self.pending_rollback: Callable[[], None] | None = None  # cuts the folder back to the restored checkpoint
        self.has_trained = False  # whether this process has finished a step

    def begin_writing(self) -> None:
        """Call this before adding to the run's records. A resume that is refused before then leaves them alone."""
        if self.pending_rollback:
            self.pending_rollback()
            self.pending_rollback = None

    def note_settings(self) -> None:
        """Notes in the run's history that the step which is ending, and all later ones, have this start's settings."""
        if not self.has_trained:
            self.has_trained = True
            history.cut_back(self.folder, self.finished)
            history.record(self.folder, first_step=self.finished + 1)

    def log(self, values: dict[str, float]) -> None:
        """Adds the values to the open step's metrics. With no open step, writes them at once."""
        numbers = {name: int(value) if isinstance(value, int) else float(value) for name, value in values.items()}
        if self.open:
            self.open.logged |= numbers
            return
        refuse_own_metrics(numbers.keys(), _IDENTIFYING_METRICS)
        self.begin_writing()
        run_files.append_metrics(self.folder, {"step": self.finished, **numbers})


def refuse_own_metrics(logged: Set[str], own: Set[str]) -> None:
    """Raises InstarError if the loop has logged a value under a name that the run itself uses."""
    if clashes := logged & own:
        raise InstarError(f"run.log() cannot replace the run's own {', '.join(sorted(clashes))}")


def step_statistics(local: RankState) -> BatchStatistics:
    """Returns what all ranks together have seen of the latest batch. Every rank must call."""
    return total_statistics(local.policy, local.batch)

"""The settings that a loop gives to `connect`, `batches` and `evaluate`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from instar.run.curriculum import Curriculum
from instar_protocol.messages import Group, Prompt, Sampling


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `connect` that apply to a whole run."""

    folder: Path
    seed: int = 0  # of the prompts' order and of sampling
    engines: int = 1  # how many the first publish waits for
    timeout: float = 1800.0  # seconds, for each wait for a service or for the next group
    consistency_tolerance: float | None = None  # the largest mean log-prob gap; by default, set by the dtype
    routing_replay: bool | None = None  # by default, on if the model has experts and the engines can report them
    push_timeout: float = 60.0  # seconds, for one bucket or for the push group to form
    delta_pushes: bool = True  # whether a push may send only the values that changed
    retention_gb: float = 1.0  # of trajectories that the bus keeps for slow subscribers
    reference_check: bool = True  # whether the first push is checked against plain Transformers
    stall_timeout: float = 0.0  # seconds of standstill after which the process exits; with 0 it only warns


@dataclass(frozen=True)
class RolloutSettings:
    """How each prompt is rolled out, and which groups are wanted."""

    samples: int | Callable[[Prompt], int]  # episodes for each prompt
    sampling: Sampling
    max_length: int  # tokens in an episode's context
    keep: Callable[[Group], bool] | None = None  # a group that it refuses is replaced
    eval_step: int | None = None  # for an evaluation, the step after which it scores the weights
    curriculum: Curriculum | None = None
    max_lag: int = 0  # these two decide which replies of an earlier loop's journals are used
    on_policy: bool = True

"""Instar's library: what a training loop needs. Agents import `instar.agents`, losses `instar.algorithms`."""

import importlib
from typing import TYPE_CHECKING, Any

from instar.data.mix import Mix
from instar.data.prompts import read_prompts
from instar.sampling_params import SamplingParams
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Group, Prompt, Segment, StepEvent, Turn

if TYPE_CHECKING:
    from instar.batch import Batch, BatchShare
    from instar.forks import batches_with_forks, fork
    from instar.policy.lora import Lora
    from instar.policy.micro_batch import MicroBatch, Part
    from instar.policy.optimizer import OffloadedAdamW
    from instar.policy.policy import Policy, Scores
    from instar.policy.supervised import supervised_batches
    from instar.records.recorded import recorded_batches
    from instar.records.subscription import Record, subscribe
    from instar.run.connection import connect, launch
    from instar.run.curriculum import Curriculum
    from instar.run.handle import Run

__all__ = [
    "Batch",
    "BatchShare",
    "Curriculum",
    "Episode",
    "Group",
    "InstarError",
    "Lora",
    "MicroBatch",
    "Mix",
    "OffloadedAdamW",
    "Part",
    "Policy",
    "Prompt",
    "Record",
    "Run",
    "SamplingParams",
    "Scores",
    "Segment",
    "StepEvent",
    "Turn",
    "batches_with_forks",
    "connect",
    "fork",
    "launch",
    "read_prompts",
    "recorded_batches",
    "subscribe",
    "supervised_batches",
]

# The module of each name that loads on first use. Most of these need torch, which takes seconds to import.
_LAZY_MODULES = {
    "Batch": "instar.batch",
    "BatchShare": "instar.batch",
    "Curriculum": "instar.run.curriculum",
    "Lora": "instar.policy.lora",
    "MicroBatch": "instar.policy.micro_batch",
    "OffloadedAdamW": "instar.policy.optimizer",
    "Part": "instar.policy.micro_batch",
    "Policy": "instar.policy.policy",
    "Record": "instar.records.subscription",
    "Run": "instar.run.handle",
    "Scores": "instar.policy.policy",
    "batches_with_forks": "instar.forks",
    "connect": "instar.run.connection",
    "fork": "instar.forks",
    "launch": "instar.run.connection",
    "recorded_batches": "instar.records.recorded",
    "subscribe": "instar.records.subscription",
    "supervised_batches": "instar.policy.supervised",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'instar' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)

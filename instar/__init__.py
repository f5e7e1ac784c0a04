"""Instar's library: what a training loop needs. Agents import `instar.agents`, losses `instar.algorithms`."""

import importlib
from typing import TYPE_CHECKING, Any

from instar.data.mix import Mix
from instar.data.prompts import read_prompts
from instar.sampling_params import SamplingParams
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Group, Prompt, Segment, StepEvent, Turn

if TYPE_CHECKING:
    from instar.batch import Batch
    from instar.policy.lora import Lora
    from instar.policy.micro_batch import MicroBatch, Part
    from instar.policy.optimizer import OffloadedAdamW
    from instar.policy.policy import Policy, Scores
    from instar.policy.supervised import supervised_batches
    from instar.records.recorded import recorded_batches
    from instar.records.subscription import Record, subscribe
    from instar.run.handle import Run, connect, launch

__all__ = [
    "Batch",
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
    "connect",
    "launch",
    "read_prompts",
    "recorded_batches",
    "subscribe",
    "supervised_batches",
]

# Most of these need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "batch": ["Batch"],
    "policy.lora": ["Lora"],
    "policy.optimizer": ["OffloadedAdamW"],
    "policy.micro_batch": ["MicroBatch", "Part"],
    "policy.policy": ["Policy", "Scores"],
    "records.recorded": ["recorded_batches"],
    "records.subscription": ["Record", "subscribe"],
    "run.handle": ["Run", "connect", "launch"],
    "policy.supervised": ["supervised_batches"],
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"instar.{module}"), name)
    raise AttributeError(f"module 'instar' has no attribute {name!r}")

"""Instar's library: what a training loop needs. Agents import `instar.agents`, losses `instar.algorithms`."""

import importlib
from typing import TYPE_CHECKING, Any

from instar.prompts import read_prompts
from instar.sampling_params import SamplingParams
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Group, Prompt, Segment, Turn

if TYPE_CHECKING:
    from instar.batch import Batch
    from instar.policy.lora import Lora
    from instar.policy.optimizer import OffloadedAdamW
    from instar.policy.packing import Part
    from instar.policy.policy import Policy, Scores
    from instar.run.handle import Run, connect, launch
    from instar.supervised import supervised_batches

__all__ = [
    "Batch",
    "Episode",
    "Group",
    "InstarError",
    "Lora",
    "OffloadedAdamW",
    "Part",
    "Policy",
    "Prompt",
    "Run",
    "SamplingParams",
    "Scores",
    "Segment",
    "Turn",
    "connect",
    "launch",
    "read_prompts",
    "supervised_batches",
]

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "Batch": "instar.batch",
    "OffloadedAdamW": "instar.policy.optimizer",
    "Part": "instar.policy.packing",
    "Policy": "instar.policy.policy",
    "Run": "instar.run.handle",
    "Lora": "instar.policy.lora",
    "Scores": "instar.policy.policy",
    "connect": "instar.run.handle",
    "launch": "instar.run.handle",
    "supervised_batches": "instar.supervised",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'instar' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)

"""Reward functions. Each gets what its parameters name: `reply`, `label`, `prompt`, `messages`, or a data column."""

import re


def correct(reply: str, label: str) -> float:
    """Returns 1 if the last integer in the reply is the label."""
    integers = re.findall(r"[0-9]+", reply)
    return float(integers[-1:] == [label])


def finished(finish_reason: str) -> float:
    """Returns 1 if the reply ended by itself, before its token limit."""
    return float(finish_reason == "stop")

"""What a reward function can ask for, in Instar's form, TRL's and verl's. Each call returns fresh copies."""

import copy
from types import SimpleNamespace
from typing import Any

from instar.agents.result import to_plain
from instar.agents.runner import Rollout
from instar.agents.transcript import Side
from instar.data.columns import MISSING, value_at
from instar.tokens.messages import Messages

Arguments = dict[str, Any]


def own_arguments(side: Side, rollout: Rollout) -> Arguments:
    """Returns the values that Instar's own form names, without the row's columns."""
    prompt = rollout.task.prompt
    transcript = side.transcript
    turns = side.episode.turns
    values = {
        "reply": transcript.completion[-1]["content"],
        "messages": transcript.opening + transcript.completion,
        "opening": transcript.opening,
        "prompt": prompt.content,
        "label": prompt.label,
        "row": prompt.row,
        "finish_reason": turns[-1].finish_reason,
        "reply_tokens": turns[-1].end - turns[-1].start,
        "player": side.episode.player,
    }
    return copy.deepcopy(values)


def verl_arguments(side: Side, rollout: Rollout) -> Arguments:
    """Returns what verl's reward manager gives to `compute_score`."""
    prompt = copy.deepcopy(rollout.task.prompt)
    ground_truth = value_at(prompt.row, "reward_model.ground_truth")
    extra_info = prompt.row.get("extra_info") or {}
    if isinstance(extra_info, dict):  # verl counts the prompt, each reply and each observation as a turn
        extra_info |= {"num_turns": 2 * len(side.episode.turns), "rollout_reward_scores": {}}
    return {
        "data_source": prompt.row.get("data_source", prompt.source),
        "solution_str": _completion_text(side, rollout),
        "ground_truth": prompt.label if ground_truth is MISSING else ground_truth,
        "extra_info": extra_info,
    }


def trl_arguments(sides: list[Side], rollout: Rollout, last_step: int) -> Arguments:
    """Returns what TRL's `GRPOTrainer` gives to a reward function. Its two loggers write to the episodes' `info`."""
    prompt = rollout.task.prompt

    def log_extra(column: str, values: list[Any]) -> None:
        for side, value in zip(sides, values, strict=True):
            side.episode.info[column] = to_plain(value)

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [value] * len(sides))

    columns = {name: [copy.deepcopy(value) for _ in sides] for name, value in prompt.row.items() if name != "prompt"}
    return columns | {
        "prompts": [copy.deepcopy(prompt.content) for _ in sides],
        "completions": [_trl_completion(side, rollout) for side in sides],
        "completion_ids": [_completion_ids(side) for side in sides],
        "trainer_state": SimpleNamespace(global_step=rollout.task.min_version, max_steps=last_step),
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def _trl_completion(side: Side, rollout: Rollout) -> str | Messages:
    """Returns text after a prompt that is text, and otherwise messages."""
    if isinstance(rollout.task.prompt.content, str):
        return _completion_text(side, rollout)
    completion = side.transcript.completion
    if rollout.chat.response_template is None and len(completion) == 1 and "tool_calls" not in completion[0]:
        # TRL parses nothing then, so its functions look for <think> in the content.
        return [{"role": "assistant", "content": _completion_text(side, rollout)}]
    return copy.deepcopy(completion)


def _completion_ids(side: Side) -> list[int]:
    """Returns the ids from the first reply in the last reply's segment, up to the end of that last reply."""
    turns = side.episode.turns
    last = turns[-1]
    start = min(turn.start for turn in turns if turn.segment == last.segment)
    return side.episode.segments[last.segment].token_ids[start : last.end].tolist()


def _completion_text(side: Side, rollout: Rollout) -> str:
    return str(rollout.chat.tokenizer.decode(_completion_ids(side), skip_special_tokens=True))

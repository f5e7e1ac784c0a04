"""A run's trajectories as a table with a row for each segment."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instar.run.records import METRICS, read_messages
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, StepEvent


def export(folder: Path, out: Path) -> int:
    """Writes JSON Lines and returns the number of rows."""
    if out.suffix != ".jsonl":
        raise InstarError(f"cannot write {out}: its name must end in .jsonl")
    if out.resolve() == (folder / METRICS).resolve():
        raise InstarError(f"{out} is the run's own metrics file")
    events = (message for message in read_messages(folder) if isinstance(message, StepEvent))
    steps = {task_id: event.step for event in events for task_id in event.trained}
    count = 0
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as file:
        for message in read_messages(folder):
            if isinstance(message, Group):
                for row in _rows(message, steps.get(message.task_id)):
                    file.write(json.dumps(row, allow_nan=False, default=repr) + "\n")
                    count += 1
    return count


def _rows(group: Group, trained_step: int | None) -> Iterator[dict[str, Any]]:
    for episode in group.episodes:
        for index, segment in enumerate(episode.segments):
            turns = [turn for turn in episode.turns if turn.segment == index]
            yield {
                "task_id": group.task_id,
                "episode_id": episode.episode_id,
                "segment": index,
                "purpose": group.purpose,
                "prompt": _finite(group.prompt.content),
                "label": _finite(group.prompt.label),
                "reward": episode.reward,
                "info": _finite(episode.info),
                "stop_reason": episode.stop_reason,
                "trained_step": trained_step,
                "turns": [{"start": t.start, "end": t.end, "finish": t.finish, "reward": t.reward} for t in turns],
                "token_ids": segment.token_ids.tolist(),
                "loss_mask": segment.loss_mask.astype(int).tolist(),
                "logprobs": segment.logprobs.tolist(),
                "versions": segment.versions.tolist(),
                "temperatures": segment.temperatures.tolist(),
            }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Gives a rest to prompts that have lately taught nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from instar.algorithms.filters import has_varied_scores
from instar.data.prompts import as_prompt
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt
from instar_protocol.seeds import derive_seed

_MAX_STREAKS = 1_000_000  # an endless generator never repeats a prompt, so the oldest are forgotten


@dataclass(frozen=True)
class Curriculum:
    """Skips prompts whose episodes all had the same score lately, as when they are always or never solved.

    Attributes:
        patience: A prompt rests after so many such groups in a row.
        rest: It is then skipped so many times, and tried again. If its scores are still equal, it rests again.
    """

    patience: int = 2
    rest: int = 3

    def __post_init__(self) -> None:
        if self.patience < 1 or self.rest < 1:
            raise InstarError("a curriculum needs a patience and a rest of 1 or more")


class Streak(msgspec.Struct, array_like=True):
    """A prompt's latest groups with equal scores."""

    groups: int = 0
    skips_left: int = 0


class Streaks:
    """A curriculum's state. Checkpoints store `by_prompt`."""

    def __init__(self) -> None:
        self.by_prompt: dict[int, Streak] = {}

    def note(self, group: Group, curriculum: Curriculum) -> None:
        """Takes a finished group into account. Fewer than two episodes to compare show nothing."""
        key = _key(group.prompt)
        if has_varied_scores(group):
            self.by_prompt.pop(key, None)
        elif any(len(own.episodes) > 1 for own in group.by_player()):
            streak = self.by_prompt.setdefault(key, Streak())
            streak.groups += 1
            if streak.groups >= curriculum.patience:
                streak.skips_left = curriculum.rest
            if len(self.by_prompt) > _MAX_STREAKS:
                del self.by_prompt[next(iter(self.by_prompt))]

    def draw(self, source: Iterator[Any], count: int) -> tuple[list[Prompt], int]:
        """Returns the next `count` prompts that are not resting, and how many it skipped.

        Each skip shortens a rest, so this ends even if every prompt is resting.
        """
        prompts: list[Prompt] = []
        skipped = 0
        while len(prompts) < count and (item := next(source, _END)) is not _END:
            prompt = as_prompt(item)
            streak = self.by_prompt.get(_key(prompt)) if self.by_prompt else None
            if streak and streak.skips_left:
                streak.skips_left -= 1
                skipped += 1
            else:
                prompts.append(prompt)
        return prompts, skipped


_END = object()


def _key(prompt: Prompt) -> int:
    """Is the same for a prompt before and after its way over the bus. The row counts, since it may hold a seed."""
    return derive_seed(msgspec.json.encode(prompt))

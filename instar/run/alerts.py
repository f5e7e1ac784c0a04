"""Warnings about a run that goes on, but loses episodes or learns nothing."""

import logging
from collections import Counter

from instar.batch import Batch
from instar_protocol.messages import Group

log = logging.getLogger("instar.run")

MAX_GATED_FRACTION = 0.5  # of a step's sequences, before a warning
_MAX_FLAT_STEPS = 3  # in a row with equal rewards in every group, before a warning


class Alerts:
    """Logs the warnings, and remembers enough not to repeat itself."""

    def __init__(self) -> None:
        self._failure_reasons_seen: set[str] = set()
        self._flat_steps = 0

    def warn_of_failures(self, groups: list[Group]) -> None:
        """Warns of failed episodes, once for each reason. The metrics count the rest."""
        reasons = {failure.reason for group in groups for failure in group.failed}
        if reasons - self._failure_reasons_seen:
            log.warning("episodes failed and are left out: %s", describe_failures(groups))
            self._failure_reasons_seen |= reasons

    def warn_of_lost_signal(self, batch: Batch, gated_fraction: float, scored_tokens: int) -> None:
        """Warns if a finished step's tokens were mostly gated, could not train, or had nothing to teach."""
        if gated_fraction > MAX_GATED_FRACTION:
            log.warning(
                f"step {batch.step}: the gate rejected {gated_fraction:.0%} of the sequences. The policy "
                "moves too far between sampling and training: lower the learning rate, or run less far ahead."
            )

        has_trainable_tokens = any(batch.trainable(segment).any() for _, segment in batch.segments())
        if batch.groups and not has_trainable_tokens:
            log.warning("step %d: no token can train, since all are greedy or older than max_lag", batch.step)

        is_flat = not scored_tokens and all(_has_equal_rewards(group) for group in batch.groups)
        self._flat_steps = self._flat_steps + 1 if is_flat else 0
        if self._flat_steps == _MAX_FLAT_STEPS:
            has_labels = any(group.prompt.label is not None for group in batch.groups)
            hint = "" if has_labels else " The prompts have no labels."
            log.warning(
                f"step {batch.step}: for {_MAX_FLAT_STEPS} steps all samples of a prompt got the same reward, so "
                f"comparing them teaches nothing.{hint}"
            )


def describe_failures(groups: list[Group]) -> str:
    """Counts the groups' failed episodes by reason, and quotes the latest error of the commonest reason."""
    failures = [failure for group in groups for failure in group.failed]
    counts = Counter(failure.reason for failure in failures).most_common()
    commonest, _ = counts[0]
    example = next(failure for failure in reversed(failures) if failure.reason == commonest)
    summary = ", ".join(f"{count} {reason}" for reason, count in counts)
    return f"{summary}. For example:\n{example.error}"


def _has_equal_rewards(group: Group) -> bool:
    return len({episode.reward for episode in group.episodes}) == 1

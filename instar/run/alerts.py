"""Warnings about a run that goes on, but loses episodes or learns nothing."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from instar.batch import Batch
from instar.records import run_files
from instar.records.findings import MAX_FAILED_SHARE, Findings
from instar.records.metrics_file import Line
from instar.records.terminal import printable
from instar_protocol.messages import Episode, FailedEpisode, Group

log = logging.getLogger("instar.run")

MAX_GATED_FRACTION = 0.5  # of a step's sequences, before a warning
_MAX_ERRORS_SHOWN = 32
_MAX_WORDINGS = 3  # shown of one type of error from one place, whose text may quote another reply each time
# A source is named after so many of its groups in a row. On hard prompts a filter drops many, and that is no fault.
_MAX_FAILED_GROUPS = 3
_MAX_DROPPED_GROUPS = 64

_TRACEBACK_FRAME = re.compile(r'^ *File ".*", line \d+.*\n(?: {4}.*\n)*', re.MULTILINE)
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


@dataclass
class _Source:
    """What became of the training groups of one named source of prompts."""

    trained: int = 0
    dropped_in_a_row: int = 0
    failed_in_a_row: int = 0
    was_named: bool = False  # by a warning, since its last group that trained


class Alerts:
    """Logs the warnings, and remembers enough not to repeat itself. `folder` is the run's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._findings: Findings | None = None
        self._wordings_by_place = defaultdict[str, set[str]](set)
        self._errors_shown = 0
        self._sources = defaultdict[str, _Source](_Source)
        self._has_seen_unscored = False

    def note_group(self, group: Group) -> None:
        """Shows each error that is new, as soon as its group arrives. The metrics count the repeats."""
        for failure in group.failed:
            # The user has asked to drop episodes at a limit, but an exception there may have another cause.
            is_error = failure.reason != "limit" or _TRACEBACK_FRAME.search(failure.error)
            if is_error and self._is_new(failure):
                self._show(f"failed with {failure.reason}, and is left out:\n{failure.error}", group)
        for episode in group.episodes:
            if not episode.scored:
                self._note_unscored(episode, group)

    def note_selection(self, group: Group, is_taken: bool) -> None:
        """Names a source whose groups keep failing or being filtered out, since the others fill its place unseen."""
        name = group.prompt.source
        if not name:
            return
        source = self._sources[name]
        if is_taken:
            self._sources[name] = _Source(trained=source.trained + 1)
            return
        source.dropped_in_a_row += 1
        source.failed_in_a_row = 0 if group.episodes else source.failed_in_a_row + 1
        if source.was_named:
            return
        if source.failed_in_a_row >= _MAX_FAILED_GROUPS:
            cause = f"every episode of its last {source.failed_in_a_row} groups failed: {describe_failures([group])}"
        elif source.dropped_in_a_row >= _MAX_DROPPED_GROUPS:
            cause = f"the filter has left none of its last {source.dropped_in_a_row} groups"
        else:
            return
        source.was_named = True
        _warn(f"the source {name!r} trains nothing: {cause}")

    def warn_of_untrained_sources(self) -> None:
        """At the end of a run, names each source that gave groups, none of which trained."""
        for name, source in self._sources.items():
            if not source.trained:
                _warn(f"the source {name!r} has trained nothing: its {source.dropped_in_a_row} groups were left out")

    def warn_of_findings(self, line: Line) -> None:
        """Says what a line of metrics shows to be wrong, unless the run has said so. Call it before writing that."""
        if self._findings is None:  # only by now has a resume cut the records back
            self._findings = Findings(run_files.read_metrics(self._folder))
        for finding in self._findings.add(line):
            _warn(str(finding))

    def warn_of_biased_evaluation(self, step: int, groups: list[Group]) -> None:
        """Warns if so many of an evaluation's episodes failed that its reward misrepresents the policy."""
        if share := _high_failed_share(groups):
            _warn(f"eval at step {step}: {share}. Its reward comes from the others alone, and may be biased.")
        scored_sources = {group.prompt.source for group in groups if group.episodes}
        for name in sorted({group.prompt.source for group in groups} - scored_sources):
            _warn(f"eval at step {step}: the source {name!r} is missing, since all its episodes failed")

    def warn_of_lost_signal(self, batch: Batch, gated_fraction: float) -> None:
        """Warns if a finished step's tokens were mostly gated, or could not train."""
        if gated_fraction > MAX_GATED_FRACTION:
            _warn(
                f"step {batch.step}: the gate rejected {gated_fraction:.0%} of the sequences. The policy "
                "moves too far between sampling and training: lower the learning rate, or run less far ahead."
            )

        has_trainable_tokens = any(batch.trainable(segment).any() for _, segment in batch.segments())
        if batch.groups and not has_trainable_tokens:
            _warn(f"step {batch.step}: no token can train, since all are greedy or older than max_lag")

    def _note_unscored(self, episode: Episode, group: Group) -> None:
        """Explains the first episode that a limit has ended, and any later one whose agent raised a new error."""
        error = str(episode.info.get("error", ""))
        has_new_error = bool(error) and self._is_new(FailedEpisode(episode.episode_id, "limit", error))
        if has_new_error or not self._has_seen_unscored:
            self._has_seen_unscored = True
            text = (
                f"ended at a limit ({episode.stop_reason}) before its agent gave a reward. Such episodes train with "
                f"the reward from agent.limit_reward, here {episode.reward:g}.\n{error}"
            )
            self._show(text.rstrip(), group)

    def _is_new(self, failure: FailedEpisode) -> bool:
        """Remembers the failure, and returns whether it differs from all that were shown by more than its numbers."""
        if self._errors_shown >= _MAX_ERRORS_SHOWN:
            return False
        wordings = self._wordings_by_place[_place_of(failure)]
        wording = _NUMBER.sub("0", failure.error)
        if wording in wordings or len(wordings) >= _MAX_WORDINGS:
            return False
        wordings.add(wording)
        return True

    def _show(self, what_happened: str, group: Group) -> None:
        of_source = f" of the source {group.prompt.source!r}" if group.prompt.source else ""
        _warn(f"an episode{of_source} {what_happened}")
        self._errors_shown += 1
        if self._errors_shown == _MAX_ERRORS_SHOWN:
            _warn(f"that makes {_MAX_ERRORS_SHOWN} different errors. Further ones are only in the agent pools' logs")


def describe_failures(groups: list[Group]) -> str:
    """Counts the groups' failed episodes by reason, and quotes the latest error of the commonest reason."""
    failures = [failure for group in groups for failure in group.failed]
    counts = Counter(failure.reason for failure in failures).most_common()
    commonest, _ = counts[0]
    example = next(failure for failure in reversed(failures) if failure.reason == commonest)
    summary = ", ".join(f"{count} {reason}" for reason, count in counts)
    return f"{summary}. For example:\n{printable(example.error)}"


def _warn(text: str) -> None:
    log.warning(printable(text))


def _place_of(failure: FailedEpisode) -> str:
    """Returns the last frame of the failure's traceback and its exception's type, or else the start of its text."""
    frames = list(_TRACEBACK_FRAME.finditer(failure.error))
    if not frames:
        first_word = failure.error.partition(" ")[0]
        return f"{failure.reason} {first_word}"
    exception_type = failure.error[frames[-1].end() :].partition(":")[0]
    return frames[-1][0] + exception_type


def _high_failed_share(groups: list[Group]) -> str:
    """Returns "F of N episodes failed" if that share is high, and otherwise ""."""
    failures = [failure for group in groups for failure in group.failed]
    total = len(failures) + sum(len(group.episodes) for group in groups)
    if not failures or len(failures) < MAX_FAILED_SHARE * total:
        return ""
    share = f"{len(failures)} of {total} episodes failed"
    if at_limit := sum(failure.reason == "limit" for failure in failures):
        share += f', {at_limit} of them at a limit with agent.limit_reward = "drop"'
    return share

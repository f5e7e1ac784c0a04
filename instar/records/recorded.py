"""Rebuilds a recorded run's batches, to train on again."""

import itertools
import logging
import operator
import os
from collections.abc import Iterator
from pathlib import Path

from instar.batch import Batch
from instar.records import run_files
from instar.records.subscription import subscribe
from instar.tokens.token_tree import check_token_identity

log = logging.getLogger("instar.records")


def recorded_batches(folder: str | os.PathLike[str], *, max_lag: int = 8) -> Iterator[Batch]:
    """Yields each step's batch from a run's folder: the same groups in the same order, and the version they trained.

    It needs no bus and no engine. Tokens more than `max_lag` versions old are masked, as in a live run.
    A step that has lost any of its records is left out, with a warning.
    """
    last_step = run_files.trained_steps(Path(folder))
    next_step = 1
    named = subscribe(folder, follow=False, where=operator.attrgetter("step"))
    for event, records in itertools.groupby(named, key=operator.attrgetter("step")):
        groups = [record.group for record in records if record.trained_step is not None]
        if len(groups) != len(event.trained):
            continue
        _warn_of_lost_steps(folder, next_step, event.step - 1)
        next_step = event.step + 1
        if groups:
            check_token_identity(groups)
            yield Batch(event.step, event.trained_version, groups, max_lag)
    _warn_of_lost_steps(folder, next_step, last_step)


def _warn_of_lost_steps(folder: str | os.PathLike[str], first: int, last: int) -> None:
    if first <= last:
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        log.warning("%s lacks records of %s, so training on its batches will not give the run's weights", folder, steps)

"""Rebuilds a recorded run's batches, to train on again."""

import itertools
import operator
import os
from collections.abc import Iterator

from instar.batch import Batch
from instar.records.subscription import subscribe
from instar.tokens.token_tree import check_token_identity
from instar_protocol.errors import InstarError


def recorded_batches(folder: str | os.PathLike[str], *, max_lag: int = 8) -> Iterator[Batch]:
    """Yields each step's batch from a run's folder: the same groups in the same order, and the version they trained.

    It needs no bus and no engine. Tokens more than `max_lag` versions old are masked, as in a live run.
    """
    trained = subscribe(folder, follow=False, trained=True)
    for event, records in itertools.groupby(trained, key=operator.attrgetter("step")):
        groups = [record.group for record in records]
        if len(groups) != len(event.trained):
            raise InstarError(f"{folder} lacks some of the groups of step {event.step}")
        check_token_identity(groups)
        yield Batch(event.step, event.trained_version, groups, max_lag)

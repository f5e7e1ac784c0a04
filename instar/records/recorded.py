"""A recorded run's batches, to train on again."""

import itertools
import os
from collections.abc import Iterator

from instar.batch import Batch
from instar.records.subscription import subscribe
from instar.tokens.token_tree import check_token_identity
from instar_protocol.errors import InstarError


def recorded_batches(folder: str | os.PathLike[str], *, max_lag: int = 8) -> Iterator[Batch]:
    """Each step's groups in their order, with the version that they trained. It needs no bus and no engine."""
    for event, records in itertools.groupby(subscribe(folder, follow=False, trained=True), lambda record: record.step):
        assert event
        groups = [record.group for record in records]
        if len(groups) != len(event.trained):
            raise InstarError(f"{folder} lacks some of the groups of step {event.step}")
        check_token_identity(groups)
        yield Batch(event.step, event.trained_version, groups, max_lag)

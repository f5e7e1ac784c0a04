"""A token's support: the ids that a cut has left for it. Code that has no torch handles these too."""

from collections.abc import Sequence

import numpy as np

from instar_protocol.messages import SUPPORT_DTYPE


def pack_support(token_ids: Sequence[int] | np.ndarray) -> bytes:
    """Returns a support in the form that `Tokens` has."""
    return np.asarray(token_ids, SUPPORT_DTYPE).tobytes()

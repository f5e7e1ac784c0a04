"""The names by which a journal finds its entries."""

import hashlib
from collections.abc import Sequence

import numpy as np

from instar_protocol.messages import Image, JournalEntry

_DIGEST_BYTES = 16


def digest(*parts: bytes) -> bytes:
    """Returns a short digest of the parts, in which their boundaries count."""
    hasher = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for part in parts:
        hasher.update(len(part).to_bytes(8))
        hasher.update(part)
    return hasher.digest()


def context_key(token_ids: np.ndarray, images: Sequence[Image], frozen: bool = False) -> bytes:
    """Returns the key of a reply to this context, from the policy or the frozen model."""
    return digest(bytes([frozen]), token_ids.astype("<i4").tobytes(), *(image.data for image in images))


def entry_id(entry: JournalEntry) -> bytes:
    """Returns the name by which later entries refer to this one. Equal answers to equal calls have the same."""
    answer = np.array(entry.reply.token_ids, "<i4").tobytes() if entry.reply else entry.value
    return digest(entry.key, entry.occurrence.to_bytes(8), answer, *entry.inputs.values(), *entry.after)

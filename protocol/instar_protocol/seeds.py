"""Seeds that repeat from run to run."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Returns a 63-bit seed that depends on the arguments alone, and so not on timing or on which replica asks."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1

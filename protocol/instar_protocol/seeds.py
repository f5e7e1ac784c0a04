import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on its parts alone, and so not on timing or on which replica asks."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1

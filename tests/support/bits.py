"""Compares messages bit for bit, without the codec."""

import msgspec
import numpy as np


def bits(value):
    """Returns plain values that are equal only if the types, the shapes and all bytes are."""
    if isinstance(value, msgspec.Struct):
        return type(value), bits(msgspec.structs.asdict(value))
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list):
        return [bits(item) for item in value]
    return type(value), value

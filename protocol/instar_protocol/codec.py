"""Turns messages into msgpack and back.

msgspec does the work, except for NumPy arrays, very large integers, and the prefixes that a group's segments share.
"""

import functools
import operator
from typing import Any

import msgspec
import numpy as np

from instar_protocol import prefixes
from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import FORMAT, Group, Message

_ARRAY_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("bool", "uint8", "uint16", "int16", "int32", "int64", "float32", "float64")
}
_MIN_MSGPACK_INTEGER = -(2**63)
_MAX_MSGPACK_INTEGER = 2**64 - 1
_BIG_INTEGER = 1  # the code of our msgpack extension: the decimal digits of an integer outside those limits


def encode(message: Message) -> bytes:
    """Returns the message as msgpack. Raises TypeError if it contains a value that cannot be sent."""
    value: Message | prefixes.Map = message
    # A message keeps the format in which it was read, so an old group stays whole.
    if isinstance(message, Group) and message.format >= prefixes.FIRST_FORMAT and prefixes.is_worth_sharing(message):
        value = _pack_shared(message)
    try:
        return _encoder.encode(value)
    except OverflowError:  # a big integer, which is rare enough that the common path should not search for it
        return _encoder.encode(_wrap_big_integers(_to_plain(value)))


def decode(data: bytes) -> Message:
    """Returns the message in these bytes, with every field validated. Raises MalformedMessage for anything else."""
    try:
        header = _header_decoder.decode(data)
        if header.format > FORMAT:
            raise MalformedMessage(f"a message has format {header.format}; this Instar reads up to {FORMAT}")
        if header.shared is True and header.type == "Group":
            return _unpack_shared(data)
        return _decoder.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MalformedMessage(f"malformed message: {error}") from error


class _Header(msgspec.Struct):
    """What is read first, since it says how to read the rest. A later format may have changed all but `format`."""

    format: int
    type: Any = None
    shared: Any = False  # true in a group whose segments may have references


def _to_plain(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=[bytes, bytearray, memoryview], enc_hook=_pack_array)


def _pack_shared(group: Group) -> prefixes.Map:
    """Returns the group as a map, with references in its segments. The group itself stays as it is."""
    episodes = [msgspec.structs.asdict(episode) for episode in group.episodes]
    for episode in episodes:
        episode["segments"] = _to_plain(episode["segments"])
    prefixes.share(episodes)
    # As in any message, `type` comes first and `format` last. The reader of a damaged file relies on that.
    return {"type": "Group", "shared": True, **msgspec.structs.asdict(group), "episodes": episodes}


def _unpack_shared(data: bytes) -> Group:
    plain = _plain_decoder.decode(data)
    try:
        prefixes.restore(plain["episodes"])
    except KeyError as error:
        raise ValueError(f"a group with references lacks the field {error}") from None
    return msgspec.convert(plain, Group, builtin_types=[bytes], dec_hook=_unpack_array)


def _pack_array(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray) or value.dtype.name not in _ARRAY_DTYPES:
        raise TypeError(f"a value of type {type(value).__name__} cannot be sent")
    little_endian = value.astype(value.dtype.newbyteorder("<"), copy=False)
    return {"dtype": value.dtype.name, "shape": list(value.shape), "data": little_endian.tobytes()}


def _unpack_array(_: type, value: Any) -> np.ndarray:
    match value:
        case {"dtype": str(dtype), "shape": list(shape), "data": bytes(data)} if dtype in _ARRAY_DTYPES:
            return np.frombuffer(data, _ARRAY_DTYPES[dtype]).reshape(shape)
    raise ValueError("expected an array: a map of dtype, shape and data")


def _wrap_big_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {_wrap_big_integers(key): _wrap_big_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_wrap_big_integers(item) for item in value]
    if isinstance(value, int) and not _MIN_MSGPACK_INTEGER <= value <= _MAX_MSGPACK_INTEGER:
        return msgspec.msgpack.Ext(_BIG_INTEGER, str(value).encode())
    return value


def _unwrap_big_integer(code: int, data: memoryview) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension {code}")
    return int(bytes(data))


# The union of all direct subclasses, `Task | Group | ...`, so a new message needs no entry here.
_any_message = functools.reduce(operator.or_, Message.__subclasses__())
_encoder = msgspec.msgpack.Encoder(enc_hook=_pack_array)
_header_decoder = msgspec.msgpack.Decoder(_Header)
_plain_decoder = msgspec.msgpack.Decoder(ext_hook=_unwrap_big_integer)
_decoder = msgspec.msgpack.Decoder(_any_message, dec_hook=_unpack_array, ext_hook=_unwrap_big_integer)

"""Turns messages into msgpack and back. msgspec does the work, except for NumPy arrays and very large integers."""

import functools
import operator
from typing import Any

import msgspec
import numpy as np

from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import FORMAT, Message

_ARRAY_DTYPES = {"bool", "uint8", "uint16", "int16", "int32", "int64", "float32", "float64"}
_MIN_MSGPACK_INTEGER = -(2**63)
_MAX_MSGPACK_INTEGER = 2**64 - 1
_BIG_INTEGER = 1  # the code of our msgpack extension: the decimal digits of an integer outside those limits


def encode(message: Message) -> bytes:
    """Returns the message as msgpack. Raises TypeError if it contains a value that cannot be sent."""
    try:
        return _encoder.encode(message)
    except OverflowError:  # a big integer, which is rare enough that the common path should not search for it
        plain = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_pack_array)
        return _encoder.encode(_wrap_big_integers(plain))


def decode(data: bytes) -> Message:
    """Returns the message in these bytes, with every field validated. Raises MalformedMessage for anything else."""
    try:
        version = _header_decoder.decode(data).format
        if version > FORMAT:
            raise MalformedMessage(f"a message has format {version}; this Instar reads up to {FORMAT}")
        return _decoder.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MalformedMessage(f"malformed message: {error}") from error


class _Header(msgspec.Struct):
    """The one field that is read first, since a later format may have changed all the others."""

    format: int


def _pack_array(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray) or value.dtype.name not in _ARRAY_DTYPES:
        raise TypeError(f"a value of type {type(value).__name__} cannot be sent")
    little_endian = value.astype(value.dtype.newbyteorder("<"), copy=False)
    return {"dtype": value.dtype.name, "shape": list(value.shape), "data": little_endian.tobytes()}


def _unpack_array(_: type, value: Any) -> np.ndarray:
    match value:
        case {"dtype": str(dtype), "shape": list(shape), "data": bytes(data)} if dtype in _ARRAY_DTYPES:
            little_endian = np.dtype(dtype).newbyteorder("<")
            return np.frombuffer(data, little_endian).reshape(shape)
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
_decoder = msgspec.msgpack.Decoder(_any_message, dec_hook=_unpack_array, ext_hook=_unwrap_big_integer)

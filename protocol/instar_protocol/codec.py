"""Messages to msgpack and back, validated."""

import functools
import operator
from typing import Any

import msgspec
import numpy as np

from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import FORMAT, Message

_DTYPES = {"bool", "uint8", "uint16", "int16", "int32", "int64", "float32", "float64"}
_BIG_INTEGER = 1  # extension code: decimal digits of an integer that msgpack's 64 bits cannot hold


class _Header(msgspec.Struct):
    format: int


def _pack_array(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray) or value.dtype.name not in _DTYPES:
        raise TypeError(f"a value of type {type(value).__name__} cannot be sent")
    data = value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"dtype": value.dtype.name, "shape": list(value.shape), "data": data}


def _unpack_array(_: type, value: Any) -> np.ndarray:
    match value:
        case {"dtype": str(dtype), "shape": list(shape), "data": bytes(data)} if dtype in _DTYPES:
            return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)
    raise ValueError("expected an array: a map of dtype, shape and data")


def _wrap_big_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {_wrap_big_integers(key): _wrap_big_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_wrap_big_integers(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return msgspec.msgpack.Ext(_BIG_INTEGER, str(value).encode())
    return value


def _unwrap_extension(code: int, data: memoryview) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension {code}")
    return int(bytes(data))


_encoder = msgspec.msgpack.Encoder(enc_hook=_pack_array)
_header_decoder = msgspec.msgpack.Decoder(_Header)
_any_message = functools.reduce(operator.or_, Message.__subclasses__())
_decoder = msgspec.msgpack.Decoder(_any_message, dec_hook=_unpack_array, ext_hook=_unwrap_extension)


def encode(message: Message) -> bytes:
    try:
        return _encoder.encode(message)
    except OverflowError:  # rare enough that the common path should not search for it
        plain = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_pack_array)
        return _encoder.encode(_wrap_big_integers(plain))


def decode(data: bytes) -> Message:
    try:
        version = _header_decoder.decode(data).format
        if version > FORMAT:
            raise MalformedMessage(f"a message has format {version}; this Instar reads up to {FORMAT}")
        return _decoder.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise MalformedMessage(f"malformed message: {error}") from error

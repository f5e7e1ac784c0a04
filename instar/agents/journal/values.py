"""Turns results and exceptions into a journal's bytes, and back.

They travel over the bus and into a run's files, so they are plain data. A pickle would run code wherever it is read.
"""

import sys
from typing import Any

import msgspec

from instar_protocol.errors import InstarError

MAX_RESULT_BYTES = 16 * 2**20

_TUPLE = 1  # the code of our msgpack extension, whose data is a list
_PLAIN_TYPES = "None, booleans, numbers, strings, bytes, lists, tuples and dicts"


def pack(value: Any, what: str) -> bytes:
    """Returns a plain value as bytes. Raises InstarError, which calls the value `what`, for any other."""
    try:
        data = msgspec.msgpack.encode(_encodable(value))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InstarError(f"{what} cannot be recorded: {error}. A journal takes {_PLAIN_TYPES}") from None
    if len(data) > MAX_RESULT_BYTES:
        raise InstarError(
            f"{what} cannot be recorded: it has {len(data):,} bytes, and the limit is {MAX_RESULT_BYTES:,}. "
            "Keep the data in a file, and return its path"
        )
    return data


def unpack(data: bytes) -> Any:
    """Returns the value that `pack` was given."""
    return msgspec.msgpack.decode(data, ext_hook=lambda _, items: tuple(unpack(bytes(items))))


def take_apart(error: Exception) -> list[Any] | None:
    """Returns the plain data from which `put_together` makes an equal exception, or None if there is none."""
    try:
        arguments = error.__reduce__()[1]  # which for an OSError has more than `args`
        parts = [type(error).__module__, type(error).__qualname__, arguments, vars(error)]
        return parts if str(put_together(unpack(pack(parts, "an exception")))) == str(error) else None
    except Exception:  # an exception's class may raise anything
        return None


def put_together(parts: list[Any]) -> Exception:
    """Returns the exception that was taken apart. It imports nothing, and makes nothing but an exception."""
    module, name, arguments, attributes = parts
    kind = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return InstarError(f"the recorded call raised {module}.{name}, which the agent has not imported")
    error = kind(*arguments)
    vars(error).update(attributes)
    return error


def _encodable(value: Any) -> Any:
    """Refuses what would come back as something else, such as a dataclass or a named tuple."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if type(value) is list:
        return [_encodable(item) for item in value]
    if type(value) is tuple:
        return msgspec.msgpack.Ext(_TUPLE, msgspec.msgpack.encode(_encodable(list(value))))
    if type(value) is dict:
        return {key if type(key) is str else _encodable_key(key): _encodable(item) for key, item in value.items()}
    raise TypeError(f"it holds a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", ""))


def _encodable_key(key: Any) -> Any:
    if isinstance(key, tuple):
        raise TypeError("it has a tuple as a key")
    return _encodable(key)

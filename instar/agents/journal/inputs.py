"""Tells whether two calls of a function, in different processes, have the same inputs."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from instar.agents.journal.digests import digest

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_DEPTH = 16  # a function may have captured itself


class OfThisAttempt:
    """A base for objects that each attempt at an episode makes anew, such as URLs. Calls that take one still match."""

    def _lasting_name(self) -> str:
        return ""


class Inputs:
    """All that a call can read, besides globals: arguments, captured variables, and the attributes of either.

    Attributes:
        digests: Of each input before the call, by the input's name.
    """

    def __init__(self, call: functools.partial[Any]) -> None:
        self._call = call
        self.digests = self._take_digests()

    def comparable(self, products: set[bytes]) -> dict[str, bytes]:
        """After the call, returns the digests that a replay can have too. It does not run calls, so nothing changes.

        `products` are the digests that earlier calls have brought about, and this call's are added. What the call has
        changed is left out as well, since other episodes may share it. An argument is not: it says what is asked.
        """
        now = self._take_digests()
        arguments = dict(_arguments(self._call))
        kept = {
            name: before
            for name, before in self.digests.items()
            if before not in products and (name in arguments or now.get(name) == before)
        }
        products.update(value for name, value in now.items() if value != self.digests.get(name))
        return kept

    def _take_digests(self) -> dict[str, bytes]:
        inputs = dict(_inputs(self._call))
        for name, value in list(inputs.items()):
            if _is_known_by_attributes(value):
                inputs[name] = type(value).__qualname__
                inputs |= {f"{name}.{attribute}": item for attribute, item in vars(value).items()}
        texts = {name: f"{name.rpartition('.')[2]}={_spelled(value, _MAX_DEPTH)}" for name, value in inputs.items()}
        return {name: digest(text.encode(errors="backslashreplace")) for name, text in texts.items()}


def _arguments(call: functools.partial[Any]) -> Iterator[tuple[str, Any]]:
    yield "arguments", [len(call.args), *sorted(call.keywords)]
    for name, value in [*enumerate(call.args), *sorted(call.keywords.items())]:
        yield f"argument {name}", value


def _inputs(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from _arguments(function)
        yield from _inputs(function.func)
    elif inspect.ismethod(function):
        yield "self", function.__self__
        yield from _inputs(function.__func__)
    elif inspect.isfunction(function):
        code = function.__code__
        if function.__name__ == "<lambda>":  # which has no name to be known by
            yield "body", [code.co_names, code.co_consts]
        yield from ((f"default {index}", value) for index, value in enumerate(function.__defaults__ or ()))
        yield from ((f"default {name}", value) for name, value in (function.__kwdefaults__ or {}).items())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if _content(cell) is not function:
                yield f"captured {name}", _content(cell)
    else:
        yield "self", function


def _is_known_by_attributes(value: Any) -> bool:
    if isinstance(value, OfThisAttempt | type) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or type(value).__repr__ is object.__repr__


def _spelled(value: Any, depth: int) -> str:
    """Returns a text that is the same for an equal value in another process."""

    def inner(*items: Any) -> list[str]:
        return [_spelled(item, depth - 1) for item in items]

    if isinstance(value, str | bytes):
        return repr(value)
    if depth == 0:
        parts = []
    elif isinstance(value, OfThisAttempt):
        parts = [value._lasting_name()]
    elif isinstance(value, functools.partial) or inspect.ismethod(value) or inspect.isfunction(value):
        parts = [getattr(getattr(value, "func", value), "__qualname__", ""), *inner(*_inputs(value))]
    elif isinstance(value, Mapping):
        parts = sorted(inner(*value.items()))
    elif isinstance(value, set | frozenset):
        parts = sorted(inner(*value))
    elif isinstance(value, list | tuple):
        parts = inner(*value)
    elif hasattr(value, "shape") and hasattr(value, "tolist"):  # an array's repr leaves out its middle
        parts = [repr(value.tolist())]
    else:
        return _ADDRESS.sub("", repr(value))
    return f"{type(value).__name__}({', '.join(parts)})"


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None

"""Reads a request's fields.

The APIs grow every month. So a request is refused only for what is known to change the reply and cannot be honoured.
Whatever else its schema lacks is left out, with a warning.
"""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.inspect import ListType, StructType, Type, UnionType, type_info

from instar.agents.chat.calls import ApiError
from instar.agents.chat.notices import quoted, warn_left_out, warn_once
from instar.tokens.messages import tool_call

RequestT = TypeVar("RequestT", bound=msgspec.Struct)

# Clients send earlier answers back in these, with all their ids and annotations. Those are worth no warning.
_CONVERSATION = ("messages", "input")

_type_of = functools.cache(type_info)


@dataclass(frozen=True)
class Unread:
    """What one API's requests may hold beyond their schema.

    Attributes:
        hints: The names of fields that have no effect on a reply, and so get no warning.
        refused_fields: The fields that would change the reply, such as "a.b", each with the values that would not.
        refused_types: The types of content that the model would have to see, and cannot.
    """

    hints: Collection[str]
    refused_fields: Mapping[str, Collection[Any]]
    refused_types: Collection[str]


def read_request(body: Any, kind: type[RequestT], unread: Unread) -> RequestT:
    """Returns a request's JSON body as a `kind`, whose fields are those that Instar honours. Null means not given."""
    if not isinstance(body, dict):
        raise ApiError("the request must be a JSON object")
    try:
        return msgspec.convert(_known_part(body, _type_of(kind), "", unread), kind)
    except msgspec.ValidationError as error:
        # msgspec writes, for example, "Expected `int`, got `str` - at `$.max_tokens`".
        problem, _, field = str(error).replace("`", "").partition(" - at $.")
        if field:
            raise ApiError(f"{field}: {problem}", field) from None
        raise ApiError(problem) from None


def read_tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier tool call that the client sends back, with its arguments as a dict."""
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError):
            raise ApiError(f"the arguments of the call to {name} must be a JSON object", "arguments") from None
    return tool_call(call_id, name, arguments)


def _known_part(value: Any, kind: Type, path: str, unread: Unread) -> Any:
    """Returns a JSON value without the fields and list entries that `kind` lacks. A bad value stays, for msgspec."""
    for option in _options(kind):
        if isinstance(value, list) and isinstance(option, ListType):
            return _known_entries(value, option.item_type, path, unread)
        if isinstance(value, dict) and _has_tag_of(value, option):
            assert isinstance(option, StructType)
            return _known_fields(value, option, path, unread)
    return value


def _known_entries(entries: list[Any], kind: Type, path: str, unread: Unread) -> list[Any]:
    known_types = [each.tag for each in _options(kind) if isinstance(each, StructType) and each.tag_field == "type"]
    known = []
    for entry in entries:
        entry_type = entry.get("type") if isinstance(entry, dict) else None
        if not known_types or not isinstance(entry_type, str) or entry_type in known_types:
            known.append(_known_part(entry, kind, path, unread))
        elif entry_type in unread.refused_types:
            raise ApiError(f"{path}: Instar cannot give the model content of the type {entry_type}", path)
        else:
            warn_left_out(path, entry_type)
    return known


def _known_fields(fields: dict[str, Any], kind: StructType, path: str, unread: Unread) -> dict[str, Any]:
    types = {field.encode_name: field.type for field in kind.fields}
    known = {}
    for name, value in fields.items():
        if value is None:
            continue
        field_path = f"{path}.{name}" if path else name
        if name == kind.tag_field:
            known[name] = value
        elif name in types:
            known[name] = _known_part(value, types[name], field_path, unread)
        elif field_path in unread.refused_fields:
            _require_one_of(field_path, value, unread.refused_fields[field_path])
        elif name not in unread.hints and not path.startswith(_CONVERSATION):
            warn_once(f"a request has the parameter {quoted(field_path)}, which Instar ignores")
    return known


def _options(kind: Type) -> tuple[Type, ...]:
    return kind.types if isinstance(kind, UnionType) else (kind,)


def _has_tag_of(fields: dict[str, Any], kind: Type) -> bool:
    if not isinstance(kind, StructType):
        return False
    return kind.tag_field is None or fields.get(kind.tag_field, kind.tag) == kind.tag


def _require_one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value in allowed:
        return
    problem = f"Instar does not support the parameter {name}"
    if allowed:
        problem += ", except as " + " or ".join(json.dumps(each) for each in allowed)
    raise ApiError(problem, name, code="unsupported_parameter")

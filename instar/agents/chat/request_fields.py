"""Reads a request's fields, and refuses by name each one that Instar would not honour."""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from instar.agents.chat.calls import ApiError
from instar.tokens.messages import tool_call

RequestT = TypeVar("RequestT", bound=msgspec.Struct)


def read_request(
    body: Any, kind: type[RequestT], ignored: Collection[str], neutral: Mapping[str, Collection[Any]]
) -> RequestT:
    """Returns a request's JSON body as a `kind`, whose fields are those that Instar honours.

    Any other field must be null, be among `ignored`, or have one of its `neutral` values, which change nothing.
    """
    if not isinstance(body, dict):
        raise ApiError("the request must be a JSON object")
    given = {name: value for name, value in body.items() if value is not None}
    for name, value in given.items():
        if name not in kind.__struct_fields__ and name not in ignored:
            require_one_of(name, value, neutral.get(name, ()))
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        # msgspec writes, for example, "Expected `int`, got `str` - at `$.max_tokens`".
        problem, _, field = str(error).replace("`", "").partition(" - at $.")
        if field:
            raise ApiError(f"{field}: {problem}", field) from None
        raise ApiError(problem) from None


def require_one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Refuses the parameter `name` unless its value is null or allowed."""
    if value is None or value in allowed:
        return
    problem = f"Instar does not support the parameter {name}"
    if allowed:
        problem += ", except as " + " or ".join(json.dumps(each) for each in allowed)
    raise ApiError(problem, name, code="unsupported_parameter")


def read_tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier tool call that the client sends back, with its arguments as a dict."""
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError):
            raise ApiError(f"the arguments of the call to {name} must be a JSON object", "arguments") from None
    return tool_call(call_id, name, arguments)

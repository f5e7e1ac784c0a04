"""Chat messages in the form that Transformers' templates take, and the small conversions between their shapes."""

import json
from typing import Any

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]  # each is {"type": "function", "function": {"name", "description", "parameters"}}
Parts = list[dict[str, Any]]  # a message's content as text parts and image parts
Content = str | Parts

DEFAULT_CALL_ID = "call00000"


def as_messages(prompt: str | Messages) -> Messages:
    """Returns a prompt as messages. A string becomes one message of the user's."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt


def text_part(text: str) -> dict[str, Any]:
    """Returns a content part that holds text."""
    return {"type": "text", "text": text}


def image_part(source: Any) -> dict[str, Any]:
    """Returns a content part that holds an image: a file's bytes, or a URL that is still to be fetched."""
    return {"type": "image", "image": source}


def as_parts(content: Content) -> Parts:
    """Returns a message's content as a list of parts."""
    if isinstance(content, str):
        return [text_part(content)]
    return content


def joined(first: Content, second: Content, separator: str) -> Content:
    """Returns two contents as one. The separator stands between them only if neither is empty."""
    if not first:
        return second
    if not second:
        return first
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    return [*as_parts(first), text_part(separator), *as_parts(second)]


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Returns an entry of an assistant message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call with its arguments as JSON text."""
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = to_json(arguments)
    return call | {"function": {"name": name, "arguments": arguments}}


def with_dict_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call with an id, and with its arguments as a dict.

    Data sets hold calls in OpenAI's form, or as just a name and arguments.
    """
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return tool_call(call.get("id", DEFAULT_CALL_ID), function["name"], arguments)


def to_json(value: Any) -> str:
    """Returns JSON as a model should read it, with no escapes for characters outside ASCII."""
    return json.dumps(value, ensure_ascii=False)

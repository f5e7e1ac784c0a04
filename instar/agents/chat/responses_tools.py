"""The tools of OpenAI's Responses API. A chat template knows only functions, so each tool is shown as one."""

from typing import Any, Literal

from msgspec import Struct

from instar.agents.chat.calls import ApiError, Call
from instar.agents.chat.notices import quoted, warn_once
from instar.agents.chat.request_fields import read_tool_call
from instar.tokens.messages import to_json, tool_call

_TEXT_ARGUMENT = "input"  # a custom tool takes free text, which the model writes as this one argument
_TEXT_SCHEMA = {
    "type": "object",
    "properties": {_TEXT_ARGUMENT: {"type": "string"}},
    "required": [_TEXT_ARGUMENT],
    "additionalProperties": False,
}
_DEFAULT_NAMESPACES = (None, "", "functions")


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _TextFormat(Struct, omit_defaults=True):
    type: str
    syntax: str = ""
    definition: str = ""


class _Custom(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: _TextFormat | None = None


class _Namespace(Struct, tag="namespace"):
    name: str
    description: str = ""
    tools: list[_Function | _Custom] = []


Tool = _Function | _Custom | _Namespace


class _FunctionChoice(Struct, tag="function", omit_defaults=True):
    name: str
    namespace: str | None = None


class _CustomChoice(_FunctionChoice, tag="custom"):
    pass


class _AllowedChoice(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_FunctionChoice | _CustomChoice]


ToolChoice = Literal["auto", "none", "required"] | _FunctionChoice | _CustomChoice | _AllowedChoice


class FunctionCall(Struct, tag="function_call"):
    """The item for a call of a function."""

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct, tag="custom_tool_call"):
    """The item for a call of a custom tool."""

    call_id: str
    name: str
    input: str
    namespace: str | None = None


class OfferedTools:
    """A request's tools, by the names that the model sees. A tool in a namespace is seen as NAMESPACE__NAME."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools: dict[str, tuple[_Namespace | None, _Function | _Custom]] = {}
        for tool in tools:
            if isinstance(tool, _Namespace):
                for member in tool.tools:
                    self._add(tool, member)
            else:
                self._add(None, tool)

    def offer(self, call: Call, choice: ToolChoice) -> None:
        """Adds the tools to the call, and applies the request's `tool_choice`."""
        for name, (namespace, tool) in self._tools.items():
            description = _description(namespace, tool)
            if isinstance(tool, _Custom):
                call.add_tool(name, description, _TEXT_SCHEMA, strict=True)
            else:
                call.add_tool(name, description, tool.parameters, tool.strict)
        match choice:
            case _FunctionChoice(name, in_namespace):
                call.choose_tools("required", [_shown_name(in_namespace, name)])
            case _AllowedChoice(mode, allowed):
                call.choose_tools(mode, [_shown_name(each.namespace, each.name) for each in allowed])
            case str(mode):
                call.choose_tools(mode)

    def output_item(self, call: dict[str, Any]) -> dict[str, Any]:
        """Returns the output item for one of a reply's calls. The model may have made its name up."""
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        namespace, tool = self._tools.get(name, (None, _Function(name)))
        item = {"call_id": call["id"], "name": tool.name, "status": "completed"}
        if namespace:
            item["namespace"] = namespace.name
        if isinstance(tool, _Custom):
            return item | {"type": "custom_tool_call", "id": f"ctc_{call['id']}", "input": arguments[_TEXT_ARGUMENT]}
        return item | {"type": "function_call", "id": f"fc_{call['id']}", "arguments": to_json(arguments)}

    def _add(self, namespace: _Namespace | None, tool: _Function | _Custom) -> None:
        name = _shown_name(namespace.name if namespace else None, tool.name)
        _, earlier = self._tools.get(name, (namespace, tool))
        if earlier.name != tool.name:  # a later version of the same tool replaces it
            raise ApiError(f"tools: the model would see two tools as {name!r:.100}", "tools")
        self._tools[name] = (namespace, tool)


def read_call_item(item: FunctionCall | CustomCall) -> dict[str, Any]:
    """Returns an earlier call that the client sends back, as the model wrote it."""
    name = _shown_name(item.namespace, item.name)
    if isinstance(item, CustomCall):
        return tool_call(item.call_id, name, {_TEXT_ARGUMENT: item.input})
    return read_tool_call(item.call_id, name, item.arguments)


def _shown_name(namespace: str | None, name: str) -> str:
    # Not a dot, since some models' calls are parsed with \w+ for the name.
    return name if namespace in _DEFAULT_NAMESPACES else f"{namespace}__{name}"


def _description(namespace: _Namespace | None, tool: _Function | _Custom) -> str:
    parts = [tool.description]
    if namespace and tool is namespace.tools[0]:
        parts.insert(0, namespace.description)
    if isinstance(tool, _Custom) and tool.format and tool.format.definition:
        warn_once(f"the model is shown the grammar of the tool {quoted(tool.name)}, but Instar does not enforce it")
        parts.append(f"The {_TEXT_ARGUMENT} must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, parts))

"""Turns the entries of `agent.tools` into a runner, and names their mistakes before any episode is played."""

from collections.abc import Mapping, Sequence
from typing import Any

from instar.agents.tools.functions import FunctionTool
from instar.agents.tools.loop import ToolRunner
from instar.agents.tools.source import ToolSource
from instar.tokens.chat import ChatFormat
from instar.tokens.replies import parses_calls
from instar.tokens.template import NO_TEMPLATE
from instar_protocol.errors import InstarError


def load_tool_runner(entries: Sequence[str | Mapping[str, Any]], chat: ChatFormat) -> ToolRunner:
    """Each entry is a function's place, or a table with an MCP server's `command` or `url`."""
    if not chat.has_template:
        raise InstarError(f"agent.tools: {NO_TEMPLATE}")
    if not parses_calls(chat):
        raise InstarError("agent.tools: this model's tool calls cannot be parsed: set model.response_template")
    return ToolRunner([FunctionTool(entry) if isinstance(entry, str) else _mcp_server(entry) for entry in entries])


def _mcp_server(entry: Mapping[str, Any]) -> ToolSource:
    try:
        from instar.agents.tools.mcp_servers import McpServer
    except ImportError as error:
        raise InstarError(f"an MCP server in agent.tools needs `pip install 'instar-rl[mcp]'`: {error}") from None
    return McpServer(**entry)

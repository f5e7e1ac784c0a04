"""A verifiers harness that chats and calls the task's tools in this process.

The library's own harnesses install their packages on first use, and start a process for each reply.
"""

import contextlib
import json
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult

from instar.tokens.messages import as_messages

__all__ = ["ChatHarness"]  # where verifiers looks for it

_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)  # agent.timeout bounds the whole episode


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Asks the model until a reply calls no tool."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> ProgramResult:
        """Plays until the model's next answer. verifiers records the calls to `endpoint`, and passes them on."""
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        messages += as_messages(prompt) if isinstance(prompt, str) else map(message_to_wire, prompt or [])
        specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}

        async with contextlib.AsyncExitStack() as stack:
            tools, dispatch, servers = await connect_mcp({"mcpServers": specs}, stack)
            headers = {"authorization": f"Bearer {secret}"}
            http = await stack.enter_async_context(aiohttp.ClientSession(headers=headers, timeout=_NO_TIMEOUT))
            while True:
                request = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                async with http.post(f"{endpoint}/chat/completions", json=request) as response:
                    if not response.ok:
                        return ProgramResult(exit_code=1, stdout="", stderr=await response.text())
                    reply = (await response.json())["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                messages.append(reply)
                for call in reply["tool_calls"]:
                    content = await _tool_result(call["function"], dispatch, servers)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})


async def _tool_result(function: dict[str, str], dispatch: dict[str, Any], servers: dict[str, Any]) -> Any:
    if function["name"] not in dispatch:
        return f"error: there is no tool {function['name']!r}"
    arguments = json.loads(function["arguments"])  # the chat server has parsed them before
    if not isinstance(arguments, dict):
        return "error: the arguments must be a JSON object"
    return await call_mcp(servers, dispatch, function["name"], arguments)

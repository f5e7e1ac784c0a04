"""An MCP server's tools, through the official SDK. Only this file imports the SDK, which is in the extra `mcp`.

Each episode has a connection of its own, from its first call of the server's tools until it ends. For a server that
is a command, a connection is a new process in a new, empty folder.
"""

import asyncio
import contextlib
import functools
import os
import shlex
import ssl
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from instar.agents.telemetry import TELEMETRY_OFF
from instar.agents.tools.source import ToolError
from instar.tokens.messages import Tools, to_json
from instar_protocol.errors import InstarError, describe

LIST_SECONDS = 120.0  # for a server to start and list its tools
_HTTP_TIMEOUT = httpx2.Timeout(30.0, read=None)  # `agent.timeout` bounds the wait for a result
_REFUSALS = (401, 403, 429)
_SHOWN_LOG_BYTES = 2000


class McpServer:
    """The server that `command` starts, or that listens at `url`. Making one asks the server for its tools."""

    def __init__(self, command: Sequence[str] = (), url: str | None = None) -> None:
        if bool(command) == bool(url):
            raise InstarError("an MCP server in agent.tools needs either a command or a url")
        self.origin = f"the MCP server {url or f'`{shlex.join(command)}`'}"
        self._command = list(command)
        self._url = url
        with ThreadPoolExecutor(1, "mcp") as thread:  # this thread may have an event loop of its own
            self.schemas = thread.submit(asyncio.run, self._list_tools()).result()

    def session(self) -> "McpSession":
        """Returns a session that connects at its first call."""
        return McpSession(self)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        """Yields a new connection. Any failure while it is open becomes an InstarError that names the server."""
        with tempfile.TemporaryFile() as log:
            transport = _over_http(self._url) if self._url else _over_stdio(self._command, log)
            try:
                async with Client(transport, validate_tool_results=False) as client:
                    yield client
            except Exception as error:
                problem = f"{self.origin} failed: {describe(_first_cause(error))}\n{_tail(log)}"
                raise InstarError(problem.strip()) from None

    async def _list_tools(self) -> Tools:
        tools: list[types.Tool] = []
        with anyio.move_on_after(LIST_SECONDS) as deadline:
            async with self.connect() as client:
                page = await client.list_tools()
                tools += page.tools
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        if deadline.cancel_called:
            raise InstarError(f"{self.origin} did not list its tools within {LIST_SECONDS:g} seconds")
        if not tools:
            raise InstarError(f"{self.origin} has no tools")
        # Each worker asks for itself, and a group's episodes must all get the same prompt.
        return [_schema_of(tool) for tool in sorted(tools, key=lambda tool: tool.name)]


class McpSession:
    """One episode's connection.

    A task of its own holds the connection, since the SDK cancels the task that has opened one when that one breaks.
    """

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._holder: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Client] = asyncio.Future()
        self._loss: asyncio.Future[MCPError] = asyncio.Future()  # what a call got from a connection that was gone
        self._scope = anyio.CancelScope()  # unlike Task.cancel, it cannot interrupt the SDK while that ends a process

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Returns the tool's result as text. A server that is lost fails the episode, and the model is not told."""
        if self._holder is None:
            self._holder = asyncio.create_task(self._hold())
        started: list[asyncio.Future[Any]] = [self._client, self._holder]
        await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
        if self._holder.done():
            raise await _failure_of(self._holder)
        try:
            result = await self._client.result().call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if not self._loss.done():
                self._loss.set_result(error)
            raise await _failure_of(self._holder) from None
        except MCPError as error:
            raise ToolError(error.message) from None
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)

    async def close(self) -> None:
        """Ends the connection, and returns once a command's process and folder are gone."""
        if self._holder:
            self._scope.cancel()
            with contextlib.suppress(InstarError):  # a failure that no call has met has done no harm
                await asyncio.shield(self._holder)

    async def _hold(self) -> None:
        with self._scope:
            async with self._server.connect() as client:
                self._client.set_result(client)
                raise await asyncio.shield(self._loss)


async def _failure_of(holder: asyncio.Task[None]) -> BaseException:
    """Waits until a broken connection has closed, and returns the error that says why it broke."""
    await asyncio.wait([holder])
    return holder.exception() or InstarError("the episode has closed its MCP server")


@contextlib.asynccontextmanager
async def _over_stdio(command: list[str], log: Any) -> AsyncIterator[Any]:
    """The SDK passes on only HOME, PATH and the like, so a tool cannot show the model the run's secrets."""
    telemetry = {name: os.environ.get(name, value) for name, value in TELEMETRY_OFF.items()}
    with tempfile.TemporaryDirectory(prefix="instar-mcp-", ignore_cleanup_errors=True) as folder:
        parameters = StdioServerParameters(command=command[0], args=command[1:], env=telemetry, cwd=folder)
        async with stdio_client(parameters, errlog=log) as streams:
            yield streams


@contextlib.asynccontextmanager
async def _over_http(url: str) -> AsyncIterator[Any]:
    """Contacts only the URL's own host and port: the SDK follows no redirect to another, and this uses no proxy."""
    hooks = {"response": [_raise_if_out_of_service]}
    async with (
        httpx2.AsyncClient(timeout=_HTTP_TIMEOUT, verify=_tls_context(), trust_env=False, event_hooks=hooks) as http,
        streamable_http_client(url, http_client=http) as streams,
    ):
        yield streams


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Making one blocks for tens of milliseconds, which is too long to repeat in each episode."""
    return httpx2.create_ssl_context()


async def _raise_if_out_of_service(response: httpx2.Response) -> None:
    """The SDK would report these like a tool's own error, and the model would be trained on an outage."""
    if response.request.method == "POST" and (response.is_server_error or response.status_code in _REFUSALS):
        raise InstarError(f"HTTP {response.status_code} {response.reason_phrase}")


def _schema_of(tool: types.Tool) -> dict[str, Any]:
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties", {})}  # some templates need it
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return to_json(result.structured_content)
    return "\n".join(_block_text(block) for block in result.content)


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return str(block.uri)
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.type} left out]"


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _tail(log: Any) -> str:
    """Returns the end of what a command has written to its standard error."""
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - _SHOWN_LOG_BYTES))
    return log.read().decode(errors="replace")

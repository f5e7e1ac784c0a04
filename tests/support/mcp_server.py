"""A real MCP server. With no argument it speaks over stdio. Given a listening socket's descriptor, it speaks HTTP."""

import json
import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError

server = MCPServer("notes")
notes = []


@server.tool()
def note(text: str) -> str:
    """Keeps a note in memory and in a file, and returns all that both hold."""
    notes.append(text)
    with open("notes.txt", "a") as file:
        file.write(text)
    return f"{''.join(notes)} {Path('notes.txt').read_text()}"


@server.tool()
def whereabouts() -> str:
    """Returns the process id, the working folder and the environment."""
    return json.dumps({"pid": os.getpid(), "folder": os.getcwd(), "environment": dict(os.environ)})


@server.tool()
def fail(in_protocol: bool = False) -> str:
    """Fails with a result that is marked as an error, or with an error of the protocol."""
    if in_protocol:
        raise MCPError(types.INVALID_PARAMS, "no such page")
    raise ToolError("out of paper")


@server.tool(structured_output=False)
def mixed() -> list:
    """Returns several kinds of content."""
    return [
        types.TextContent(text="a text"),
        types.ImageContent(data="AAAA", mime_type="image/png"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="note://1", text="a resource")),
        types.ResourceLink(name="two", uri="note://2"),
    ]


@server.tool()
async def hang(sign: str) -> str:
    """Writes the process id to the file `sign`, and never returns."""
    Path(f"{sign}.new").write_text(str(os.getpid()))
    Path(f"{sign}.new").rename(sign)
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    """Ends the process."""
    print("the disk is on fire", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        listener = socket.socket(fileno=int(sys.argv[1]))
        uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])

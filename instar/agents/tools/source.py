"""What the tool loop needs from an entry of `agent.tools`, be that a function or an MCP server."""

from typing import Any, Protocol

from instar.tokens.messages import Tools


class ToolError(Exception):
    """A call has failed in a way that the model should hear of. Any other exception fails the episode."""


class ToolSession(Protocol):
    """One episode's way to a source's tools."""

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Returns the tool's result as text, or raises ToolError. Several calls may run at once."""

    async def close(self) -> None:
        """Frees all that the episode's calls have opened."""


class ToolSource(Protocol):
    """Supplies one tool or several.

    Attributes:
        origin: What errors call this source.
        schemas: Its tools, as chat templates take them.
    """

    origin: str
    schemas: Tools

    def session(self) -> ToolSession:
        """Returns a session for one episode."""

"""`agent.tools`: a loop that answers the model's calls with plain functions and MCP servers. See docs/tools.md."""

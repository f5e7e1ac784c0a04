"""Other libraries' environments, which `agent.env` names. docs/environments.md describes them.

Each module serves one library, and only a worker that plays that library's episodes imports it.
"""

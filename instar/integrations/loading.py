"""Finds the module that serves an `agent.env`, and makes its runner."""

import importlib
from typing import Any

from instar.agents.runner import Runner
from instar.data.user_files import users_traceback
from instar_protocol.errors import InstarError


def load_environment(env: str, args: dict[str, Any], **settings: Any) -> Runner:
    """Returns the runner of "LIBRARY:ID", or raises InstarError. `settings` are those that only this library has."""
    library, _, env_id = env.partition(":")
    try:
        module = importlib.import_module(f"{__package__}.{library.replace('-', '_')}")
    except ModuleNotFoundError as error:
        raise InstarError(
            f"agent.env={env!r} needs the package {library} ({error}): see docs/environments.md"
        ) from None
    try:
        return module.make_runner(env_id, args, **settings)
    except Exception as error:
        raise InstarError(f"agent.env={env!r} cannot start: {users_traceback(error)}") from None

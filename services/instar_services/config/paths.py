"""The paths in a config: makes them absolute, and points them elsewhere."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from instar_protocol.errors import InstarError
from instar_services.config.keys import FUNCTION_KEYS, SOURCE_KEYS, get_value, set_value
from instar_services.config.schema import Config, McpServerConfig

_FILE_KEYS = ("agent.path", "bus.server", "model.response_template", "train.loop")
_MODEL_KEYS = ("model.name", "frozen.model", "model.chat_template")  # local if they exist, or else hub ids
_NAME_OR_FUNCTION_KEYS = (*FUNCTION_KEYS, "agent.opponent", "eval.opponent")
_INPUT_KEYS = (*_FILE_KEYS, *SOURCE_KEYS, *_MODEL_KEYS, *_NAME_OR_FUNCTION_KEYS)  # all that may name something to read
_SOURCE_PATHS = ("path", "agent")  # the fields of a `SourceConfig`
_DATA_SET = re.compile(r"hf:(?P<path>[^?]*)(?P<query>.*)")
_FUNCTION = re.compile(r"(?P<path>.*\.py)(?P<name>:\w*)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


@dataclass(frozen=True)
class _Location:
    """A value such as `hf:PATH?split=test` or `PATH.py:function`, cut around its path."""

    path: str
    prefix: str = ""
    suffix: str = ""

    @classmethod
    def parse(cls, value: str) -> "_Location":
        if match := _DATA_SET.fullmatch(value):
            return cls(match["path"], prefix="hf:", suffix=match["query"])
        if match := _FUNCTION.fullmatch(value):
            return cls(match["path"], suffix=match["name"])
        return cls(value)

    def with_path(self, path: Path | str) -> str:
        return f"{self.prefix}{path}{self.suffix}"


def resolve_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Returns the values, with each relative path taken from `base`. A value of a wrong type passes unchanged."""
    resolved = dict(values)
    for key, value in values.items():
        if key in SOURCE_KEYS:
            resolved[key] = _resolve_sources(key, value, base)
        elif key == "run.dir" or key in _INPUT_KEYS:
            resolved[key] = _resolve_path(key, value, base)
        elif key in ("agent.rewards", "agent.tools") and isinstance(value, list):
            resolved[key] = [_resolve_function(key, entry, base) for entry in value]
        elif key == "agent.image_sources" and isinstance(value, list):
            resolved[key] = [_resolve_image_source(source, base) for source in value]
    return resolved


def map_paths(config: Config, change: Callable[[str], str]) -> None:
    """Replaces the path of each file or folder that the run reads with `change(path)`."""

    def changed(value: Any) -> Any:
        location = _Location.parse(value or "")
        if not location.path.startswith("/"):  # nothing, a hub id, or a built-in function
            return value
        return location.with_path(change(location.path))

    def with_changed_code(server: McpServerConfig) -> McpServerConfig:
        command = [changed(word) if word.endswith(".py") else word for word in server.command]
        return msgspec.structs.replace(server, command=command)

    for key in _INPUT_KEYS:
        value = get_value(config, key)
        if isinstance(value, list):
            value = [msgspec.structs.replace(s, path=changed(s.path), agent=changed(s.agent)) for s in value]
        else:
            value = changed(value)
        set_value(config, key, value)
    agent = config.agent
    agent.rewards = [msgspec.structs.replace(each, function=changed(each.function)) for each in agent.rewards]
    agent.tools = [changed(tool) if isinstance(tool, str) else with_changed_code(tool) for tool in agent.tools]


def _resolve_sources(key: str, value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_resolve_sources(key, source, base) for source in value]
    if isinstance(value, dict):
        paths = {name: _resolve_sources(key, value[name], base) for name in _SOURCE_PATHS if name in value}
        return value | paths
    return _resolve_path(key, value, base)


def _resolve_function(key: str, entry: Any, base: Path) -> Any:
    """Resolves "file.py:name", alone or as a table's `function`. "module:name" has no path."""
    if isinstance(entry, dict) and "function" in entry:
        return entry | {"function": _resolve_function(key, entry["function"], base)}
    if isinstance(entry, dict) and isinstance(entry.get("command"), list):
        return entry | {"command": _resolve_command(entry["command"], base)}
    is_in_file = isinstance(entry, str) and _FUNCTION.fullmatch(entry)
    return _resolve_path(key, entry, base) if is_in_file else entry


def _resolve_command(words: list[Any], base: Path) -> list[Any]:
    """An MCP server runs in an empty folder, so each word that names a file in `base` becomes that file's path."""
    return [str(base.absolute() / str(word)) if os.path.isfile(base / str(word)) else word for word in words]


def _resolve_path(key: str, value: Any, base: Path) -> Any:
    if not isinstance(value, str) or not value:
        return value
    if key in _NAME_OR_FUNCTION_KEYS and ":" not in value:  # a built-in function
        return value
    if _CONTROL_CHARACTER.search(value):
        raise InstarError(f"{key} is {value!r}: in double quotes, a backslash starts an escape. Write a path with /")

    location = _Location.parse(value)
    path = base / Path(location.path).expanduser()
    # An input's links stay, since they may lead elsewhere next time, as the links of a Kubernetes ConfigMap do.
    follows_links = key == "run.dir" or ".." in path.parts
    path = path.resolve() if follows_links else path.absolute()
    may_be_hub_id = bool(location.prefix) or key in _MODEL_KEYS
    is_local = path.exists() if key == "model.chat_template" else path.is_dir()
    if may_be_hub_id and not is_local:
        return value
    return location.with_path(path)


def _resolve_image_source(source: Any, base: Path) -> Any:
    is_url = "://" in str(source)
    return source if is_url else str((base / str(source)).resolve())

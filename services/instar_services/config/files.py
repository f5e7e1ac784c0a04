"""Reads and writes a config's TOML file, with its overrides."""

import difflib
import hashlib
import math
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
import tomli_w

from instar.data.text import read_text
from instar_protocol.errors import InstarError
from instar_services.config.checks import FUNCTIONS, check_together
from instar_services.config.schema import Config, Text

_FIELDS = {
    f"{section.name}.{key.name}": key
    for section in msgspec.structs.fields(Config)
    for key in msgspec.structs.fields(section.type)
}
_PATHS = ("run.dir", "agent.path", "bus.server", "model.response_template", "train.loop")
_SOURCES = ("data.train", "data.eval", "sft.data")
_MODELS = ("model.name", "frozen.model")  # folders, or else hub ids
_TABLES = [key for key, spec in _FIELDS.items() if spec.type == dict[str, Any]]  # take any keys of their own


def load_config(path: Path, overrides: Sequence[str] = (), trains: bool = True) -> Config:
    """Paths in the file are relative to it. Those in overrides are relative to the working folder."""
    values = _resolve_paths(_read(path), path.absolute().parent)
    for key, value in _resolve_paths(dict(map(_parse_override, overrides)), Path.cwd()).items():
        table, _, name = key.rpartition(".")
        if table in _TABLES:
            values[table] = {**values.get(table, {}), name: value}
        else:
            values[key] = value
    sections: dict[str, dict[str, Any]] = {}
    for key, spec in _FIELDS.items():
        if key in values:
            sections.setdefault(key.partition(".")[0], {})[spec.name] = _convert(key, values[key])
        elif spec.required:
            raise InstarError(f"{path} must set {key}")
    config = msgspec.convert(sections, Config)

    train = config.train
    sources = config.data.sources("train") + config.data.sources("eval")
    all_have_agents = sources and all(source.name in config.data.agents() for source in sources)
    needed = {
        "agent.path": config.needs_engines and not (train.distills or all_have_agents),
        "data.train": trains and train.steps and not train.loop,
    }
    for key, is_needed in needed.items():
        if is_needed and key not in values:
            raise InstarError(f"{path} must set {key}")

    run = config.run
    run.dir = run.dir or str(Path.cwd() / "runs" / path.stem)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", Path(run.dir).name)[:40]
    run.name = run.name or f"{slug}-{hashlib.sha256(run.dir.encode()).hexdigest()[:6]}"
    check_together(config)
    return config


def dump_config(config: Config) -> str:
    sections = msgspec.to_builtins(config)
    return tomli_w.dumps({name: {k: v for k, v in keys.items() if v is not None} for name, keys in sections.items()})


def map_paths(config: Config, change: Callable[[str], str]) -> None:
    """Replaces each path of a file or folder that the run reads."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [msgspec.structs.replace(s, path=changed(s.path), agent=changed(s.agent)) for s in value]
        prefix, path, rest = _split_path(value or "")
        return prefix + change(path) + rest if path.startswith("/") else value

    for key in (*_PATHS[1:], *_SOURCES, *_MODELS, *FUNCTIONS):
        section, name = getattr(config, key.partition(".")[0]), key.partition(".")[2]
        setattr(section, name, changed(getattr(section, name)))


def _read(path: Path) -> dict[str, Any]:
    """By key. Each is checked here, where its line is known."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        hint = "; write a path with / or in single quotes" if "\\" in line else ""
        hint = "; use plain quotes" if re.search("[\u2018\u2019\u201c\u201d]", line) else hint
        raise InstarError(f"{path} is not valid TOML: {error}{hint}{line and chr(10) + '  ' + line[:200]}") from None
    values: dict[str, Any] = {}
    for section, keys in document.items():
        for name, value in keys.items() if isinstance(keys, dict) else [(None, keys)]:
            try:
                key = _known(section if name is None else f"{section}.{name}")
                if key in values:
                    raise InstarError(f"{key} is set twice")
                values[key] = value
                _convert(key, value)
            except InstarError as error:
                raise InstarError(f"{path}{_line_of(text, section, name)}: {error}") from None
    return values


def _line_of(text: str, section: str, name: str | None) -> str:
    """The first that mentions the key, after which the file has it."""
    lines = text.split("\n")
    mentions = [number for number, line in enumerate(lines, 1) if (name or section) in line.partition("#")[0]]
    for number in mentions:
        try:
            keys = tomllib.loads("\n".join(lines[:number])).get(section)
        except tomllib.TOMLDecodeError:  # its value goes on in the next line
            return f", line {number}"
        if keys is not None and (name is None or name in keys):
            return f", line {number}"
    return ""


def _known(key: str) -> str:
    if key.lower() in _FIELDS:
        return key.lower()
    same_name = [known for known in _FIELDS if known.partition(".")[2] == key.rpartition(".")[2].lower()]
    same_name.sort(key=lambda known: not known.startswith("train."))  # the likeliest, if the key names no section
    guesses = same_name[: "." not in key] or difflib.get_close_matches(
        key.lower(), same_name or _FIELDS, n=1, cutoff=0 if same_name else 0.82
    )
    section = key.partition(".")[0]
    siblings = [known.partition(".")[2] for known in _FIELDS if known.startswith(section + ".")]
    if guesses:
        hint = f"did you mean {guesses[0]}?"
    elif siblings:
        hint = f"[{section}] has {', '.join(siblings)}"
    else:
        hint = f"the sections are {', '.join(Config.__struct_fields__)}"
    raise InstarError(f"unknown config key {key}; {hint}")


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InstarError(f"{text!r} is not of the form section.key=value")
    key = key if key.rpartition(".")[0] in _TABLES else _known(key)
    kind = _FIELDS[key].type if key in _FIELDS else Any
    one_source = key in _SOURCES and not value.startswith("[")
    if one_source or kind in (str, str | None, Text, Text | None):  # "run.dir=2024" names a folder
        return key, value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # a bare word, or a number or truth value as Python spells it
        return key, float(value) if re.fullmatch(r"\.\d+|\d+\.", value) else value


def _resolve_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    def resolved(value: Any, key: str) -> Any:
        if isinstance(value, list) and key in _SOURCES:
            return [resolved(source, key) for source in value]
        if isinstance(value, dict) and key in _SOURCES:
            return value | {name: resolved(value[name], key) for name in value.keys() & {"path", "agent"}}
        if not (value and isinstance(value, str)) or (key in FUNCTIONS and ":" not in value):
            return value
        if re.search(r"[\x00-\x1f]", value):
            raise InstarError(
                f"{key} is {value!r}: in double quotes, a backslash starts an escape. Write a path with /"
            )
        prefix, name, rest = _split_path(value)
        path = base / Path(name).expanduser()
        # An input's links stay, since they may lead elsewhere next time, as those of a ConfigMap do.
        path = path.resolve() if key == "run.dir" or ".." in path.parts else path.absolute()
        return value if (prefix or key in _MODELS) and not path.is_dir() else f"{prefix}{path}{rest}"

    for key, value in values.items():
        if key in (*_PATHS, *_SOURCES, *_MODELS, *FUNCTIONS):
            values[key] = resolved(value, key)
        elif key == "agent.image_sources" and isinstance(value, list):
            values[key] = [s if "://" in str(s) else str((base / str(s)).resolve()) for s in value]
    return values


def _split_path(value: str) -> tuple[str, str, str]:
    """The path within `hf:PATH?split=…` or `PATH.py:function`, and what stands around it."""
    if match := re.fullmatch(r"(hf:)([^?]*)(.*)", value) or re.fullmatch(r"()(.*\.py)(:\w*)", value):
        return match[1], match[2], match[3]
    return "", value, ""


def _convert(key: str, value: Any) -> Any:
    kind = _FIELDS[key].type
    if key in _SOURCES and isinstance(value, list):
        value = [{"path": item} if isinstance(item, str) else item for item in value]
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = [repr(choice) for choice in get_args(kind) if isinstance(choice, str)]
        problem = f"expected {' or '.join(choices)}" if choices else str(error).replace("`", "").lower()
        raise InstarError(f"{key} cannot be {value!r}: {problem}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise InstarError(f"{key} must be finite")
    return converted

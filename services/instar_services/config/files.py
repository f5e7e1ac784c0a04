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

from instar_protocol.errors import InstarError
from instar_services.config.checks import FUNCTIONS, check_together
from instar_services.config.schema import Config, Text

_FIELDS = {
    f"{section.name}.{key.name}": key
    for section in msgspec.structs.fields(Config)
    for key in msgspec.structs.fields(section.type)
}
_PATHS = (
    "run.dir",
    "agent.path",
    "data.train",
    "data.eval",
    "bus.server",
    "model.response_template",
    "train.loop",
    "sft.data",
)
_MODELS = ("model.name", "frozen.model")  # folders, or else hub ids
_TABLES = [key for key, spec in _FIELDS.items() if spec.type == dict[str, Any]]  # take any keys of their own


def load_config(path: Path, overrides: Sequence[str] = (), trains: bool = True) -> Config:
    """Paths in the file are relative to it. Those in overrides are relative to the working folder."""
    values = _resolve_paths(_flatten(_read(path)), path.absolute().parent)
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
    needed = {
        "agent.path": config.needs_engines and not train.distills,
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
    for key in (*_PATHS, *_MODELS, *FUNCTIONS):
        section, name = getattr(config, key.partition(".")[0]), key.partition(".")[2]
        if isinstance(value := getattr(section, name), str) and value.startswith("/") and key != "run.dir":
            path, colon, function = value.rpartition(":") if key in FUNCTIONS else (value, "", "")
            setattr(section, name, change(path) + colon + function)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InstarError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeError:
        raise InstarError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise InstarError(f"{path} is not valid TOML: {error}") from None


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, keys in document.items():
        if isinstance(keys, dict):
            values |= {_known(f"{section}.{key}"): value for key, value in keys.items()}
        else:
            values[_known(section)] = keys
    return values


def _known(key: str) -> str:
    if key in _FIELDS:
        return key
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
    kind = Any if key.rpartition(".")[0] in _TABLES else _FIELDS[_known(key)].type
    if kind in (str, str | None, Text, Text | None):  # "run.dir=2024" names a folder
        return key, value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # a bare word, or a number or truth value as Python spells it
        return key, float(value) if re.fullmatch(r"\.\d+|\d+\.", value) else value


def _resolve_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    for key, value in values.items():
        if key in FUNCTIONS and isinstance(value, str) and ":" in value:
            file, _, name = value.rpartition(":")
            values[key] = f"{(base / file).resolve()}:{name}"
        elif value and isinstance(value, str):
            path = base / Path(value).expanduser() if key in (*_PATHS, *_MODELS) else None
            if path and (key in _PATHS or path.is_dir()):
                values[key] = str(path.resolve())
        elif key == "agent.image_sources" and isinstance(value, list):
            values[key] = [s if "://" in str(s) else str((base / str(s)).resolve()) for s in value]
    return values


def _convert(key: str, value: Any) -> Any:
    kind = _FIELDS[key].type
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = [repr(choice) for choice in get_args(kind) if isinstance(choice, str)]
        problem = f"expected {' or '.join(choices)}" if choices else str(error).replace("`", "").lower()
        raise InstarError(f"{key} cannot be {value!r}: {problem}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise InstarError(f"{key} must be finite")
    return converted

"""The way from a TOML file and its overrides to a checked `Config`: read, resolve, check."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from instar_protocol.errors import InstarError
from instar_services.config.checks import check_together, missing_keys
from instar_services.config.files import read_file
from instar_services.config.keys import FIELDS, TABLE_KEYS, convert_value
from instar_services.config.overrides import read_overrides
from instar_services.config.paths import resolve_paths
from instar_services.config.schema import Config

_MAX_SLUG_LENGTH = 40
_DIGEST_LENGTH = 6


def load_config(path: Path, overrides: Sequence[str] = (), trains: bool = True) -> Config:
    """Returns the config in a TOML file, with overrides such as "train.lr=1e-5", or raises InstarError.

    Paths in the file are relative to the file, and paths in overrides to the working folder.
    With `trains=False` the config is only for evaluation, and needs no `data.train`.
    """
    from_file = resolve_paths(read_file(path), path.absolute().parent)
    from_overrides = resolve_paths(read_overrides(overrides), Path.cwd())
    config = _build(_merge(from_file, from_overrides), path)

    if not config.run.dir:
        config.run.dir = str(Path.cwd() / "runs" / path.stem)
    if not config.run.name:
        config.run.name = _run_name(config.run.dir)

    if missing := missing_keys(config, trains):
        raise InstarError(f"{path} must set {missing[0]}")
    check_together(config)
    return config


def _merge(from_file: dict[str, Any], from_overrides: dict[str, Any]) -> dict[str, Any]:
    """An override such as "engine.vllm.block_size" changes one entry of a table, and leaves the others."""
    values = dict(from_file)
    for key, value in from_overrides.items():
        table, _, entry = key.rpartition(".")
        if table in TABLE_KEYS:
            values[table] = {**values.get(table, {}), entry: value}
        else:
            values[key] = value
    return values


def _build(values: dict[str, Any], path: Path) -> Config:
    """Returns a `Config` with these values, and the defaults of all other keys."""
    sections = defaultdict[str, dict[str, Any]](dict)
    for key, field in FIELDS.items():
        section, _, name = key.partition(".")
        if key in values:
            sections[section][name] = convert_value(key, values[key])
        elif field.required:
            raise InstarError(f"{path} must set {key}")
    return msgspec.convert(sections, Config)


def _run_name(folder: str) -> str:
    """The digest tells apart runs on one bus whose folders have the same last name."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", Path(folder).name)
    digest = hashlib.sha256(folder.encode()).hexdigest()
    return f"{slug[:_MAX_SLUG_LENGTH]}-{digest[:_DIGEST_LENGTH]}"

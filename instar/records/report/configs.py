"""Finds what differs between the settings of several runs."""

import json
import logging
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instar.records import history, run_files
from instar.records.decoding import to_text

log = logging.getLogger("instar.records")

_ALWAYS_DIFFERENT = ("run.dir", "run.name")
_DIGEST_CHARACTERS = 8


def differences(folders: list[Path], defaults: Mapping[str, Any]) -> list[tuple[str, list[str | None]]]:
    """Returns each key that differs, with each run's value, and likewise each file that was edited between runs."""
    if len(folders) == 1:
        return []
    configs, digests = zip(*(_settings(folder, defaults) for folder in folders), strict=True)
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config if key not in _ALWAYS_DIFFERENT):
        values = [to_text(config.get(key)) for config in configs]
        known = {value for value, config in zip(values, configs, strict=True) if config}
        if len(known) > 1:
            rows.append((key, values))
    for path in dict.fromkeys(path for own in digests for path in own):
        values = [own[path][:_DIGEST_CHARACTERS] if path in own else None for own in digests]
        if len(set(values) - {None}) > 1:
            rows.append((f"the content of {path}", values))
    return rows


def _settings(folder: Path, defaults: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a run's config by full key, and the digest of each file that it names. A run may have neither."""
    inputs = folder / history.INPUTS
    try:
        sections = tomllib.loads((folder / run_files.CONFIG).read_text("utf-8"))
        digests = json.loads(inputs.read_bytes()) if inputs.exists() else {}
    except (OSError, ValueError) as error:
        log.warning("the settings of %s cannot be compared: %s", folder, error)
        return {}, {}
    given = {f"{section}.{name}": value for section, entries in sections.items() for name, value in entries.items()}
    return {**defaults, **given}, digests

"""Writes runs as one HTML file that needs nothing else. The scripts in this folder draw what is packed here."""

import base64
import gzip
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec

from instar.records import run_files
from instar.records.findings import Findings, RunFinding
from instar.records.report.configs import differences
from instar.records.report.curves import curves_by_source
from instar.records.report.selection import sample_groups
from instar_protocol.errors import InstarError

_MAX_RUNS = 12  # each has a colour of its own
_SCRIPTS = ("elements.js", "charts.js", "episodes.js", "browser.js", "page.js")
_PLACEHOLDER = re.compile(r"@([A-Z]+)@")  # in page.html


def write_report(
    folder: Path, out: Path, others: Sequence[Path] = (), defaults: Mapping[str, Any] | None = None
) -> list[tuple[str, RunFinding]]:
    """Writes the page for the run in `folder` and any `others`, and returns each finding after its run's name.

    `defaults` are the values of the config keys that a run's file lacks, as an earlier release's does.
    """
    folders = list(dict.fromkeys(each.resolve() for each in (folder, *others)))
    if len(folders) > _MAX_RUNS:
        raise InstarError(f"a report compares at most {_MAX_RUNS} runs, not {len(folders)}")
    runs = [_run_view(each, name, len(folders)) for each, name in zip(folders, _names(folders), strict=True)]
    data = {"runs": runs, "differences": differences(folders, defaults or {})}
    script = "\n".join(map(_asset, _SCRIPTS))
    # A run's text enters the page as base64 alone, and the page's policy lets only the script with this digest run.
    contents = {
        "STYLE": _asset("page.css"),
        "SCRIPT": script,
        "DIGEST": _base64(hashlib.sha256(script.encode()).digest()),
        "DATA": _base64(gzip.compress(msgspec.json.encode(data), compresslevel=6)),
    }
    page = _PLACEHOLDER.sub(lambda match: contents[match[1]], _asset("page.html"))
    out.parent.mkdir(parents=True, exist_ok=True)
    run_files.replace_file(out, page)
    return [(run["name"], finding) for run in runs for finding in run["findings"]]


def _run_view(folder: Path, name: str, runs: int) -> dict[str, Any]:
    sample = sample_groups(folder, room=1 / runs)
    lines = list(run_files.read_metrics(folder))
    return {
        "name": name,
        "findings": Findings(lines).found,
        "curves": curves_by_source(lines),
        "groups": sample.groups,
        "total": sample.total,
    }


def _names(folders: list[Path]) -> list[str]:
    """Returns the folders' own names, or if two are equal, their paths from where they part."""
    names = [folder.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [str(folder.relative_to(common)) for folder in folders]


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()

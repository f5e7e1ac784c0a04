"""Writes a run as one HTML file that needs nothing else. report.js draws the data that is packed here."""

import base64
import gzip
import hashlib
import math
import re
from collections import defaultdict
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from instar.records import run_files
from instar.records.report_groups import sample_groups

Point = tuple[float, float]  # a step, and a metric's value there

_MAX_POINTS = 1000  # of one curve, which a browser draws briskly
_CHARTED_METRICS = re.compile(
    r"(eval_)?reward(/.*)?|unfiltered_reward|eval_pass@\d+|length|(max_)?lag|(logprob|consistency)_gap|gated_fraction"
    r"|(wait|push|train)_seconds|grad_norm|sft_loss|(eval_)?(player_reward|reward_parts)/.*"
)
_PLACEHOLDER = re.compile(r"@([A-Z]+)@")  # in report.html


def write_report(folder: Path, out: Path) -> None:
    """Writes the page for the run in `folder` to `out`."""
    sample = sample_groups(folder)
    data = {"name": folder.resolve().name, "curves": _curves(folder), "groups": sample.groups, "total": sample.total}
    script = _asset("report.js")
    # The run's text enters the page as base64 alone, and the page's policy lets only the script with this digest run.
    contents = {
        "STYLE": _asset("report.css"),
        "SCRIPT": script,
        "DIGEST": _base64(hashlib.sha256(script.encode()).digest()),
        "DATA": _base64(gzip.compress(msgspec.json.encode(data), compresslevel=6)),
    }
    page = _PLACEHOLDER.sub(lambda match: contents[match[1]], _asset("report.html"))
    out.parent.mkdir(parents=True, exist_ok=True)
    run_files.replace_file(out, page)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _curves(folder: Path) -> dict[str, list[Point]]:
    curves = defaultdict[str, list[Any]](list)
    for line in run_files.read_metrics(folder):
        if line.get("sampled_tokens"):
            line["length"] = line["sampled_tokens"] / line["episodes"]
        for name, value in line.items():
            if value is not None and _CHARTED_METRICS.fullmatch(name):
                step = line.get("sft_step", line["step"])
                curves[name].append((step, value))
    return {name: _downsample(points) for name, points in curves.items()}


def _downsample(points: list[Point]) -> list[Point]:
    """Averages windows of neighbouring points, so that at most `_MAX_POINTS` remain, each with five digits."""
    window_size = math.ceil(len(points) / _MAX_POINTS)
    averaged = []
    for start in range(0, len(points), window_size):
        window = points[start : start + window_size]
        last_step, _ = window[-1]
        mean = fmean(value for _, value in window)
        averaged.append((last_step, float(f"{mean:.5g}")))
    return averaged

"""Turns a run's lines of metrics into the curves that charts.js draws."""

import math
from collections import defaultdict
from statistics import fmean

from instar.records.metrics_file import Line

Point = tuple[float, float]  # a step, and a metric's value there
Curves = dict[str, list[Point]]  # by the metric's name

_MAX_POINTS = 1000  # of one curve, which a browser draws briskly
_MAX_SOURCE_POINTS = 200
_MAX_SOURCES = 32
_MAX_CURVES = 256  # of one source, since an agent can make up new keys in each step


def curves_by_source(lines: list[Line]) -> list[tuple[str, Curves]]:
    """Returns the curves of the whole run under "", and then those of each named source."""
    points = defaultdict[str, Curves](lambda: defaultdict(list), {"": defaultdict(list)})
    for line in lines:
        step = line.get("sft_step") or line["step"]
        for source, name, value in _values(line):
            points[source][name].append((step, value))

    curves = []
    for source, own in list(points.items())[: 1 + _MAX_SOURCES]:
        limit = _MAX_SOURCE_POINTS if source else _MAX_POINTS
        curves.append((source, {name: _downsample(own[name], limit) for name in list(own)[:_MAX_CURVES]}))
    return curves


def _values(line: Line) -> list[tuple[str, str, float]]:
    """Returns each value after its source and its name. A source's reward also stands beside the whole run's."""
    if "reply_tokens" not in line and line.get("sampled_tokens"):  # the first release's line
        line = line | {"episode_tokens": line["sampled_tokens"] / line["episodes"]}
    sources = [key.partition("/")[2] for key in line if key.startswith(("reward/", "eval_reward/"))]
    values = []
    for key, value in line.items():
        if value is None:
            continue
        source = next((each for each in sources if key.endswith(f"/{each}")), "")
        name = key.removesuffix(f"/{source}")
        is_of_source = bool(source) and name in line
        if is_of_source:
            values.append((source, name, value))
        if not is_of_source or name in ("reward", "eval_reward"):
            values.append(("", key, value))
    return values


def _downsample(points: list[Point], limit: int) -> list[Point]:
    """Averages windows of neighbouring points, so that at most `limit` remain, each with five digits."""
    window_size = math.ceil(len(points) / limit)
    averaged = []
    for start in range(0, len(points), window_size):
        window = points[start : start + window_size]
        last_step, _ = window[-1]
        mean = fmean(value for _, value in window)
        averaged.append((last_step, float(f"{mean:.5g}")))
    return averaged

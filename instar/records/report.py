"""A run as one HTML file that needs nothing else."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import re
import zlib
from collections import defaultdict
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from instar.records import run_files
from instar.records.decoding import Decoder, to_json
from instar.records.subscription import Record, subscribe
from instar.tokens.images import open_image
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Prompt, Segment

MAX_BYTES = 10_000_000  # of the page. A larger run shows an even sample of its groups
_GROUPS_BYTES = MAX_BYTES * 0.6  # compressed, which leaves room for base64 and the curves
_MAX_GROUPS, _MAX_TOKENS, _MAX_POINTS = 2000, 3_000_000, 1000  # that a browser handles briskly
_CURVES = re.compile(
    r"(eval_)?reward(/.*)?|unfiltered_reward|eval_pass@\d+|length|(max_)?lag|(logprob|consistency)_gap|gated_fraction"
    r"|(wait|push|train)_seconds|grad_norm|sft_loss"
)


def write_report(folder: Path, out: Path) -> None:
    groups, total = _sample_groups(folder)
    data = {"name": folder.resolve().name, "curves": _curves(folder), "groups": groups, "total": total}
    page, style, script = (
        resources.files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # The run's text enters the page as base64 alone, and the page's policy lets no script but ours run.
    parts = {
        "STYLE": style,
        "SCRIPT": script,
        "DIGEST": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "DATA": base64.b64encode(gzip.compress(msgspec.json.encode(data), 6)).decode(),
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    run_files.replace_file(out, re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], page))


def _curves(folder: Path) -> dict[str, list[tuple[float, float]]]:
    curves = defaultdict(list)
    with contextlib.suppress(FileNotFoundError), (folder / run_files.METRICS).open() as file:
        for line in (json.loads(text) for text in file if text.endswith("\n")):
            if line.get("sampled_tokens"):
                line["length"] = line["sampled_tokens"] / line["episodes"]
            for name, value in line.items():
                if value is not None and _CURVES.fullmatch(name):
                    curves[name].append((line.get("sft_step", line["step"]), value))
    return {name: _thinned(points) for name, points in curves.items()}


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _MAX_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], float(f"{fmean(value for _, value in run):.5g}")) for run in runs]


def _sample_groups(folder: Path) -> tuple[list[dict[str, Any]], int]:
    """Every group, or every second, or fourth: whichever fits. Also how many there are."""
    kept: list[tuple[dict[str, Any], float]] = []  # each with its share of the page
    decoder, stride, total, used = None, 1, 0, 0.0
    for record in subscribe(folder, follow=False):
        if total % stride == 0:
            decoder = decoder or Decoder(folder)
            kept.append(_fitted(_group(record, decoder)))
            used += kept[-1][1]
            while used > 1:
                kept, stride = kept[::2], 2 * stride
                used = sum(share for _, share in kept)
        total += 1
    return [group for group, _ in kept], total


def _fitted(group: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """With as many of its episodes as fit a quarter of the page."""
    while True:
        tokens = sum(len(segment["pieces"]) for episode in group["episodes"] for segment in episode["segments"])
        size = len(zlib.compress(msgspec.json.encode(group), 1))
        share = max(size / _GROUPS_BYTES, tokens / _MAX_TOKENS, 1 / _MAX_GROUPS)
        if share < 0.25 or not (group["episodes"] or group["images"]):
            return group, min(share, 0.25)
        group["episodes"] = group["episodes"][: len(group["episodes"]) // 2]
        group["images"] = group["images"] if group["episodes"] else []


def _group(record: Record, decoder: Decoder) -> dict[str, Any]:
    group, images = record.group, dict[bytes, int]()
    episodes = [_episode(episode, decoder, images) for episode in group.episodes]
    return {
        "id": group.task_id,
        "purpose": group.purpose,
        "source": group.prompt.source,
        "step": record.step_number,
        "dropped": record.dropped,
        "prompt": prompt_line(group.prompt)[:500],
        "label": _brief(group.prompt.label),
        "rewards": [episode.reward for episode in group.episodes],
        "episodes": episodes,
        "failed": [{"reason": failure.reason, "error": failure.error[-1000:]} for failure in group.failed[:64]],
        "images": [*map(_thumbnail, images)],
    }


def _episode(episode: Episode, decoder: Decoder, images: dict[bytes, int]) -> dict[str, Any]:
    def shown(index: int, segment: Segment) -> dict[str, Any]:
        pieces = decoder.pieces(segment.token_ids.tolist())
        turns = [(number, turn) for number, turn in enumerate(episode.turns, 1) if turn.segment == index]
        return {
            "pieces": pieces,
            "mask": segment.loss_mask.astype(int).tolist(),
            "logprobs": segment.logprobs.astype(float).round(2).tolist(),
            "versions": segment.versions.tolist(),
            "turns": [
                {"number": number, "start": t.start, "end": t.end, "finish": t.finish, "reward": t.reward}
                | {"calls": _tool_calls("".join(pieces[t.start : t.end]))}
                for number, t in turns
            ],
            "images": [[i.start, i.end, images.setdefault(i.data, len(images))] for i in segment.images],
        }

    summary = {"reward": episode.reward, "stop": episode.stop_reason, "info": _brief(episode.info or None)}
    return summary | {"segments": [shown(index, segment) for index, segment in enumerate(episode.segments)]}


def prompt_line(prompt: Prompt) -> str:
    """The text of its last message from the user."""
    if isinstance(prompt.content, str):
        return prompt.content
    content = ([m for m in prompt.content if m.get("role") == "user"] or prompt.content or [{}])[-1].get("content")
    if isinstance(content, list):
        return " ".join(str(part.get("text") or f"[{part.get('type')}]") for part in content)
    return str(content or "")


def _tool_calls(reply: str) -> list[str]:
    """Those in the forms that most templates use. A trajectory holds tokens, and not what an agent made of them."""
    calls = [f"{name}(…)" for name in re.findall(r"<function=([\w.-]+)>", reply)]
    for match in re.finditer(r'\{\s*"(name|arguments)"\s*:', reply):
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            call = json.JSONDecoder().raw_decode(reply, match.start())[0]
            arguments = call["arguments" if "arguments" in call else "parameters"]
            calls.append(
                f"{call['name']}({json.dumps(arguments, ensure_ascii=False)[:300]})".encode(errors="replace").decode()
            )
    return calls


def _thumbnail(data: bytes) -> str:
    try:
        image = open_image(data)
    except InstarError:
        return ""
    image.thumbnail((384, 384))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _brief(value: Any) -> str | None:
    return None if value is None else (value if isinstance(value, str) else to_json(value).decode())[:1000]

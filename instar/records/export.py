"""Writes a run's trajectories as a table with a row for each segment. docs/reading.md describes the columns."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from instar.records.decoding import Decoder, to_json, to_text
from instar.records.run_files import METRICS, trained_steps
from instar.records.subscription import Record, subscribe
from instar_protocol.errors import InstarError
from instar_protocol.messages import SUPPORT_DTYPE, Prompt, ShapedReply

log = logging.getLogger("instar.records")

Row = dict[str, Any]

_ROW_GROUP_TOKENS = 500_000  # the size of a Parquet row group, which is built in memory
_ROW_OVERHEAD_TOKENS = 100  # a row's small columns take about the memory of so many tokens,
_CHARACTERS_PER_TOKEN = 16  # and so many characters of the user's columns take that of one token
_PLAIN_COLUMNS = (
    *("task_id", "episode_id", "player", "segment", "purpose", "source"),
    *("prompt", "label", "prompt_type", "label_type", "row"),
    *("reward", "score", "reward_parts", "info", "stop_reason", "step", "trained_step", "dropped"),
)
_LIST_COLUMNS = ("turns", "token_ids", "loss_mask", "logprobs", "versions", "temperatures", "shaped")
_USERS_COLUMNS = ("prompt", "label", "row", "info", "reward_parts")  # whose types or keys are the user's
_IMAGE_COLUMNS = ("images", "image")  # of a data row
# JSON may have these in a string, but Python's splitlines, for one, would end a line at them.
_LINE_BREAK_ESCAPES = {"\u2028".encode(): rb"\u2028", "\u2029".encode(): rb"\u2029", "\x85".encode(): rb"\u0085"}


def export(folder: Path, out: Path, text: bool = False, failed: bool = False) -> int:
    """Writes the run in `folder` to a .parquet or .jsonl file, and returns the number of rows.

    `text` adds the decoded tokens, and `failed` a row for each failed episode. The file appears whole or not at all.
    """
    if out.suffix not in (".jsonl", ".parquet"):
        raise InstarError(f"cannot write {out}: its name must end in .parquet or .jsonl")
    if out.resolve() == (folder / METRICS).resolve():
        raise InstarError(f"{out} is the run's own metrics file")
    rows = _run_rows(folder, Decoder(folder) if text else None, failed)
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f"{out.name}.{os.getpid()}.partial")
    try:
        if out.suffix == ".jsonl":
            count = _write_json_lines(rows, partial)
        else:
            count = _write_parquet(rows, partial, _parquet_schema(text, failed))
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _run_rows(folder: Path, decoder: Decoder | None, failed: bool) -> Iterator[Row]:
    """Yields all rows, and then warns if the trajectories end before the metrics do."""
    steps = trained_steps(folder)
    last_step = 0
    for record in subscribe(folder, follow=False):
        if record.step:
            last_step = record.step.step
        for row in _segment_rows(record, decoder):
            yield row | {"failure": None, "error": None} if failed else row
        if failed:
            yield from _failure_rows(record, has_text=decoder is not None)
    if last_step < steps:
        log.warning("%s has made %d steps, but its trajectories end after step %d", folder, steps, last_step)


def _group_columns(record: Record) -> Row:
    """Returns a row in which only the group's own columns are filled."""
    group = record.group
    return {
        **dict.fromkeys(_PLAIN_COLUMNS),
        **{name: [] for name in _LIST_COLUMNS},
        "task_id": group.task_id,
        "purpose": group.purpose,
        "source": group.prompt.source,
        "prompt": group.prompt.content,
        "label": group.prompt.label,
        "prompt_type": _type_name(group.prompt.content),
        "label_type": _type_name(group.prompt.label),
        "row": _other_columns(group.prompt),
        "step": record.step_number,
        "dropped": record.dropped,
    }


def _failure_rows(record: Record, has_text: bool) -> Iterator[Row]:
    """A failed episode has no reward and no tokens, and no step has trained on it."""
    for failure in record.group.failed:
        yield {
            **_group_columns(record),
            "episode_id": failure.episode_id,
            "player": failure.episode_id.partition("/")[2],
            **({"text": None, "replies": []} if has_text else {}),
            "failure": failure.reason,
            "error": failure.error,
        }


def _segment_rows(record: Record, decoder: Decoder | None) -> Iterator[Row]:
    group_columns = _group_columns(record)
    for episode in record.group.episodes:
        for index, segment in enumerate(episode.segments):
            turns = [turn for turn in episode.turns if turn.segment == index]
            row = {
                **group_columns,
                "episode_id": episode.episode_id,
                "player": episode.player,
                "segment": index,
                "reward": episode.reward,
                "score": episode.score,
                "reward_parts": episode.reward_parts,
                "info": episode.info,
                "stop_reason": episode.stop_reason,
                "trained_step": record.trained_step,
                "turns": [
                    {"start": turn.start, "end": turn.end, "finish": turn.finish, "reward": turn.reward}
                    for turn in turns
                ],
                "token_ids": segment.token_ids,
                "loss_mask": segment.loss_mask.astype(np.int8),
                "logprobs": segment.logprobs,
                "versions": segment.versions,
                "temperatures": segment.temperatures,
                "shaped": [_shaped_reply(reply) for reply in segment.shaped],
            }
            if decoder:
                token_ids = segment.token_ids.tolist()
                row["text"] = decoder.text(token_ids)
                row["replies"] = [decoder.text(token_ids[turn.start : turn.end]) for turn in turns]
            yield row


def _shaped_reply(reply: ShapedReply) -> dict[str, Any]:
    return {
        "start": reply.start,
        "end": reply.end,
        "sampling": msgspec.to_builtins(reply.sampling, str_keys=True),
        "supports": [np.frombuffer(support, SUPPORT_DTYPE) for support in reply.supports],
    }


def _other_columns(prompt: Prompt) -> dict[str, Any]:
    """Returns the prompt's row without what the prompt itself has: its content, and the bytes of its images."""
    columns = {}
    for name, value in prompt.row.items():
        has_image_files = name in _IMAGE_COLUMNS and _has_bytes(value)
        if value != prompt.content and not has_image_files:
            columns[name] = value
    return columns


def _has_bytes(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_has_bytes(item) for item in value)
    return isinstance(value, bytes)


def _type_name(value: Any) -> str | None:
    """Tells 7 from "7", which are alike in a Parquet column of strings."""
    return None if value is None else type(value).__name__


def _write_json_lines(rows: Iterator[Row], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            line = to_json(row)
            for line_break, escape in _LINE_BREAK_ESCAPES.items():
                line = line.replace(line_break, escape)
            file.write(line + b"\n")
            count += 1
    return count


def _write_parquet(rows: Iterator[Row], path: Path, schema: Any) -> int:
    import pyarrow.parquet

    count = 0
    row_group = []
    tokens = 0
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for row in rows:
            for name in _USERS_COLUMNS:
                row[name] = to_text(row[name])
            for reply in row["shaped"]:
                reply["sampling"] = to_text(reply["sampling"])
            row_group.append(row)
            count += 1
            tokens += _size_in_tokens(row)
            if tokens > _ROW_GROUP_TOKENS:
                writer.write_table(pyarrow.Table.from_pylist(row_group, schema))
                row_group = []
                tokens = 0
        writer.write_table(pyarrow.Table.from_pylist(row_group, schema))
    return count


def _size_in_tokens(row: Row) -> int:
    """Returns about how many tokens take the memory that this row does."""
    characters = sum(len(row[name] or "") for name in _USERS_COLUMNS) + len(row.get("error") or "")
    characters += sum(len(reply["sampling"]) for reply in row["shaped"])
    support_ids = sum(len(support) for reply in row["shaped"] for support in reply["supports"])
    return len(row["token_ids"]) + support_ids + _ROW_OVERHEAD_TOKENS + characters // _CHARACTERS_PER_TOKEN


def _parquet_schema(text: bool, failed: bool) -> Any:
    import pyarrow as pa

    turn = pa.struct({"start": pa.int32(), "end": pa.int32(), "finish": pa.string(), "reward": pa.float64()})
    supports = pa.list_(pa.list_(pa.int32()))
    shaped = pa.struct({"start": pa.int32(), "end": pa.int32(), "sampling": pa.string(), "supports": supports})
    columns = {
        "task_id": pa.string(),
        "episode_id": pa.string(),
        "player": pa.string(),
        "segment": pa.int32(),
        "purpose": pa.string(),
        "source": pa.string(),
        "prompt": pa.string(),
        "label": pa.string(),
        "prompt_type": pa.string(),
        "label_type": pa.string(),
        "row": pa.string(),
        "reward": pa.float64(),
        "score": pa.float64(),
        "reward_parts": pa.string(),
        "info": pa.string(),
        "stop_reason": pa.string(),
        "step": pa.int32(),
        "trained_step": pa.int32(),
        "dropped": pa.string(),
        "turns": pa.list_(turn),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "temperatures": pa.list_(pa.float32()),
        "shaped": pa.list_(shaped),
    }
    if text:
        columns["text"] = pa.string()
        columns["replies"] = pa.list_(pa.string())
    if failed:
        columns["failure"] = pa.string()
        columns["error"] = pa.string()
    return pa.schema(columns)

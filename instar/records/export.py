"""A run's trajectories as a table with a row for each segment."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from instar.records.decoding import Decoder, to_json
from instar.records.run_files import METRICS, trained_steps
from instar.records.subscription import Record, subscribe
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.records")

_ROW_GROUP_TOKENS = 500_000
_ROW_TOKENS = 100  # what a row's other columns weigh


def export(folder: Path, out: Path, text: bool = False) -> int:
    """Returns the number of rows. The file appears whole or not at all."""
    write = {".jsonl": _write_lines, ".parquet": _write_parquet}.get(out.suffix)
    if write is None:
        raise InstarError(f"cannot write {out}: its name must end in .parquet or .jsonl")
    if out.resolve() == (folder / METRICS).resolve():
        raise InstarError(f"{out} is the run's own metrics file")
    decoder = Decoder(folder) if text else None
    rows = (row for record in _checked_records(folder) for row in _rows(record, decoder))
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f"{out.name}.{os.getpid()}.partial")
    try:
        count = write(rows, partial, text)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _checked_records(folder: Path) -> Iterator[Record]:
    steps, found = trained_steps(folder), 0
    for record in subscribe(folder, follow=False):
        found = record.step.step if record.step else found
        yield record
    if found < steps:
        log.warning("%s has made %d steps, but its trajectories end after step %d", folder, steps, found)


def _rows(record: Record, decoder: Decoder | None) -> Iterator[dict[str, Any]]:
    group = record.group
    simple = str | int | float | None
    others = {k: v for k, v in group.prompt.row.items() if isinstance(v, simple) and v != group.prompt.content}
    for episode in group.episodes:
        for index, segment in enumerate(episode.segments):
            turns = [turn for turn in episode.turns if turn.segment == index]
            row = {
                "task_id": group.task_id,
                "episode_id": episode.episode_id,
                "segment": index,
                "purpose": group.purpose,
                "source": group.prompt.source,
                "prompt": group.prompt.content,
                "label": group.prompt.label,
                "row": others,
                "reward": episode.reward,
                "score": episode.score,
                "info": episode.info,
                "stop_reason": episode.stop_reason,
                "step": record.step_number,
                "trained_step": record.trained_step,
                "dropped": record.dropped,
                "turns": [{"start": t.start, "end": t.end, "finish": t.finish, "reward": t.reward} for t in turns],
                "token_ids": segment.token_ids,
                "loss_mask": segment.loss_mask.astype(np.int8),
                "logprobs": segment.logprobs,
                "versions": segment.versions,
                "temperatures": segment.temperatures,
            }
            if decoder:
                ids = segment.token_ids.tolist()
                row |= {"text": decoder.text(ids), "replies": [decoder.text(ids[t.start : t.end]) for t in turns]}
            yield row


def _write_lines(rows: Iterator[dict[str, Any]], path: Path, _: bool) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            # Python's splitlines, for one, would end a line at these.
            line = to_json(row).replace("\u2028".encode(), rb"\u2028").replace("\u2029".encode(), rb"\u2029")
            file.write(line.replace("\x85".encode(), rb"\u0085") + b"\n")
            count += 1
    return count


def _write_parquet(rows: Iterator[dict[str, Any]], path: Path, text: bool) -> int:
    import pyarrow as pa
    import pyarrow.parquet

    string, whole, real = pa.string(), pa.int32(), pa.float64()
    turn = pa.struct({"start": whole, "end": whole, "finish": string, "reward": real})
    columns = {"task_id": string, "episode_id": string, "segment": whole}
    columns |= {"purpose": string, "source": string, "prompt": string, "label": string, "row": string, "reward": real}
    columns |= {
        "score": real,
        "info": string,
        "stop_reason": string,
        "step": whole,
        "trained_step": whole,
        "dropped": string,
    }
    vectors = {"turns": turn, "token_ids": whole, "loss_mask": pa.int8(), "logprobs": pa.float32()}
    vectors |= {"versions": whole, "temperatures": pa.float32()}
    columns |= {name: pa.list_(kind) for name, kind in vectors.items()}
    schema = pa.schema(columns | ({"text": string, "replies": pa.list_(string)} if text else {}))

    count, weight, held = 0, 0, []
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for row in rows:
            for name in (
                "prompt",
                "label",
                "row",
                "info",
            ):  # their types are the user's, and may differ from row to row
                row[name] = row[name] if isinstance(row[name], str | None) else to_json(row[name]).decode()
            held.append(row)
            count, weight = count + 1, weight + len(row["token_ids"]) + _ROW_TOKENS + len(row["prompt"]) // 16
            if weight > _ROW_GROUP_TOKENS:
                writer.write_table(pa.Table.from_pylist(held, schema))
                weight, held = 0, []
        writer.write_table(pa.Table.from_pylist(held, schema))
    return count

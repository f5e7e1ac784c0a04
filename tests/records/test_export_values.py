"""An export keeps the user's own values: all of a row, and the type of a label."""

import json

import duckdb
import pyarrow.parquet
import pytest

from instar import Prompt, read_prompts
from instar.records.export import export
from instar.sampling.supports import pack_support
from instar_protocol.messages import FailedEpisode, Sampling, ShapedReply
from recordings import group, record, step
from tiny import picture


def exported(tmp_path, prompts, suffix):
    """Returns the export's rows, for a run with one episode of each prompt."""
    groups = [group(f"task-{number}", replies=["right"]) for number in range(len(prompts))]
    for each, prompt in zip(groups, prompts, strict=True):
        each.prompt = prompt
    return rows_of(tmp_path, groups, suffix)


def rows_of(tmp_path, groups, suffix):
    out = tmp_path / f"rows.{suffix}"
    export(record(tmp_path / "run", *groups), out)
    if suffix == "parquet":
        return pyarrow.parquet.read_table(out).to_pylist()
    return [json.loads(line) for line in out.read_text().splitlines()]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_nested_columns_are_kept_and_the_prompt_is_not_repeated(tmp_path, suffix):
    others = {"id": 3, "metadata": {"level": 2, "tags": ["a", {"b": None}]}, "tests": [[1, 2], [3]]}
    rows = [
        {"prompt": [{"role": "user", "content": "what is"}], **others},
        {"prompt": [{"role": "user", "content": [{"type": "image", "image": picture(0)[0].data}]}], **others},
        {"prompt": "what is", "images": [{"bytes": picture(0)[0].data}], **others},
    ]
    written = [row["row"] for row in exported(tmp_path, read_prompts(rows), suffix)]
    if suffix == "parquet":
        written = [json.loads(text) for text in written]
    assert written == [others, others, others | {"prompt": "what is"}]


def test_labels_and_prompts_that_are_written_alike_in_parquet_can_be_told_apart(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    labels = [7, "7", 7.0, True, "true", [1], "[1]", {"a": 1}, None, "null"]
    prompts = [Prompt("what is", label) for label in labels] + [Prompt(chat), Prompt(json.dumps(chat).replace(" ", ""))]
    rows = exported(tmp_path, prompts, "parquet")

    of_prompts = [str([value for name, value in row.items() if not name.endswith("_id")]) for row in rows]
    assert len(set(of_prompts)) == len(prompts)
    for row, prompt in zip(rows, prompts, strict=True):
        for name, value in {"prompt": prompt.content, "label": prompt.label}.items():
            restored = row[name] if row[f"{name}_type"] in ("str", None) else json.loads(row[name])
            assert repr(restored) == repr(value)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_shaped_reply_has_its_settings_and_supports(tmp_path, suffix):
    plain, shaped = group("plain", replies=["right"]), group("shaped", replies=["right"])
    supports = [[7, 70_000], [9]]
    sampling = Sampling(2, top_p=0.5, logit_bias={7: 1.5})
    shaped.episodes[0].segments[0].shaped = [ShapedReply(1, 3, sampling, [pack_support(ids) for ids in supports])]

    of_plain, (reply,) = [row["shaped"] for row in rows_of(tmp_path, [plain, shaped], suffix)]
    settings = json.loads(reply["sampling"]) if suffix == "parquet" else reply["sampling"]
    assert (of_plain, reply["start"], reply["end"], reply["supports"]) == ([], 1, 3, supports)
    assert (settings["top_p"], settings["logit_bias"]) == (0.5, {"7": 1.5})


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_failed_episodes_get_a_row_only_on_request(tmp_path, name):
    failing = group("a")
    failing.failed = [FailedEpisode("a-2", "timeout", "too slow")]
    folder, out = record(tmp_path / "run", failing, step(1, "a")), tmp_path / name
    assert export(folder, out) == 2 and export(folder, out, text=True, failed=True) == 3
    query = f"select episode_id, reward, step, trained_step, len(token_ids) > 0, failure, error, prompt from '{out}'"
    assert duckdb.sql(query).fetchall()[1:] == [
        ("a-1", 1, 1, 1, True, None, None, "what is"),
        ("a-2", None, 1, None, False, "timeout", "too slow", "what is"),
    ]

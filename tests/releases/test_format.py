"""What format 1 stored. These files never change: a later format gets a folder of its own, and a migration.

A new type of message, or a new field with a default, needs no change here or in the golden files.
"""

import json
import shutil
from pathlib import Path

import msgpack
import pytest

import instar
from instar.records.export import export
from instar.records.report import write_report
from instar_protocol.codec import decode, encode
from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import Message
from instar_services.config import load_config
from instar_services.launch.launcher import claim

GOLDEN = Path(__file__).parents[1] / "golden" / "format-1"
RELEASED_TYPES = {
    *("Task", "Group", "StepEvent"),
    *("Generate", "Tokens", "Working", "Cancel"),
    *("VersionReady", "PrepareWeights", "PushPlan", "LoadWeights", "PolicyEvent"),
    *("Heartbeat", "Done", "Failure", "Reference"),
}


def within(old, new):
    """Maps may have gained keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and within(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(within, old, new))
    return type(old) is type(new) and old == new


def released_messages():
    """One message of each released type, as plain maps."""
    with (GOLDEN / "messages.msgpack").open("rb") as file:
        return list(msgpack.Unpacker(file))


def survives(fields):
    """Whether today's codec reads this map, and writes all of it back."""
    try:
        message = decode(msgpack.packb(fields))
    except MalformedMessage:
        return False
    return within(fields, msgpack.unpackb(encode(message)))


def test_the_golden_file_has_each_released_type_of_message():
    assert {fields["type"] for fields in released_messages()} == RELEASED_TYPES
    assert {kind.__name__ for kind in Message.__subclasses__()} >= RELEASED_TYPES


@pytest.mark.parametrize("fields", released_messages(), ids=lambda fields: fields["type"])
def test_each_released_type_of_message_is_read_and_written_as_it_was(fields):
    assert fields["format"] == 1
    assert survives(fields)


@pytest.mark.parametrize(
    ("stored", "works"),
    [
        pytest.param({"type": "Tokens", "request_id": "r", "offset": 0}, True, id="new fields with defaults"),
        pytest.param({"type": "Tokens", "request_id": "r"}, False, id="a new field without a default"),
        pytest.param({"type": "Cancel", "request_id": "r", "reason": "late"}, False, id="a removed field"),
        pytest.param({"type": "Cancel", "request_id": 7}, False, id="a field of another type"),
        pytest.param({"type": "Abort", "request_id": "r"}, False, id="a renamed type"),
    ],
)
def test_the_check_tells_an_addition_from_a_break(stored, works):
    assert survives(stored | {"format": 1}) == works


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True) / "run"


def test_the_folder_gives_the_same_export(folder, tmp_path):
    export(folder, tmp_path / "now.jsonl", text=True)
    assert within(*([*map(json.loads, (tmp_path / name).open())] for name in ("rows.jsonl", "now.jsonl")))
    write_report(folder, tmp_path / "report.html")


def test_the_run_resumes_at_its_place_in_the_mix(folder, cluster):
    config = load_config(folder / "config.toml", ["train.steps=5"])
    with claim(config):
        lines = cluster.train(config)
    assert [line["step"] for line in lines if "reward" in line] == [1, 2, 3, 4, 5]
    labels = [record.group.prompt.label for record in instar.subscribe(folder, follow=False, trained=True)]
    assert sorted(labels) == [f"{number:03}" for number in range(10)]

"""What each format stored. These files never change: a later format gets a folder of its own.

A new type of message, or a new field with a default, needs no change here or in the golden files.
"""

import json
import shutil
from pathlib import Path

import msgpack
import pytest

import instar
from instar.records import run_files
from instar.records.export import export
from instar.records.report import write_report
from instar_protocol.codec import decode, encode
from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import FORMAT
from instar_services.config import load_config
from instar_services.launch.launcher import claim

GOLDEN = Path(__file__).parents[1] / "golden"
FORMATS = range(1, FORMAT + 1)
FIRST_TYPES = {
    *("Task", "Group", "StepEvent"),
    *("Generate", "Tokens", "Working", "Cancel"),
    *("VersionReady", "PrepareWeights", "PushPlan", "LoadWeights", "PolicyEvent"),
    *("Heartbeat", "Done", "Failure", "Reference"),
}
RELEASED_TYPES = {1: FIRST_TYPES, 2: FIRST_TYPES | {"HeldTasks", "VoidTasks"}}


def within(old, new):
    """Maps may have gained keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and within(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(within, old, new))
    return type(old) is type(new) and old == new


def released_messages(version):
    """A message of each type that the format had, as plain maps."""
    with (GOLDEN / f"format-{version}" / "messages.msgpack").open("rb") as file:
        return list(msgpack.Unpacker(file, strict_map_key=False))


def survives(fields):
    """Whether today's codec reads this map, and writes all of it back."""
    try:
        message = decode(msgpack.packb(fields))
    except MalformedMessage:
        return False
    return within(fields, msgpack.unpackb(encode(message), strict_map_key=False))


def test_each_released_type_of_message_is_read_and_written_as_it_was(version):
    messages = released_messages(version)
    assert {fields["type"] for fields in messages} == RELEASED_TYPES[version]
    assert {fields["format"] for fields in messages} == {version}
    assert [fields["type"] for fields in messages if not survives(fields)] == []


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


@pytest.fixture(params=FORMATS)
def version(request):
    return request.param


@pytest.fixture
def folder(version, tmp_path):
    return shutil.copytree(GOLDEN / f"format-{version}", tmp_path, dirs_exist_ok=True) / "run"


def test_the_folder_gives_the_same_export(folder, tmp_path):
    export(folder, tmp_path / "now.jsonl", text=True)
    assert within(*([*map(json.loads, (tmp_path / name).open())] for name in ("rows.jsonl", "now.jsonl")))
    write_report(folder, tmp_path / "report.html")


def test_the_run_resumes_at_its_place_in_the_mix(version, folder, cluster):
    config = load_config(folder / "config.toml", ["train.steps=5"])
    with claim(config):
        lines = cluster.train(config)
    assert [line["step"] for line in lines if "reward" in line] == [1, 2, 3, 4, 5]
    labels = [record.group.prompt.label for record in instar.subscribe(folder, follow=False, trained=True)]
    assert sorted(labels) == [f"{number:03}" for number in range(10)]

    formats = [message.format for message in run_files.read_messages(folder)]
    assert formats == sorted(formats) and set(formats) == {version, FORMAT}
    assert [batch.step for batch in instar.recorded_batches(folder)] == [1, 2, 3, 4, 5]

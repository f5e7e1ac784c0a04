"""Run folders whose record files were cut short, filled with zeros or lost."""

import fcntl
import json
import os
import struct

import msgspec
import pytest

import instar
from instar.records import run_files
from instar.records.export import export
from instar.records.folder_log import FolderLog
from instar.records.report import write_report
from instar.records.report.curves import curves_by_source
from instar_protocol.codec import encode
from instar_protocol.messages import FORMAT
from instar_services.launch.tail import tail
from recordings import conversation, episode, group, record, step


def framed(*messages):
    return b"".join(struct.pack("<Q", len(data)) + data for data in map(encode, messages))


def steps(*numbers):
    """Two groups and an event for each step."""
    return [each for n in numbers for each in (group(f"a{n}"), group(f"b{n}"), step(n, f"a{n}", f"b{n}"))]


def names(messages):
    return [getattr(message, "task_id", None) or message.step for message in messages]


def write(folder, *parts, is_noted=True):
    """Writes the trajectory file as a run that resumed after each part, without regard to records."""
    (folder / run_files.TRAJECTORIES).write_bytes(b"".join(parts))
    sizes = [len(b"".join(parts[:count])) for count in range(1, len(parts))]
    (folder / run_files.CUTS).write_text("".join(f"{size}\n" for size in sizes if is_noted))
    return folder


def read(folder):
    return names(run_files.read_messages(folder))


def tasks(folder, **settings):
    return [each.group.task_id for each in instar.subscribe(folder, follow=False, **settings)]


def with_records_inside(task):
    """A group whose agent has kept a copy of another run's records."""
    outer = group(task)
    outer.episodes[0].info = {"file": framed(group("inner"), step(9, "inner")), "after": "more"}
    return outer


@pytest.fixture
def unchecked(monkeypatch):
    """These groups were never sampled, so they have no checksums."""
    monkeypatch.setattr("instar.records.recorded.check_token_identity", lambda groups: None)


@pytest.fixture
def damaged(tmp_path):
    """Steps 1 and 2, less the last 1,000 bytes, and then steps 3 and 4."""
    return write(record(tmp_path, *steps(1, 2, 3, 4)), framed(*steps(1, 2))[:-1000], framed(*steps(3, 4)))


def test_a_resume_cuts_back_to_whole_records_and_warns(tmp_path, caplog):
    saved = run_files.sizes(record(tmp_path, *steps(1, 2)))
    os.truncate(tmp_path / run_files.TRAJECTORIES, saved[run_files.TRAJECTORIES] - 1000)
    kept = run_files.cut_back(tmp_path, saved)
    assert "trajectories.msgpack is cut short" in caplog.text and "metrics" not in caplog.text
    assert kept == run_files.sizes(tmp_path)

    record(tmp_path, *steps(3))
    assert (tmp_path / run_files.TRAJECTORIES).read_bytes() == framed(*steps(1), group("a2"), *steps(3))
    caplog.clear()
    assert tasks(tmp_path, trained=True) == ["a1", "b1", "a3", "b3"]
    assert caplog.messages == ["there is no record of step 2; any groups that remain from there count as untrained"]


def test_a_loss_of_the_first_steps_is_named_too(tmp_path, caplog):
    assert tasks(write(tmp_path, framed(group("a1"), *steps(3))), trained=True) == ["a3", "b3"]
    assert "there is no record of steps 1 to 2;" in caplog.text


@pytest.mark.parametrize("name", [run_files.TRAJECTORIES, run_files.METRICS])
@pytest.mark.parametrize("damage", ["cut", "zeros", "missing"])
def test_after_a_resume_both_files_are_whole(tmp_path, caplog, name, damage):
    first = run_files.sizes(record(tmp_path, *steps(1)))
    saved = run_files.sizes(record(tmp_path, *steps(2)))
    path = tmp_path / name
    data = path.read_bytes()
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(data[: first[name] + 12] + bytes(5000 if damage == "zeros" else 0))
    run_files.cut_back(tmp_path, saved)
    assert len(caplog.messages) == 1 and str(path) in caplog.text
    assert not path.exists() if damage == "missing" else path.read_bytes() == data[: first[name]]


def test_a_resume_after_a_plain_crash_does_not_warn(tmp_path, caplog):
    saved = run_files.sizes(record(tmp_path, *steps(1)))
    record(tmp_path, *steps(2))
    for name, size in run_files.sizes(tmp_path).items():
        os.truncate(tmp_path / name, size - 5)
    assert read(tmp_path) == ["a1", "b1", 1, "a2", "b2"]
    run_files.cut_back(tmp_path, saved)
    assert run_files.sizes(tmp_path) == saved and not caplog.messages


def test_a_resume_keeps_what_follows_old_damage(damaged):
    saved = run_files.sizes(damaged)
    record(damaged, *steps(5))
    run_files.cut_back(damaged, saved)
    assert run_files.sizes(damaged) == saved


def test_each_reader_gets_past_damage_with_one_warning_and_writes_nothing(damaged, tmp_path_factory, caplog, capsys):
    out = tmp_path_factory.mktemp("out")
    before = {path: path.read_bytes() for path in damaged.iterdir()}
    readers = [
        lambda: export(damaged, out / "rows.jsonl"),
        lambda: write_report(damaged, out / "report.html"),
        lambda: tail(damaged, 100, False, 80),
    ]
    start = len(framed(*steps(1), group("a2")))
    skipped = len(framed(*steps(1, 2))) - 1000 - start
    for reader in readers:
        caplog.clear()
        reader()
        (warning,) = caplog.messages
        assert f"the {skipped:,} bytes from byte {start:,} on" in warning
    rows = map(json.loads, (out / "rows.jsonl").read_text().splitlines())
    trained = {row["task_id"]: row["trained_step"] for row in rows}
    assert trained == {"a1": 1, "b1": 1, "a2": None, "a3": 3, "b3": 3, "a4": 4, "b4": 4}
    assert capsys.readouterr().out.count(": what is") == 7
    assert {path: path.read_bytes() for path in damaged.iterdir()} == before


def test_tail_counts_back_from_the_true_end(damaged, capsys):
    tail(damaged, 3, False, 80)
    headings = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert headings == ["step 3", "step 4", "step 4"]
    assert FolderLog(damaged).last_positions(1)[-1] == (damaged / run_files.TRAJECTORIES).stat().st_size


def test_a_named_subscriber_goes_on_past_damage(tmp_path):
    old = framed(*steps(1, 2))[:-1000]
    assert tasks(write(tmp_path, old), name="mine") == ["a1", "b1"]
    assert tasks(write(tmp_path, old, framed(*steps(3))), name="mine") == ["a3", "b3"]


def test_wherever_a_record_is_cut_its_contents_never_pass_for_records(tmp_path):
    first = framed(group("first"))
    outer = framed(with_records_inside("outer"))
    for length in [*range(1, 40), *range(40, len(outer), 7), outer.index(b"\xa5after"), len(outer) - 1]:
        assert read(write(tmp_path, first + outer[:length])) == ["first"], length
        assert read(write(tmp_path, first + outer[:length], framed(step(1)))) == ["first", 1], length


@pytest.mark.parametrize("place", ["length", "type", "middle", "end"])
@pytest.mark.parametrize("filling", [b"\0", b"\xc1"])
def test_an_overwritten_record_costs_only_itself(tmp_path, place, filling):
    outer = bytearray(framed(with_records_inside("outer")))
    start = {"length": 0, "type": 8, "middle": outer.index(b"\xa7purpose"), "end": len(outer) - 8}[place]
    outer[start : start + 8] = filling * 8
    write(tmp_path, framed(group("first")) + outer + framed(*steps(1)))
    assert read(tmp_path) == ["first", "a1", "b1", 1]


def test_records_are_found_with_no_note_of_the_cuts(tmp_path):
    torn = framed(group("torn"))
    for missing in range(2, len(torn) - 1, 13):
        parts = [framed(group("first")) + torn[:-missing], framed(*steps(1)) + torn[:100], framed(*steps(2))]
        assert read(write(tmp_path, *parts, is_noted=False)) == names([group("first"), *steps(1, 2)]), missing


def test_a_record_with_shared_prefixes_is_found_after_damage_and_may_itself_be_torn(tmp_path):
    rewritten = group("shared")
    rewritten.episodes = [episode("e", 0.0, conversation("x" * 50, "a"), conversation("x" * 60, "b"))]
    whole = framed(rewritten)
    assert b"\xa6shared\xc3" in whole
    for missing in [*range(2, len(whole), 29), *range(len(whole) - 30, len(whole))]:
        if missing == len(framed(steps(1)[0])):  # with no note of a cut, that is just like a record with damage inside
            continue
        write(tmp_path, bytes(100) + whole + whole[:-missing] + framed(*steps(1)))
        assert read(tmp_path) == ["shared", "a1", "b1", 1], missing


def test_a_record_is_found_across_a_long_run_of_zeros(tmp_path):
    for zeros in (2**20 - 10, 2**20 + 1, 3 * 2**20):
        assert read(write(tmp_path, bytes(zeros) + framed(*steps(1)))) == ["a1", "b1", 1]


@pytest.mark.parametrize("ending", [bytes(4096), framed(group("torn"))[:-9]], ids=["zeros", "cut"])
def test_a_damaged_end_is_a_warning_once_the_run_is_over(tmp_path, caplog, ending):
    write(tmp_path, framed(*steps(1)) + ending)
    with (tmp_path / run_files.RUN_LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert tasks(tmp_path) == ["a1", "b1"] and not caplog.messages
    assert tasks(tmp_path) == ["a1", "b1"]
    (warning,) = caplog.messages
    assert f"the {len(ending):,} bytes" in warning


@pytest.mark.parametrize("before", [b"", bytes(100)], ids=["alone", "after damage"])
def test_a_record_of_a_newer_format_is_an_error(tmp_path, before):
    newer = msgspec.structs.replace(group("newer"), format=FORMAT + 1)
    write(tmp_path, framed(*steps(1)) + before + framed(newer))
    with pytest.raises(instar.InstarError, match=f"has format {FORMAT + 1}"):
        tasks(tmp_path)


def test_a_damaged_note_of_the_cuts_stops_no_reader_and_no_resume(tmp_path):
    saved = run_files.sizes(record(tmp_path, *steps(1)))
    (tmp_path / run_files.CUTS).write_bytes(b"0\n\0\0\n12")
    assert tasks(tmp_path) == ["a1", "b1"]
    run_files.cut_back(tmp_path, saved)
    assert FolderLog(tmp_path).cuts() == [0, saved[run_files.TRAJECTORIES]]


def test_a_damaged_tokenizer_is_named(tmp_path):
    os.truncate(record(tmp_path, *steps(1)) / run_files.TOKENIZER, 100)
    with pytest.raises(instar.InstarError, match=r"tokenizer\.json is damaged"):
        tail(tmp_path, 1, False, 80)


def test_a_missing_trajectory_file_is_named(tmp_path, caplog):
    (record(tmp_path, *steps(1)) / run_files.TRAJECTORIES).unlink()
    assert read(tmp_path) == tasks(tmp_path) == []
    assert "has made steps, but has no trajectories.msgpack" in caplog.text


@pytest.mark.parametrize(
    ("lost", "left_out"), [(["b2"], 2), (["a2", "b2"], 2), ([2], 2), (["a1"], 1), (["a3"], 3), ([3], 3)]
)
def test_recorded_batches_leave_out_a_step_that_is_not_whole_and_say_so(tmp_path, caplog, unchecked, lost, left_out):
    messages = steps(1, 2, 3)
    write(record(tmp_path, *messages), framed(*(each for each in messages if names([each])[0] not in lost)))
    batches = {batch.step: len(batch.groups) for batch in instar.recorded_batches(tmp_path)}
    assert batches == {number: 2 for number in (1, 2, 3) if number != left_out}
    assert caplog.text.count(f"lacks records of step {left_out},") == 1


def test_every_whole_entry_of_a_damaged_metrics_file_is_read(tmp_path, caplog):
    def line(number):
        return json.dumps({"step": number, "reward": number / 10}).encode()

    lines = [line(1), line(2)[:-4] + line(3), bytes(50) + line(4), b"\xff[1]", line(5) + line(6), b"{}", line(7)[:-2]]
    (record(tmp_path) / run_files.METRICS).write_bytes(b"\n".join(lines))
    [(_, curves)] = curves_by_source(list(run_files.read_metrics(tmp_path)))
    assert curves["reward"] == [(number, number / 10) for number in (1, 3, 4, 5, 6)]
    (warning,) = caplog.messages
    assert "metrics.jsonl is damaged in line 2 and 4 more" in warning
    assert run_files.trained_steps(tmp_path) == 6

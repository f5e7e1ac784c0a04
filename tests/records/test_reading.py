"""Subscribers, exports, `instar tail` and replay."""

import asyncio
import fcntl
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import msgspec
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import instar
from instar.records import bus_log, run_files
from instar.records import export as export_module
from instar.records.export import export
from instar.run import actor
from instar_protocol import bus as bus_module
from instar_services.config import dump_config, load_config
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children
from instar_services.launch.tail import tail
from instar_services.trainer.replay import replay
from recordings import conversation, episode, group, record, step

ROOT = Path(__file__).parents[2]
# "slow" comes first and trains last, and no step names "late".
HISTORY = [
    *(group("slow"), group("held", purpose="eval"), group("a"), group("b"), step(1, "a", b="filtered")),
    *(group("c"), group("late"), step(2, "c", "slow")),
]
FATES = [("held", None, None), ("a", 1, None), ("b", None, "filtered"), ("c", 2, None), ("slow", 2, None)]
AGENT = """
from instar.agents import Env, Result, StepEnvRunner

class Game(Env):
    async def step(self, state):
        return Result(BASE + len(state["action_text"]) % 3 / 4)

AgentRunner = StepEnvRunner(Game)
"""


def fates(subscription, count=None):
    return [(r.group.task_id, r.trained_step, r.dropped) for r in itertools.islice(subscription, count)]


@pytest.fixture
def token(address, monkeypatch):
    monkeypatch.setenv("INSTAR_BUS_TOKEN", address.credentials.token)


@pytest.fixture(params=["folder", "bus"])
async def subscribe(request, tmp_path, bus, address, token):
    for number, message in enumerate(HISTORY):
        await bus.append("trajectories", message, str(number))
    place, run = (address.url, address.run) if request.param == "bus" else (record(tmp_path, *HISTORY), None)
    return lambda **settings: instar.subscribe(place, run=run, **{"follow": False} | settings)


async def test_groups_come_joined_to_their_steps_in_both_kinds_of_loop(subscribe):
    assert fates(subscribe()) == fates([r async for r in subscribe()]) == [*FATES, ("late", None, None)]
    assert fates(subscribe(trained=True)) == [fate for fate in FATES if fate[1]]
    assert fates(subscribe(purpose="eval")) == FATES[:1]
    assert fates(subscribe(where=lambda r: r.step and r.step.step == 2)) == FATES[3:]
    assert fates(subscribe(start="now")) == [("late", None, None)]


@pytest.mark.parametrize("taken", range(1, 6))
def test_a_named_subscriber_goes_on_with_the_record_that_it_had_in_hand(subscribe, taken):
    assert fates(subscribe(name="mine"), taken) == FATES[:taken]
    assert fates(subscribe(name="mine")) == FATES[taken - 1 :]
    assert fates(subscribe(name="mine")) == [] and fates(subscribe(name="other")) == FATES


def test_a_subscriber_from_now_gets_the_groups_that_wait_and_keeps_its_place(tmp_path, capsys):
    record(tmp_path, group("a"), group("b"), step(1, "a"), group("c"))
    assert fates(instar.subscribe(tmp_path, name="n", start="now")) == []
    record(tmp_path, group("d", "last"), step(2, *"bcd"))
    assert fates(instar.subscribe(tmp_path, name="n", start="now")) == [(task, 2, None) for task in "bcd"]
    tail(tmp_path, 1, False, 80)
    assert re.findall("step.*", capsys.readouterr().out) == ["step 2: last"]


async def test_a_bus_that_goes_before_all_is_read_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(bus_log, "_SILENT_SECONDS", 1)
    monkeypatch.setattr(bus_module, "TIMEOUT", 1)
    with Children(tmp_path) as children:
        address = start_server(find_server(None, print), tmp_path / "bus", "run", children)
        monkeypatch.setenv("INSTAR_BUS_TOKEN", address.credentials.token)
        await (writer := bus_module.Bus(address)).connect()
        await writer.declare()
        for number, message in enumerate(HISTORY):
            await writer.append("trajectories", message, str(number))
        await writer.close()
        slow = iter(instar.subscribe(address.url, run="run"))
        assert fates(slow, 1) == FATES[:1]
    with pytest.raises(instar.InstarError, match="the bus cannot be read"):
        list(slow)


def test_a_follower_outlasts_a_half_written_record_and_a_rollback(tmp_path):
    saved = run_files.sizes(record(tmp_path, group("a"), step(1, "a")))
    with (tmp_path / "run.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record(tmp_path, group("lost"), group("b"), step(2, "b"))
        with (tmp_path / run_files.TRAJECTORIES).open("ab") as file:
            file.write(b"\xff\0\0\0\0\0\0\0half")
        follower = iter(instar.subscribe(tmp_path))
        assert fates(follower, 2) == fates(instar.subscribe(tmp_path, name="n", follow=False))
        run_files.cut_back(tmp_path, saved)
        record(tmp_path, group("again", "a much longer prompt " * 50), step(2, "again"))
        assert fates(follower, 1) == [("again", 2, None)]
    assert fates(follower) == [] and fates(instar.subscribe(tmp_path, name="n")) == [("again", 2, None)]


def test_a_wrong_place_is_named(tmp_path, address, token):
    with pytest.raises(instar.InstarError, match="not a run's folder"):
        list(instar.subscribe(tmp_path))
    with pytest.raises(instar.InstarError, match="no run named 'absent'"):
        list(instar.subscribe(address.url, run="absent"))


async def test_the_protocol_page_is_enough_to_read_the_stream(bus, address, token):
    large = group("large", "x" * 100_000)  # goes by reference
    for message in (HISTORY[2], large, step(1, "a", "large")):
        await bus.append("trajectories", message, str(id(message)))
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "protocol.md").read_text(), re.DOTALL)
    code += "\nassert not [name for name in sys.modules if name.startswith(('instar', 'numpy', 'msgspec'))]"
    command = [sys.executable, "-c", code, address.url, address.run]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    expected = [
        f"{e.episode_id} {e.reward} {e.segments[0].token_ids.tolist()}" for e in HISTORY[2].episodes + large.episodes
    ]
    assert result.stdout.splitlines() == [*expected, "step 1 trained ['a', 'large']"]


def test_pandas_and_duckdb_read_both_exports_with_the_documented_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "_ROW_GROUP_TOKENS", 200)
    odd = group("odd", label={None: [1]})
    odd.episodes = [episode("two", 0.5, conversation("a", "b\u2028", "c", "é"), conversation("d", "e"))]
    folder = record(tmp_path / "run", group("a", label="007"), odd, step(1, "a", odd="filtered"))
    section = (ROOT / "docs" / "reading.md").read_text().partition("## The export")[2].partition("\n## ")[0]
    documented = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    readers = {"rows.parquet": pd.read_parquet, "rows.jsonl": lambda path: pd.read_json(path, lines=True, dtype=False)}
    for name, read in readers.items():
        assert export(folder, tmp_path / name, text=True, failed=True) == 4
        frame = read(tmp_path / name)
        assert list(frame.columns) == documented and frame.label[0] == "007"
        assert [*map(list, frame.replies)] == [["wrong"], ["right"], ["b\u2028", "é"], ["e"]]
        assert list(frame.token_ids[2]) == odd.episodes[0].segments[0].token_ids.tolist()
        query = f"select trained_step, count(distinct episode_id), max(len(turns)) from '{tmp_path / name}' group by 1"
        assert duckdb.sql(query + " order by 1").fetchall() == [(1, 2, 1), (None, 1, 2)]


def test_an_export_says_that_the_trajectories_are_cut_short(tmp_path, caplog):
    path = record(tmp_path, *HISTORY) / run_files.TRAJECTORIES
    path.write_bytes(path.read_bytes()[:-1])
    export(tmp_path, tmp_path / "rows.jsonl")
    assert "has made 2 steps, but its trajectories end after step 1" in caplog.text


def test_a_failed_export_leaves_the_old_file(tmp_path):
    folder = record(tmp_path / "run", *HISTORY)
    export(folder, tmp_path / "rows.jsonl")
    record(folder, msgspec.structs.replace(group("newer"), format=99))
    with pytest.raises(instar.InstarError, match=r"trajectories\.msgpack, byte"):
        export(folder, tmp_path / "rows.jsonl")
    assert [len(path.read_text().splitlines()) for path in tmp_path.glob("rows*")] == [12]


@pytest.mark.parametrize("width", [80, None])
def test_tail_shows_escape_codes_as_text(tmp_path, capsys, width):
    tail(record(tmp_path, group("a", "ask\x1b]0;x\x07", ["\x1b[2J\r\u202e", "b"]), step(1, "a")), 10, True, width)
    output = capsys.readouterr().out
    assert output.startswith(r"step 1: ask\x1b]0;x\x07") and r"\x1b[2J\r\u202e" in output
    assert output.replace("\n", "").isprintable()


def test_tail_ends_quietly_when_its_reader_does(tmp_path):
    record(tmp_path, *(group(f"t{n}", purpose="eval") for n in range(2000)))
    command = [sys.executable, "-m", "instar_services", "tail", tmp_path, "-n", "2000", "--whole"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"eval at step 0: what is")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_analysis_example_finds_the_prompt_that_was_never_solved(tmp_path):
    record(tmp_path, group("a", "easy", ["no"]), group("b", "easy"), group("c", "hard", ["no"]), step(1, *"abc"))
    command = [sys.executable, ROOT / "examples" / "never_solved.py", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert output.splitlines() == ["1 of 2 prompts were never solved.", "    1 tries  'hard'"]


@pytest.fixture
def configure(tmp_path, model_folder, cluster):
    """Two sources, of which the second has an agent of its own."""
    for name, base in {"low": 0, "high": 10}.items():
        (tmp_path / f"{name}.py").write_text(AGENT.replace("BASE", str(base)))
        (tmp_path / f"{name}.csv").write_text("prompt\n" + "".join(f"{name} {n}\n" for n in range(20)))
    (tmp_path / "run.toml").write_text(
        f"run.dir = 'run'\nmodel = {{name = '{model_folder}', device = 'cpu'}}\nagent.path = 'low.py'\n"
        "data.train = [{path = 'low.csv', weight = 3}, {path = 'high.csv', agent = 'high.py'}]\n"
        "rollout = {groups_per_step = 4, samples_per_prompt = 4, max_new_tokens = 6}\ntrain = {steps = 4, lr = 1e-3}\n"
    )

    def configure(*overrides):
        config = load_config(tmp_path / "run.toml", overrides)
        cluster.folder.mkdir(exist_ok=True)
        (cluster.folder / run_files.CONFIG).write_text(dump_config(config))
        return config

    return configure


def test_a_mix_gives_each_source_its_agent_and_resumes_exactly(cluster, configure, tmp_path):
    cluster.train(configure("train.steps=2"))
    lines = cluster.train(configure("train.steps=5", "data.eval=" + str(tmp_path / "low.csv")))
    groups = [r.group for r in instar.subscribe(cluster.folder, follow=False, trained=True)]
    order = instar.Mix([instar.read_prompts(tmp_path / f"{name}.csv") for name in ("low", "high")], [3, 1])
    assert sorted(g.prompt.content for g in groups) == sorted(p.content for p in itertools.islice(order, 20))
    assert all((e.reward >= 10) == (g.prompt.source == "high") for g in groups for e in g.episodes)
    assert all(line.get("reward/low", 0) < 10 <= line.get("reward/high", 10) for line in lines)
    assert {"reward/low", "reward/high"} <= {name for line in lines for name in line}
    with pytest.raises(instar.InstarError, match="other prompts"):
        cluster.train(configure("train.steps=6", "data.shuffle=false"))
    assert [r.step_number for r in instar.subscribe(cluster.folder, purpose="eval")] == [5] * 20


def test_a_resume_over_records_that_are_cut_short_warns_and_leaves_them_readable(cluster, configure, tmp_path, caplog):
    cluster.train(configure("train.steps=2", "rollout.ahead=0"))
    for name, lost in [(run_files.TRAJECTORIES, 1000), (run_files.METRICS, 10)]:
        (cluster.folder / name).write_bytes((cluster.folder / name).read_bytes()[:-lost])
    cluster.train(configure("train.steps=4", "rollout.ahead=0"))

    export(cluster.folder, tmp_path / "rows.jsonl")
    trained = pd.read_json(tmp_path / "rows.jsonl", lines=True).trained_step.dropna()
    assert list(trained) == sorted([1, 3, 4] * 16)
    assert [line["step"] for line in run_files.read_metrics(cluster.folder)] == [1, 3, 4]
    replay(cluster.folder, tmp_path / "again", [])
    warnings = ["trajectories.msgpack is cut short", "metrics.jsonl is cut short", "going on from step 2 of 2"]
    warnings += ["there is no record of step 2;", "lacks records of step 2,"]
    assert [warning for warning in warnings if warning not in caplog.text] == []


def test_a_run_ends_with_its_epochs(cluster, configure):
    lines = cluster.train(configure("train.steps=99", "data.epochs=1", "rollout.groups_per_step=16"))
    assert [line["episodes"] for line in lines] == [64, 64, 32] and (cluster.folder / "final").exists()


def test_a_stuck_subscriber_holds_nothing_back_and_the_folder_keeps_what_is_evicted(
    cluster, configure, address, token, caplog, monkeypatch
):
    cluster.train(configure("train.steps=1"))
    stuck = iter(instar.subscribe(address.url, run=address.run, name="stuck", follow=False))
    seen = fates(stuck, 1)
    monkeypatch.setattr(actor, "_TRIM_SECONDS", 0.01)
    monkeypatch.setattr(cluster, "connect", lambda connect=cluster.connect: connect(retention_gb=1e-5))
    cluster.train(configure("train.steps=8"))
    seen += fates(stuck)
    assert len(seen) < 32 and "has evicted" in caplog.text
    assert export(cluster.folder, cluster.folder / "rows.parquet") == 32 * 4


@pytest.mark.parametrize("settings", ["", "train.epochs=2 train.minibatches=2 train.kl_coef=0.1 lora.rank=2"])
def test_a_replay_reproduces_the_final_weights(cluster, configure, tmp_path, model_folder, settings, capsys):
    cluster.train(configure("train.steps=2", *settings.split()))
    recorded = cluster.train(configure(*settings.split()))
    assert any(line["lag"] for line in recorded)
    replay(cluster.folder, tmp_path / "same", [])
    replay(cluster.folder, tmp_path / "other", ["train.estimator=reinforce"])
    places = (Path(model_folder), *(tmp_path / name / "final" for name in ("run", "same", "other")))
    start, final, same, other = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(place / "model.safetensors").items())])
        for place in places
    )
    assert (same - final).abs().max() < 1e-6 and min((start - final).abs().max(), (other - final).abs().max()) > 1e-4
    replayed = [json.loads(line) for line in (tmp_path / "same" / run_files.METRICS).open()]
    assert [line["grad_norm"] for line in replayed] == pytest.approx([line["grad_norm"] for line in recorded])
    assert "warning" not in capsys.readouterr().out
    configure("train.lr=1e-5", *settings.split())
    replay(cluster.folder, tmp_path / "changed", [])
    assert "warning: in step 1, lr is 1e-05, where the run had 0.001" in capsys.readouterr().out
    with pytest.raises(instar.InstarError, match="not empty"):
        replay(cluster.folder, tmp_path / "same", [])

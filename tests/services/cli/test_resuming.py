"""Starting the `instar` command again in a folder that it has used."""

import json
import shutil
import signal
import tomllib
from pathlib import Path

import pytest

from cluster import wait_until
from command import THREE_TURNS, instar, lines

HANGS_ONCE = """
import time
from pathlib import Path
from instar.algorithms import grpo

def estimate(rewards, group_ids):
    if Path("run/checkpoints/step-1").exists() and not Path("restarted").exists():
        time.sleep(10**6)
    return grpo(rewards, group_ids)
"""


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def settings(path):
    return tomllib.loads(Path(path).read_text())


@pytest.mark.timeout(900)  # it starts the command five times
def test_a_folder_always_says_which_settings_made_its_steps(project, model_folder):
    Path("hold").unlink()
    shutil.copytree(model_folder, "model")
    first = ["run", "run.toml", "model.name=model", "model.device=cpu", "train.steps=2"]
    assert instar(*first).returncode == 0
    finished = contents("run")

    other = instar(*first, "train.lr=1e-3")
    assert other.returncode == 1 and "Finished" not in other.stdout
    assert "train.lr" in other.stderr and "run.dir" in other.stderr
    same = instar(*first)
    assert same.returncode == 0 and "already finished" in same.stdout
    assert contents("run") == finished

    # Only the trainer can tell that these are other prompts.
    prompts = Path("data.jsonl").read_text()
    Path("data.jsonl").write_text(prompts.replace("what", "how much"))
    refused = instar(*first, "train.steps=3", "train.lr=1e-3")
    assert refused.returncode == 1 and "other prompts" in refused.stderr
    for name in ("config.toml", "inputs.json", "metrics.jsonl", "trajectories.msgpack", "final/model.safetensors"):
        assert Path("run", name).read_bytes() == finished[Path("run", name)], name

    Path("data.jsonl").write_text(prompts)
    Path("model").rename("moved")
    resumed = instar(*first, "model.name=moved", "train.steps=3", "train.lr=1e-3")
    assert resumed.returncode == 0, resumed.stderr
    assert "after step 2 differ from the earlier ones in train.lr" in resumed.stdout + resumed.stderr
    rates = {path.name: settings(path / "config.toml")["train"]["lr"] for path in Path("run/history").iterdir()}
    steps = [line for line in lines("run/metrics.jsonl") if "reward" in line]
    assert rates == {"from-step-1": steps[0]["lr"], "from-step-3": 1e-3} and steps[2]["lr"] == 1e-3


def test_ctrl_c_before_the_first_step_promises_no_checkpoint(project, start):
    Path("agent.py").write_text(
        THREE_TURNS.replace("self.turn += 1", "Path('playing').touch(); await asyncio.sleep(600)")
    )
    launcher = start("model.device=cpu")
    wait_until(Path("playing").exists, 200)
    launcher.send_signal(signal.SIGINT)
    output, _ = launcher.communicate(timeout=100)
    assert "stopped with no checkpoint" in output and "saved" not in output
    assert not list(project.glob("run/checkpoints/*"))


def test_a_hung_estimator_is_shown_on_each_rank_and_restarted(project, start):
    Path("hold").unlink()
    Path("mine.py").write_text(HANGS_ONCE)
    hangs = ["train.estimator=mine.py:estimate", "train.stall_timeout=20", "train.checkpoint_every=1"]
    launcher = start(*hangs, "train.steps=3", "train.ranks=2", "data.eval=", "model.device=cpu")
    wait_until(lambda: "stood still" in "".join(path.read_text() for path in project.glob("run/logs/trainer*")), 300)
    Path("restarted").touch()
    output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, output
    assert "has stood still in step 2" in output and "Rank 0, 1:" in output and "time.sleep(10**6)" in output
    assert [line["step"] for line in lines("run/metrics.jsonl")] == [1, 2, 3]


def test_an_evaluation_keeps_its_transcripts_and_prints_in_the_given_folder(project):
    Path("hold").unlink()
    Path("agent.py").write_text(THREE_TURNS.replace("self.turn += 1", "self.turn += 1; print('my own words')"))
    result = instar("eval", "run.toml", "run.dir=scores", "model.device=cpu")
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("scores/eval.json").read_text())["episodes"] == 6
    assert "my own words" in "".join(path.read_text() for path in project.glob("scores/logs/agent-pool*"))
    assert instar("export", "scores", "--out", "rows.jsonl").returncode == 0
    assert len(lines("rows.jsonl")) == 6

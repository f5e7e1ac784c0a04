"""Real processes, real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import wait_until
from live import AGENT, INSTAR, LiveRun, audit, total, write_project

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def launch(tmp_path, model_folder):
    runs = []
    write_project(tmp_path, model_folder)
    yield lambda *overrides: runs.append(LiveRun(tmp_path, *overrides)) or runs[-1]
    for run in runs:
        run.end()


def test_a_run_survives_the_death_of_each_of_its_parts(launch):
    run = launch()
    run.advance(4)
    for name in ("engine-0", "router-0", "agent-pool-0", "broadcaster", "trainer", "bus"):
        run.harm(name)
        wait_until(lambda name=name: f"{name} was killed by SIGKILL" in run.said)
    run.harm("engine-0", "mid-push")
    run.harm("trainer", "mid-save")
    run.harm("engine-0", "stop")
    assert "engine-0 has hung" in run.said
    run.finish()
    audit(run.project)
    assert any(line["rolled_back_groups"] for line in run.steps())


def test_a_run_survives_a_faulty_bus_a_hung_loop_and_damaged_files(launch):
    run = launch("train.stall_timeout=20")
    run.advance(7)
    run.harm("bus", "empty-store")
    run.harm("bus", "-ERR")
    assert run.said.count("starts again") == 1, "only the bus may restart"
    run.harm("trainer", "hang")
    assert "the training loop has stood still" in run.said
    run.harm("trainer", "cut-records")
    run.harm("trainer", "cut-checkpoint")
    assert list(run.folder.glob("checkpoints/*.damaged"))
    run.finish()
    audit(run.project)


def test_services_scale_up_and_down_while_the_run_trains(launch):
    def scale(*changes):
        subprocess.run([*INSTAR, "scale", run.folder, *changes], check=True, timeout=100)

    run = launch("rollout.ahead=0", "train.ranks=2")  # so a token of any but the latest version shows as lag
    run.advance()
    scale("engine=3", "router=2", "agent-pool=2")
    for name in ("engine-1", "engine-2", "router-1", "agent-pool-1"):
        run.pid(name)
    wait_until(lambda: total(run.folder, "router-0", 'requests_sent_total{to="engine-1"}'), 200)
    run.advance(5)
    scale("engine=1", "router=1", "agent-pool=1")
    wait_until(lambda: len(run.beats()) == 5)
    run.advance()
    assert (
        total(run.folder, "router-0", "requests_retried_total")
        == total(run.folder, "agent-pool-0", "requests_retried_total")
        == 0
    )
    assert "starts again" not in run.said and not any(line["max_lag"] for line in run.steps())

    os.kill(run.pid("trainer"), signal.SIGKILL)  # and the other rank must follow
    run.advance(3)
    run.finish()
    audit(run.project)


def test_an_agent_that_hangs_crashes_or_swells_costs_only_its_own_episodes(launch, tmp_path):
    misdeeds = {
        "spin": "exec('while True: pass')",
        "regex": "__import__('re').match('(a+)+$', 'a' * 99 + 'b')",  # holds the whole interpreter
        "thread": "await asyncio.to_thread(__import__('time').sleep, 9999)",
        "crash": "__import__('os').abort()",
        "swell": "self.hoard = b'x' * 2**31; await asyncio.sleep(9999)",
    }
    lines = "".join(f"        if state['label'] == '{name}': {code}\n" for name, code in misdeeds.items())
    agent = AGENT.replace("        self.turn += 1\n", lines + "        self.turn += 1\n")
    (tmp_path / "agent.py").write_text(agent)
    labels = [*misdeeds, *"abc"]
    (tmp_path / "eval.jsonl").write_text(
        "".join(json.dumps({"prompt": "hi", "label": label}) + "\n" for label in labels)
    )
    run = launch(f"data.eval={tmp_path}/eval.jsonl", "agent.timeout=12", "agent.memory_gb=1.5")
    run.advance(2)
    assert (run.steps()[0]["eval_episodes"], run.steps()[0]["eval_failed_episodes"]) == (3, 5)
    log = (run.folder / "logs" / "agent-pool-0.log").read_text()
    assert log.count("failed: an episode passed agent.timeout") == 3 and "starts again" not in run.said
    assert "process crashed" in log and "process passed agent.memory_gb=1.5" in log


def test_a_crash_loop_ends_the_run_with_its_cause(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, os\nif 'router' in sys.orig_argv: print('no luck'); os._exit(3)"
    )
    run = launch()
    assert run.launcher.wait(120) == 1 and "router-0 stopped 6 times in a row:\nno luck" in run.said
    assert "starts again in 4 s" in run.said


def in_namespace(*command):
    """With a network and mounts of its own. Its processes end with it."""
    jail = "unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc"
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    return subprocess.run(
        [*jail.split(), *command], env=os.environ | paths, capture_output=True, text=True, timeout=600
    )


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(tmp_path, model_folder):
    write_project(tmp_path, model_folder)
    script = """
    ip link set lo up; cd "$1"; shift; mkdir disk; mount -t tmpfs -o size=40m none disk
    "$@" run run.toml run.dir=disk/run & until [ -d disk/run/checkpoints/step-3 ]; do sleep 0.2; done
    cat /dev/zero > disk/filler; wait $!; echo "exit $?"
    rm disk/filler; "$@" run run.toml run.dir=disk/run train.steps=20 && cp -r disk/run run
    """
    result = in_namespace("bash", "-c", script, "_", tmp_path, *INSTAR)
    assert result.returncode == 0 and "exit 1" in result.stdout and "is full" in result.stderr, (
        result.stdout + result.stderr
    )
    assert audit(tmp_path) == 20 and "going on from step" in result.stdout


def test_a_private_bus_that_restarts_on_a_half_full_disk_takes_writes(tmp_path):
    script = 'ip link set lo up; mount -t tmpfs -o size=100m none "$1"; "$2" "$3" "$1"'
    program = Path(__file__).with_name("half_full.py")
    result = in_namespace("bash", "-c", script, "_", tmp_path, sys.executable, program)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_run_across_two_networks_survives_a_partition(tmp_path, model_folder):
    write_project(tmp_path, model_folder)
    result = in_namespace(sys.executable, Path(__file__).with_name("partition.py"), tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (
        audit(tmp_path) == 16
        and max(json.loads(line)["seconds"] for line in (tmp_path / "run" / "metrics.jsonl").open()) > 19
    )

"""Episodes of six turns go on from their journals, whatever is killed. Real processes, real signals."""

import random
import signal
import subprocess
import time

import pytest

import instar
import ledger
from cluster import wait_until
from live import INSTAR, LiveRun, audit, write_project

pytestmark = pytest.mark.timeout(900)

TURNS_IN_A_STEP = 2 * 4 * 6
SETTINGS = ("rollout.ahead=0", "rollout.max_new_tokens=6", "train.checkpoint_every=1")


def make_project(folder, model_folder):
    folder.mkdir()
    write_project(folder, model_folder)
    ledger.add_to(folder)
    return folder


def trained_tokens(project):
    """By prompt, the tokens of each episode, and which of them train."""
    return {
        record.group.prompt.label: [
            [(segment.token_ids.tolist(), segment.loss_mask.tolist()) for segment in episode.segments]
            for episode in record.group.episodes
        ]
        for record in instar.subscribe(project / "run", follow=False, trained=True)
    }


def wait_for_the_middle_of_a_step(run, rng):
    def finished_turns():
        return len({line for line in (run.project / "ledger").open() if line.startswith("worked")})

    least = rng.randrange(1, TURNS_IN_A_STEP // 2)
    wait_until(lambda: least <= finished_turns() % TURNS_IN_A_STEP)
    time.sleep(rng.uniform(0, 0.1))


def wait_for_a_side_effect(run):
    """Returns when one has just begun."""
    with (run.project / "ledger").open() as lines:
        lines.read()
        wait_until(lambda: "working" in lines.read())


def test_no_finished_turn_is_repeated_and_the_same_tokens_train(tmp_path, model_folder):
    rng = random.Random(0)
    run = LiveRun(make_project(tmp_path / "harmed", model_folder), *SETTINGS)
    try:
        for name in ("worker", "agent-pool-0", "worker", "bus", "trainer"):
            run.advance(1)
            victims = run.processes(name)
            wait_for_the_middle_of_a_step(run, rng)
            if name == "worker":
                wait_for_a_side_effect(run)
            for victim in victims:
                victim.kill()

        run.advance(1)
        subprocess.run([*INSTAR, "scale", run.folder, "agent-pool=2"], check=True, timeout=100)
        run.pid("agent-pool-1")
        wait_for_the_middle_of_a_step(run, rng)
        subprocess.run([*INSTAR, "scale", run.folder, "agent-pool=1"], check=True, timeout=100)

        run.advance(1)
        wait_for_the_middle_of_a_step(run, rng)
        run.launcher.terminate()
        assert run.launcher.wait(120) == 128 + signal.SIGTERM
        steps = len(run.steps()) + 1
        run.start(f"train.steps={steps}")
        assert run.launcher.wait(200) == 0, run.said
    finally:
        run.end()
    assert audit(run.project) == steps
    assert ledger.audit(run.project).repeated_effects > 0, "no fault has hit a side effect"
    names = {line.split()[1].partition("/")[0] for line in (run.project / "ledger").open()}
    assert len(names) == 8 * steps, "an episode has started over"

    unharmed = LiveRun(make_project(tmp_path / "unharmed", model_folder), *SETTINGS, f"train.steps={steps}")
    try:
        assert unharmed.launcher.wait(300) == 0, unharmed.said
    finally:
        unharmed.end()
    assert trained_tokens(run.project) == trained_tokens(unharmed.project)

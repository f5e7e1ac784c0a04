"""Each finding comes from a run that is broken in that way, once, and none from a sound run."""

import itertools
import logging
import random
import time

import pytest
import torch

from cluster import Letters
from instar import Policy, Prompt, SamplingParams
from instar.agents import Env, Result
from instar.records import findings, run_files
from instar.records.findings import Findings
from loops import PROMPTS, SHORT, learn
from tiny import tiny_model, tiny_tokenizer

BRIEF = SamplingParams(max_tokens=40, logit_bias={2: 4.5})  # which makes the stop token likely


@pytest.fixture
def train(cluster, caplog):
    """Trains, and returns the findings' texts by title. The run must have said each of them once."""

    def train(env, steps, lr=1e-3, after_step=lambda run: None, **settings):
        if not cluster.actors:
            cluster.start(env)
        policy = Policy.wrap(tiny_model(), tiny_tokenizer())
        optimizer = torch.optim.AdamW(policy.parameters(), lr=lr)
        with cluster.connect() as run:
            run.resume(policy, optimizer)
            run.publish(policy)
            for batch in run.batches(PROMPTS, **SHORT | {"sampling": BRIEF, "ahead": 0} | settings, steps=steps):
                learn(policy, batch, optimizer)
                run.publish(policy)
                after_step(run)
        found = Findings(run_files.read_metrics(cluster.folder)).found
        said = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert [said.count(str(finding)) for finding in found] == [1] * len(found)
        return {finding.title: finding.text for finding in found}

    return train


def test_a_sound_run_has_no_finding(train):
    assert train(Letters, 6) == {}


def test_a_reward_that_is_always_the_same_is_named_once_also_across_a_resume(train):
    class Constant(Env):
        async def step(self, state):
            return Result(0.5)

    train(Constant, 3)
    [(title, text)] = train(Constant, 7).items()
    assert title == "no group has a signal" and "mean reward is 0.5" in text and "instar try" in text


def test_too_low_a_token_limit(train):
    [(title, text)] = train(Letters, 4, sampling=SamplingParams(max_tokens=2)).items()
    assert title == "most replies are cut" and "2 tokens" in text and "rollout.max_new_tokens" in text


def test_too_high_a_learning_rate(train):
    assert "train.lr" in train(Letters, 20, lr=0.3, sampling=SHORT["sampling"])["entropy has collapsed"]


def test_a_reward_that_the_held_out_task_does_not_share(train):
    class Hacked(Letters):
        async def step(self, state):
            reward = (await super().step(state)).reward
            return Result(1 - reward if state["label"] == "held out" else reward)

    def evaluate(run):
        if run.step in (1, 16):
            run.evaluate([Prompt(each.content, "held out") for each in PROMPTS], samples=4, sampling=SHORT["sampling"])

    found = train(Hacked, 16, lr=1e-2, after_step=evaluate, samples=16, sampling=SHORT["sampling"])
    assert "Since step 1, the training reward rose" in found["reward rises while held-out reward falls"]


def test_an_agent_that_often_raises(train):
    count = itertools.count()

    class Raises(Letters):
        async def step(self, state):
            if next(count) % 4 == 0:
                raise ValueError("no number in the reply")
            return await super().step(state)

    text = train(Raises, 4)["many episodes fail"]
    assert "Of the last 16 episodes, 4 failed" in text and "agent_error, 4 times" in text


@pytest.mark.parametrize("slow", ["agent", "trainer"])
def test_a_side_that_mostly_waits(train, monkeypatch, slow):
    monkeypatch.setattr(findings, "_FEWEST_WAITING_SECONDS", 1)
    monkeypatch.setattr(findings, "_MAX_WAITING_SHARE", 0.5)

    class Slow(Env):
        def step(self, state):
            time.sleep(slow == "agent")
            return Result(len(state["action_text"]))

    found = train(Slow, 6, after_step=lambda _: time.sleep(slow == "trainer"), groups=1)
    waiting, remedy = (
        ("the trainer mostly waits", "agent.workers") if slow == "agent" else ("the engines mostly wait", "train.ranks")
    )
    assert [title for title in found if "wait" in title] == [waiting] and remedy in found[waiting]


def test_noise_on_held_out_prompts_is_no_fall():
    noise = random.Random(0)
    alarms = 0
    for _ in range(200):
        lines = []
        for step in range(1, 201):
            lines.append({"step": step, "reward": step / 200, "reward_std": 0.1, "episodes": 64})
            if step % 10 == 0:
                lines.append({"step": step, "eval_reward": noise.gauss(0.5, 0.05), "eval_reward_stderr": 0.05})
        alarms += len(Findings(lines).found)
    assert alarms <= 200 * 0.08


@pytest.mark.parametrize("other_signal", [{"loss": 0.3}, {"reverse_kl": 0.1}])
def test_equal_rewards_are_no_fault_where_something_else_teaches(other_signal):
    lines = [{"step": step, "reward": 0.0, "uniform_groups": 1.0, "entropy": None} for step in range(1, 5)]
    assert len(Findings(lines).found) == 1
    assert not Findings(line | other_signal for line in lines).found


@pytest.mark.parametrize(("reward", "steps", "found"), [(0.6, 40, 0), (0.6, 60, 1), (0.1, 10, 1)])
def test_low_entropy_is_a_fault_if_it_lasts_or_has_gained_nothing(reward, steps, found):
    lines = [{"step": step, "reward": 0.1, "entropy": 1.3} for step in (1, 2, 3)]
    lines += [{"step": step, "reward": reward, "entropy": 0.04} for step in range(4, steps)]
    assert len(Findings(lines).found) == found


def test_a_rare_success_does_not_hide_that_hardly_any_group_has_a_signal():
    lines = [{"step": step, "reward": 0.0, "uniform_groups": 1.0} for step in range(1, 30)]
    for line in lines[::5]:
        line |= {"uniform_groups": 0.95, "loss": 0.01}
    [finding] = Findings(lines).found
    assert finding.step == 20 and "in 99% of the groups" in finding.text


def test_one_outage_is_no_sign_of_too_few_engines():
    lines = [{"step": step, "reward": 0.5, "seconds": 1, "wait_seconds": 0.1} for step in range(1, 10)]
    lines[4] |= {"seconds": 100, "wait_seconds": 99}
    assert not Findings(lines).found

"""Failures that a run could hide: each must be said, and said once."""

import itertools
import json
import logging
from io import StringIO

import pytest
from rich.console import Console

from instar import Mix, Policy, Prompt
from instar.agents import Env, Result
from instar.run.alerts import Alerts
from instar_protocol.messages import Episode, FailedEpisode, Group
from instar_services.agent_pool.limits import apply_limit_reward
from instar_services.launch.display import Display
from loops import SHORT, metrics_of
from recordings import conversation, episode
from tiny import tiny_model, tiny_tokenizer

GOOD = [Prompt("a", source="good")]
BAD = [Prompt("b", "bad", source="bad")]


@pytest.fixture
def said(caplog):
    """Counts the warnings that have these words."""
    return lambda words: sum(words in r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)


@pytest.fixture
def run_with(cluster):
    runs = []

    def start(env):
        cluster.start(env)
        runs.append(cluster.connect())
        runs[0].publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        return runs[0]

    yield start
    runs[0].__exit__(KeyboardInterrupt, None, None)


def test_each_distinct_error_is_shown_once_and_a_source_that_trains_nothing_is_named(run_with, said):
    count = itertools.count()

    class TwoSources(Env):
        async def step(self, state):
            if state["label"] == "bad":
                return [state["action_text"]]
            number = next(count)
            if number % 7 == 0:
                raise ValueError(f"cannot parse reply {number}")
            if number == 12:
                raise KeyError("late")
            return Result(number % 2)

    with run_with(TwoSources) as run:
        list(run.batches(Mix([GOOD, BAD]), **SHORT, steps=4))
        assert said("ValueError: cannot parse") == said("KeyError: 'late'") == 1
        assert 1 <= said("of the source 'bad' failed with agent_error") <= 3  # its text quotes each reply
        assert said("the source 'bad' trains nothing") == 1
        run.evaluate(GOOD + BAD, samples=3)
        assert said("the source 'bad' is missing") == 1
    assert said("the source 'bad' has trained nothing") == 1
    assert not said("'good' trains nothing") and not said("'good' has trained nothing")


def test_a_source_that_the_filter_always_drops_is_named(said, tmp_path):
    alerts = Alerts(tmp_path)
    for _ in range(200):
        alerts.note_selection(Group("t", "train", BAD[0], episodes=[episode("e", 0.0)]), is_taken=False)
    assert said("the source 'bad' trains nothing: the filter") == 1


def test_a_reward_of_the_survivors_comes_with_the_count_and_a_warning(run_with, cluster, said):
    count = itertools.count()

    class MostlyRaises(Env):
        async def step(self, state):
            if next(count) % 4:
                raise RuntimeError("the reply was cut")
            return Result(1)

    with run_with(MostlyRaises) as run:
        list(run.batches(GOOD, groups=1, samples=8, sampling=SHORT["sampling"], ahead=0, steps=2))
        run.evaluate(GOOD, samples=8)
    assert (
        said("step 1: many episodes fail. Of the last 8 episodes, 6 failed") == said("eval at step 2: 6 of 8") == 1
        and said("biased") == 2
    )

    screen = StringIO()
    for line in metrics_of(cluster):
        Display(2, Console(file=screen, width=200)).show_metrics(line)
    assert screen.getvalue().count("reward 1.000  failed episodes 6") == 2 and "(6 more failed)" in screen.getvalue()


def group_at_limit(rule, *errors):
    """An episode with reward 1, and for each error an episode whose agent raised it after a cut reply."""
    outcomes = [episode("scored", 1.0, conversation("a", "b"))]
    for error in errors:
        cut = episode("cut", 0.0, conversation("a", "b"))
        cut.scored = False
        cut.info = {"error": f'Traceback:\n  File "agent.py", line 3, in run\n    parse()\n{error}'}
        outcomes.append(cut)
    outcomes = apply_limit_reward(outcomes, rule)
    failed = [each for each in outcomes if isinstance(each, FailedEpisode)]
    return Group("t", "train", GOOD[0], [each for each in outcomes if isinstance(each, Episode)], failed)


@pytest.mark.parametrize("rule", ["lowest", "drop"])
def test_each_distinct_error_at_a_limit_is_shown_once(said, rule, tmp_path):
    alerts = Alerts(tmp_path)
    for _ in range(2):
        alerts.note_group(group_at_limit(rule, "ValueError: cut at 1", "ValueError: cut at 2", "KeyError: 'a bug'"))
    assert said("ValueError") == said("KeyError") == 1 and said("an episode") == 2


def test_dropping_most_episodes_at_a_limit_warns_of_the_bias(said, tmp_path):
    Alerts(tmp_path).warn_of_biased_evaluation(1, [group_at_limit("lowest", *"abc")])
    assert not said("biased")
    Alerts(tmp_path).warn_of_biased_evaluation(1, [group_at_limit("drop", *"abc")])
    assert said("3 of 4 episodes failed, 3 of them at a limit") == said("biased") == 1


def test_errors_that_never_repeat_cannot_flood_the_log_or_steer_a_terminal(caplog, tmp_path):
    alerts = Alerts(tmp_path)
    for word in itertools.product("abcdefgh", repeat=3):
        failure = FailedEpisode("e", "agent_error", f"{json.dumps(word, separators=',:')} \x1b[2J")
        alerts.note_group(Group("t", "train", GOOD[0], [], [failure]))
    assert len(caplog.records) == 33 and "32 different errors" in caplog.text
    assert not any("\x1b" in record.getMessage() for record in caplog.records)

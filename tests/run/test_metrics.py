"""The figures about a step's and an evaluation's episodes."""

import asyncio
import io
import statistics

import pytest
import torch
from rich.console import Console

from cluster import Letters, metric
from instar import Batch, InstarError, Mix, Policy, Prompt, SamplingParams
from instar.agents import Env, Result, stopwatch
from instar.run.metrics import batch_metrics, eval_metrics
from instar_protocol.messages import EpisodeSeconds, FailedEpisode, Group, Tokens
from instar_services.launch.display import Display
from loops import PROMPTS, SHORT, metrics_of
from recordings import conversation, episode
from tiny import tiny_model, tiny_tokenizer


def group_of(source, *rewards):
    episodes = [episode("e", reward, conversation("what", "the")) for reward in rewards]
    return Group("t", "train", Prompt("what", source=source), episodes)


@pytest.fixture
def policy():
    return Policy.wrap(tiny_model(), tiny_tokenizer())


def test_a_steps_figures_in_all_and_for_each_source():
    easy, hard, filtered = group_of("easy", 1.0, 1.0), group_of("hard", 0.0, 1.0), group_of("hard", 0.0, 0.0)
    long = hard.episodes[0] = episode("e", 0.0, conversation("what", "###", "again", "#####"))
    long.turns[1].finish = "length"
    long.turns[0].tool_calls = 2
    long.score = 0.5
    long.reward_parts = {"format": 1.0}
    easy.episodes[0].info = {"tool_calls": 3, "tool_errors": 1, "note": "text"}
    hard.failed = [FailedEpisode("f", "timeout", "")]

    expected = {
        "reward": 0.75,
        "reward_std": 0.5,
        "score": 0.875,
        "score/hard": 0.75,
        "turns": 1.25,
        "reply_tokens": 11 / 5,
        "reply_tokens/hard": 3,
        "cut_replies": 1 / 5,
        "cut_replies/easy": 0,
        "truncated_episodes": 0,
        "uniform_groups": 2 / 3,
        "uniform_groups/hard": 0.5,
        "filtered_episodes": 2,
        "failures/timeout": 1,
        "tool_calls": 5 / 4,
        "tool_errors": 1 / 4,
        "reward_parts/format/hard": 1,
    }
    metrics = batch_metrics(Batch(1, 1, [easy, hard], 8), [filtered])
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_the_standard_error_counts_prompts_and_not_their_samples():
    rewards = [0.0, 1.0, 1.0, 0.5]
    expected = statistics.stdev(rewards) / 2
    for samples in (1, 8):
        metrics = eval_metrics([group_of("a", *[reward] * samples) for reward in rewards])
        assert metrics["eval_reward_stderr"] == metrics["eval_reward_stderr/a"] == pytest.approx(expected)
        assert metrics.get("eval_uniform_groups") == (1 if samples > 1 else None)
    assert "eval_reward_stderr" not in eval_metrics([group_of("", 0.0, 1.0)])


def test_entropy_is_that_of_the_sampled_distributions(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, groups=4, samples=32, steps=1, sampling=SamplingParams(8, temperature=0.5)):
            with torch.no_grad():
                exact = torch.cat([policy.forward(part, entropy=True).entropy for part in policy.pack(batch)]).mean()
        run.evaluate(PROMPTS[:2], sampling=SamplingParams(2, temperature=0))
    step, greedy = metrics_of(cluster)
    assert step["entropy"] == pytest.approx(float(exact), rel=0.05) and "eval_entropy" not in greedy


async def test_overlapping_calls_count_once_in_an_episodes_time(monkeypatch):
    clock = iter([0, 1, 2, 5, 7, 10])  # the start, two calls open, both close, and the end
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    watch = stopwatch.Stopwatch()
    await asyncio.gather(*(watch.time_call(asyncio.sleep(0, Tokens("r", 0, seconds=3))) for _ in range(2)))
    assert watch.read() == EpisodeSeconds(queue=2, sampling=4, agent=4)


def test_the_figures_reach_the_file_prometheus_and_the_terminal(cluster, policy):
    class Slow(Env):
        async def step(self, state):
            await asyncio.sleep(0.3)
            return Result(1, score=0.25, info={"tidy": 0.5})

    cluster.start(Slow)
    prompts = [Prompt("what", source="sums")]
    with cluster.connect() as run:
        run.publish(policy)
        list(run.batches(Mix([prompts]), **SHORT, steps=1))
        run.evaluate(prompts * 2, sampling=SHORT["sampling"])
        assert metric(run._actor, "last_step", name="score/sums") == 0.25
        assert metric(run._actor, "last_eval", name="eval_info/tidy") == 0.5
    step, evaluation = metrics_of(cluster)
    assert step["episode_agent_seconds"] >= 0.3 <= evaluation["eval_episode_agent_seconds/sums"]
    assert step["episode_queue_seconds"] > 0 < step["episode_sampling_seconds"]

    screen = io.StringIO()
    for line in (step, evaluation):
        Display(1, Console(file=screen, width=300)).show_metrics(line)
    for words in ("reply 6 tokens", "cut ", "entropy ", "agent ", "score 0.250  tidy 0.500", "reward/sums 1.000"):
        assert screen.getvalue().count(words) == 2
    assert "reward 1.000 ± 0.000 over 2 episodes" in screen.getvalue()


def test_a_loops_own_value_replaces_a_figure_but_not_a_basic_one(cluster, policy):
    cluster.start(Letters)
    with pytest.raises(InstarError, match="own reward"), cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, steps=2):
            run.log(**{"entropy": 7, "score": 8, "turns": 9} if batch.step == 1 else {"reward": 1})
    [line] = metrics_of(cluster)
    assert (line["entropy"], line["score"], line["turns"]) == (7, 8, 9)

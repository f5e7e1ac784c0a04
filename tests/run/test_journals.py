"""What a run keeps of its episodes when a pool or the trainer goes, and what it must not keep."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
import threading
import time
from collections import Counter

import pytest
import torch

import instar
from cluster import Letters, in_thread, metric, wait_until
from instar import Policy, Prompt
from instar.agents import ChatAgent, Env, Result
from instar.run import actor
from instar.run.lineage import Lineage
from instar_protocol import bus
from instar_protocol.journals import JournalStore, JournalSweeper
from instar_protocol.messages import Tokens
from instar_services.agent_pool import journals
from instar_services.agent_pool.service import AgentPool
from instar_services.config import AgentConfig
from journaled import say
from loops import SHORT, learn, metrics_of
from tiny import tiny_model, tiny_tokenizer

PAIRS = SHORT | {"groups": 1, "samples": 2}
STATES = ("finished", "under_way")
PROMPTS = [Prompt("a", "quick"), Prompt("b", "slow"), Prompt("c", "quick")]


def three_turns():
    """Returns a new Env class. One "slow" episode ends, and the other waits for `gate` in its second step."""

    class ThreeTurns(Env):
        turn = 0

        async def reset(self, state):
            self.resets[state["label"]] += 1
            self.waits = state["label"] == "slow" and self.resets["slow"] > 1

        async def step(self, state):
            self.turn += 1
            while self.waits and self.turn == 2 and not self.gate.is_set():
                self.waiting.set()
                await asyncio.sleep(0.02)
            return Result(len(state["action_text"]) % 3, [{"role": "user", "content": "again"}], self.turn == 3)

    ThreeTurns.gate, ThreeTurns.waiting, ThreeTurns.resets = threading.Event(), threading.Event(), Counter()
    return ThreeTurns


def new_policy():
    return Policy.wrap(tiny_model(), tiny_tokenizer())


def nudge(policy):
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.mul_(1.01)


async def names_on(bus):
    info = await bus.jetstream.stream_info(bus.subjects.store("journals"), bus.subjects.journal("*"))
    return sorted(subject.rpartition(".")[2] for subject in info.state.subjects or ())


def journal_names(cluster):
    return asyncio.run_coroutine_threadsafe(names_on(cluster.actors["router"].bus), cluster.loop).result(10)


def kill_the_pool_in_the_slow_group(cluster, run, env):
    """Returns the batches, of which the slow one is next. One of its two episodes has finished."""
    run.publish(new_policy())
    batches = run.batches(iter(PROMPTS[:2]), **PAIRS)
    next(batches)
    wait_until(lambda: env.waiting.is_set())
    wait_until(lambda: metric(cluster.actors["pool"], "episodes_total", outcome="done") == 3)
    cluster.kill("pool")
    return batches


def turn_versions(batch):
    return sorted(
        [int(episode.segments[turn.segment].versions[turn.start]) for turn in episode.turns]
        for episode in batch.episodes
    )


@pytest.mark.parametrize(("journal", "new_requests"), [(True, 1), (False, 6)])
def test_another_pool_keeps_the_finished_episode_and_samples_only_the_last_turn(
    cluster, monkeypatch, journal, new_requests
):
    monkeypatch.setattr(bus, "ACK_WAIT", 1)
    cluster.start(env := three_turns(), journal=journal)
    with cluster.connect() as run:
        batches = kill_the_pool_in_the_slow_group(cluster, run, env)
        second = cluster.add("second", AgentPool, in_thread(lambda: cluster.kit), AgentConfig("-", journal=journal))
        env.gate.set()
        assert turn_versions(next(batches)) == [[0, 0, 0]] * 2
    assert metric(second, "requests_sent_total", to="router") == new_requests
    assert [metric(second, "episodes_resumed_total", state=state) for state in STATES] == [journal] * 2


@pytest.mark.parametrize(("journal", "requests"), [(True, 6), (False, 8)])
def test_a_replay_takes_over_the_request_that_a_lost_worker_left_open(cluster, journal, requests):
    [engine] = cluster.start(three_turns(), journal=journal)
    pool, generate, answered = cluster.actors["pool"], engine.generate, threading.Event()

    async def generate_after_a_loss(request):
        if request.affinity and not answered.is_set():  # a check of the push has no affinity
            await asyncio.to_thread(wait_until, lambda: metric(pool, "requests_sent_total", to="router") >= 2)
            if not metric(pool, "workers_lost_total"):
                pool._workers._workers[0].link.close()
            await asyncio.to_thread(wait_until, lambda: metric(pool, "workers_lost_total"))
            answered.set()
        async for chunk in generate(request):
            yield chunk

    engine.generate = generate_after_a_loss
    with cluster.connect() as run:
        run.publish(new_policy())
        assert turn_versions(next(run.batches(iter(PROMPTS[:1]), **PAIRS))) == [[0, 0, 0]] * 2
    assert metric(pool, "workers_lost_total") == 1
    assert metric(pool, "requests_sent_total", to="router") == requests


class Crash(Exception):
    pass


def paced():
    """Returns a new Env class of three turns. A "slow" episode goes past a turn only once `allowed` has reached it."""

    class Paced(Env):
        turn = allowed = 0

        async def step(self, state):
            self.turn += 1
            if state["label"] == "slow":
                self.reached[self.turn] += 1
                while self.turn > Paced.allowed:
                    await asyncio.sleep(0.02)
            return Result(1, [{"role": "user", "content": "again"}], self.turn == 3)

    Paced.reached = Counter()
    return Paced


def start_trainer(run, **settings):
    policy = new_policy()
    run.resume(policy, torch.optim.SGD(policy.parameters()), checkpoint_every=1)
    run.publish(policy)
    return policy, run.batches(instar.Mix([PROMPTS], shuffle=False, epochs=1), **PAIRS, **settings)


@pytest.mark.parametrize(
    ("has_finished", "settings", "expected"),
    [
        (False, {}, [0, 1, 3]),
        (True, {}, [0, 1, 3]),
        (False, {"ahead": 0}, [3, 3, 3]),
        (False, {"max_lag": 1}, [3, 3, 3]),
    ],
)
def test_a_resume_keeps_the_turns_of_surviving_weights_and_no_others(cluster, has_finished, settings, expected):
    cluster.start(env := paced())
    with pytest.raises(Crash), cluster.connect() as run:
        policy, batches = start_trainer(run)
        for turn in (1, 2):  # the slow group gets a turn from each of the versions 0, 1 and 2
            next(batches)
            wait_until(lambda turn=turn: env.reached[turn] == 2)
            nudge(policy)
            run.publish(policy)
            env.allowed = turn
        wait_until(lambda: env.reached[3] == 2)
        if has_finished:
            env.allowed = 3
            wait_until(lambda: not metric(cluster.actors["pool"], "open_episodes"))
        raise Crash  # in step 2, so the checkpoint has version 1

    with cluster.connect() as run:
        wait_until(lambda: not metric(cluster.actors["pool"], "open_episodes"))
        env.allowed = 3
        _, batches = start_trainer(run, **settings)
        [slow] = [batch for batch in batches if batch.groups[0].prompt.label == "slow"]
    assert turn_versions(slow) == [expected] * 2


@pytest.mark.parametrize("rolls_back", [False, True])
def test_an_episode_goes_on_in_its_world_unless_a_resume_has_undone_a_turn(cluster, monkeypatch, rolls_back):
    monkeypatch.setattr(actor, "_TRIM_SECONDS", 0.05)
    env, worlds = paced(), {}

    def make_world():
        worlds[name := secrets.token_hex()] = 0
        return name

    def write(name):
        worlds[name] += 1

    class Writer(ChatAgent):
        async def run(self, ctx):
            pace, world = env(), await ctx.once(make_world)
            for turn in range(3):
                await say(ctx, f"turn {turn}")
                await ctx.once(write, world)
                await pace.step({"label": ctx.label})
            return Result(worlds[world])

    cluster.start(Writer)
    with pytest.raises(Crash), cluster.connect() as run:
        policy, batches = start_trainer(run)
        next(batches)
        next(batches)
        wait_until(lambda: env.reached[1] == 2)
        if rolls_back:
            nudge(policy)
            run.publish(policy)
        env.allowed = 1
        wait_until(lambda: env.reached[2] == 2)
        raise Crash

    with cluster.connect() as run:
        wait_until(lambda: not metric(cluster.actors["pool"], "open_episodes"))
        env.allowed = 3
        [slow] = [batch for batch in start_trainer(run)[1] if batch.groups[0].prompt.label == "slow"]
    assert slow.rewards.tolist() == [3, 3] and [versions[0] for versions in turn_versions(slow)] == [0, 0]
    assert list(worlds.values()).count(2) == 2 * rolls_back  # those that were left behind


def test_a_trainer_keeps_the_journals_of_tasks_that_it_has_yet_to_draw_again(cluster, monkeypatch):
    monkeypatch.setattr(actor, "_JOURNAL_GRACE_SECONDS", 0)
    monkeypatch.setattr(actor, "_TRIM_SECONDS", 0.05)
    cluster.start(env := paced())

    def refuse_the_first(group):
        time.sleep(0.3)
        return group.prompt.label == "slow"

    def crash_in_the_slow_group():
        if env.reached[1] == 2:
            raise Crash

    with pytest.raises(Crash), cluster.connect() as run:
        monkeypatch.setattr(run._checkpoints, "stop_if_asked", crash_in_the_slow_group)
        next(start_trainer(run, ahead=0, keep=refuse_the_first)[1])
    with cluster.connect() as run:
        wait_until(lambda: not metric(cluster.actors["pool"], "open_episodes"))
        env.allowed = 3
        assert turn_versions(next(start_trainer(run, ahead=0, keep=refuse_the_first)[1])) == [[0, 1, 1]] * 2


def test_another_run_of_the_same_name_takes_nothing_from_the_journals(cluster):
    cluster.start(env := paced())
    with pytest.raises(Crash), cluster.connect() as run:
        next(start_trainer(run)[1])
        wait_until(lambda: env.reached[1] == 2)
        raise Crash
    env.allowed = 3
    with cluster.connect(dir=cluster.folder / "another") as run:
        assert len(list(start_trainer(run)[1])) == 3
    assert not any(metric(cluster.actors["pool"], "episodes_resumed_total", state=each) for each in STATES)


def test_a_changed_agent_scores_a_finished_episode_again_from_its_replies(cluster, monkeypatch):
    monkeypatch.setattr(bus, "ACK_WAIT", 1)
    cluster.start(env := three_turns())
    with cluster.connect() as run:
        batches = kill_the_pool_in_the_slow_group(cluster, run, env)
        env.gate.set()
        step = env.step

        async def generous_step(self, state):
            return dataclasses.replace(await step(self, state), reward=10)

        env.step = generous_step
        second = cluster.add("second", AgentPool, in_thread(lambda: cluster.kit), AgentConfig("-"), 1)
        assert next(batches).rewards.tolist() == [30, 30]
    assert metric(second, "requests_sent_total", to="router") == 1


def test_a_journal_is_removed_once_its_step_or_evaluation_has_ended(cluster, monkeypatch):
    monkeypatch.setattr(actor, "_JOURNAL_GRACE_SECONDS", 0)
    monkeypatch.setattr(actor, "_TRIM_SECONDS", 0.05)
    cluster.start(env := paced())
    with cluster.connect() as run:
        _, batches = start_trainer(run)
        run.evaluate(PROMPTS[:1], sampling=PAIRS["sampling"])
        next(batches)
        next(batches)
        wait_until(lambda: len(journal_names(cluster)) == 2, 10)  # the open step's, and the slow group's
        env.allowed = 3
        list(batches)
    assert journal_names(cluster) == []


def test_an_episode_whose_journal_is_full_goes_on(cluster, monkeypatch, caplog):
    monkeypatch.setattr(journals, "MAX_JOURNAL_BYTES", 600)
    cluster.start(paced())
    with cluster.connect() as run:
        assert turn_versions(next(start_trainer(run, steps=1)[1])) == [[0, 0, 0]] * 2
    assert caplog.text.count("a fault will repeat its later turns") == 2


async def test_the_store_keeps_journals_apart_and_a_large_record_whole(bus):
    store = JournalStore(bus)
    large = [random.Random(seed).randbytes(2 * bus.max_payload) for seed in range(2)]
    await store.append("a", b"first")
    await asyncio.gather(store.append("b", b"other"), *(store.append("a", record) for record in large))
    await bus.jetstream.publish(bus.subjects.journal("a"), b"half", headers={"Instar-Piece": "unfinished 0 2"})
    assert sorted(await store.read("a")) == sorted([b"first", *large])
    assert await store.read("b") == [b"other"]


async def test_a_sweep_cuts_up_to_the_oldest_open_journal_and_later_removes_the_other_closed_ones(bus):
    store, sweeper = JournalStore(bus), JournalSweeper(bus)
    for name in ("old", "open", "young"):
        await store.append(name, b"record")
        await sweeper.sweep(lambda _: True, grace_seconds=60)
    await sweeper.sweep("open".__eq__, grace_seconds=60)
    assert await names_on(bus) == ["open", "young"]
    await sweeper.sweep("open".__eq__, grace_seconds=0)
    assert await names_on(bus) == ["open"]

    await bus.jetstream.delete_stream(bus.subjects.store("journals"))  # so positions start at 1 again
    await store.append("open", b"again")
    await sweeper.sweep("open".__eq__, grace_seconds=0)
    assert await store.read("open") == [b"again"]


def test_a_lineage_forgets_each_rolled_back_version_for_good(tmp_path):
    def trainer(restored_version, *published):
        lineage = Lineage.load(tmp_path, restored_version)
        for version, weights in published:
            lineage.add(version, weights, tmp_path)
        return lineage.replayable(max_lag=8, on_policy=False), lineage.replayable(max_lag=8, on_policy=True)

    trainer(-1, (0, 100), (1, 101), (2, 102), (3, 103))
    assert trainer(1, (4, 101), (5, 105)) == ([(0, 1), (4, 5)], [(5, 5)])
    assert trainer(5, (6, 105)) == ([(0, 1), (4, 6)], [(5, 5), (6, 6)])
    assert trainer(1, (7, 101)) == ([(0, 1), (7, 7)], [(7, 7)])


# Forks


def test_engine_and_trainer_compute_a_forks_shared_turns_once_and_train_only_its_own(cluster):
    [engine] = cluster.start(three_turns())
    policy = new_policy()
    settings = SHORT | {"groups": 1, "ahead": 0}
    with cluster.connect() as run:
        run.publish(policy)
        parent = next(run.batches(iter(PROMPTS[:1]), **settings)).episodes[0]
        nudge(policy)
        run.publish(policy)  # which empties the engine's cache
        computed_before = engine.stats.computed_tokens
        batch = next(run.batches(iter([instar.fork(parent, 2)]), **settings))
        computed = engine.stats.computed_tokens - computed_before

        shared = parent.segments[0].token_ids[: parent.turns[2].start].tolist()
        segments = [segment for episode in batch.episodes for segment in episode.segments]
        assert [segment.token_ids[~segment.loss_mask].tolist() for segment in segments] == [shared] * 4
        assert turn_versions(batch) == [[1]] * 4
        [micro_batch] = policy.pack(batch)
        sampled = torch.cat([torch.from_numpy(segment.logprobs[segment.loss_mask]) for segment in segments])
        torch.testing.assert_close(policy.logprobs(micro_batch).sum(), sampled.sum())
    assert max(computed, metrics_of(cluster)[-1]["forwarded_tokens"]) <= len(shared) + len(sampled) < 2 * len(shared)


def test_the_stock_scheme_forks_failed_episodes_late_and_forks_no_fork(cluster):
    class Failing(three_turns()):
        async def step(self, state):
            return dataclasses.replace(await super().step(state), reward=float(state["label"] == "solved"))

    cluster.start(Failing)
    with cluster.connect() as run:
        run.publish(new_policy())
        prompts = iter([Prompt("a", "failed"), *[Prompt("b", "solved")] * 3])
        groups = [batch.groups[0] for batch in instar.batches_with_forks(run, prompts, **PAIRS, ahead=0)]
    assert [group.prompt.label for group in groups] == ["failed", "failed", "solved", "solved", "solved"]
    assert {len(episode.turns) for episode in groups[1].episodes} in ({1}, {2})


@pytest.mark.parametrize("fault", ["differ in log-prob", "other token ids"])
def test_tokens_that_failed_a_check_do_not_come_back_from_a_journal(cluster, fault):
    cluster.start(Letters)
    router = cluster.actors["router"]  # the checks of a push do not pass it
    send = router.send

    async def send_damaged(receiver, message):
        if isinstance(message, Tokens) and fault == "differ in log-prob":
            message.logprobs = [logprob - 0.3 for logprob in message.logprobs]
        elif isinstance(message, Tokens):
            message.checksum = 1
        await send(receiver, message)

    def train():
        policy = new_policy()
        optimizer = torch.optim.SGD(policy.parameters(), lr=0)
        with cluster.connect() as run:
            run.resume(policy, optimizer)
            run.publish(policy)
            for batch in run.batches(PROMPTS, **SHORT, steps=1):
                learn(policy, batch, optimizer)
                run.publish(policy)

    router.send = send_damaged
    with pytest.raises(instar.InstarError, match=fault):
        train()
    router.send = send
    train()
    assert metrics_of(cluster)[0]["logprob_gap"] < 1e-4


def test_a_first_call_that_was_under_way_has_the_same_session_id_after_a_resume(cluster):
    keys, may_end = [], threading.Event()

    def charge(key):
        keys.append(key)
        may_end.wait(60)

    class Charges(ChatAgent):
        async def run(self, ctx):
            await ctx.once(charge, ctx.session_id)
            await say(ctx, "a")
            return Result(1)

    def crash_in_the_call():
        if len(keys) == 2:
            raise Crash

    cluster.start(Charges)
    for while_waiting in (crash_in_the_call, may_end.set):
        with contextlib.suppress(Crash), cluster.connect() as run:
            run._checkpoints.stop_if_asked = while_waiting
            run.publish(new_policy())
            next(run.batches(PROMPTS, **PAIRS, ahead=0))
    assert sorted(Counter(keys).values()) == [2, 2]


def test_a_task_that_reaches_a_second_pool_is_played_by_the_first_alone(cluster, monkeypatch):
    monkeypatch.setattr(bus, "ACK_WAIT", 1)
    cluster.start(env := three_turns(), concurrency=2)
    cluster.actors["pool"]._keep_task = lambda _: asyncio.sleep(0)  # as in an outage, its renewals do not arrive

    def add_a_pool():
        env.waiting.wait(60)
        second = cluster.add("second", AgentPool, in_thread(lambda: cluster.kit), AgentConfig("-"))
        wait_until(lambda: second._held)
        time.sleep(2.5)
        env.gate.set()

    threading.Thread(target=add_a_pool, daemon=True).start()
    with cluster.connect() as run:
        run.publish(new_policy())
        next(run.batches(iter(PROMPTS[1:2]), **PAIRS))
    assert env.resets["slow"] == 2

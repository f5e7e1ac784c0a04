"""A pool plays a task once, and only while a trainer waits for its group."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster import in_thread, metric, wait_until
from gated import gated_env
from instar import Policy, Prompt
from instar_protocol import bus
from instar_services.agent_pool import workers
from instar_services.agent_pool.service import AgentPool
from instar_services.config import AgentConfig
from loops import SHORT
from tiny import tiny_model, tiny_tokenizer

PAIRS = SHORT | {"groups": 1, "samples": 2}


@pytest.fixture
def policy():
    return Policy.wrap(tiny_model(), tiny_tokenizer())


def leave_a_slow_task(run, policy, env):
    """Takes one batch, while the two episodes of the next wait at the gate."""
    run.publish(policy)
    next(run.batches(iter([Prompt("a", "quick"), Prompt("b", "slow")]), **PAIRS))
    wait_until(lambda: env.started["slow"] == 2)


def test_a_trainer_that_leaves_has_its_episodes_cancelled(cluster, policy):
    cluster.start(env := gated_env())
    with cluster.connect() as run:
        leave_a_slow_task(run, policy, env)
    wait_until(lambda: env.closed["slow"] == 2, 20)
    assert metric(cluster.actors["pool"], "episodes_cancelled_total") == 2


def test_a_second_loop_has_the_firsts_episodes_cancelled(cluster, policy):
    cluster.start(env := gated_env())
    with cluster.connect() as run:
        leave_a_slow_task(run, policy, env)
        next(run.batches(iter([Prompt("c", "quick")]), **PAIRS))
        wait_until(lambda: env.closed["slow"] == 2, 20)
    assert metric(cluster.actors["pool"], "episodes_cancelled_total") == 2


def test_a_pool_that_is_up_before_the_next_trainer_starts_no_old_task(cluster, policy):
    cluster.start(env := gated_env(), concurrency=2)
    with cluster.connect() as run:
        run.publish(policy)
        prompts = [Prompt("a", "quick"), Prompt("b", "slow"), Prompt("c", "queued")]
        next(run.batches(iter(prompts), **PAIRS, ahead=2))
        wait_until(lambda: env.started["slow"] == 2)
    second = cluster.add("second", AgentPool, in_thread(lambda: cluster.kit), AgentConfig("unused"))
    time.sleep(2)
    assert env.started["queued"] == 0
    with cluster.connect(dir=cluster.folder / "next"):
        wait_until(lambda: metric(second, "open_episodes") == metric(cluster.actors["pool"], "open_episodes") == 0)
    assert env.started["queued"] == 0


def test_a_task_that_is_delivered_again_to_its_holder_is_played_once(cluster, policy, monkeypatch):
    monkeypatch.setattr(bus, "ACK_WAIT", 0.5)  # far less than the time between the pool's renewals
    cluster.start(env := gated_env())
    with cluster.connect() as run, ThreadPoolExecutor() as threads:
        run.publish(policy)
        threads.submit(lambda: (wait_until(lambda: env.started["slow"]), time.sleep(2), env.gate.set()))
        next(run.batches(iter([Prompt("b", "slow")]), **PAIRS))
    assert env.started["slow"] == 2


def test_a_pool_with_no_worker_that_can_load_the_agent_has_a_problem(cluster, policy, monkeypatch):
    monkeypatch.setattr(workers, "_LOAD_RETRY_SECONDS", 1)
    cluster.start(env := gated_env(), timeout=1, workers=1)
    pool, kit = cluster.actors["pool"], cluster.kit
    with cluster.connect() as run, ThreadPoolExecutor() as threads:
        run.publish(policy)
        del cluster.kit  # as if the agent's file had been broken since the first worker loaded it

        def mend():
            try:
                return wait_until(lambda: metric(pool, "problem") and pool.problem, 20)
            finally:
                cluster.kit = kit

        problem = threads.submit(mend)
        prompts = iter([Prompt("a", "slow"), Prompt("b", "quick")])  # the first times out, which retires the worker
        next(run.batches(prompts, **PAIRS, ahead=0))
    assert problem.result() == "no worker can load the agent"
    assert env.closed["quick"] == 2 and not metric(pool, "problem")


def test_a_pool_that_leaves_finishes_the_groups_for_which_the_trainer_waits(cluster, policy):
    cluster.start(env := gated_env())
    pool = cluster.actors["pool"]
    with cluster.connect() as run:
        leave_a_slow_task(run, policy, env)
        cluster.loop.call_soon_threadsafe(pool.stop)
        time.sleep(2)
        env.gate.set()
        cluster.lives["pool"].result(30)
    assert metric(pool, "episodes_total", outcome="done") == 4

"""A run, and a subscriber to it, across faults of the bus."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import instar
from cluster import metric, wait_until
from gated import gated_env
from instar import Policy, Prompt
from instar_protocol.bus import Bus
from instar_protocol.messages import Group
from instar_services.launch.processes import Children
from loops import SHORT
from own_server import OwnServer, change_token
from tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def server(tmp_path):
    with Children(tmp_path) as children:
        yield OwnServer(tmp_path / "bus", children)


@pytest.fixture
def address(server):
    return server.address


@pytest.mark.parametrize("fault", ["empty store", "-ERR"])
def test_a_run_goes_on_and_plays_each_prompt_once(server, cluster, fault):
    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    cluster.start(env := gated_env(), concurrency=2)  # so the pool holds one task, and the others are in the queue
    labels = ["quick", "held", "queued", "last"]
    trained = []
    with cluster.connect() as run:
        run.publish(policy)
        prompts = iter(Prompt("a", label) for label in labels)
        for batch in run.batches(prompts, **SHORT | {"groups": 1, "samples": 2}, ahead=2):
            trained += [group.prompt.label for group in batch.groups]
            if batch.step == 1:
                wait_until(lambda: env.started["held"] == 2)
                if fault == "-ERR":
                    change_token(server.folder, server.log)
                else:
                    server.restart(empty=True)
                env.gate.set()
        run.publish(policy)
        assert metric(run._actor, "tasks_resent_total") == (fault == "empty store")
    assert sorted(trained) == sorted(labels)
    assert env.started == dict.fromkeys(labels, 2)


def test_a_loop_gets_the_cause_when_the_bus_fails_under_its_call(cluster):
    async def fail_and_wait():
        run._actor.fail(instar.InstarError("the bus cannot be read"))
        await asyncio.sleep(60)

    async def slow_to_end():  # so that the call is cancelled well before the actor's thread has ended
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.5)

    with pytest.raises(instar.InstarError, match="the bus cannot be read"), cluster.connect() as run:
        asyncio.run_coroutine_threadsafe(slow_to_end(), run._actor._event_loop.result())
        run._actor.call(fail_and_wait())


def test_a_subscriber_follows_a_bus_through_restarts_with_and_without_its_store(server, address, monkeypatch):
    monkeypatch.setenv("INSTAR_BUS_TOKEN", address.credentials.token)

    async def write(task_ids):
        await (bus := Bus(address)).connect()
        await bus.declare()
        for task_id in task_ids:
            await bus.append("trajectories", Group(task_id, "eval", Prompt("p"), []), task_id)
        await bus.close()

    def take(records, count):
        taking = threads.submit(lambda: [record.group.task_id for record in itertools.islice(records, count)])
        return "".join(taking.result(90))

    with ThreadPoolExecutor() as threads:
        asyncio.run(write("abc"))
        records = iter(instar.subscribe(address.url, run=address.run, name="mine"))
        assert take(records, 3) == "abc"
        for task_id in "de":
            server.restart()
            asyncio.run(write(task_id))
            assert take(records, 1) == task_id
        server.restart(empty=True)
        asyncio.run(write("fgh"))
        assert take(records, 2) == "fg"
        records.close()
    later = instar.subscribe(address.url, run=address.run, name="mine", follow=False)
    assert [record.group.task_id for record in later] == ["g", "h"]

"""The routing rule and the retry loop, against scripted servers and with no bus."""

import asyncio

import numpy as np
import pytest

from instar_protocol import generation
from instar_protocol.access import BusAddress
from instar_protocol.actor import Actor, Placement
from instar_protocol.generation import Dispatcher, GenerationError, ServerLost
from instar_protocol.messages import Generate, Heartbeat, Sampling, Tokens


class Client(Actor):
    """Never connects. Each request that it sends is answered at once with the chunks that `script` returns."""

    role = "agent-pool"

    def __init__(self, script, servers="ab"):
        super().__init__(Placement(BusAddress("unused", "run"), "client"))
        self.script = script
        self.sent = []
        self.dispatcher = Dispatcher(self, "router")
        for server_id in servers:
            self.roster.hear(Heartbeat("router", server_id, "host", 1, 0.0, "", "up"))

    async def send(self, service_id, message):
        self.sent.append((service_id, message))
        for reply in self.script(message):
            self.dispatcher.receive(reply)

    def servers_asked(self):
        return "".join(service_id for service_id, _ in self.sent)


def request(**fields):
    return Generate("r", np.array([1, 2], np.int32), Sampling(100), **fields)


def token(asked, token_id, **fields):
    return Tokens(asked.request_id, asked.sampled, [token_id], [-1.0], [0], **fields)


def error(asked):
    return Tokens(asked.request_id, asked.sampled, error="no room")


async def test_a_retry_goes_to_another_server_and_on_from_the_tokens_received():
    def script(asked):
        if asked.sampled == 0:
            return [token(asked, 7, experts=np.zeros((2, 1, 1), np.uint8)), error(asked)]
        return [token(asked, 8, experts=np.ones((1, 1, 1), np.uint8), finish="length")]

    client = Client(script)
    reply = await client.dispatcher.generate(request(affinity="group", experts_from=0))
    assert (reply.request_id, reply.token_ids, reply.experts.ravel().tolist()) == ("r", [7, 8], [0, 0, 1])
    assert client.servers_asked() == "ab"
    (_, first), (_, second) = client.sent
    assert (second.token_ids.tolist(), second.sampled, second.experts_from) == ([1, 2, 7], 1, 2)
    assert second.request_id != first.request_id


async def test_after_one_loss_a_retry_goes_back_for_the_lost_tokens_and_after_two_elsewhere():
    client = Client(lambda asked: [Tokens(asked.request_id, offset=5)])
    with pytest.raises(ServerLost):
        await client.dispatcher.generate(request(affinity="group"))
    assert client.servers_asked().startswith("aab")


async def test_errors_and_losses_each_have_their_limit():
    failing = Client(lambda asked: [error(asked)])
    with pytest.raises(GenerationError, match="no room"):
        await failing.dispatcher.generate(request())
    assert len(failing.sent) == generation.ATTEMPTS

    skipping = Client(lambda asked: [Tokens(asked.request_id, offset=5)])
    with pytest.raises(ServerLost, match="lost on the way"):
        await skipping.dispatcher.generate(request())
    assert len(skipping.sent) == generation.LOSSES


async def test_a_request_that_makes_progress_is_never_given_up():
    length = 2 * generation.LOSSES

    def script(asked):
        if asked.sampled == length - 1:
            return [token(asked, asked.sampled, finish="length")]
        return [token(asked, asked.sampled), error(asked)]

    reply = await Client(script).dispatcher.generate(request())
    assert reply.token_ids == list(range(length))


async def test_a_group_stays_on_its_server_until_that_is_far_busier_than_another():
    client = Client(lambda asked: [])
    keys = ["first", "second"] + ["first"] * 36
    waiting = [asyncio.create_task(client.dispatcher.generate(request(affinity=key))) for key in keys]
    await asyncio.sleep(0)
    assert client.servers_asked() == "ab" + "a" * 34 + "bb"  # 35 open requests are above 2 * 1 + 32
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)


async def test_a_retry_names_its_engine_and_a_new_router_sends_it_there():
    pool = Client(lambda asked: [token(asked, 7, engine="b", finish="length" if asked.sampled else None), error(asked)])
    await pool.dispatcher.generate(request(affinity="group"))
    _, retry = pool.sent[1]

    router = Client(lambda asked: [token(asked, 8, finish="length")])
    await router.dispatcher.generate(retry)
    assert router.servers_asked() == "b"

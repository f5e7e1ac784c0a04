"""What a ChatAgent's turn costs as its conversation grows, and how many episodes one pool holds.

The pool is a process of its own, on a real bus. It runs this same file as its agent.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import openai
from simulated import SimulatedEngine

from instar.agents import ChatAgent, ChatAgentRunner, Result
from instar.tokens.chat import ChatFormat
from instar_protocol.actor import Placement
from instar_protocol.bus import Bus
from instar_protocol.codec import encode
from instar_protocol.messages import Group, Prompt, Sampling, Task
from instar_services.engine.service import EngineService
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children
from instar_services.router.service import Router

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = "The next turn comes next, I think.<|im_end|>"
MAX_REPLY_TOKENS = 32
MAX_LENGTH = 8192
TIMEOUT_SECONDS = 300

WARM_UP_TURNS = 5
LONG_TURNS = (25, 50, 100, 200)
TIMED_TURNS = 9  # the last of a long episode, whose median is reported
CROWD_EPISODES = 500
CROWD_TURNS = 4

all_episodes_open = asyncio.Barrier(CROWD_EPISODES)
shared_connections = openai.DefaultAsyncHttpxClient()


class Measured(ChatAgent):
    """The prompt names the measurement, "long" or "crowd", and the label is the number of turns."""

    async def run(self, ctx):
        if ctx.prompt == "crowd":
            return await self.crowd(ctx)
        return await self.long(ctx)

    async def long(self, ctx):
        """Times each turn. It uses a bare client, since an SDK's own work on a request would be most of the time."""
        messages = []
        seconds = []
        sizes = []
        async with aiohttp.ClientSession(headers={"x-api-key": ctx.api_key}) as client:
            for turn in range(ctx.label):
                messages.append({"role": "user", "content": f"This is turn {turn}. What comes next?"})
                body = msgspec.json.encode({"messages": messages})
                started = time.perf_counter()
                async with client.post(f"{ctx.base_url}/chat/completions", data=body) as response:
                    completion = await response.json()
                seconds.append(time.perf_counter() - started)
                sizes.append(len(body))
                messages.append(completion["choices"][0]["message"])
        return Result(info={"seconds": seconds, "sizes": sizes})

    async def crowd(self, ctx):
        """Takes each turn together with all other episodes."""
        client = openai.AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key, http_client=shared_connections)
        messages = ctx.messages
        for _ in range(ctx.label):
            await all_episodes_open.wait()
            reply = await client.chat.completions.create(model=ctx.model_name, messages=messages)
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
        return Result()


AgentRunner = ChatAgentRunner(Measured)


async def measure(address) -> None:
    """Runs a router and a simulated engine, gives the pool its tasks, and prints the results."""
    chat = ChatFormat.load(MODEL)
    reply = chat.encode_more(REPLY)

    def fixed_reply(_request) -> list[int]:
        return reply

    def make_engine() -> SimulatedEngine:
        return SimulatedEngine(chat.tokenizer, fixed_reply)

    services = [Router(Placement(address, "router")), EngineService(Placement(address, "engine"), make_engine)]
    running = [asyncio.create_task(service.run()) for service in services]
    bus = Bus(address)
    await bus.connect()
    await bus.declare()
    results = bus.consume("trajectories", "benchmark")

    async def play(kind: str, turns: int, samples: int = 1) -> Group:
        name = f"{kind}-{turns}"
        task = Task(name, "train", Prompt(kind, turns), samples, Sampling(MAX_REPLY_TOKENS), MAX_LENGTH, 0, 0)
        await bus.append("tasks", task, name)
        group, delivery = await asyncio.wait_for(anext(results), TIMEOUT_SECONDS)
        await delivery.ack()
        assert not group.failed, group.failed[0].error
        return group

    await play("long", WARM_UP_TURNS)
    print("turns  request bytes  ms for a turn  stored bytes a turn")
    for turns in LONG_TURNS:
        print_long_episode(await play("long", turns), turns)

    started = time.perf_counter()
    group = await play("crowd", CROWD_TURNS, CROWD_EPISODES)
    seconds = time.perf_counter() - started
    print(f"{len(group.episodes)} episodes at once, {CROWD_TURNS} turns each: {seconds:.1f} s")

    for service in services:
        service.stop()
    await asyncio.gather(*running, bus.close())


def print_long_episode(group: Group, turns: int) -> None:
    """Prints the table's row for a group of one long episode."""
    (episode,) = group.episodes
    request_bytes = episode.info["sizes"][-1]
    milliseconds = 1000 * statistics.median(episode.info["seconds"][-TIMED_TURNS:])
    episode.info = {}  # the measurements are no part of what a turn stores
    stored_bytes = len(encode(group)) / turns
    print(f"{turns:5}  {request_bytes:13}  {milliseconds:13.1f}  {stored_bytes:19.0f}")


def main() -> None:
    """Starts a bus and an agent pool, and measures them."""
    with tempfile.TemporaryDirectory() as scratch, Children(Path(scratch)) as children:
        address = start_server(find_server(None, print), Path(scratch, "bus"), "bench", children)
        config = Path(scratch, "run.toml")
        config.write_text(
            f"run.name = 'bench'\nmodel.name = '{MODEL}'\ndata.train = 'unused'\n"
            f"agent = {{path = '{Path(__file__).resolve()}', max_turns = {max(LONG_TURNS)}}}\n"
        )
        environment = {"INSTAR_BUS_URL": address.url, **address.credentials.environment()}
        command = [sys.executable, "-m", "instar_services", "serve", "agent-pool", str(config)]
        children.start("pool", command, environment)
        asyncio.run(measure(address))


if __name__ == "__main__":
    main()

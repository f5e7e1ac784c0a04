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
EPISODES = 500
everyone = asyncio.Barrier(EPISODES)
connections = openai.DefaultAsyncHttpxClient()


class Measured(ChatAgent):
    async def run(self, ctx):
        return await (self.crowd(ctx) if ctx.prompt == "crowd" else self.long(ctx))

    async def long(self, ctx):
        """With a bare client, since an SDK's own work on a request would be most of the time."""
        messages, seconds, sizes = [], [], []
        async with aiohttp.ClientSession(headers={"x-api-key": ctx.api_key}) as client:
            for turn in range(ctx.label):
                messages.append({"role": "user", "content": f"This is turn {turn}. What comes next?"})
                body, started = msgspec.json.encode({"messages": messages}), time.perf_counter()
                async with client.post(f"{ctx.base_url}/chat/completions", data=body) as response:
                    messages.append((await response.json())["choices"][0]["message"])
                seconds.append(time.perf_counter() - started)
                sizes.append(len(body))
        return Result(info={"seconds": seconds, "sizes": sizes})

    async def crowd(self, ctx):
        client = openai.AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key, http_client=connections)
        messages = ctx.messages
        for _ in range(4):
            await everyone.wait()  # no episode goes on unless all are open
            reply = await client.chat.completions.create(model=ctx.model_name, messages=messages)
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
        return Result()


AgentRunner = ChatAgentRunner(Measured)


async def measure(address) -> None:
    chat = ChatFormat.load(MODEL)
    reply = chat.encode_more("The next turn comes next, I think.<|im_end|>")
    services = (
        Router(Placement(address, "router")),
        EngineService(Placement(address, "engine"), lambda: SimulatedEngine(chat.tokenizer, lambda _: reply)),
    )
    lives = [asyncio.create_task(service.run()) for service in services]
    bus = Bus(address)
    await bus.connect()
    await bus.declare()
    results = bus.consume("trajectories", "benchmark")

    async def play(kind: str, turns: int, samples: int = 1) -> Group:
        name = f"{kind}-{turns}"
        await bus.append("tasks", Task(name, "train", Prompt(kind, turns), samples, Sampling(32), 8192, 0, 0), name)
        group, delivery = await asyncio.wait_for(anext(results), 300)
        await delivery.ack()
        assert not group.failed, group.failed[0].error
        return group

    await play("long", 5)
    print("turns  request bytes  ms for a turn  stored bytes a turn")
    for turns in (25, 50, 100, 200):
        group = await play("long", turns)
        info, group.episodes[0].info = group.episodes[0].info, {}
        last = 1000 * statistics.median(info["seconds"][-9:])
        print(f"{turns:5}  {info['sizes'][-1]:13}  {last:13.1f}  {len(encode(group)) / turns:19.0f}")
    started = time.perf_counter()
    group = await play("crowd", 4, EPISODES)
    print(f"{len(group.episodes)} episodes at once, 4 turns each: {time.perf_counter() - started:.1f} s")
    for service in services:
        service.stop()
    await asyncio.gather(*lives, bus.close())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Children(Path(scratch)) as children:
        address = start_server(find_server(None, print), Path(scratch, "bus"), "bench", children)
        config = Path(scratch, "run.toml")
        config.write_text(
            f"run.name = 'bench'\nmodel.name = '{MODEL}'\ndata.train = 'unused'\n"
            f"agent = {{path = '{Path(__file__).resolve()}', max_turns = 200}}\n"
        )
        bus = {"INSTAR_BUS_URL": address.url, **address.credentials.environment()}
        children.start("pool", [sys.executable, "-m", "instar_services", "serve", "agent-pool", str(config)], bus)
        asyncio.run(measure(address))


if __name__ == "__main__":
    main()

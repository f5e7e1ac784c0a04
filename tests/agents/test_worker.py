"""How a worker stops, and what it logs. The test takes the pool's place, and the worker is a real process."""

import asyncio
import multiprocessing
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from openai import OpenAI

from instar.agents import ChatAgent, ChatAgentRunner, Env, Result, StepEnvRunner
from instar.tokens.chat import ChatFormat
from instar_protocol.codec import encode
from instar_protocol.messages import Prompt, Sampling, Task, Tokens
from instar_services.agent_pool.link import Link, PlayEpisode, Ready, Reply, Request, StopEpisode
from instar_services.agent_pool.loading import Kit
from instar_services.agent_pool.worker import work_as_process
from instar_services.launch import logs
from tiny import tiny_tokenizer

PATIENCE = 60


class Noting(Env):
    """Notes how far it has come, as files in the folder that its label names."""

    async def reset(self, state):
        self.folder = Path(state["label"])
        self.owner = asyncio.current_task()

    async def step(self, state):
        self.note("busy")
        await asyncio.Event().wait()

    async def close(self):
        self.note("closing")
        await asyncio.sleep(0.5)
        assert asyncio.current_task() is self.owner  # as a context that `reset` has entered demands
        self.note("closed")

    def note(self, stage):
        (self.folder / stage).touch()


class Plain(Noting):
    """Its step holds the worker's only thread until `close` has run."""

    def step(self, state):
        self.note("busy")
        while not (self.folder / "closed").exists():
            time.sleep(0.02)

    def close(self):
        self.note("closed")


class Stubborn(Noting):
    async def step(self, state):
        try:
            await super().step(state)
        except asyncio.CancelledError:
            return Result(observation="more", terminated=False)


class Quick(Noting):
    async def step(self, state):
        return Result()


class Blocking(Noting):
    async def step(self, state):
        self.note("busy")
        time.sleep(10 * PATIENCE)


class Parent(Noting):
    async def step(self, state):
        program = subprocess.Popen(["sleep", str(PATIENCE)])
        context = multiprocessing.get_context("fork")
        has_started = context.Event()
        fork = context.Process(target=lambda: (has_started.set(), time.sleep(PATIENCE)))
        fork.start()
        has_started.wait(PATIENCE)
        program.terminate()
        fork.terminate()
        fork.join(PATIENCE)
        if program.wait(PATIENCE) == fork.exitcode == -signal.SIGTERM:
            await super().step(state)


class Chatting(ChatAgent):
    def run(self, ctx):
        client = OpenAI(base_url=ctx.base_url, api_key=ctx.api_key, max_retries=0)
        try:
            while True:
                client.chat.completions.create(model="m", messages=ctx.messages)
                Path(ctx.label, "busy").touch()
        finally:
            time.sleep(0.5)
            Path(ctx.label, "closed").touch()


class Printing(Noting):
    async def step(self, state):
        print("\x1b[2J", flush=True)
        await super().step(state)


def work_with_log(end, path):
    with path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    work_as_process(end, load)


def load():
    runners = {env.__name__: StepEnvRunner(env) for env in (Noting, *Noting.__subclasses__())}
    return Kit(ChatAgentRunner(Chatting), ChatFormat(tiny_tokenizer()), None, 10, False, [], 1, runners)


class Pool:
    """Answers the first request of each episode, and leaves later requests waiting."""

    def __init__(self, link, process, folder):
        self.link, self.process, self.folder = link, process, folder
        self.episodes = []

    async def play(self, kind, until="busy", prompt="hi"):
        """Starts an episode, and returns its number once it has come that far."""
        folder = self.folder / kind.__name__
        folder.mkdir()
        self.episodes.append(folder)
        task = Task("t", "train", Prompt(prompt, str(folder), source=kind.__name__), 1, Sampling(5, 1.0), 500, 0, 0)
        self.link.send(PlayEpisode(len(self.episodes), encode(task), 0))
        async with asyncio.timeout(PATIENCE):
            request = await self.receive(Request)
            self.link.send(Reply(request.request_number, encode(Tokens("r", 0, [50], [-1.0], [0], "length")), True))
            await self.reaches(kind, until)
        return len(self.episodes)

    async def receive(self, kind):
        while not isinstance(message := await self.link.receive(), kind):
            assert message is not None, "the worker has gone"
        return message

    async def reaches(self, kind, stage):
        async with asyncio.timeout(PATIENCE):
            while not (self.folder / kind.__name__ / stage).exists():
                await asyncio.sleep(0.01)

    async def stop(self):
        """Ends the link, and returns the names of the episodes that the worker then left open."""
        self.link.close()
        await asyncio.to_thread(self.process.join, PATIENCE)
        assert self.process.exitcode == 0
        return [folder.name for folder in self.episodes if not (folder / "closed").exists()]


@pytest.fixture
async def pool(tmp_path):
    our_end, worker_end = socket.socketpair()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([work_as_process.__module__, "instar_services.preload", "openai"])
    process = context.Process(target=work_with_log, args=(worker_end, tmp_path / "log"))
    with worker_end:
        process.start()
    pool = Pool(await Link.over(our_end), process, tmp_path)
    try:
        assert not (await asyncio.wait_for(pool.receive(Ready), PATIENCE)).error
        yield pool
    finally:
        process.kill()


async def test_each_environment_closes_when_the_link_ends(pool):
    for kind in (Noting, Plain, Stubborn):
        await pool.play(kind)
    assert await pool.stop() == []


async def test_a_close_that_has_begun_is_not_interrupted(pool):
    number = await pool.play(Noting)
    pool.link.send(StopEpisode(number))
    await pool.reaches(Noting, "closing")
    await pool.play(Quick, until="closing")
    assert await pool.stop() == []


async def test_a_plain_chat_agent_gets_to_clean_up(pool):
    await pool.play(Chatting)
    assert await pool.stop() == []


async def test_a_signal_to_all_processes_leaves_the_worker_to_its_pool_and_its_children_obey_one(pool):
    await pool.play(Parent)
    os.kill(pool.process.pid, signal.SIGINT)
    os.kill(pool.process.pid, signal.SIGTERM)
    await pool.play(Noting)
    assert await pool.stop() == []


async def test_a_blocked_worker_still_ends_and_says_what_it_left_open(pool, tmp_path):
    await pool.play(Blocking)
    assert await pool.stop() == ["Blocking"]
    (warning,) = logs.warnings((tmp_path / "log").read_text().splitlines())
    assert "1 of its episodes had not closed" in warning


async def test_a_workers_log_is_plain_text_and_has_warnings_that_the_launcher_shows(pool, tmp_path):
    await pool.play(Printing)
    await pool.play(Chatting, prompt="<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
    lines = (tmp_path / "log").read_text().splitlines()
    (warning,) = logs.warnings(lines)
    assert "through a chat template already" in warning and r"\x1b[2J" in lines

"""Real services on a real bus, but on a thread of the test's process, where they start in moments."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace

import instar
from instar.agents import ChatAgent, ChatAgentRunner, Env, Result, StepEnvRunner
from instar.engines.builtin.engine import BuiltinEngine
from instar.tokens.chat import ChatFormat
from instar_protocol.actor import Placement
from instar_services.agent_pool import service as agent_pool
from instar_services.agent_pool.service import AgentPool
from instar_services.agent_pool.worker import Kit, Worker
from instar_services.broadcaster import service as broadcaster
from instar_services.broadcaster.service import Broadcaster
from instar_services.config import AgentConfig
from instar_services.engine import service as engine_service
from instar_services.engine.service import EngineService
from instar_services.router import service as router
from instar_services.router.service import Router
from instar_services.trainer import loop as trainer
from tiny import tiny_model, tiny_tokenizer


class Letters(Env):
    """Rewards the share of ASCII letters, which a random model can learn in a few steps."""

    async def step(self, state):
        text = state["action_message"]["content"]
        return Result(sum(c.isascii() and c.isalpha() for c in text) / max(len(text), 1))


def wait_until(condition, timeout=60):
    """Calls `condition` until its result is true, and returns that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def metric(actor, name, /, **labels):
    """Returns the value of one of the actor's Prometheus metrics, or 0 if it has none yet."""
    return actor.registry.get_sample_value(f"instar_{name}", labels) or 0


def in_thread(load):
    """Returns a function that starts a pool's worker on a thread, where it shares the test's memory.

    The worker ends when its link closes.
    """

    def start(end):
        thread = threading.Thread(target=lambda: Worker(end, load, lambda: None).run(), daemon=True)
        thread.start()
        return SimpleNamespace(pid=None, is_alive=thread.is_alive, kill=lambda: None)

    return start


class Cluster:
    """A run's services. By service id, `actors` has each actor, and `lives` the future of its `run()`."""

    def __init__(self, address, folder):
        self.address = address
        self.folder = folder
        self.actors = {}
        self.lives = {}
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def add(self, service_id, kind, *args):
        """Starts `kind(placement, *args)`, and returns the actor once it is up."""
        actor = kind(Placement(self.address, service_id), *args)
        self.actors[service_id] = actor
        life = asyncio.run_coroutine_threadsafe(actor.run(), self.loop)
        self.lives[service_id] = life
        wait_until(lambda: actor.state == "up" or (life.done() and life.result()))  # raises if the start failed
        return actor

    def add_engine(self, service_id="engine-0", model=None, kind=BuiltinEngine, processor=None, **settings):
        """Starts an engine service, and returns its engine."""
        # Other weights than the trainer's, so that nothing matches unless the push works.
        engine = kind(tiny_model(seed=99) if model is None else model, processor or tiny_tokenizer(), **settings)
        self.add(service_id, EngineService, lambda: engine)
        return engine

    def start(self, env, engines=1, processor=None, **agent_settings):
        """Starts every service but the trainer, with an Env or ChatAgent class as the agent. Returns the engines."""
        self.add("router", Router)
        self.add("broadcaster", Broadcaster)
        settings = AgentConfig("unused", **agent_settings)
        runner = ChatAgentRunner(env) if issubclass(env, ChatAgent) else StepEnvRunner(env)
        self.kit = Kit(runner, ChatFormat(processor or tiny_tokenizer()), None, settings.max_turns, False, [], 64)
        self.add("pool", AgentPool, in_thread(lambda: self.kit), settings)
        return [self.add_engine(f"engine-{index}") for index in range(engines)]

    def train(self, config):
        """Runs the stock trainer, with the config's own services. Returns the lines of its metrics."""
        if not self.actors:
            for name, module in {"router": router, "broadcaster": broadcaster}.items():
                self.add(name, module.build, config)
            self.add("pool", AgentPool, in_thread(lambda: agent_pool.load_kit(config)), config.agent)
            self.add("engine-0", engine_service.build, config)
            if config.frozen.model:
                self.add("frozen-0", engine_service.build, config, "frozen")
        with self.connect() as run:
            trainer.train(run, config)
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def connect(self, **settings):
        """Joins the run as its trainer. `settings` are arguments of `instar.connect`."""
        address = self.address
        settings = {"dir": self.folder, "timeout": 60} | settings
        return instar.connect(address.url, name=address.run, token=address.credentials.token, **settings)

    def kill(self, service_id):
        """Ends a service as a crash would, with no drain and no last heartbeat."""
        actor = self.actors.pop(service_id)
        asyncio.run_coroutine_threadsafe(actor.bus.close(), self.loop).result(10)
        self.lives.pop(service_id).cancel()

    def close(self):
        """Asserts that no service has crashed, and ends them all."""
        for life in self.lives.values():
            assert not life.done() or life.result() is None
        for life in self.lives.values():
            life.cancel()

        async def settle():
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=5)

        asyncio.run_coroutine_threadsafe(settle(), self.loop).result(10)
        self.loop.call_soon_threadsafe(self.loop.stop)

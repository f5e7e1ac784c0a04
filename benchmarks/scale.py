"""The services at cluster scale: a real bus, router, pool and broadcaster, around simulated engines and trainer.

Occupancy is the share of an engine's decode slots that are producing tokens. This file is also the run's agent.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import psutil
from common import INSTAR, MODEL, scrape
from simulated import SimulatedEngine, long_tailed, simulated_steps

from instar.agents import Env, Result, StepEnvRunner
from instar.records.run_files import replace_file
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import GARBAGE_THRESHOLD, Placement
from instar_protocol.messages import Sampling
from instar_services.engine.service import EngineService
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children

SAMPLES = 8


class Essay(Env):
    async def step(self, state):
        return Result(reward=len(state["action_text"]) % 2)


AgentRunner = StepEnvRunner(Essay)


@dataclass(frozen=True)
class Cluster:
    """By default an engine makes 1,600 tokens a second, and a mean reply has about 800."""

    engines: int
    ahead: int = 3
    slots: int = 32
    token_seconds: float = 0.02
    median: int = 512
    longest: int = 4096
    groups_per_engine: int = 4
    train_seconds: float = 4.0
    push_seconds: float = 1.0
    swap_seconds: float = 0.1
    warm_up: float = 40.0
    window: float = 40.0


async def serve_engines(cluster: Cluster, url: str, status: Path) -> None:
    """All in one process. It keeps their totals in a file, since scraping each would take a while."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    address = BusAddress(url, "bench", Credentials.from_environment())
    reply = long_tailed(cluster.median, cluster.longest, words=[*range(1000, 1100)])
    tokenizer = SimpleNamespace(get_vocab=dict)
    timing = cluster.token_seconds, cluster.slots, cluster.push_seconds, cluster.swap_seconds
    engines = [SimulatedEngine(tokenizer, reply, *timing) for _ in range(cluster.engines)]
    services = [EngineService(Placement(address, f"engine-{n}"), lambda e=e: e) for n, e in enumerate(engines)]
    lives = asyncio.gather(*(service.run() for service in services))
    while not (await asyncio.wait([lives], timeout=0.05))[0]:
        replace_file(status, str(statistics.fmean(engine.stats.busy_seconds for engine in engines)))
    lives.result()


def measure(cluster: Cluster) -> dict[str, float]:
    """Over whole steps, from the first that ends after the warm-up."""
    from instar.run.tasks import Orders

    with tempfile.TemporaryDirectory() as scratch, Children(folder := Path(scratch)) as children:
        address = start_server(find_server(None, print), folder / "bus", "bench", children)
        (folder / "run.toml").write_text(
            f"run.name = 'bench'\nmodel.name = '{MODEL}'\ndata.train = 'unused'\n"
            f"agent = {{path = '{Path(__file__).resolve()}', concurrency = 65536}}\n"
        )
        bus = {"INSTAR_BUS_URL": address.url, **address.credentials.environment()}
        for role in ("agent-pool", "router", "broadcaster"):
            children.start(role, [*INSTAR, "serve", role, str(folder / "run.toml"), "--id", role], bus)
        order = json.dumps([asdict(cluster), address.url, str(folder / "busy")])
        children.start("engines", [sys.executable, __file__, "--serve", order], bus)
        while "is up" not in children.log("agent-pool").read_text():
            assert children.running["agent-pool"].poll() is None, children.log("agent-pool").read_text()
            time.sleep(0.2)
        router = children.log("router").read_text().partition("metrics at ")[2].split()[0]
        processes = {name: psutil.Process(process.pid) for name, process in children.running.items()}
        processes["worker"] = processes["agent-pool"].children(recursive=True)[-1]
        processes["trainer"] = psutil.Process()

        def totals() -> dict[str, float]:
            cores = {f"{name} cores": sum(process.cpu_times()[:2]) for name, process in processes.items()}
            busy, routed = float((folder / "busy").read_text()), scrape(router)
            assert not routed["requests_retried_total"]
            return {"time": time.monotonic(), "occupancy": busy, "tokens": routed["generated_tokens_total"], **cores}

        orders = Orders(SAMPLES, Sampling(cluster.longest), cluster.longest + 64)
        settings = cluster.engines, cluster.engines * cluster.groups_per_engine, orders, cluster.ahead
        steps = simulated_steps(Placement(address, "trainer"), folder, *settings, cluster.train_seconds)
        started, first, lags, stale = time.monotonic(), None, [], []
        with contextlib.closing(steps):
            for _, metrics in steps:
                if first:
                    lags.append(metrics["lag"])
                    stale.append(metrics["stale_tokens"] / metrics["sampled_tokens"])
                    if (last := totals())["time"] > first["time"] + cluster.window:
                        break
                elif time.monotonic() > started + cluster.warm_up:
                    first = totals()
        memory = {name: process.memory_info().rss / 2**20 for name, process in processes.items()}
    seconds = last.pop("time") - first["time"]
    rates = {name: (total - first[name]) / seconds for name, total in last.items()} | {"step": seconds / len(lags)}
    print(
        f"{cluster.engines} engines of {cluster.slots} slots, ahead={cluster.ahead}: {rates['tokens']:,.0f} tokens a "
        f"second, {rates['occupancy']:.1%} occupied, {len(lags)} steps of {rates['step']:.1f} s, "
        f"lag {statistics.fmean(lags):.1f}, {statistics.fmean(stale):.1%} of tokens older than 8 versions\n  "
        + ", ".join(f"{name} {rates[f'{name} cores']:.2f} cores {memory[name]:.0f} MiB" for name in processes),
        flush=True,
    )
    return rates


def overlap_and_scaling() -> None:
    """Four times as fast as life, and with half the lengths, so that a minute holds many steps.

    Engines have few slots, so that two cores can carry all services and 64 simulated engines.
    """
    quick = Cluster(8, token_seconds=0.005, median=256, longest=2048, train_seconds=1.0, push_seconds=0.25)
    quick = replace(quick, slots=8, groups_per_engine=2, swap_seconds=0.025, warm_up=15, window=30)
    rates = {count: measure(replace(quick, engines=count)) for count in (1, 8, 64)}
    synchronous, _ = measure(replace(quick, ahead=0, warm_up=0)), measure(replace(quick, ahead=1))
    print(f"Steps come {synchronous['step'] / rates[8]['step']:.1f} times as fast as with ahead=0")
    print(f"64 engines give {rates[64]['tokens'] / rates[1]['tokens'] / 64:.1%} of 64 times one engine's tokens")


def load() -> None:
    """At a GPU's pace: 50 tokens a second for each request."""
    measure(Cluster(64, ahead=7, slots=96, groups_per_engine=6, window=60))


if __name__ == "__main__":
    parts = {"scaling": overlap_and_scaling, "load": load}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        settings, url, status = arguments.serve
        asyncio.run(serve_engines(Cluster(**settings), url, Path(status)))
    else:
        for name in [arguments.only] if arguments.only else parts:
            parts[name]()

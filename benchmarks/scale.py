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
from simulated import MAX_LAG, SimulatedEngine, long_tailed, simulated_steps

from instar.agents import Env, Result, StepEnvRunner
from instar.records.run_files import replace_file
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import GARBAGE_THRESHOLD, Placement
from instar_services.config import EngineConfig
from instar_services.engine.service import EngineService
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children

SAMPLES = 8  # for each prompt
_BUSY_FILE = "busy"  # holds the engines' mean of busy seconds
_BUSY_FILE_SECONDS = 0.05  # between its updates


class Essay(Env):
    """One turn, with a reward that costs nothing to compute."""

    async def step(self, state):
        return Result(reward=len(state["action_text"]) % 2)


AgentRunner = StepEnvRunner(Essay)


@dataclass(frozen=True)
class Cluster:
    """What to simulate. By default an engine makes 1,600 tokens a second, and a mean reply has about 800."""

    engines: int
    ahead: int | str = 3
    slots: int = 32  # requests that an engine decodes at once
    token_seconds: float = 0.02
    median: int = 512  # tokens in a reply
    longest: int = 4096
    groups_per_engine: int = 4  # in a batch
    train_seconds: float = 4.0
    push_seconds: float = 1.0
    swap_seconds: float = 0.1
    warm_up: float = 40.0  # seconds before the measurement
    window: float = 40.0  # seconds that it lasts, at least
    journal: bool = True


async def serve_engines(cluster: Cluster, url: str, busy_file: Path) -> None:
    """Runs all engines in this process. It keeps their busy time in a file, since scraping each would take a while."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    address = BusAddress(url, "bench", Credentials.from_environment())
    reply = long_tailed(cluster.median, cluster.longest, words=list(range(1000, 1100)))
    tokenizer = SimpleNamespace(get_vocab=dict)  # an empty vocabulary
    engines = []
    services = []
    for number in range(cluster.engines):
        engine = SimulatedEngine(
            tokenizer, reply, cluster.token_seconds, cluster.slots, cluster.push_seconds, cluster.swap_seconds
        )
        engines.append(engine)
        placement = Placement(address, f"engine-{number}")
        settings = EngineConfig(max_batch=cluster.slots)
        services.append(EngineService(placement, lambda engine=engine: engine, settings=settings))

    running = asyncio.gather(*(service.run() for service in services))
    while True:
        await asyncio.wait([running], timeout=_BUSY_FILE_SECONDS)
        if running.done():
            break
        replace_file(busy_file, str(statistics.fmean(engine.stats.busy_seconds for engine in engines)))
    running.result()


def start_services(cluster: Cluster, folder: Path, children: Children) -> BusAddress:
    """Starts the bus and every service but the trainer, and waits until the agent pool is up."""
    address = start_server(find_server(None, print), folder / "bus", "bench", children)
    (folder / "run.toml").write_text(
        f"run.name = 'bench'\nmodel.name = '{MODEL}'\ndata.train = 'unused'\n"
        f"[agent]\npath = '{Path(__file__).resolve()}'\nconcurrency = 65536\njournal = {json.dumps(cluster.journal)}\n"
    )
    environment = {"INSTAR_BUS_URL": address.url, **address.credentials.environment()}
    for role in ("agent-pool", "router", "broadcaster"):
        children.start(role, [*INSTAR, "serve", role, str(folder / "run.toml"), "--id", role], environment)
    engine_arguments = json.dumps([asdict(cluster), address.url, str(folder / _BUSY_FILE)])
    children.start("engines", [sys.executable, __file__, "--serve", engine_arguments], environment)
    while "is up" not in children.log("agent-pool").read_text():
        assert children.running["agent-pool"].poll() is None, children.log("agent-pool").read_text()
        time.sleep(0.2)
    return address


class Meter:
    """Reads the running services' counters."""

    def __init__(self, folder: Path, children: Children) -> None:
        self._busy_file = folder / _BUSY_FILE
        _, _, after_words = children.log("router").read_text().partition("metrics at ")
        self._router_url = after_words.split()[0]
        self._processes = {name: psutil.Process(process.pid) for name, process in children.running.items()}
        self._processes["worker"] = self._processes["agent-pool"].children(recursive=True)[-1]
        self._processes["trainer"] = psutil.Process()

    def totals(self) -> dict[str, float]:
        """Returns the time and the counters. Each counter is named for the rate at which it grows."""
        totals = {}
        for name, process in self._processes.items():
            cpu = process.cpu_times()
            totals[f"{name} cores"] = cpu.user + cpu.system
        totals["occupancy"] = float(self._busy_file.read_text())
        router = scrape(self._router_url)
        assert not router["requests_retried_total"]
        totals["tokens"] = router["generated_tokens_total"]
        totals["time"] = time.monotonic()
        return totals

    def mebibytes(self) -> dict[str, float]:
        """Returns each process's resident memory."""
        return {name: process.memory_info().rss / 2**20 for name, process in self._processes.items()}


def measure(cluster: Cluster) -> dict[str, float]:
    """Prints and returns the rates over whole steps, from the first step that ends after the warm-up."""
    with tempfile.TemporaryDirectory() as scratch, Children(Path(scratch)) as children:
        folder = Path(scratch)
        address = start_services(cluster, folder, children)
        meter = Meter(folder, children)
        steps = simulated_steps(
            Placement(address, "trainer"),
            folder,
            engines=cluster.engines,
            groups=cluster.engines * cluster.groups_per_engine,
            samples=SAMPLES,
            max_tokens=cluster.longest,
            ahead=cluster.ahead,
            train_seconds=cluster.train_seconds,
        )
        warm_at = time.monotonic() + cluster.warm_up
        measured_steps = []
        with contextlib.closing(steps):
            for _ in steps:
                if time.monotonic() > warm_at:
                    break
            first = meter.totals()
            for metrics in steps:
                measured_steps.append(metrics)
                last = meter.totals()
                if last["time"] > first["time"] + cluster.window:
                    break
        memory = meter.mebibytes()

    seconds = last.pop("time") - first["time"]
    rates = {name: (total - first[name]) / seconds for name, total in last.items()}
    rates["step"] = seconds / len(measured_steps)
    report(cluster, rates, measured_steps, memory)
    return rates


def report(cluster: Cluster, rates: dict[str, float], steps: list[dict[str, float]], memory: dict[str, float]) -> None:
    """Prints a line about throughput and lag, and a line about what each process used."""
    lag = statistics.fmean(step["lag"] for step in steps)
    stale = statistics.fmean(step["stale_tokens"] / step["sampled_tokens"] for step in steps)
    ahead = statistics.fmean(step["ahead"] for step in steps)
    usage = ", ".join(f"{name} {rates[f'{name} cores']:.2f} cores {memory[name]:.0f} MiB" for name in memory)
    print(
        f"{cluster.engines} engines of {cluster.slots} slots, ahead={ahead:.2g}: {rates['tokens']:,.0f} tokens a "
        f"second, {rates['occupancy']:.1%} occupied, {len(steps)} steps of {rates['step']:.1f} s, "
        f"lag {lag:.1f}, {stale:.1%} of tokens older than {MAX_LAG} versions\n  {usage}",
        flush=True,
    )


# Time runs four times as fast as in life, and replies are half as long, so that a minute holds many steps.
# Engines have few slots, so that two cores can carry all services and 64 simulated engines.
QUICK = Cluster(
    engines=8,
    slots=8,
    token_seconds=0.005,
    median=256,
    longest=2048,
    groups_per_engine=2,
    train_seconds=1.0,
    push_seconds=0.25,
    swap_seconds=0.025,
    warm_up=15,
    window=30,
)
LOAD = Cluster(64, ahead=7, slots=96, groups_per_engine=6, window=60)


def overlap_and_scaling() -> None:
    """Measures what running ahead gains, and how throughput grows with the engines."""
    rates = {count: measure(replace(QUICK, engines=count)) for count in (1, 8, 64)}
    synchronous = measure(replace(QUICK, ahead=0, warm_up=0))
    measure(replace(QUICK, ahead=1))
    print(f"Steps come {synchronous['step'] / rates[8]['step']:.1f} times as fast as with ahead=0")
    print(f"64 engines give {rates[64]['tokens'] / rates[1]['tokens'] / 64:.1%} of 64 times one engine's tokens")


def auto_ahead() -> None:
    """Measures what ahead="auto" settles on: as it is, with twice the slots, and behind a slow trainer."""
    auto = replace(QUICK, ahead="auto", warm_up=120)
    for cluster in (auto, replace(auto, slots=16), replace(auto, train_seconds=8)):
        measure(cluster)


def load() -> None:
    """Measures the services' load at a GPU's pace, which is 50 tokens a second for each request."""
    measure(LOAD)


def journals() -> None:
    """Measures what journals cost, under the full load, and under twice that, which two cores cannot carry."""
    for cluster in (LOAD, replace(LOAD, slots=2 * LOAD.slots, groups_per_engine=2 * LOAD.groups_per_engine)):
        print("With journals, and then without:")
        with_journals, without = (measure(replace(cluster, journal=journal))["tokens"] for journal in (True, False))
        print(f"Journals cost {1 - with_journals / without:.1%} of the tokens")


def main() -> None:
    """Runs the benchmarks, or with the hidden --serve, their engines."""
    benchmarks = {"scaling": overlap_and_scaling, "auto": auto_ahead, "load": load, "journals": journals}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        settings, url, busy_file = arguments.serve
        asyncio.run(serve_engines(Cluster(**settings), url, Path(busy_file)))
    elif arguments.only:
        benchmarks[arguments.only]()
    else:
        for benchmark in benchmarks.values():
            benchmark()


if __name__ == "__main__":
    main()

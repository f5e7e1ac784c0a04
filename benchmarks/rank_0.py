"""How many sampled tokens a second pass through the trainer's rank 0, from the bus to the other ranks.

Rank 0 runs the real `run.batches`: tasks, groups, checks, metrics, the trajectory file and the hand-out over gloo.
It has no model, and makes no pushes. A process that answers each task with a ready-made group stands in for pools
and engines. All processes share this machine's cores, so the figure that counts is by rank 0's own CPU time.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from common import restart_tuned

from instar.tokens.token_tree import checksum
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import GARBAGE_THRESHOLD, Placement
from instar_protocol.bus import Bus
from instar_protocol.codec import encode
from instar_protocol.messages import NO_VERSION, Episode, Group, Prompt, Sampling, Segment, Turn
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children

SAMPLES = 8
TURNS = 4
OBSERVATION_TOKENS = 200
MEDIAN_REPLY = 512  # lengths are log-normal, as in scale.py
LONGEST_REPLY = 4096
DISTINCT_GROUPS = 64
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Load:
    """What to simulate."""

    prompt_tokens: int
    shares: bool
    ranks: int
    groups: int = 256  # in a batch
    steps: int = 6  # of which the first is not counted


def make_episode(rng: np.random.Generator, prompt: np.ndarray) -> Episode:
    """Returns an episode of random tokens, with checksums that are right."""
    reply_lengths = rng.lognormal(np.log(MEDIAN_REPLY), 1, TURNS).clip(1, LONGEST_REPLY).astype(int)
    ends = len(prompt) + np.cumsum(reply_lengths) + OBSERVATION_TOKENS * np.arange(TURNS)
    ids = np.concatenate([prompt, rng.integers(150_000, size=ends[-1] - len(prompt))]).astype(np.int32)
    mask = np.zeros(len(ids), bool)
    turns = []
    for length, end in zip(reply_lengths.tolist(), ends.tolist(), strict=True):
        mask[end - length : end] = True
        turns.append(Turn(0, end - length, end, "stop_token", checksum(ids[:end])))
    logprobs = np.where(mask, -rng.exponential(size=len(ids)), 0).astype(np.float32)
    versions = np.where(mask, 0, NO_VERSION).astype(np.int32)
    reward = float(rng.integers(2))
    return Episode("episode", reward, reward, "done", [Segment(ids, mask, logprobs, versions, mask.astype("f"))], turns)


def prompt_text(load: Load) -> str:
    return "word " * (load.prompt_tokens * CHARACTERS_PER_TOKEN // 5)


async def answer_tasks(load: Load, address: BusAddress) -> None:
    """Answers each task at once."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(150_000, size=(DISTINCT_GROUPS, load.prompt_tokens))
    episodes = [[make_episode(rng, prompt) for _ in range(SAMPLES)] for prompt in prompts]
    sizes = [len(encode(Group("task", "train", Prompt(prompt_text(load)), each))) for each in episodes]
    print(f"  {statistics.fmean(sizes) / 1e6:.2f} MB in a group", flush=True)
    bus = Bus(address)
    await bus.connect()
    await bus.declare()
    ready_made = itertools.cycle(episodes)
    async for task, delivery in bus.consume("tasks", "agent-pools"):
        await bus.append("trajectories", Group(task.task_id, "train", task.prompt, next(ready_made)), task.task_id)
        await delivery.ack()


def run_rank(load: Load, address: BusAddress, folder: Path) -> None:
    """Takes batches as a training loop does, and does nothing with them. Rank 0 prints its rates."""
    from instar.run.actor import TrainerActor
    from instar.run.alerts import Alerts
    from instar.run.batches import BatchStream
    from instar.run.commands import Coordinator
    from instar.run.lineage import Lineage
    from instar.run.settings import RolloutSettings
    from instar.run.shares import hand_out
    from instar.run.steps import Steps
    from instar.run.tasks import Tasks
    from instar.weights import ranks

    def nothing(*_) -> int:
        return 0

    gc.set_threshold(GARBAGE_THRESHOLD)
    ranks.join()
    coordinator = Coordinator()
    backbone = SimpleNamespace(data_rank=ranks.rank(), data_ranks=ranks.count())
    coordinator.local.policy = SimpleNamespace(backbone=backbone, gather=ranks.gather, check_length=nothing)
    actor = TrainerActor(Placement(address, "trainer"), folder, timeout=120, retention=2**30)
    coordinator.on_rank_zero(actor.open)
    publisher = SimpleNamespace(version=0, gap=0.0, replays_routing=False, lineage=Lineage())
    vars(publisher).update(catch_up=nothing, require_weights=nothing, checking_samples=contextlib.nullcontext)
    checkpoint_calls = ("stop_if_asked", "take_rolled_back_groups", "poll_ranks_for_sigterm", "save_if_due")
    checkpoints = SimpleNamespace(**dict.fromkeys(checkpoint_calls, nothing))
    alerts = Alerts(folder)
    tasks = Tasks(actor, publisher, alerts, seed=0, timeout=120)
    batches = BatchStream(actor, coordinator, Steps(folder), publisher, tasks, checkpoints, alerts)
    rollout = RolloutSettings(SAMPLES, Sampling(LONGEST_REPLY), max_length=2**16)
    prompts = (f"{number} {prompt_text(load)}" for number in itertools.count())
    # With none ahead, each step's time has the work for its own groups and for no others.
    stream = batches.generate(prompts, rollout, groups=load.groups, ahead=0, last_step=load.steps, max_lag=8)

    def hand_out_next() -> bool:
        if batch := next(stream, None):
            hand_out(coordinator, batch, load.shares)
        return batch is not None

    clocks = []
    while coordinator.on_rank_zero(hand_out_next):
        clocks.append((time.process_time(), time.monotonic()))
    if ranks.rank() == 0:
        actor.shut_down()
        steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        tokens = sum(step["sampled_tokens"] for step in steps[1:])
        by_cpu, by_clock = tokens / np.subtract(clocks[-1], clocks[0]) / 1e6
        print(f"  {by_cpu:.1f} million sampled tokens a second of rank 0's CPU, and {by_clock:.1f} by the clock")


def measure(load: Load) -> None:
    """Starts the bus, the stand-in for the pools and the ranks, and prints what they found."""
    with tempfile.TemporaryDirectory() as scratch, Children(Path(scratch)) as children:
        address = start_server(find_server(None, print), Path(scratch, "bus"), "bench", children)
        environment = address.credentials.environment() | {
            "WORLD_SIZE": str(load.ranks),
            "INSTAR_RENDEZVOUS": f"file://{scratch}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, __file__, "--serve", json.dumps([asdict(load), address.url, scratch])]
        children.start("pools", command, environment)
        for rank in range(load.ranks):
            children.start(f"rank-{rank}", command, environment | {"RANK": str(rank)})
        children.running["rank-0"].wait(1800)
        print(f"{load.ranks} ranks, {'shares' if load.shares else 'whole batches'}, prompts of {load.prompt_tokens:,}")
        log = children.log("pools").read_text() + children.log("rank-0").read_text()
        findings = [line for line in log.splitlines() if line.startswith("  ") and line[2].isdigit()]
        assert len(findings) == 2, log
        print(*findings, sep="\n", flush=True)


def main() -> None:
    """Runs the benchmark, or with the hidden --serve, one of its processes."""
    loads = [Load(2000, True, 8), Load(8000, True, 8), Load(2000, False, 8)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=json.loads, help='one load, as in {"prompt_tokens": 2000, "shares": ...}')
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    restart_tuned()
    if not arguments.serve:
        for load in [Load(**arguments.only)] if arguments.only else loads:
            measure(load)
        return
    settings, url, folder = arguments.serve
    address = BusAddress(url, "bench", Credentials.from_environment())
    if "RANK" in os.environ:
        run_rank(Load(**settings), address, Path(folder, "run"))
    else:
        asyncio.run(answer_tasks(Load(**settings), address))


if __name__ == "__main__":
    main()

"""A push of SmolLM2-135M against a bare broadcast, the engine's pause, and the bytes of deltas and of LoRA's pushes.

Times are those of a real run in float32. Its training steps are also pushed as bfloat16 to a second copy of the model.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from common import ADDITION, MODEL, live_services, restart_tuned, scrape

import instar
from instar.models.loading import load_model
from instar.weights.proof import checksum
from instar.weights.receiver import Receiver
from instar.weights.sender import Sender
from instar.weights.shards import plan_buckets
from instar.weights.table import WeightTable
from instar_protocol.messages import PushPlan
from instar_services.config import load_config
from instar_services.trainer.update import Learner

ROUNDS, STEPS = 9, 6
CPU = torch.device("cpu")


def bare_broadcast(rank: int, size: int, meeting: str) -> float:
    """One tensor between two processes."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = dist.ProcessGroupGloo(dist.FileStore(meeting, 2), rank, 2, options)
    data, seconds = torch.ones(size, dtype=torch.uint8), []
    for _ in range(1 + ROUNDS):
        group.barrier().wait()
        started = time.monotonic()
        group.broadcast([data]).wait()
        group.barrier().wait()
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds[1:])


def time_pushes(run: instar.Run, policy: instar.Policy) -> None:
    size, meeting = 4 * policy.model.num_parameters(), str(run.dir / "meeting")
    other = multiprocessing.get_context("spawn").Process(target=bare_broadcast, args=(1, size, meeting))
    other.start()
    bare = bare_broadcast(0, size, meeting)
    other.join(60)

    services, rows = live_services(run.dir), []
    assert services["engine-0"].engine.base is not None, "the engine had no room to stage a push"

    def totals() -> torch.Tensor:
        push, engine = (scrape(services[name].metrics_url) for name in ("broadcaster", "engine-0"))
        return torch.tensor([push["push_seconds_sum"], engine["pause_seconds_sum"], time.monotonic()], dtype=float)

    for _ in range(ROUNDS):
        before = totals()
        run.publish(policy)
        rows.append(totals() - before)
    push, pause, publish = torch.stack(rows).median(0).values.tolist()
    print(f"A bare broadcast of {size / 1e6:.0f} MB: {bare:.3f} s")
    print(f"Until the engine has all shards: {push - pause:.3f} s, {bare / (push - pause):.0%} of that speed")
    print(f"Until it serves them: {push:.3f} s, {bare / push:.0%}. It pauses for {pause:.3f} s, {pause / push:.0%}")
    print(f"A whole publish, with its checks: {publish:.3f} s")

    # Trainer and engine each sum every bucket, and the engine each tensor as it came and as it holds it.
    table = policy.backbone.weights
    buckets = [table.gather(pieces) for pieces in plan_buckets(table.specs())]
    tensors = 2 * [*buckets, *table.tensors.values()]
    proof = statistics.median(timeit.repeat(lambda: [checksum(each) for each in tensors], number=1, repeat=ROUNDS))
    print(f"The proof's checksums, run alone: {proof:.3f} s, {proof / push:.0%} of the time until it serves them")


def weigh_deltas(run: instar.Run, learner: Learner) -> None:
    ours, theirs = learner.policy.backbone.weights, WeightTable(load_model(MODEL, torch.bfloat16, CPU))
    sender, receiver = Sender("127.0.0.1", CPU), Receiver("127.0.0.1", CPU)

    def write(pieces) -> None:
        for piece, rows in pieces:
            theirs.write(piece.spec.name, rows, piece.first_row)

    def push(version: int) -> tuple[int, float]:
        offer = sender.offer(version, ours.specs(torch.bfloat16), timeout=60)
        plan = PushPlan(f"push-{version}", offer, "group", "gloo", 2, {}, delta=offer.base is not None)
        before, started = sender.sent_bytes, time.monotonic()
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(sender.send, plan, map(ours.gather, plan_buckets(offer.tensors)), True)
            assert receiver.stage(plan, 1, "auto")
            sending.result()
        seconds = time.monotonic() - started
        receiver.load(plan, 1, write)
        for name, tensor in ours.tensors.items():
            assert torch.equal(theirs.tensors[name].view(torch.int16), tensor.bfloat16().view(torch.int16)), name
        return sender.sent_bytes - before, seconds

    full, _ = push(0)
    prompts, sampling = instar.read_prompts(run.config.data.train), instar.SamplingParams(16)
    for batch in run.batches(prompts, groups=4, samples=8, ahead=0, steps=STEPS, sampling=sampling):
        learner.learn(batch)
        run.publish(learner.policy)
        size, seconds = push(batch.step)
        print(f"Step {batch.step}: {size / 1e6:.1f} MB, {full / size:.1f} times fewer, in {seconds:.2f} s")


def weigh_adapters(rank: int, backend: str) -> None:
    """Pushes random adapters in a real run, which proves and probes each push."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = f"run.dir={scratch}", "model.device=cpu", f"lora.rank={rank}", f"engine.backend={backend}"
        with instar.launch(ADDITION, *settings) as run:
            policy = instar.Policy.load(MODEL, device="cpu", lora=instar.Lora(rank))
            run.publish(policy)
            sender = run._publisher._sender
            sizes = []
            seconds = []
            for _ in range(ROUNDS):
                for parameter in policy.parameters():
                    parameter.data.normal_(std=0.003)
                before = sender.sent_bytes
                started = time.monotonic()
                run.publish(policy)
                seconds.append(time.monotonic() - started)
                sizes.append(sender.sent_bytes - before)
    merged = sum(tensor.nbytes for tensor in policy.backbone.weights.tensors.values())
    print(f"LoRA of rank {rank} to {backend}: {max(sizes) / 1e6:.1f} MB, {merged / max(sizes):.0f} times fewer")
    print(f"  A whole publish, with its checks: {statistics.median(seconds):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", type=int, metavar="RANK", help="measure only a push of such adapters")
    parser.add_argument("--backend", default="builtin", help="of the engine for --lora")
    arguments = parser.parse_args()
    restart_tuned()
    if arguments.lora:
        weigh_adapters(arguments.lora, arguments.backend)
        return
    settings = "model.device=cpu", "rollout.ahead=0", f"train.steps={STEPS}"
    with tempfile.TemporaryDirectory() as scratch, instar.launch(ADDITION, f"run.dir={scratch}", *settings) as run:
        learner = Learner(run, load_config(run.dir / "config.toml"))
        run.publish(learner.policy)
        time_pushes(run, learner.policy)
        weigh_deltas(run, learner)


if __name__ == "__main__":
    main()

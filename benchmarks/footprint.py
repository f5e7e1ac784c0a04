"""The time from launch to first step, the CPU that idle services use, and the trainer's memory as batches grow."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from common import ROOT, live_services, returning_freed_memory

import instar
from instar.algorithms import token_mean

sys.path.extend(str(ROOT / folder) for folder in ("tests/support", "tests/faults"))
from live import LiveRun, write_project
from tiny import batch_of, saved, segment, tiny_model, tiny_tokenizer

IDLE_SECONDS, BUDGET, VOCABULARY = 20, 4096, 32768
# Episodes, their length, the prefix that they share, and whether activations are recomputed.
BATCHES = [
    (16, 400, 0, False),
    (160, 400, 0, False),
    (16, 4000, 0, False),
    (16, 3000, 2900, False),
    (1, 8000, 0, False),  # longer than the budget
    (8, 8000, 7000, False),
]


def first_step(project: Path) -> float:
    project.mkdir()
    write_project(project, saved(tiny_model(), project / "model"), prompts=100)
    (project / "sitecustomize.py").unlink()  # the fault tests' tripwires
    run = LiveRun(project)
    try:
        return run.advance(1)
    finally:
        run.end()


def idle_shares(project: Path) -> dict[str, float]:
    with instar.launch(project / "run.toml", f"run.dir={project / 'idle'}") as run:
        run.publish(instar.Policy.load(str(project / "model"), device="cpu"))
        next(run.batches(["is 1"], groups=1, samples=2, ahead=0, sampling=instar.SamplingParams(4)))
        names = {beat.pid: name for name, beat in live_services(run.dir).items()}
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(IDLE_SECONDS)
        shares: dict[str, float] = {}
        for process, used in zip(processes, before, strict=True):
            name = names.get(process.pid) or ("bus" if "nats" in process.name() else "launcher and worker")
            shares[name] = shares.get(name, 0) + (sum(process.cpu_times()[:2]) - used) / IDLE_SECONDS
    return shares


def update_memory(episodes: int, length: int, shared: int, recompute: bool) -> float:
    """MiB at the peak of an update, above the weights, gradients and optimizer state."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
    model = tiny_model(vocab_size=VOCABULARY, max_position_embeddings=length, **sizes)
    policy = instar.Policy.wrap(model, tiny_tokenizer(), activation_checkpointing=recompute)
    optimizer, rng = torch.optim.AdamW(policy.parameters(), fused=True), np.random.default_rng(0)

    def backward(episodes: int, length: int) -> None:
        trained = np.arange(length) >= length * 3 // 4
        ids = rng.integers(VOCABULARY, size=(episodes, length))
        ids[:, :shared] = ids[0, :shared]
        batch = batch_of(*(segment(row, trained) for row in ids))
        for part in policy.pack(batch, max_tokens=BUDGET):
            token_mean(policy.logprobs(part), part).backward()

    backward(2, 8)
    policy.step(optimizer)
    backward(2, 8)
    resting = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    backward(episodes, length)
    policy.step(optimizer)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10 - resting / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        seconds = [first_step(Path(scratch, str(number))) for number in range(3)]
        print(f"Launch to first step: {statistics.median(seconds):.1f} s, of", *(f"{each:.1f}" for each in seconds))
        shares = idle_shares(Path(scratch, "0"))
        print("Idle, as shares of a core:", ", ".join(f"{name} {share:.1%}" for name, share in sorted(shares.items())))
    exact = returning_freed_memory(2**16)  # so that freed memory does not count
    for batch in BATCHES:
        peak = subprocess.check_output([sys.executable, __file__, json.dumps(batch)], env=exact, text=True)
        print(
            "{} episodes of {} tokens, {} shared, recomputed={}:".format(*batch), f"{float(peak):.0f} MiB", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(update_memory(*json.loads(sys.argv[1])))
    else:
        main()

"""An update on eight episodes that share 12,000 of their 13,000 tokens: as one prefix tree, and one by one.

The model has the width of SmolLM2-135M and random weights. Time grows in proportion to the layers, so it has few.
Each way runs in a process of its own, for its peak memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from common import MODEL, ROOT, profiling_operators, returning_freed_memory
from transformers import AutoConfig, AutoModelForCausalLM

import instar

sys.path.append(str(ROOT / "tests/support"))
from tiny import batch_of, segment, tiny_tokenizer

EPISODES = 8
SHARED = 12_000
LENGTH = 13_000
TRAINED = 100  # at the end of each. More would let the output head outweigh the few layers.
# Each way's episodes for a call of `pack`, and its budget of inputs.
WAYS = {
    "One tree": (EPISODES, 4096),
    "One by one, within the same budget": (1, 4096),
    "One by one, keeping all activations": (1, LENGTH),
}


def update(way: str, layers: int, gradient_file: str) -> dict[str, float]:
    """Returns the seconds, inputs and peak MiB of one way, and saves its gradient."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers, max_position_embeddings=LENGTH)
    policy = instar.Policy.wrap(AutoModelForCausalLM.from_config(config, dtype=torch.float32), tiny_tokenizer())
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(EPISODES, LENGTH))
    ids[:, :SHARED] = ids[0, :SHARED]
    batch = batch_of(*(segment(row, np.arange(LENGTH) >= LENGTH - TRAINED) for row in ids))
    advantages = batch.rewards.float() - batch.rewards.mean()
    for parameter in policy.parameters():
        parameter.grad = torch.zeros_like(parameter)

    together, budget = WAYS[way]
    resting = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    started = time.monotonic()
    with profiling_operators():
        for call in range(EPISODES // together):
            for micro_batch in policy.pack(batch, torch.arange(EPISODES) // together == call, max_tokens=budget):
                (advantages[micro_batch.episode_ids] * policy.logprobs(micro_batch)).sum().backward()
    seconds = time.monotonic() - started
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 2**10
    torch.save(torch.cat([parameter.grad.flatten() for parameter in policy.parameters()]), gradient_file)
    return {"seconds": seconds, "inputs": batch.tally.forwarded_tokens, "mebibytes": (peak - resting) / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--way", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.way:
        way, gradient_file = arguments.way
        print(json.dumps(update(way, arguments.layers, gradient_file)))
        return

    exact = returning_freed_memory(2**23)  # so that freed activations do not count
    with tempfile.TemporaryDirectory() as scratch:
        gradient_file = str(Path(scratch, "gradient"))
        tree = None
        for way in WAYS:
            command = [sys.executable, __file__, "--layers", str(arguments.layers), "--way", way, gradient_file]
            result = json.loads(subprocess.check_output(command, env=exact, timeout=3600))
            result["gradient"] = torch.load(gradient_file)
            tree = tree or result
            error = (result["gradient"] - tree["gradient"]).norm() / tree["gradient"].norm()
            print(
                f"{way}: {result['inputs']:,} inputs, {result['seconds']:.1f} s, {result['mebibytes']:,.0f} MiB. The "
                f"tree takes {tree['seconds'] / result['seconds']:.3f} of that time. Gradients differ by {error:.1g}",
                flush=True,
            )


if __name__ == "__main__":
    main()

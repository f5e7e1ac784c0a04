"""The peak of a real update's tensors. As a program, it measures that on however many ranks run it."""

import os
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from instar.weights import ranks
from instar_services.trainer.setup import load_policy, make_optimizer
from tiny import batch_of, segment


class PeakBytes(TorchDispatchMode):
    """A CPU's allocator keeps no count, so this adds up the storages that are alive after each operation."""

    def __init__(self, tensors):
        super().__init__()
        self.peak = 0
        self._storages = weakref.WeakSet()
        self._add(tensors)

    def _add(self, values):
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor) and not value.is_meta:
                self._storages.add((value._local_tensor if isinstance(value, DTensor) else value).untyped_storage())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._add((args, result))
        real = (storage for storage in self._storages if storage.device.type != "meta")
        self.peak = max(self.peak, sum(storage.nbytes() for storage in real))
        return result


def peak_of_an_update(config):
    """In the second step, when the optimizer has its state, over two full micro-batches for each rank."""
    on_gpu = config.model.device == "cuda"
    before = torch.cuda.memory_allocated() if on_gpu else 0
    policy, tokens = load_policy(config), config.train.micro_batch_tokens
    optimizer = make_optimizer(policy, config, lr=1e-5)
    rows = np.random.default_rng(0).integers(3, 300, size=(8 * ranks.count(), tokens // 4 + 1))
    rows[:, 0] = 3 + np.arange(len(rows))

    def step(rows):
        for part in policy.pack(batch_of(*(segment(row, np.arange(len(row)) > 0) for row in rows)), max_tokens=tokens):
            policy.logprobs(part).mean().backward()
        policy.step(optimizer)

    step(rows[:, :9])
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        step(rows)
        return torch.cuda.max_memory_allocated() - before
    with PeakBytes([list(policy.model.parameters()), list(optimizer.state.values())]) as counter:
        step(rows)
    return counter.peak


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {name: peak_of_an_update(c) for name, c in pickle.loads((folder / "cases").read_bytes()).items()}
    if ranks.rank() == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    ranks.gather(None)
    os._exit(0)

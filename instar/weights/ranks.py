"""The trainer's processes. A single process needs no process group, and each function here is then trivial."""

import functools
import os
import pickle
import warnings
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from instar_protocol.errors import InstarError

T = TypeVar("T")

# The other ranks wait here while rank 0 waits for rollouts, which has timeouts of its own.
# A rank's death ends the wait at once.
_CONTROL_TIMEOUT = timedelta(days=1)


def join() -> None:
    """Forms the default process group from torchrun's variables, unless the program has made its own."""
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return
    gpus = torch.cuda.device_count()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if gpus:
        if local_rank >= gpus:
            raise InstarError(f"each trainer rank needs a GPU of its own, and this machine shows {gpus}")
        torch.cuda.set_device(local_rank)
    dist.init_process_group(
        backend="nccl" if gpus else "gloo",  # by its plain name: torch and AutoModel choose code paths by it
        init_method=os.environ.get("INSTAR_RENDEZVOUS", "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def joined() -> bool:
    """Returns whether there is a process group, even one of a single rank. Models are then sharded over it."""
    return dist.is_initialized()


def rank() -> int:
    """Returns this process's rank among the trainer's."""
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    """Returns the number of the trainer's ranks (the world size)."""
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast(value: Any = None) -> Any:
    """Returns rank 0's value on every rank. Every rank must call."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box, group=_control_group())
    return box[0]


def gather(value: T) -> list[T]:
    """Returns every rank's value, in the order of the ranks. No rank returns before all have called."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_control_group())
    return values


def scatter(values: list[T]) -> T:
    """Returns this rank's item of rank 0's list. Every rank must call.

    torch's own `scatter_object_list` would pad every item to the largest, and hold several copies of all of them.
    """
    group = _control_group()
    if rank() == 0:
        for receiver in range(1, count()):
            data = pickle.dumps(values[receiver], pickle.HIGHEST_PROTOCOL)
            with warnings.catch_warnings(action="ignore"):  # that bytes are not writable
                sent = torch.frombuffer(data, dtype=torch.uint8)
            dist.send(torch.tensor([len(data)], device="cpu"), receiver, group)
            dist.send(sent, receiver, group)
        return values[0]
    size = torch.empty(1, dtype=torch.long, device="cpu")
    dist.recv(size, 0, group)
    received = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    dist.recv(received, 0, group)
    return pickle.loads(received.numpy().data)


@functools.cache
def _control_group() -> Any:
    """Returns the group for Python objects, which keeps them and long waits off the GPUs."""
    return dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)

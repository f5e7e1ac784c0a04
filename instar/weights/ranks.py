"""The trainer's processes. With one, which needs no process group, each function here is trivial."""

import functools
import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from instar_protocol.errors import InstarError

T = TypeVar("T")

# Followers wait here while rank 0 waits for rollouts, which has timeouts of its own. A death ends it at once.
_CONTROL_TIMEOUT = timedelta(days=1)


def join() -> None:
    """Forms the default process group from torchrun's variables, unless the program has made its own."""
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return
    gpus, place = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if gpus and place >= gpus:
        raise InstarError(f"each trainer rank needs a GPU of its own, and this machine shows {gpus}")
    if gpus:
        torch.cuda.set_device(place)
    backend = "nccl" if gpus else "gloo"  # by its plain name: torch and AutoModel choose code paths by it
    meeting = os.environ.get("INSTAR_RENDEZVOUS", "env://")
    dist.init_process_group(backend, meeting, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))


def joined() -> bool:
    """Whether there is a process group, even one of a single rank. Models are then sharded over it."""
    return dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast(value: Any = None) -> Any:
    """Rank 0's value."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box, group=_control_group())
    return box[0]


def gather(value: T) -> list[T]:
    """Every rank's value. No rank returns before all have called."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_control_group())
    return values


@functools.cache
def _control_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)

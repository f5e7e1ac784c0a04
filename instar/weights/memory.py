"""How much memory is free, and whether an error means that there was none."""

import contextlib
import re
from pathlib import Path

import psutil
import torch

from instar_protocol.errors import InstarError, describe


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
    """In host memory, the limit of this process's control group counts too."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError):  # a pod or a Slurm job is killed at its own limit, whatever the machine has
        group = root / "sys/fs/cgroup" / (root / "proc/self/cgroup").read_text().split("::")[-1].strip("/\n")
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # none is set, or it reads "max"
                limit = int((folder / "memory.max").read_text())
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free = min(free, limit - int(used["anon"]) - int(used["shmem"]))  # cached files give way
    return free


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has a type for that. Its CPU allocator, the driver and NCCL have words."""
    has_the_words = re.search("out of memory|can't allocate memory", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(has_the_words)


def describe_push_failure(error: BaseException) -> str:
    """An engine's error in a push, with the settings that help if it was for lack of memory."""
    if isinstance(error, InstarError) or not is_out_of_memory(error):
        return describe(error)
    return (
        "it ran out of memory in the push. Lower engine.vllm.gpu_memory_utilization or engine.cache_tokens, "
        f'or set engine.staging = "none". {describe(error).splitlines()[0]}'
    )

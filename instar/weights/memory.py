"""How much room there is for a second copy of the weights."""

import contextlib
from pathlib import Path

import psutil
import torch


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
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

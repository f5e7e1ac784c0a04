"""How much memory is free, and whether an error means that there was none."""

import contextlib
import re
from pathlib import Path

import psutil
import torch

from instar_protocol.errors import InstarError, describe


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
    """Returns the free memory of a GPU or of the host, whose /proc and /sys are looked up below `root`.

    A pod or a Slurm job is killed at its own limit, whatever the machine has. So on the host, the limits of this
    process's control group and of its parents count too.
    """
    if device.type == "cuda":
        free_on_gpu, _ = torch.cuda.mem_get_info(device)
        return free_on_gpu
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        membership = (root / "proc/self/cgroup").read_text()  # such as "0::/job/step"
        group = root / "sys/fs/cgroup" / membership.split("::")[-1].strip("/\n")
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit is set, or it reads "max"
                free = min(free, _free_in_control_group(folder))
    return free


def _free_in_control_group(folder: Path) -> int:
    limit = int((folder / "memory.max").read_text())
    used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return limit - int(used["anon"]) - int(used["shmem"])  # cached files give way


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that the host or a GPU had no memory left."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # Only torch's CUDA allocator has a type for that. Its CPU allocator, the driver and NCCL say so in words.
    return bool(re.search("out of memory|can't allocate memory", str(error), re.IGNORECASE))


def describe_push_failure(error: BaseException) -> str:
    """Describes an engine's error in a push, with the settings that help if it was for lack of memory."""
    if isinstance(error, InstarError) or not is_out_of_memory(error):
        return describe(error)
    return (
        "it ran out of memory in the push. Lower engine.vllm.gpu_memory_utilization or engine.cache_tokens, "
        f'or set engine.staging = "none". {describe(error).splitlines()[0]}'
    )

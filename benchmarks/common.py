"""What the benchmarks share: the model, the process settings, and a look at a live service."""

import asyncio
import contextlib
import os
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np

from instar_protocol.access import Credentials
from instar_protocol.messages import Generate, Sampling, Tokens
from instar_services.launch import status
from instar_services.launch.machine import ALLOCATOR

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDITION = ROOT / "examples" / "addition" / "addition.toml"
INSTAR = [sys.executable, "-m", "instar_services"]
VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
}


def restart_tuned() -> None:
    """With the launcher's allocator settings, so that a peer has them too. glibc reads them only at a start."""
    wanted = ALLOCATOR | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    if not wanted.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, wanted | os.environ)


def returning_freed_memory(least_bytes: int) -> dict[str, str]:
    """The environment for a process that gives freed blocks of this size back at once."""
    untuned = {name: value for name, value in os.environ.items() if name not in ALLOCATOR}
    return untuned | {"MALLOC_MMAP_THRESHOLD_": str(least_bytes)}


@contextlib.contextmanager
def profiling_operators():
    """If PROFILE_FILE is set, as by profiles.py, writes there which of torch's operators took the block's time."""
    if not (path := os.environ.get("PROFILE_FILE")):
        yield
        return
    import torch

    with torch.profiler.profile() as profile:
        yield
    seconds = Counter({event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()})
    total = seconds.total()
    lines = [f"{own / total:6.1%}  {name}\n" for name, own in seconds.most_common() if own >= total / 100]
    Path(path).write_text(f"An update with {total:.0f} s in torch's operators\n{''.join(lines)}")


def scrape(url: str) -> dict[str, float]:
    """By name, summed over labels."""
    totals: dict[str, float] = {}
    for line in urllib.request.urlopen(url, timeout=30).read().decode().splitlines():
        if not line.startswith("#"):
            name = line.split()[0].partition("{")[0].removeprefix("instar_")
            totals[name] = totals.get(name, 0) + float(line.split()[-1])
    return totals


def live_services(folder: Path) -> dict:
    """The heartbeats of a live run, by id."""
    return {beat.id: beat for beat in asyncio.run(status.listen(status.find_bus(folder, Credentials())[0], 1.5))}


def sample_all(engine, prompts: list[list[int]], samplings: list[Sampling]) -> list[list[int]]:
    async def sample(seed: int) -> list[int]:
        reply = Tokens("", 0)
        async for chunk in engine.generate(Generate("", np.array(prompts[seed], np.int32), samplings[seed], seed)):
            reply.extend(chunk)
        return reply.token_ids

    async def sample_together() -> list[list[int]]:
        return await asyncio.gather(*map(sample, range(len(prompts))))

    return asyncio.run(sample_together())


def distinct_prefixes(groups, prompts_only: bool = False) -> int:
    """The inputs that an engine cannot avoid. A segment's last token is never one."""
    nodes: dict[tuple[int, int], int] = {}
    for segment in (segment for group in groups for episode in group.episodes for segment in episode.segments):
        node = -1
        for token in segment.token_ids[: segment.loss_mask.argmax() - 1 if prompts_only else -1].tolist():
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)

"""Which services a config needs on this machine, and the cores and GPUs that each gets."""

import itertools
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

from instar_protocol.errors import InstarError
from instar_protocol.messages import Role
from instar_services.config import Config

# glibc would hand each large tensor back to the kernel, and pay for its pages again at the next step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Service:
    role: Role
    id: str
    environment: dict[str, str]


def plan_services(config: Config, cores: int, gpus: list[str]) -> list[Service]:
    """Refuses a layout that does not fit the GPUs."""
    replicas, ranks, engine_ranks = config.engine.replicas, config.train.ranks, config.engine.ranks
    engine_cores = cores if config.rollout.ahead == 0 else cores // 2  # at 0 the two sides take turns
    engine_threads = max(1, engine_cores // (replicas * engine_ranks))
    trainer_cores = cores if config.rollout.ahead == 0 else cores - replicas * engine_ranks * engine_threads
    spare = gpus[ranks:] or gpus
    if gpus and (ranks > len(gpus) or engine_ranks > len(spare)):
        raise InstarError(
            f"{len(gpus)} GPUs do not fit train.ranks={ranks} and engines of {engine_ranks} ranks"
        )

    def compute(threads: int, devices: list[str]) -> dict[str, str]:
        defaults = {
            "OMP_NUM_THREADS": str(max(1, threads)),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            **KEEP_FREED_MEMORY,
        }
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}

    services = [
        Service("agent-pool", "agent-pool-0", {}),
        Service("router", "router-0", {}),
        Service("broadcaster", "broadcaster", {}),
    ]
    places = itertools.cycle(spare)
    for index in range(replicas):
        devices = list(itertools.islice(places, engine_ranks))
        services.append(Service("engine", f"engine-{index}", compute(engine_threads, devices)))
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
        environment = compute(trainer_cores // ranks, gpus[:ranks]) | {
            key: str(n) for key, n in place.items()
        }
        services.append(Service("trainer", f"trainer-{rank}" if rank else "trainer", environment))
    return services


def vllm_memory_share(config: Config, gpus: list[str]) -> float | None:
    """vLLM takes nearly all of a GPU unless it is told that it has company."""
    spare = len(gpus) - config.train.ranks
    neighbours = math.ceil(config.engine.replicas * config.engine.ranks / (spare or len(gpus))) if gpus else 0
    if not gpus or (spare and neighbours == 1):
        return None
    return round((0.85 if spare else 0.3) / neighbours, 3)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """Asks the driver's tool, since torch takes seconds to import."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu and gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return listing.stdout.split() if listing.returncode == 0 else []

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
    job: str = "train"


def plan_services(config: Config, cores: int, gpus: list[str], job: str = "train") -> list[Service]:
    """The pool comes first and the trainer last. Refuses a layout that does not fit the GPUs."""
    ranks, engines = config.train.ranks, _engines(config, job)
    engine_ranks = sum(size for _, size in engines.values())
    by_turns = config.rollout.ahead == 0 or job == "eval"
    engine_threads = max(1, (cores if by_turns else cores // 2) // max(engine_ranks, 1))
    trainer_cores = cores if by_turns else cores - engine_ranks * engine_threads
    trainer_gpus = [] if job == "eval" else gpus[:ranks]
    spare = gpus[len(trainer_gpus) :] or gpus
    widest = max((size for _, size in engines.values()), default=0)
    if gpus and (ranks > len(gpus) or widest > len(spare)):
        raise InstarError(f"{len(gpus)} GPUs do not fit train.ranks={ranks} and engines of {widest} ranks")

    def compute(threads: int, devices: list[str]) -> dict[str, str]:
        defaults = {"OMP_NUM_THREADS": str(max(1, threads)), "GLOO_SOCKET_IFNAME": _LOOPBACK, **KEEP_FREED_MEMORY}
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}

    helpers: dict[Role, int] = {"agent-pool": config.agent.replicas, "router": config.router.replicas}
    services = [Service(role, f"{role}-{index}", {}) for role, count in helpers.items() for index in range(count)]
    services = [*services, Service("broadcaster", "broadcaster", {})] if job != "train" or config.needs_engines else []
    places = itertools.cycle(spare)
    for name, (engine_job, size) in engines.items():
        services.append(Service("engine", name, compute(engine_threads, [*itertools.islice(places, size)]), engine_job))
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
        environment = compute(trainer_cores // ranks, trainer_gpus) | {key: str(n) for key, n in place.items()}
        services.append(Service("trainer", f"trainer-{rank}" if rank else "trainer", environment, job))
    return services


def _engines(config: Config, job: str) -> dict[str, tuple[str, int]]:
    """By id, each engine's job and ranks."""
    engine, frozen = config.engine, config.frozen
    if job == "train" and not config.needs_engines:
        return {}
    # The frozen come first, so that they keep their GPUs when the others scale.
    count = frozen.replicas if frozen.model and job != "check" else 0
    engines = {f"frozen-{index}": ("frozen", frozen.tensor_parallel) for index in range(count)}
    return engines | {f"engine-{index}": (job, engine.ranks) for index in range(engine.replicas)}


def vllm_memory_share(config: Config, gpus: list[str], job: str = "train") -> float | None:
    """vLLM takes nearly all of a GPU unless it is told that it has company."""
    spare = len(gpus) - (0 if job == "eval" else config.train.ranks)
    engine_ranks = sum(size for _, size in _engines(config, job).values())
    neighbours = math.ceil(max(engine_ranks, 1) / (spare or len(gpus))) if gpus else 0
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

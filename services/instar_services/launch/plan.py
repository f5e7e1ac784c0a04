"""Which services a config needs on this machine, and the cores and GPUs that each gets."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from instar_protocol.messages import Role
from instar_services.config import Config

# glibc would hand each large tensor back to the kernel, and pay for its pages again at the next step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Service:
    role: Role
    id: str
    environment: dict[str, str]


def plan_services(config: Config, cores: int, gpus: list[str]) -> list[Service]:
    replicas = config.engine.replicas
    if config.rollout.ahead == 0:  # trainer and engines take turns, so each side can have every core
        engine_threads, trainer_threads = max(1, cores // replicas), cores
    else:
        engine_threads = max(1, cores // 2 // replicas)
        trainer_threads = max(1, cores - replicas * engine_threads)

    def compute(threads: int, gpu_index: int) -> dict[str, str]:
        defaults = {"OMP_NUM_THREADS": str(threads), **KEEP_FREED_MEMORY}
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        return environment | ({"CUDA_VISIBLE_DEVICES": gpus[gpu_index]} if gpus else {})

    spare_gpus = range(1, len(gpus)) or [0]
    return [
        Service("agent-pool", "agent-pool-0", {}),
        Service("router", "router-0", {}),
        Service("broadcaster", "broadcaster", {}),
        *(
            Service("engine", f"engine-{i}", compute(engine_threads, spare_gpus[i % len(spare_gpus)]))
            for i in range(replicas)
        ),
        Service("trainer", "trainer", compute(trainer_threads, 0)),
    ]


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

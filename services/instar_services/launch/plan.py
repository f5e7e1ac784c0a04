"""Which services a config needs, and the node, GPUs and cores of each. Every target renders this one plan."""

import bisect
import itertools
import math
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec
import psutil

from instar_protocol.errors import InstarError
from instar_protocol.messages import Role
from instar_services.config import Config


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int
    gpu_bytes: int = 0  # of each; 0 where that is unknown, like host_bytes
    host_bytes: int = 0


@dataclass(frozen=True)
class Service:
    role: Role
    id: str
    job: str = "train"
    node: int = 0
    gpus: tuple[int, ...] = ()  # places among those that its node shows
    threads: int = 0  # for each of its ranks; 0 where it runs no model
    contends: bool = False  # whether a trainer and engines use its cores at the same time
    rank: int = 0  # of a trainer, like `ranks`
    ranks: int = 1


def plan_services(
    config: Config, nodes: list[Node], job: str = "train", running: Iterable[Service] = ()
) -> list[Service]:
    """The pools come first and the trainer last. Refuses a layout that does not fit the GPUs.

    Engines that are `running` keep their GPUs.
    """
    ranks, sizes = config.train.ranks, _engine_sizes(config, job)
    trainers = [Service("trainer", f"trainer-{r}" if r else "trainer", job, rank=r, ranks=ranks) for r in range(ranks)]
    engines = [Service("engine", name, "frozen" if name.startswith("frozen") else job) for name in sizes]
    if any(node.gpus for node in nodes):
        staying = {service.id: service for service in running if service.id in sizes}
        engines = [staying.get(service.id, service) for service in engines]
        trainers, engines = _seat_on_gpus(config, nodes, trainers, engines, sizes)
    else:
        half = math.ceil(len(nodes) / 2)
        trainers = [replace(service, node=service.rank * half // ranks) for service in trainers]
        places = itertools.cycle(range(trainers[-1].node + 1, len(nodes)) or [0])
        engines = [replace(service, node=next(places)) for service in engines]

    helpers = [
        *(Service("agent-pool", f"agent-pool-{n}", node=n % len(nodes)) for n in range(config.agent.replicas)),
        *(Service("router", f"router-{n}") for n in range(config.router.replicas)),
        Service("broadcaster", "broadcaster"),
    ]
    computing = _share_cores(nodes, trainers, engines, sizes, by_turns=config.rollout.ahead == 0)
    return [*(helpers if job != "train" or config.needs_engines else []), *computing]


def most_engines(config: Config, nodes: list[Node]) -> int:
    """The engine.replicas that leaves no GPUs idle on which another would fit."""

    def too_many(replicas: int) -> bool:
        engine = msgspec.structs.replace(config.engine, replicas=replicas)
        try:
            services = plan_services(msgspec.structs.replace(config, engine=engine), nodes)
        except InstarError:
            return True
        seats = [(service.node, gpu) for service in services for gpu in service.gpus]
        return len(set(seats)) < len(seats)

    total = sum(node.gpus for node in nodes) if config.needs_engines else 0
    return max(config.engine.replicas, bisect.bisect_left(range(1, total + 1), True, key=too_many))


def lent_engines(config: Config, node: Node, index: int) -> list[Service]:
    """As many as fit a node that has joined a live run."""
    size = config.engine.ranks
    count = node.gpus // size if node.gpus else 1
    threads = max(1, node.cores // max(count * size, 1))
    seats = [tuple(range(node.gpus)[n * size : (n + 1) * size]) for n in range(count)]
    return [Service("engine", f"engine-node{index}-{n}", "train", index, seats[n], threads) for n in range(count)]


def vllm_memory_share(services: list[Service]) -> float | None:
    """vLLM takes nearly all of a GPU unless it is told that it has company. This is for models of unknown size."""
    engines = Counter((s.node, gpu) for s in services if s.role == "engine" for gpu in s.gpus)
    beside_trainer = any((s.node, gpu) in engines for s in services if s.role == "trainer" for gpu in s.gpus)
    neighbours = max(engines.values(), default=1)
    return round((0.3 if beside_trainer else 0.85) / neighbours, 3) if beside_trainer or neighbours > 1 else None


def _engine_sizes(config: Config, job: str) -> dict[str, int]:
    """By id, each engine's ranks."""
    engine, frozen = config.engine, config.frozen
    if job == "train" and not config.needs_engines:
        return {}
    count = frozen.replicas if frozen.model and job != "check" else 0
    sizes = {f"frozen-{index}": frozen.tensor_parallel for index in range(count)}
    return sizes | {f"engine-{index}": engine.ranks for index in range(engine.replicas)}


def _seat_on_gpus(
    config: Config, nodes: list[Node], trainers: list[Service], engines: list[Service], sizes: dict[str, int]
) -> tuple[list[Service], list[Service]]:
    """Gives GPUs to those that have none yet."""
    free = [list(range(node.gpus)) for node in nodes]
    total, need = sum(map(len, free)), sum(sizes.values()) + sum(s.job != "eval" for s in trainers)
    may_share = len(nodes) == 1 and (total == 1 or config.engine.share_gpus)
    frozen = " and the frozen ones" if "frozen-0" in sizes else ""
    misfit = InstarError(
        f"the layout does not fit {total} GPUs{f' on {len(nodes)} nodes' if len(nodes) > 1 else ''}: "
        f"train.ranks={config.train.ranks}, and {config.engine.replicas} engines of {config.engine.ranks}{frozen}, "
        f"need {need}{', with each engine on one node' if need <= total else ''}"
        f"{'. With engine.share_gpus=true, engines may share' if len(nodes) == 1 and not may_share else ''}"
    )

    def seat(service: Service, size: int) -> Service:
        for node, gpus in enumerate(free):
            if len(gpus) >= size:
                free[node] = gpus[size:]
                return replace(service, node=node, gpus=tuple(gpus[:size]))
        raise misfit

    trainers = [seat(service, 0 if service.job == "eval" else 1) for service in trainers]
    taken = Counter((service.node, gpu) for service in engines for gpu in service.gpus)
    if not may_share:
        free[:] = [[gpu for gpu in gpus if (node, gpu) not in taken] for node, gpus in enumerate(free)]
        return trainers, [service if service.gpus else seat(service, sizes[service.id]) for service in engines]
    spare = free[0] or list(range(total))
    if max(sizes.values(), default=0) > len(spare):
        raise misfit

    def share(service: Service) -> Service:
        emptiest = sorted(spare, key=lambda gpu: taken[0, gpu])[: sizes[service.id]]
        taken.update((0, gpu) for gpu in emptiest)
        return replace(service, gpus=tuple(emptiest))

    return trainers, [service if service.gpus else share(service) for service in engines]


def _share_cores(
    nodes: list[Node], trainers: list[Service], engines: list[Service], sizes: dict[str, int], by_turns: bool
) -> list[Service]:
    """A trainer may use all of its node's cores, and so may the engines, since either often waits for the other."""
    training = Counter(service.node for service in trainers)
    sampling = Counter(service.node for service in engines for _ in range(sizes[service.id]))

    def share(service: Service) -> Service:
        node, peers = service.node, sampling if service.role == "engine" else training
        contends = bool(training[node] and sampling[node]) and not by_turns
        return replace(service, threads=max(1, nodes[node].cores // peers[node]), contends=contends)

    return [*map(share, (*engines, *trainers))]


def this_node() -> Node:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gpus = visible_gpus()
    # The smallest counts. A slice of a GPU is not listed, and so has no known size.
    sizes = [size for *names, size in _list_gpus() if set(names) & set(gpus)]
    gpu_bytes = min(map(int, sizes)) * 2**20 if sizes and all(map(str.isdecimal, sizes)) else 0
    return Node(cores, len(gpus), gpu_bytes, psutil.virtual_memory().total)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu not in ("", "-1", "NoDevFiles")]
    return [uuid for _, uuid, _ in _list_gpus()]


def _list_gpus() -> list[list[str]]:
    """The index, UUID and MiB of each. Asks the driver's tool, since torch takes seconds to import."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return [line.split(", ") for line in listing.stdout.splitlines()] if listing.returncode == 0 else []

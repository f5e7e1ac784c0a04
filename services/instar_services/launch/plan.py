"""Which services a config needs, and the node, GPUs and cores of each. Every target starts this same plan."""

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

# Of a shared GPU's memory, what all its vLLM engines together may take if the model's size is unknown.
_VLLM_SHARE_BESIDE_TRAINER = 0.3
_VLLM_SHARE_WITHOUT_TRAINER = 0.85
_NO_GPU = ("", "-1", "NoDevFiles")  # in CUDA_VISIBLE_DEVICES; the last is Slurm's
_NVIDIA_SMI_SECONDS = 60
_MIB = 2**20


@dataclass(frozen=True)
class Node:
    """What one machine offers. A size of 0 is unknown."""

    cores: int
    gpus: int
    gpu_bytes: int = 0  # of each GPU
    host_bytes: int = 0


@dataclass(frozen=True)
class Service:
    """One process of a run, and its place."""

    role: Role
    id: str
    job: str = "train"  # or "check" or "eval"; "frozen" for an engine of the frozen model
    node: int = 0  # an index into the target's nodes
    gpus: tuple[int, ...] = ()  # indices into the GPUs that its node shows
    threads: int = 0  # for each of its ranks; 0 if it runs no model
    contends: bool = False  # whether a trainer and engines use its cores at the same time
    rank: int = 0  # of a trainer's process
    ranks: int = 1  # how many processes the trainer has


class _NoRoom(Exception):
    """No node has enough GPUs left for a service."""


def is_trainer(service_id: str) -> bool:
    """Whether this is the id of one of the trainer's ranks."""
    return service_id.startswith("trainer")


def usable_nodes(config: Config, nodes: list[Node]) -> list[Node]:
    """Returns the nodes as this run sees them: with no GPUs, if the config asks for CPUs."""
    if config.model.device == "cpu":
        return [replace(node, gpus=0) for node in nodes]
    return nodes


def plan_services(
    config: Config, nodes: list[Node], job: str = "train", running: Iterable[Service] = ()
) -> list[Service]:
    """Returns the services in the order of their start: the pools first and the trainer last.

    Engines that are `running` keep their GPUs. Raises InstarError for a layout that does not fit the GPUs.
    """
    samples = job != "train" or config.needs_engines
    trainers = _trainers(config.train.ranks, job)
    engines = _engines(config, job) if samples else []

    if any(node.gpus for node in nodes):
        running_by_id = {service.id: service for service in running}
        engines = [running_by_id.get(engine.id, engine) for engine in engines]
        placed = _place_on_gpus(config, nodes, trainers, engines)
    else:
        placed = _place_on_cpus(len(nodes), trainers, engines)
    computing = _share_cores(config, nodes, placed)
    return _services_without_models(config, len(nodes)) + computing if samples else computing


def most_engines(config: Config, nodes: list[Node]) -> int:
    """Returns the `engine.replicas` that fills the nodes with no shared GPU, and never less than the config's."""

    def is_too_many(replicas: int) -> bool:
        engine = msgspec.structs.replace(config.engine, replicas=replicas)
        try:
            services = plan_services(msgspec.structs.replace(config, engine=engine), nodes)
        except InstarError:
            return True
        return any(users > 1 for users in gpu_users(services).values())

    total = sum(node.gpus for node in nodes) if config.needs_engines else 0
    most = bisect.bisect_left(range(1, total + 1), True, key=is_too_many)
    return max(config.engine.replicas, most)


def lent_engines(config: Config, node: Node, index: int) -> list[Service]:
    """Returns as many engines as fit a node that has joined a live run, as its node number `index`."""
    ranks = config.engine.ranks
    count = node.gpus // ranks if node.gpus else 1
    threads = max(1, node.cores // max(count * ranks, 1))
    engines = []
    for number in range(count):
        gpus = tuple(range(number * ranks, (number + 1) * ranks)) if node.gpus else ()
        engines.append(Service("engine", f"engine-node{index}-{number}", node=index, gpus=gpus, threads=threads))
    return engines


def gpu_users(services: Iterable[Service]) -> Counter[tuple[int, int]]:
    """Counts the services on each GPU, by (node, GPU)."""
    users = Counter[tuple[int, int]]()
    for service in services:
        users.update((service.node, gpu) for gpu in service.gpus)
    return users


def vllm_memory_share(services: list[Service]) -> float | None:
    """Returns a `gpu_memory_utilization` for a model of unknown size, or None if no engine shares its GPU.

    vLLM takes nearly all of a GPU unless it is told otherwise.
    """
    engines = gpu_users(service for service in services if service.role == "engine")
    trainers = gpu_users(service for service in services if service.role == "trainer")
    most_on_one_gpu = max(engines.values(), default=1)
    if engines.keys() & trainers.keys():
        return round(_VLLM_SHARE_BESIDE_TRAINER / most_on_one_gpu, 3)
    if most_on_one_gpu > 1:
        return round(_VLLM_SHARE_WITHOUT_TRAINER / most_on_one_gpu, 3)
    return None


# Which services there are


def _trainers(ranks: int, job: str) -> list[Service]:
    ids = ["trainer", *(f"trainer-{rank}" for rank in range(1, ranks))]
    return [Service("trainer", ids[rank], job, rank=rank, ranks=ranks) for rank in range(ranks)]


def _engines(config: Config, job: str) -> list[Service]:
    frozen_replicas = config.frozen.replicas if config.frozen.model and job != "check" else 0
    frozen = [Service("engine", f"frozen-{number}", "frozen") for number in range(frozen_replicas)]
    policy = [Service("engine", f"engine-{number}", job) for number in range(config.engine.replicas)]
    return frozen + policy


def _services_without_models(config: Config, node_count: int) -> list[Service]:
    pools = [Service("agent-pool", f"agent-pool-{n}", node=n % node_count) for n in range(config.agent.replicas)]
    routers = [Service("router", f"router-{n}") for n in range(config.router.replicas)]
    return [*pools, *routers, Service("broadcaster", "broadcaster")]


def _ranks_in(config: Config, service: Service) -> int:
    """An engine is one service for all its ranks, while each of the trainer's ranks is a service of its own."""
    if service.role == "trainer":
        return 1
    return config.frozen.tensor_parallel if service.job == "frozen" else config.engine.ranks


def _gpus_needed(config: Config, service: Service) -> int:
    holds_no_model = service.role == "trainer" and service.job == "eval"
    return 0 if holds_no_model else _ranks_in(config, service)


# Where they run


def _place_on_cpus(node_count: int, trainers: list[Service], engines: list[Service]) -> list[Service]:
    """The trainer takes up to half of the nodes, and the engines take the others in turn."""
    half = math.ceil(node_count / 2)
    trainers = [replace(trainer, node=trainer.rank * half // trainer.ranks) for trainer in trainers]
    other_nodes = range(trainers[-1].node + 1, node_count)
    turns = itertools.cycle(other_nodes if other_nodes else [0])
    engines = [replace(engine, node=next(turns)) for engine in engines]
    return engines + trainers


def _place_on_gpus(config: Config, nodes: list[Node], trainers: list[Service], engines: list[Service]) -> list[Service]:
    """The trainer takes the first GPUs. Then each engine that has no GPUs yet gets some."""
    free = [list(range(node.gpus)) for node in nodes]  # for each node
    try:
        trainers = [_take_gpus(free, trainer, _gpus_needed(config, trainer)) for trainer in trainers]
        if _may_share_gpus(config, nodes):
            spare = free[0] if free[0] else list(range(nodes[0].gpus))  # with none left, the trainer's
            engines = _place_on_shared_gpus(config, engines, spare)
        else:
            engines = _place_on_own_gpus(config, engines, free)
    except _NoRoom:
        raise InstarError(_explain_misfit(config, nodes, engines + trainers)) from None
    return engines + trainers


def _may_share_gpus(config: Config, nodes: list[Node]) -> bool:
    return len(nodes) == 1 and (nodes[0].gpus == 1 or config.engine.share_gpus)


def _take_gpus(free: list[list[int]], service: Service, count: int) -> Service:
    """Returns the service on the first node that has so many GPUs in `free`, and removes them from there."""
    for node, gpus in enumerate(free):
        if len(gpus) >= count:
            free[node] = gpus[count:]
            return replace(service, node=node, gpus=tuple(gpus[:count]))
    raise _NoRoom


def _place_on_own_gpus(config: Config, engines: list[Service], free: list[list[int]]) -> list[Service]:
    taken = gpu_users(engines)
    for node, gpus in enumerate(free):
        free[node] = [gpu for gpu in gpus if (node, gpu) not in taken]
    return [engine if engine.gpus else _take_gpus(free, engine, _gpus_needed(config, engine)) for engine in engines]


def _place_on_shared_gpus(config: Config, engines: list[Service], spare: list[int]) -> list[Service]:
    """On the only node, each new engine takes the `spare` GPUs that have the fewest engines."""
    users = gpu_users(engines)
    placed = []
    for engine in engines:
        count = _gpus_needed(config, engine)
        if count > len(spare):
            raise _NoRoom
        if not engine.gpus:
            emptiest_first = sorted(spare, key=lambda gpu: users[0, gpu])
            engine = replace(engine, gpus=tuple(emptiest_first[:count]))
            users.update(gpu_users([engine]))
        placed.append(engine)
    return placed


def _explain_misfit(config: Config, nodes: list[Node], services: list[Service]) -> str:
    total = sum(node.gpus for node in nodes)
    needed = sum(_gpus_needed(config, service) for service in services)
    text = f"the layout does not fit {total} GPUs"
    if len(nodes) > 1:
        text += f" on {len(nodes)} nodes"
    text += f": train.ranks={config.train.ranks}, and {config.engine.replicas} engines of {config.engine.ranks}"
    if any(service.job == "frozen" for service in services):
        text += " and the frozen ones"
    text += f", need {needed}"
    if needed <= total:
        text += ", with each engine on one node"
    if len(nodes) == 1 and not _may_share_gpus(config, nodes):
        text += ". With engine.share_gpus=true, engines may share"
    return text


def _share_cores(config: Config, nodes: list[Node], services: list[Service]) -> list[Service]:
    """A trainer may use all of its node's cores, and so may the engines, since either often waits for the other."""
    ranks = Counter[tuple[str, int]]()  # by role and node
    for service in services:
        ranks[service.role, service.node] += _ranks_in(config, service)
    take_turns = config.rollout.ahead == 0

    shared = []
    for service in services:
        node = service.node
        threads = max(1, nodes[node].cores // ranks[service.role, node])
        has_both = ranks["trainer", node] > 0 and ranks["engine", node] > 0
        shared.append(replace(service, threads=threads, contends=has_both and not take_turns))
    return shared


# What this machine has


@dataclass(frozen=True)
class _Gpu:
    """A line of nvidia-smi's answer."""

    index: str
    uuid: str
    mebibytes: str  # "[N/A]" if unknown


def this_node() -> Node:
    """Returns the cores, GPUs and memory that this process may use."""
    gpus = visible_gpus()
    return Node(_usable_cores(), len(gpus), _smallest_gpu_bytes(gpus), psutil.virtual_memory().total)


def visible_gpus() -> list[str]:
    """Returns this process's GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [gpu for gpu in chosen.split(",") if gpu not in _NO_GPU]
    return [gpu.uuid for gpu in _list_gpus()]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _smallest_gpu_bytes(names: list[str]) -> int:
    """Returns 0 if the size is unknown, as for a slice of a GPU, which nvidia-smi does not list."""
    sizes = [gpu.mebibytes for gpu in _list_gpus() if gpu.index in names or gpu.uuid in names]
    if not sizes or not all(size.isdecimal() for size in sizes):
        return 0
    return min(int(size) for size in sizes) * _MIB


def _list_gpus() -> list[_Gpu]:
    """Asks the driver's tool, since torch takes seconds to import."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS)
    if listing.returncode != 0:
        return []
    rows = [line.split(", ") for line in listing.stdout.splitlines()]
    return [_Gpu(*row) for row in rows if len(row) == 3]  # any other line is a warning

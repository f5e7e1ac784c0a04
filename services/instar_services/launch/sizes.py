"""Fits a plan to its machines' memory: splits shared GPUs, leaves room for staging, and refuses what cannot fit."""

import bisect
import contextlib
import copy
import functools
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch import memory
from instar_services.launch.facts import ModelFacts, Question, survey_model
from instar_services.launch.memory import GIB
from instar_services.launch.plan import Node, Service
from instar_services.launch.preflight import check_model

_PLAIN_PROCESS_BYTES = GIB // 4  # of host memory, for a service that runs no model
_TORCH_PROCESS_BYTES = GIB // 2
_CUDA_PROCESS_BYTES = 4 * GIB
_CONTEXT_BYTES = 2 * GIB  # of a GPU: CUDA's context, kernels, NCCL's buffers and CUDA graphs
_LEAST_CONTEXT_BYTES = GIB // 2
_FRAGMENTATION = 1.1  # what torch's allocator reserves for each byte of short-lived tensors
_VLLM_SHARE = 0.92  # its default gpu_memory_utilization
_SHARE_STEP = 0.001  # to which shares are rounded
_STAGING_HEADROOM = 3 * GIB
_LARGEST_STAGED_SHARE = 0.25  # of a GPU. A larger copy would take too much from the cache, and lies in host memory.
_CACHE_SHARE = 0.8  # of what is spare on a shared GPU. The rest is the trainer's, in case it needs more than we think.
_USUAL_GPU_GIB = 80
_USABLE_SHARE = 0.99  # of a GPU. The driver keeps the rest.
_ESCAPE = "run.check_sizes=false starts it all the same."


@dataclass(frozen=True)
class Served:
    """A model as its engines see it."""

    config: Config
    backend: str
    facts: ModelFacts
    takes_pushes: bool
    gpu_bytes: int

    def needs(self, on_gpu: bool) -> memory.EngineMemory:
        """Returns the memory that one rank of one engine needs."""
        return memory.engine_memory(self.config, self.facts, self.backend, on_gpu, self.takes_pushes, self.gpu_bytes)


@dataclass
class Sizes:
    """What a plan needs, in bytes. Memory is by service id, and for each GPU of a service that has several."""

    gpu: dict[str, int] = field(default_factory=dict)
    host: dict[str, int] = field(default_factory=dict)
    disk: int = 0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def refuse_problems(self) -> None:
        """Raises InstarError, with the settings that would help, if anything does not fit."""
        if self.problems:
            raise InstarError("\n".join([*dict.fromkeys(self.problems), _ESCAPE]))


def served_configs(config: Config) -> dict[str, Config]:
    """Returns the config as each model's engines see it, by the key that names the model."""
    configs = {"model.name": config}
    if config.frozen.model:
        configs["frozen.model"] = config.for_frozen()
    return configs


def size_plan(
    config: Config,
    backends: Mapping[str, str],
    services: list[Service],
    nodes: list[Node],
    has_images: bool = False,
    own_loop: bool = False,
) -> Sizes:
    """Reads the models' configs, refuses settings that they cannot run with, and then does `fit_sizes`.

    A loop of the user's may train anything, so the figures for the stock trainer then neither bind nor change it.
    """
    own_loop = own_loop or bool(config.train.loop)
    if own_loop:
        config = copy.deepcopy(config)
    has_trainer = any(_trains(service) for service in services)
    gpu_bytes = max(node.gpu_bytes for node in nodes)
    served = {}
    for key, each in served_configs(config).items():
        is_policy = each is config
        takes_pushes = is_policy and (has_trainer or own_loop)
        stock_trains = takes_pushes and not own_loop
        question = Question(each, backends[key], trains=stock_trains, has_images=has_images and is_policy)
        served[key] = Served(each, backends[key], survey_model(question), takes_pushes, gpu_bytes)
    sizes = fit_sizes(served["model.name"], served.get("frozen.model"), services, nodes)
    if own_loop:
        return Sizes(sizes.gpu, sizes.host, notes=["These are the stock trainer's figures"])
    return sizes


def size_plan_elsewhere(config: Config, services: list[Service], nodes: list[Node]) -> Sizes:
    """Does `size_plan` for a cluster whose packages and files cannot be seen from here.

    If a model's config cannot be read here either, the result has only a warning.
    """
    if not config.run.check_sizes:
        return Sizes()
    served = served_configs(config)
    try:
        for key, each in served.items():
            check_model(each.model.name, key)
    except InstarError as error:
        return Sizes(warnings=[f"the sizes are unknown. {error}"])
    default = "vllm" if any(service.gpus for service in services) else "builtin"
    backend = default if config.engine.backend == "auto" else config.engine.backend
    sizes = size_plan(config, dict.fromkeys(served, backend), services, nodes)
    if sizes.problems and nodes[0].gpus:
        sizes.problems.append("--gpu-memory sets the size of the GPUs that this assumes.")
    return sizes


def fit_sizes(policy: Served, frozen: Served | None, services: list[Service], nodes: list[Node]) -> Sizes:
    """Returns what each service needs, and what does not fit. A node's capacity of 0 is unknown.

    It also sets, in the configs, each share of a GPU that the user has left open.
    """
    sizes = Sizes(disk=memory.disk_bytes(policy.config, policy.facts))
    engines = {}
    for service in services:
        if service.role == "engine":
            engines[service.id] = frozen if service.job == "frozen" and frozen else policy
    on_gpu = any(service.gpus for service in services)
    if on_gpu:
        _fit_gpus(policy, engines, services, nodes, sizes)

    for service in services:
        host_bytes = _process_bytes(service)
        if _trains(service):
            host_bytes += _trainer_host_bytes(policy, on_gpu)
        elif served := engines.get(service.id):
            if not on_gpu:
                host_bytes += _least_engine_bytes(served, on_gpu=False)
            host_bytes *= served.config.engine.ranks
        sizes.host[service.id] = host_bytes
    _check_hosts(policy.config, services, nodes, sizes)
    return sizes


def check_disk(config: Config, sizes: Sizes) -> None:
    """Adds a problem unless the run's folder has room. What it already holds of its own counts as room."""
    folder = Path(config.run.dir)
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(nearest_existing).free
    with contextlib.suppress(OSError):
        own = (*folder.glob("checkpoints/*/*"), *folder.glob("final/*"), *folder.glob("best/*"))
        free += sum(path.stat().st_size for path in own)
    if sizes.disk > free:
        sizes.problems.append(
            f"checkpoints and the final model need {gib(sizes.disk)}, and the disk of {folder} has {gib(free)} free. "
            "Choose another run.dir, lower train.keep_checkpoints, or set train.checkpoint_every=0 or lora.rank."
        )


def assumed_gpu_bytes(gpu_memory: float | None) -> int:
    """Returns the usable memory of a card that is sold with so many GiB, by default the usual number."""
    return int(_USABLE_SHARE * (gpu_memory or _USUAL_GPU_GIB) * GIB)


def gib(size: float) -> str:
    """Formats a number of bytes for people."""
    return f"{size / GIB:,.1f} GiB"


def _trains(service: Service) -> bool:
    return service.role == "trainer" and service.job != "eval"


def _process_bytes(service: Service) -> int:
    if not service.threads:
        return _PLAIN_PROCESS_BYTES
    return _CUDA_PROCESS_BYTES if service.gpus else _TORCH_PROCESS_BYTES


def _fit_gpus(
    policy: Served, engines: dict[str, Served], services: list[Service], nodes: list[Node], sizes: Sizes
) -> None:
    by_gpu: dict[tuple[int, int], list[Service]] = defaultdict(list)
    for service in services:
        for gpu in service.gpus:
            by_gpu[service.node, gpu].append(service)
    # Replicas share one config, so the fullest GPU sets their shares.
    for sharing in sorted(by_gpu.values(), key=len, reverse=True):
        engines_here = {service.id: engines[service.id] for service in sharing if service.role == "engine"}
        trainer = next((service.id for service in sharing if service.role == "trainer"), None)
        _fit_gpu(policy, trainer, engines_here, nodes[sharing[0].node].gpu_bytes, sizes)


def _fit_gpu(policy: Served, trainer: str | None, engines: dict[str, Served], capacity: int, sizes: Sizes) -> None:
    """Divides one GPU among the engines on it and the trainer rank of that id, if there is one."""
    least = {name: _least_engine_bytes(served, on_gpu=True) for name, served in engines.items()}
    sizes.gpu |= least
    trainer_bytes = 0
    if trainer:
        room = capacity - sum(least.values()) if capacity else None
        trainer_bytes = _fit_trainer(policy, room, capacity, sizes)
        sizes.gpu[trainer] = trainer_bytes
    if not capacity:
        return

    spare = capacity - trainer_bytes - sum(least.values())
    if spare < 0:
        problem = _gpu_problem(policy, trainer_bytes, engines, least, capacity)
        if -spare > _guessed_bytes(list(engines.values()), has_trainer=bool(trainer)):
            sizes.problems.append(problem)
            return
        sizes.warnings.append(f"the run may not fit: {problem}")

    is_shared = len(engines) + bool(trainer) > 1
    elastic = {name: served for name, served in engines.items() if served.backend == "vllm"}
    for name, served in elastic.items():
        if is_shared:
            _split(served, capacity, int(_CACHE_SHARE * max(spare, 0) / len(elastic)))
        elif served.takes_pushes:
            _leave_room_for_staging(served, capacity, least[name], sizes)
        sizes.gpu[name] = int(capacity * memory.vllm_setting(served.config, "gpu_memory_utilization", _VLLM_SHARE))
        _check_share(served, sizes.gpu[name], least[name], sizes)
    if spare < 0:
        return

    left = capacity - sum(sizes.gpu[name] for name in engines)
    if left < trainer_bytes - _SHARE_STEP * capacity * len(elastic):
        sizes.problems.append(
            f"vLLM's gpu_memory_utilization leaves {gib(left)} of its GPU, and the rest needs {gib(trainer_bytes)}. "
            "Lower it, or leave it for Instar to set."
        )
    elif trainer and elastic and policy.config.train.gpu_memory_utilization is None:
        # Or torch would keep all that it has ever used, and a restarted engine would find no room.
        policy.config.train.gpu_memory_utilization = round((left - _CONTEXT_BYTES / 2) / capacity, 3)


def _fit_trainer(policy: Served, room: int | None, capacity: int, sizes: Sizes) -> int:
    """What it needs for its longest segment, or for the longest that fits into `room`, or what the user allows it."""
    budget = policy.config.train.micro_batch_tokens
    longest = max(budget, policy.config.rollout.max_length)
    if room is None:
        return _trainer_bytes(policy, longest)
    allowed = 0
    if share := policy.config.train.gpu_memory_utilization:
        allowed = int(share * capacity) + _CONTEXT_BYTES // 2  # torch's limit counts no context
        room = min(room, allowed)
        needed = _trainer_bytes(policy, budget)
        if allowed < needed - _CONTEXT_BYTES:
            sizes.problems.append(
                f"a trainer rank needs {gib(needed)}, and train.gpu_memory_utilization gives it {gib(allowed)}. "
                "Raise that, or leave it for Instar to set."
            )
    longer = range(budget + 1, longest + 1)
    longest_fitting = budget + bisect.bisect(longer, room, key=functools.partial(_trainer_bytes, policy))
    if longest_fitting < longest:
        sizes.warnings.append(
            f"the trainer's GPU has room for a segment of about {longest_fitting:,} tokens, "
            f"and not for rollout.max_length={longest}"
        )
    return max(allowed, _trainer_bytes(policy, longest_fitting))


def _guessed_bytes(engines: list[Served], has_trainer: bool) -> int:
    """How much less than our estimate a GPU's processes might need. Within that, a plan is not refused."""
    contexts = (len(engines) + has_trainer) * (_CONTEXT_BYTES - _LEAST_CONTEXT_BYTES)
    return contexts + sum(served.needs(on_gpu=True).workspace // 2 for served in engines)


def _split(served: Served, capacity: int, more_cache: int) -> None:
    """With its cache's size given, vLLM measures no free memory, which a neighbour that is loading would upset."""
    settings = served.config.engine.vllm
    if "gpu_memory_utilization" in settings:
        return
    for_one_request = _least_cache_bytes(served, on_gpu=True)
    cache = min(for_one_request + more_cache, served.config.engine.max_batch * for_one_request + GIB)
    cache = int(memory.vllm_setting(served.config, "kv_cache_memory_bytes", cache))
    settings["kv_cache_memory_bytes"] = cache
    share = _engine_bytes(served, cache, on_gpu=True) / capacity
    settings["gpu_memory_utilization"] = round(share + _SHARE_STEP / 2, 3)  # rounded up


def _leave_room_for_staging(served: Served, capacity: int, least: int, sizes: Sizes) -> None:
    """Lowers vLLM's share to fit a staged push, unless that takes over half of what the cache could grow by."""
    engine = served.config.engine
    staged = memory.compute_bytes(served.config, on_gpu=True) * served.facts.parameters
    share = min(_VLLM_SHARE, round(1 - (staged + _STAGING_HEADROOM) / capacity, 3))
    is_affordable = staged <= _LARGEST_STAGED_SHARE * capacity and 2 * share >= _VLLM_SHARE + least / capacity
    if engine.staging == "auto" and engine.ranks == 1 and is_affordable:
        engine.vllm.setdefault("gpu_memory_utilization", share)
        if memory.vllm_setting(served.config, "gpu_memory_utilization", share) <= share:
            sizes.notes.append(f"Each engine stages pushes in another {gib(staged)} of its GPU")


def _check_share(served: Served, share: int, least: int, sizes: Sizes) -> None:
    if share < least:
        problem = (
            f"vLLM needs {gib(least)} for {served.config.model.name}, and its gpu_memory_utilization gives it "
            f"{gib(share)}. Raise that or its tensor_parallel, or lower rollout.max_length."
        )
        is_sure = least - share > _guessed_bytes([served], has_trainer=False)
        if is_sure:
            sizes.problems.append(problem)
        else:
            sizes.warnings.append(problem)
    elif per_token := served.needs(on_gpu=True).per_cached_token:
        tokens = (share - _engine_bytes(served, cache=0, on_gpu=True)) // per_token
        sizes.notes.append(f"vLLM has room to cache about {round(tokens, -3):,} tokens of {served.config.model.name}")


def _trainer_bytes(policy: Served, tokens: int) -> int:
    needs = memory.trainer_memory(policy.config, policy.facts, tokens, on_gpu=True)
    return int(needs.state + _FRAGMENTATION * needs.update + _CONTEXT_BYTES)


def _trainer_host_bytes(policy: Served, on_gpu: bool) -> int:
    config = policy.config
    needs = memory.trainer_memory(config, policy.facts, config.train.micro_batch_tokens, on_gpu)
    if not on_gpu:
        return needs.peak + needs.offloaded
    while_loading = 4 * policy.facts.parameters if config.train.ranks == 1 else 0
    return max(needs.offloaded, while_loading)


def _engine_bytes(served: Served, cache: int, on_gpu: bool) -> int:
    needs = served.needs(on_gpu)
    context = _CONTEXT_BYTES if on_gpu else 0
    return needs.weights + needs.workspace + cache + context


def _least_engine_bytes(served: Served, on_gpu: bool) -> int:
    return _engine_bytes(served, _least_cache_bytes(served, on_gpu), on_gpu)


def _least_cache_bytes(served: Served, on_gpu: bool) -> int:
    """vLLM needs room for one whole request. The built-in engine's cache has a fixed size, if it has one."""
    config = served.config
    is_fixed = served.backend == "builtin" and served.facts.trains_on_trees and on_gpu
    longest = min(config.rollout.max_length, served.facts.max_positions or config.rollout.max_length)
    tokens = config.engine.cache_tokens if is_fixed else longest
    return tokens * served.needs(on_gpu).per_cached_token


def _gpu_problem(
    policy: Served, trainer_bytes: int, engines: dict[str, Served], least: dict[str, int], capacity: int
) -> str:
    shortfall = trainer_bytes + sum(least.values()) - capacity
    needs = [f"a trainer rank needs {gib(trainer_bytes)}"] if trainer_bytes else []
    needs += [f"an engine of {engines[name].config.model.name} needs {gib(size)}" for name, size in least.items()]
    remedies = _trainer_remedies(policy, shortfall) if trainer_bytes else []
    for served in engines.values():
        if _least_cache_bytes(served, on_gpu=True) > shortfall:
            setting = "engine.cache_tokens" if served.backend == "builtin" else "rollout.max_length"
            remedies.append(f"a lower {setting}")
    if len(needs) > 1:
        remedies.append("a GPU for each")
    elif trainer_bytes:
        remedies.append("more train.ranks")
    else:
        for served in engines.values():
            section = "engine" if served is policy else "frozen"
            remedies.append(f"a higher {section}.tensor_parallel")
    remedy = ", ".join(dict.fromkeys(remedies))
    return f"{' and '.join(needs)}, and their GPU has {gib(capacity)}. Try {remedy}, or a smaller model."


def _trainer_remedies(policy: Served, shortfall: int) -> list[str]:
    """Returns the settings that would help: first for the state or for the update, whichever is larger."""
    config = policy.config
    train = config.train
    needs = memory.trainer_memory(config, policy.facts, train.micro_batch_tokens, on_gpu=True)
    for_state = {
        "lora.rank=32": not (config.lora.rank or train.needs_automodel),
        "train.offload_optimizer=true": not (train.offload_optimizer or config.lora.rank),
    }
    for_update = {
        "train.activation_checkpointing=true": not train.activation_checkpointing,
        "a lower train.micro_batch_tokens": needs.update > shortfall,
    }
    remedies = for_state | for_update if needs.state > needs.update else for_update | for_state
    return [remedy for remedy, is_open in remedies.items() if is_open]


def _check_hosts(config: Config, services: list[Service], nodes: list[Node], sizes: Sizes) -> None:
    by_node = Counter[int]()
    for service in services:
        by_node[service.node] += sizes.host[service.id]
    if not any(service.gpus for service in services):
        remedy = "a lower train.micro_batch_tokens" if config.lora.rank else "lora.rank=32"
    elif config.train.offload_optimizer:
        remedy = "train.offload_optimizer=false"
    elif config.train.ranks == 1:
        remedy = "train.ranks=2, since a single rank loads the whole model in float32"
    else:
        remedy = "more nodes"
    for index, needed in by_node.items():
        if 0 < nodes[index].host_bytes < needed:
            sizes.problems.append(
                f"a node's processes need {gib(needed)} of host memory, and it has {gib(nodes[index].host_bytes)}. "
                f"Try {remedy}, or a smaller model."
            )

"""Turns a config and its launch plan into values for the chart in helm/."""

import base64
import copy
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from instar_protocol.errors import InstarError
from instar_services.config import Config, dump_config, map_paths
from instar_services.launch.memory import GIB
from instar_services.launch.plan import Node, Service, plan_services
from instar_services.launch.sizes import Sizes, assumed_gpu_bytes, size_plan_elsewhere

_PROJECT_FOLDER = "/instar/project"  # where the chart mounts `files`
_MAX_FILES_BYTES = 700_000  # a ConfigMap and a Helm release each hold 1 MiB
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def helm_values(
    config: Config, gpus: int, include: Sequence[Path], say: Callable[[str], object], gpu_memory: float | None = None
) -> dict[str, Any]:
    """Returns the chart's values for nodes that each have `gpus` GPUs of `gpu_memory` GiB. `say` gets the warnings.

    The values carry the small text files that the config names, and those in `include`.
    """
    if config.model.device == "cuda" and not gpus:
        raise InstarError("model.device is 'cuda': say with --gpus how many a node has")
    if config.model.device == "cpu":
        gpus = 0
    config = copy.deepcopy(config)
    plan = _plan_values(config, gpus, gpu_memory, say)

    if config.bus.url:
        say("the pods' bus is the chart's own, unless you set bus.url in its values too")
    # The chart sets these.
    config.run.dir = ""
    config.run.name = ""
    config.bus.url = None
    config.bus.server = None
    files = _pack_files(config, include, say)
    return {"plan": plan, "config": dump_config(config), "files": files}


def as_text(values: dict[str, Any]) -> str:
    """Returns JSON that stays the same when read as YAML, which has other line ends and takes no surrogate pairs."""
    text = json.dumps(values, indent=2, ensure_ascii=False)
    return _UNSAFE_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _plan_values(config: Config, gpus: int, gpu_memory: float | None, say: Callable[[str], object]) -> dict[str, Any]:
    """Returns each workload's pods and GPUs, and what the disks hold. Also sets the config's shares of GPU memory."""
    enough_nodes = config.train.ranks + config.engine.replicas + config.frozen.replicas + 1
    nodes = [Node(1, gpus, assumed_gpu_bytes(gpu_memory))] * enough_nodes
    services = plan_services(config, nodes)
    sizes = size_plan_elsewhere(config, services, nodes) if gpus else Sizes()
    sizes.refuse_problems()
    for warning in dict.fromkeys(sizes.warnings):
        say(warning)
    return {
        "agentPool": _workload(services, "agent-pool"),
        "router": _workload(services, "router"),
        "broadcaster": _workload(services, "broadcaster"),
        "engine": _workload(services, "engine"),
        "frozen": _workload(services, "engine", job="frozen"),
        "trainer": _trainer_workload(config.train.ranks, gpus),
        "diskGiB": math.ceil(sizes.disk / GIB),
        "retentionGiB": config.bus.retention_gb,
    }


def _workload(services: list[Service], role: str, job: str = "train") -> dict[str, int]:
    replicas = [service for service in services if service.role == role and service.job == job]
    return {"replicas": len(replicas), "gpus": len(replicas[0].gpus) if replicas else 0}


def _trainer_workload(ranks: int, gpus: int) -> dict[str, int]:
    """All pods are alike, so each gets the largest number of ranks that fits a node and divides the total."""
    most_per_pod = min(ranks, gpus) if gpus else ranks
    per_pod = max(count for count in range(1, most_per_pod + 1) if ranks % count == 0)
    return {"replicas": ranks // per_pod, "ranks": per_pod, "gpus": per_pod if gpus else 0}


def _pack_files(config: Config, include: Sequence[Path], say: Callable[[str], object]) -> dict[str, str]:
    """Returns the text of each file that fits, by its path in the project folder, and points the config there."""
    texts = _read_small_files(_needed_files(config, include), say)
    if not texts:
        return {}
    root = Path(os.path.commonpath([path.parent for path in texts]))

    def path_in_pod(path: str) -> str:
        if Path(path) not in texts:
            return path
        return f"{_PROJECT_FOLDER}/{Path(path).relative_to(root)}"

    map_paths(config, path_in_pod)
    return {path.relative_to(root).as_posix(): text for path, text in texts.items()}


def _needed_files(config: Config, include: Sequence[Path]) -> list[Path]:
    """Returns the paths that the pods need. Code comes first, so that data cannot crowd it out."""
    named = _named_paths(config)
    paths = []
    for path in named:
        if path.suffix == ".py":  # it may import the files beside it
            paths += sorted(path.parent.glob("*.py"))
    for path in include:
        paths += _files_within(path)
    paths += named
    paths += [Path(source) for source in config.agent.image_sources if "://" not in source]
    return list(dict.fromkeys(paths))


def _named_paths(config: Config) -> list[Path]:
    paths = []

    def collect(path: str) -> str:
        paths.append(Path(path))
        return path

    map_paths(config, collect)
    return paths


def _files_within(path: Path) -> list[Path]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [Path(os.path.abspath(file)) for file in candidates if file.is_file() and "__pycache__" not in file.parts]


def _read_small_files(paths: list[Path], say: Callable[[str], object]) -> dict[Path, str]:
    """Reads each text file for which there is still room, and names the others."""
    texts = {}
    room = _MAX_FILES_BYTES
    for path in paths:
        text = _read_if_it_fits(path, room)
        if text is None:
            say(f"{path} is no small text file here, so the pods must have it at that path: see `volumes` in the chart")
        else:
            texts[path] = text
            room -= _stored_size(text.encode())
    return texts


def _read_if_it_fits(path: Path, room: int) -> str | None:
    try:
        if path.stat().st_size > room:
            return None
        data = path.read_bytes()
        return data.decode() if _stored_size(data) <= room else None
    except (OSError, UnicodeError):
        return None


def _stored_size(data: bytes) -> int:
    """The ConfigMap has a file as it is. The release has it twice, as a value and as base64, but compressed."""
    in_release = len(zlib.compress(data)) + len(zlib.compress(base64.b64encode(data)))
    return max(len(data), in_release)

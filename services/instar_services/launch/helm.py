"""The launch plan as values for the chart in helm/."""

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
from instar_services.launch.plan import Node, plan_services
from instar_services.launch.sizes import Sizes, assumed_gpu_bytes, size_plan_elsewhere

_PROJECT = "/instar/project"  # where the chart mounts `files`
_MAX_BYTES = 700_000  # a ConfigMap and a Helm release each hold 1 MiB


def helm_values(
    config: Config, gpus: int, include: Sequence[Path], say: Callable[[str], object], gpu_memory: float | None = None
) -> dict[str, Any]:
    """For nodes with so many GPUs each. Small text files that the config names go along."""
    if config.model.device == "cuda" and not gpus:
        raise InstarError("model.device is 'cuda': say with --gpus how many a node has")
    config, gpus = copy.deepcopy(config), 0 if config.model.device == "cpu" else gpus
    ranks, frozen = config.train.ranks, config.frozen
    most = ranks + config.engine.replicas + frozen.replicas + 1
    nodes = [Node(1, gpus, assumed_gpu_bytes(gpu_memory))] * most
    services = plan_services(config, nodes)
    sizes = size_plan_elsewhere(config, services, nodes) if gpus else Sizes()
    sizes.refuse_problems()
    for warning in dict.fromkeys(sizes.warnings):
        say(warning)
    per_node = max(n for n in range(1, min(ranks, gpus or ranks) + 1) if ranks % n == 0)

    def workload(role: str, job: str = "train") -> dict[str, int]:
        members = [service for service in services if (service.role, service.job) == (role, job)]
        return {"replicas": len(members), "gpus": len(members[0].gpus) if members else 0}

    plan: dict[str, Any] = {
        "agentPool": workload("agent-pool"),
        "router": workload("router"),
        "broadcaster": workload("broadcaster"),
        "engine": workload("engine"),
        "frozen": workload("engine", "frozen"),
        "trainer": {"replicas": math.ceil(ranks / per_node), "ranks": per_node, "gpus": per_node if gpus else 0},
        "diskGiB": math.ceil(sizes.disk / GIB),
    }
    if config.bus.url:
        say("the pods' bus is the chart's own, unless you set bus.url in its values too")
    config.run.dir, config.run.name, config.bus.url, config.bus.server = "", "", None, None  # the chart's to set
    files = _pack_files(config, include, say)
    return {"plan": plan, "config": dump_config(config), "files": files}


def as_text(values: dict[str, Any]) -> str:
    """JSON that stays the same when it is read as YAML, which has other line ends and takes no surrogate pairs."""
    text = json.dumps(values, indent=2, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _pack_files(config: Config, include: Sequence[Path], say: Callable[[str], object]) -> dict[str, str]:
    """Also points the config to their new place."""
    named: list[Path] = []

    def note(path: str) -> str:
        named.append(Path(path))
        return path

    map_paths(config, note)
    beside = [sibling for path in named if path.suffix == ".py" for sibling in sorted(path.parent.glob("*.py"))]
    within = [file for path in include for file in sorted(path.rglob("*")) or [path] if file.is_file()]
    more = [Path(os.path.abspath(file)) for file in within if "__pycache__" not in file.parts]
    pictures = [Path(source) for source in config.agent.image_sources if "://" not in source]
    texts, room = {}, _MAX_BYTES
    for path in dict.fromkeys([*beside, *more, *named, *pictures]):
        try:
            data = path.read_bytes() if path.stat().st_size <= room else None
            if data is not None and (size := _stored_size(data)) <= room:
                texts[path], room = data.decode(), room - size
        except (OSError, UnicodeError):
            pass
        if path not in texts:
            say(f"{path} is no small text file here, so the pods must have it at that path: see `volumes` in the chart")
    if not texts:
        return {}
    root = Path(os.path.commonpath([path.parent for path in texts]))
    map_paths(config, lambda path: f"{_PROJECT}/{Path(path).relative_to(root)}" if Path(path) in texts else path)
    return {path.relative_to(root).as_posix(): text for path, text in texts.items()}


def _stored_size(data: bytes) -> int:
    """The ConfigMap holds it plain. The release holds it twice, as a value and as base64, but compressed."""
    return max(len(data), len(zlib.compress(data)) + len(zlib.compress(base64.b64encode(data))))

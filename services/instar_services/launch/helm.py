"""The launch plan as values for the chart in helm/."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from instar_protocol.errors import InstarError
from instar_services.config import Config, dump_config, map_paths
from instar_services.launch.plan import Node, plan_services

_PROJECT = "/instar/project"  # where the chart mounts `files`
_MAX_BYTES = 700_000  # a ConfigMap and a Helm release each hold 1 MiB


def helm_values(config: Config, gpus: int, include: Sequence[Path], say: Callable[[str], object]) -> dict[str, Any]:
    """For nodes with so many GPUs each. Small text files that the config names go along."""
    if config.model.device == "cuda" and not gpus:
        raise InstarError("model.device is 'cuda': say with --gpus how many a node has")
    config, gpus = copy.deepcopy(config), 0 if config.model.device == "cpu" else gpus
    ranks, frozen = config.train.ranks, config.frozen
    most = ranks + config.engine.replicas + frozen.replicas + 1
    services = plan_services(config, [Node(1, gpus)] * most)
    per_node = max(n for n in range(1, min(ranks, gpus or ranks) + 1) if ranks % n == 0)

    def workload(role: str, job: str = "train") -> dict[str, int]:
        members = [service for service in services if (service.role, service.job) == (role, job)]
        return {"replicas": len(members), "gpus": len(members[0].gpus) if members else 0}

    plan = {
        "agentPool": workload("agent-pool"),
        "router": workload("router"),
        "broadcaster": workload("broadcaster"),
        "engine": workload("engine"),
        "frozen": workload("engine", "frozen"),
        "trainer": {"replicas": math.ceil(ranks / per_node), "ranks": per_node, "gpus": per_node if gpus else 0},
    }
    config.run.dir, config.run.name, config.bus.url, config.bus.server = "", "", None, None  # the chart's to set
    files = _pack_files(config, include, say)
    return {"plan": plan, "config": dump_config(config), "files": files}


def _pack_files(config: Config, include: Sequence[Path], say: Callable[[str], object]) -> dict[str, str]:
    """Also points the config to their new place."""
    named: list[Path] = []

    def note(path: str) -> str:
        named.append(Path(path))
        return path

    map_paths(config, note)
    beside = [sibling for path in named if path.suffix == ".py" for sibling in sorted(path.parent.glob("*.py"))]
    texts, room = {}, _MAX_BYTES
    for path in dict.fromkeys([*beside, *(path.resolve() for path in include), *named]):
        try:
            fits = path.stat().st_size <= room
            text = path.read_bytes().decode() if fits else None
        except (OSError, UnicodeError):
            text = None
        if text is None:
            say(f"{path} is no small text file here, so the pods must have it at that path: see `volumes` in the chart")
        else:
            texts[path], room = text, room - path.stat().st_size
    if not texts:
        return {}
    root = Path(os.path.commonpath([path.parent for path in texts]))
    map_paths(config, lambda path: f"{_PROJECT}/{Path(path).relative_to(root)}" if Path(path) in texts else path)
    return {path.relative_to(root).as_posix(): text for path, text in texts.items()}

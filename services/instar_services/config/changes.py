"""What differs between two starts of a run, in its config and in the files that the config names."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from instar.models.adapters import adapter_base
from instar_protocol.seeds import derive_seed
from instar_services.config.keys import FIELDS, get_value
from instar_services.config.paths import map_paths
from instar_services.config.schema import Config

# Keys that say where, how fast and for how long a run works. Any other key shapes what it learns or reports.
_OPERATIONAL_SECTIONS = ("run", "router", "engine", "log", "bus")
_SHAPING_ALL_THE_SAME = ("run.seed", "engine.keep_kv")
_OPERATIONAL_KEYS = (
    "model.device",
    "agent.concurrency",
    "agent.journal",
    "agent.replicas",
    "agent.workers",
    "agent.memory_gb",
    "frozen.replicas",
    "frozen.tensor_parallel",
    "frozen.vllm",
    "data.epochs",
    "train.steps",
    "train.micro_batch_tokens",
    "train.consistency_tolerance",
    "train.reference_check",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.stall_timeout",
    "train.ranks",
    "train.shares",
    "train.loader",
    "train.tensor_parallel",
    "train.expert_parallel",
    "train.context_parallel",
    "train.activation_checkpointing",
    "train.offload_optimizer",
    "train.gpu_memory_utilization",
    "eval.keep_best",
)
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")
_MODEL_SETTINGS = ("config.json", "tokenizer_config.json", "*.jinja")
# A larger file is known by its size and by blocks from all over it, since reading a model whole takes minutes.
_BLOCKS = 256
_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class Start:
    """A config, and the digest that each of its paths had when the run started with it."""

    config: Config
    digests: Mapping[str, str]

    @classmethod
    def now(cls, config: Config) -> "Start":
        """Reads the config's files and models. A hub id, a missing path or any other folder gets no digest."""
        digests = {}

        def note(path: str) -> str:
            if digest := _digest(Path(path)):
                digests[path] = digest
            return path

        map_paths(copy.deepcopy(config), note)
        return cls(config, digests)

    def moved_to(self, later: "Start") -> "Start":
        """Returns this start with the later one's path for each file or model that has only moved."""
        moves: dict[str, str] = {}
        for path, digest in self.digests.items():
            if later.digests.get(path) == digest:
                continue
            copies = [other for other in later.digests if later.digests[other] == digest]
            # A teacher may be a copy of the model, so first take a path that is new and not yet spoken for.
            unclaimed = [other for other in copies if other not in self.digests and other not in moves.values()]
            if copies:
                moves[path] = (unclaimed or copies)[0]
        config = copy.deepcopy(self.config)
        map_paths(config, lambda path: moves.get(path, path))
        return Start(config, {moves.get(path, path): digest for path, digest in self.digests.items()})


def edited_paths(earlier: Start, later: Start) -> list[str]:
    """Returns the paths that both starts name, and whose content differs."""
    return [path for path, digest in earlier.digests.items() if later.digests.get(path, digest) != digest]


def changed_keys(earlier: Config, later: Config) -> list[str]:
    """Returns the keys that differ and that shape a run's results."""
    keys = [key for key in FIELDS if _shapes_results(key)]
    if later.train.lr_decay != "constant":  # the decay ends at the last step
        keys.append("train.steps")
    return [key for key in keys if get_value(earlier, key) != get_value(later, key)]


def describe_changes(earlier: Start, later: Start) -> str:
    """Lists all that gives the later start other results, such as "train.lr (1e-06, now 0.001)". Else returns ""."""
    earlier = earlier.moved_to(later)
    changes = [
        f"{key} ({get_value(earlier.config, key)!r}, now {get_value(later.config, key)!r})"
        for key in changed_keys(earlier.config, later.config)
    ]
    changes += [f"the content of {path}" for path in edited_paths(earlier, later)]
    return ", ".join(changes)


def agent_digest(config: Config) -> int:
    """Returns a digest of the settings and the Python files that play and score episodes."""
    code = []

    def note(path: str) -> str:
        if path.endswith(".py") and path != config.train.loop:
            code.append(_digest(Path(path)))
        return path

    map_paths(copy.deepcopy(config), note)
    keys = [key for key in FIELDS if key.startswith("agent.") and _shapes_results(key) and key != "agent.timeout"]
    return derive_seed(code, config.frozen.model, [get_value(config, key) for key in keys])


def _shapes_results(key: str) -> bool:
    if key in _SHAPING_ALL_THE_SAME:
        return True
    return key.partition(".")[0] not in _OPERATIONAL_SECTIONS and key not in _OPERATIONAL_KEYS


def _digest(path: Path) -> str | None:
    """Returns the digest of a file, or of the weights, config and chat template in a model's folder."""
    if path.is_file():
        files = [path]
    elif weights := _matching(path, _WEIGHT_FILES):
        files = weights + _matching(path, _MODEL_SETTINGS)
        if base := adapter_base(str(path)):  # the model is the adapter and its base together
            files += _matching(Path(base), _WEIGHT_FILES)
    else:
        return None
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(f"{size}\n".encode())
        with file.open("rb") as content:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                content.seek(offset)
                digest.update(content.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))

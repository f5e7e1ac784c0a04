"""The arguments of `connect` that hold for a whole run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunSettings:
    folder: Path
    seed: int = 0
    engines: int = 1
    timeout: float = 1800.0
    consistency_tolerance: float | None = None
    routing_replay: bool | None = None
    push_timeout: float = 60.0  # for one bucket, or for the group to form
    delta_pushes: bool = True
    retention_gb: float = 1.0
    reference_check: bool = True

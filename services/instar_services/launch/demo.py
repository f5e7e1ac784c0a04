"""The examples that come with Instar: the one that `instar demo` runs, and the one that `instar init` copies."""

import os
import shutil
from pathlib import Path

from instar_protocol.errors import InstarError


def demo_config() -> Path:
    """Returns the addition example's config: the wheel's copy, or else the source tree's."""
    package = Path(__file__).parents[1]
    example = package / "demo"
    if not example.is_dir():
        example = package.parents[1] / "examples" / "addition"
    return example / "addition.toml"


def write_starter(folder: Path) -> list[str]:
    """Copies a small project with the demo's prompts into the folder, and returns its files' names."""
    starter = Path(__file__).with_name("starter")
    files = [starter / "task.toml", starter / "rewards.py"]
    files += [demo_config().with_name(name) for name in ("train.jsonl", "eval.jsonl")]
    if taken := [file.name for file in files if os.path.lexists(folder / file.name)]:
        raise InstarError(f"{folder.resolve()} already has {', '.join(taken)}; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return [file.name for file in files]


def fresh_folder() -> Path:
    """Returns the first runs/demo-N that does not exist, so that a demo never resumes another."""
    number = 1
    while Path("runs", f"demo-{number}").exists():
        number += 1
    return Path("runs", f"demo-{number}")

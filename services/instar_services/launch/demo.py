"""Where `instar demo` finds its example, and where it runs."""

from pathlib import Path


def demo_config() -> Path:
    """Returns the addition example's config: the wheel's copy, or else the source tree's."""
    package = Path(__file__).parents[1]
    example = package / "demo"
    if not example.is_dir():
        example = package.parents[1] / "examples" / "addition"
    return example / "addition.toml"


def fresh_folder() -> Path:
    """Returns the first runs/demo-N that does not exist, so that a demo never resumes another."""
    number = 1
    while Path("runs", f"demo-{number}").exists():
        number += 1
    return Path("runs", f"demo-{number}")

"""Counts code lines: all that are not blank and not only a comment. Docstrings count."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 8600
# What starts, watches or reads a run, parses its files, or serves one recipe: no rollout, update or push.
OFF_PATH = (
    "services/instar_services/backends.py",
    "services/instar_services/cli.py",
    "services/instar_services/config/",
    "services/instar_services/launch/",
    "services/instar_services/logs.py",
    "services/instar_services/preload.py",
    "services/instar_services/replay.py",
    "services/instar_services/sources.py",
    "services/instar_services/tail.py",
    "instar/data/prompts.py",
    "instar/data/tables.py",
    "instar/data/text.py",
    "instar/reading/",
    "instar/run/check.py",
    "instar/run/hosting.py",
    "instar/sandbox.py",
    "instar/supervised.py",
    "instar/userfiles.py",
)

if __name__ == "__main__":
    counts = {
        path.relative_to(ROOT).as_posix(): sum(line.strip()[:1] not in ("", "#") for line in path.open())
        for package in ("instar", "protocol", "services")
        for path in (ROOT / package).rglob("*.py")
    }
    on_path = sum(count for name, count in counts.items() if not name.startswith(OFF_PATH))
    print(f"The RL path has {on_path} code lines, and the three packages {sum(counts.values())} in all.")
    sys.exit(on_path >= LIMIT)

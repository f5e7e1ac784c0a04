"""The commands that look at or change a live run."""

import json
import sys
from typing import Annotated

import typer

from instar.records.terminal import printable
from instar_protocol.errors import InstarError
from instar_services.cli.arguments import RunFolder
from instar_services.launch.display import print_table
from instar_services.launch.scaling import MAX_REPLICAS, REPLICA_KEYS, request_scale
from instar_services.launch.status import services


def status(folder: RunFolder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the services of a live run."""
    rows = services(folder)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    problems = {row["id"]: row.pop("problem") for row in rows}  # a sentence is too long for a column
    print_table(rows)
    for service_id, problem in problems.items():
        if problem:
            print(printable(f"{service_id}: {problem}"))


def scale(
    folder: RunFolder,
    changes: Annotated[list[str], typer.Argument(metavar="ROLE=N...", help="engine, frozen, agent-pool or router.")],
) -> None:
    """Change how many replicas a live `instar run` has. Those that leave finish their work first."""
    request_scale(folder, _parse_counts(changes), _print_note)
    print(f"Scaling to {' '.join(changes)}")


def _print_note(note: str) -> None:
    print(note, file=sys.stderr)


def _parse_counts(changes: list[str]) -> dict[str, int]:
    counts = {}
    for change in changes:
        role, _, count = change.partition("=")
        if role not in REPLICA_KEYS or not count.isdecimal() or int(count) > MAX_REPLICAS:
            raise InstarError(
                f"each change must be ROLE=N, with N up to {MAX_REPLICAS} and ROLE one of {', '.join(REPLICA_KEYS)}"
            )
        if role in counts:
            raise InstarError(f"{role} is given twice")
        counts[role] = int(count)
    return counts

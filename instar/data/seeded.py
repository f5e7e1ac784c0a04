"""Prompts that stand for an environment's tasks. Each holds a seed, from which a worker makes the task itself."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from instar.data.columns import list_keys, parse_nested
from instar.data.prompts import as_prompt
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt
from instar_protocol.seeds import derive_seed

FIRST_HELD_OUT_SEED = 2_000_000_000  # the same for every run, so that their evaluations compare
_SEED_LIMIT = 2**32  # NumPy's


def first_training_seed(run_seed: int) -> int:
    """Returns the seed from which a run counts up. It is at least a billion below the held-out seeds."""
    return derive_seed("tasks", run_seed) % (FIRST_HELD_OUT_SEED // 2)


def seeded_prompt(env: str, row: dict[str, Any]) -> Prompt:
    """Returns the prompt of a row with a valid seed. Its content only names the task, and the model never sees it."""
    return Prompt(f"{env}, seed {row['seed']}", row=row)


def seeded_prompts(env: str, rows: Iterable[tuple[int, Any]], place: str, source: str) -> Iterator[Prompt]:
    """Yields the prompts of a user's numbered rows, which each have a `seed` and may have `env_args`."""
    for number, row in rows:
        try:
            checked = _checked(row)
            content = seeded_prompt(env, checked).content
            yield as_prompt(checked | {"prompt": content}, source=source)
        except InstarError as error:
            raise InstarError(f"{place}, row {number}: {error}") from None


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, Mapping) or "seed" not in row:
        found = list_keys(dict(row)) if isinstance(row, Mapping) else f"{row!r:.60}"
        raise InstarError(f"with agent.env, a row chooses its task by the column 'seed'; this row has {found}")
    seed = str(row["seed"])  # as a CSV file has it
    if not seed.isdecimal() or int(seed) >= _SEED_LIMIT:
        raise InstarError(f"'seed' must be a whole number from 0 to {_SEED_LIMIT - 1}, not {row['seed']!r:.60}")

    args = row.get("env_args") or {}
    if isinstance(args, str):
        args = parse_nested(args)
    if not isinstance(args, dict):
        raise InstarError(f"'env_args' must be an object, not {row['env_args']!r:.60}")
    given = {name: value for name, value in args.items() if value is not None}  # Arrow pads with None
    return {**row, "seed": int(seed), "env_args": given}

"""What `instar regrade` prints and writes."""

import dataclasses
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from instar.records.decoding import to_json
from instar.records.run_files import replace_file
from instar_services.agent_pool.regrade import Regraded

_EXAMPLES = 5  # in each list


def summary(rows: list[Regraded]) -> Iterator[str]:
    """Yields the lines that say what has changed."""
    groups = {row.task_id for row in rows}
    yield f"{len(rows)} episodes in {len(groups)} groups"
    graded = [(row.old_reward, row.new_reward) for row in rows if row.new_reward is not None]
    changed = [row for row in rows if row.changed]
    if graded:
        old, new = map(fmean, zip(*graded, strict=True))
        yield f"{len(changed)} rewards changed. The mean of {len(graded)} was {old:.4g}, and is now {new:.4g}"
    changed.sort(key=lambda row: -abs((row.new_reward or 0) - row.old_reward))
    for row in changed[:_EXAMPLES]:
        yield f"  {row.episode_id}: {row.old_reward:.4g} -> {row.new_reward:.4g}"

    reordered = list(dict.fromkeys(row.task_id for row in rows if row.order_changed))
    yield f"{len(reordered)} groups changed their order"
    for task_id in reordered[:_EXAMPLES]:
        yield f"  {task_id}"

    diverged = [row for row in rows if row.diverged]
    yield f"{len(diverged)} episodes diverged"
    yield from _problems(diverged)
    if failed := [row for row in rows if row.new_reward is None and not row.diverged]:
        yield f"{len(failed)} other episodes got no reward"
        yield from _problems(failed)
    if reused := sum(row.reused_results for row in rows):
        yield f"{reused} results of ctx.once, tools or Env.reset came from the records. To run those, add --rerun"


def write_rows(rows: list[Regraded], out: Path) -> None:
    """Writes a .parquet file, or else JSON lines. The file appears whole or not at all."""
    plain = [dataclasses.asdict(row) for row in rows]
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.suffix != ".parquet":
        replace_file(out, b"".join(to_json(row) + b"\n" for row in plain))
        return
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(plain), file)
    replace_file(out, file.getvalue())


def _problems(rows: list[Regraded]) -> Iterator[str]:
    """Yields each of the most common problems once, with an episode that has it."""
    example = {row.problem: row.episode_id for row in reversed(rows)}
    for problem, count in Counter(row.problem for row in rows).most_common(_EXAMPLES):
        others = f" and {count - 1} more" if count > 1 else ""
        yield f"  {example[problem]}{others}: {problem}"

"""What the user sees of a run: a live line on a terminal, and plain lines anywhere else."""

import os
import statistics
import sys
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column, Table

from instar.records.terminal import printable
from instar_services.launch import summaries

_PIPED_TABLE_WIDTH = 200
_TIMED_STEPS = 10  # the latest, from which the time left is estimated


def print_table(rows: list[dict[str, Any]]) -> None:
    """Prints rows that have the same keys, under those keys. None and 0 are left blank."""
    table = Table(box=None)
    for name in rows[0]:
        table.add_column(name, overflow="fold")
    for row in rows:
        cells = [printable(str(value)) if value else "" for value in row.values()]
        table.add_row(*cells)
    width = None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH
    Console(markup=False, width=width).print(table)


class Follower:
    """Reads the lines that a file gains from now on, like `tail -f`. The file need not exist yet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> list[str]:
        """Returns the whole lines that were added since the last call."""
        try:
            with self._path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                self._offset = min(self._offset, size)  # a resumed run cuts its records back
                file.seek(self._offset)
                data = file.read()
        except OSError:  # not there yet, or a network file system's hiccup
            return []
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole_lines)
        return whole_lines.decode(errors="replace").splitlines()


class Display:
    """Shows the progress of a run of so many steps. Inside `with`, a terminal gets a live line, unless `plain`."""

    def __init__(self, steps: int, console: Console | None = None, plain: bool = False) -> None:
        self._console = console or Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._steps = steps
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal and not plain
        self._progress = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=12, table_column=Column(min_width=6)),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
            console=self._console,
            refresh_per_second=2,
            disable=not self._is_live,
        )
        self._task = self._progress.add_task("loading the model", total=steps)

    def __enter__(self) -> Self:
        if self._is_live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._progress.stop()

    def say(self, text: str, style: str | None = None) -> None:
        """Prints text that stays, above the live line. `style` is one of Rich's, such as "bold"."""
        self._console.print(printable(text), style=style, soft_wrap=not self._is_live)  # live, it wraps at words

    def warn(self, text: str) -> None:
        """Prints a warning of the launcher's own."""
        self.say(f"warning: {text}", "yellow")

    def show_metrics(self, line: dict[str, Any]) -> None:
        """Shows a line of metrics.jsonl: a training step's, an evaluation's or any other."""
        if "reward" in line:
            self._show_step(line)
            return
        if "eval_reward" in line:
            self.say(summaries.evaluation(line), "bold")
            for detail in summaries.details(line):
                self.say(f"  {detail}")
        else:
            self.say(summaries.other_line(line))
        if not self._step_seconds:  # any line shows that the model has loaded
            self._progress.update(self._task, description="first step")

    def _show_step(self, line: dict[str, Any]) -> None:
        self._step_seconds.append(line["seconds"])
        steps_left = self._steps - line["step"]
        time_left = timedelta(seconds=round(statistics.median(self._step_seconds) * steps_left))
        headline = f"step {line['step']}/{self._steps}  {summaries.step(line)}  {time_left} left"
        parts = [headline, *summaries.details(line)]
        if self._is_live:
            self._progress.update(self._task, completed=line["step"], description=printable("\n".join(parts)))
        else:
            self.say("  |  ".join(parts))

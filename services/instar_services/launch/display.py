"""What the user sees of a run: a live line on a terminal, and plain lines anywhere else."""

import re
import statistics
import sys
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_UNSAID = ("step", "version", "eval_reward", "eval_episodes", "eval_failed_episodes")


def printable(text: str) -> str:
    """Errors quote users' and models' text, which must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(rows: list[dict[str, Any]]) -> None:
    table = Table(box=None)
    for name in rows[0]:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(value or "")) for value in row.values()))
    Console(markup=False, width=None if sys.stdout.isatty() else 200).print(table)


class Follower:
    """The lines that a file has gained."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                self._offset = min(self._offset, file.seek(0, 2))  # a resumed run cuts its records back
                file.seek(self._offset)
                data = file.read()
        except OSError:  # not there yet, or a network file system's hiccup
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace").splitlines()


class Display:
    def __init__(self, steps: int, console: Console | None = None, plain: bool = False) -> None:
        self._console = console or Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._steps = steps
        self._seconds: deque[float] = deque(maxlen=10)
        self._live = self._console.is_terminal and not (self._console.is_dumb_terminal or plain)
        columns = SpinnerColumn(), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, console=self._console, refresh_per_second=2, disable=not self._live)
        self._task = self._progress.add_task("loading the model", total=steps)

    def __enter__(self) -> Self:
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._progress.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def show_metrics(self, line: dict[str, Any]) -> None:
        if "reward" not in line:
            figures = {k: v for k, v in line.items() if k not in _UNSAID and v is not None}
            if "eval_reward" in line:
                reward = f"reward {line['eval_reward']:.3f} over {line['eval_episodes']} episodes"
                more = "".join(f", {name.removeprefix('eval_')} {value:.3f}" for name, value in figures.items())
                self.say(f"eval at step {line['step']}: {reward}{more}", "bold")
            else:
                self.say("  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
            if not self._seconds:
                self._progress.update(self._task, description="first step")
            return
        self._seconds.append(line["seconds"])
        left = timedelta(seconds=round(statistics.median(self._seconds) * (self._steps - line["step"])))
        summary = (
            f"step {line['step']}/{self._steps}  reward {line['reward']:.3f}  "
            f"{line['tokens_per_second']:,.0f} tokens/s  lag {line['lag']:.1f}  {left} left"
        )
        if self._live:
            self._progress.update(self._task, completed=line["step"], description=summary)
        else:
            self.say(summary)

"""Shows the user what a live run writes: its metrics, and its services' warnings."""

from pathlib import Path

from instar.records import run_files
from instar.records.metrics_file import parse_metrics
from instar_services.launch import logs
from instar_services.launch.display import Display, Follower


class News:
    """Follows metrics.jsonl and the services' logs, from where each ends when the following begins."""

    def __init__(self, folder: Path, display: Display) -> None:
        self.furthest_step = 0  # that any trainer has reached under this launcher
        self._display = display
        self._metrics = Follower(folder / run_files.METRICS)
        self._logs: dict[str, Follower] = {}

    def follow(self, name: str, log: Path) -> None:
        """Adds a service's log. After a restart of the service, reading goes on where it was."""
        self._logs.setdefault(name, Follower(log))

    def unfollow(self, name: str) -> None:
        """Drops the log of a service that has ended for good."""
        del self._logs[name]

    def show(self) -> None:
        """Shows all that is new since the last call."""
        for text in self._metrics.read():
            entries, _ = parse_metrics(text)  # it may have been read across the cut that a resuming trainer makes
            for line in entries:
                self.furthest_step = max(self.furthest_step, line["step"])
                self._display.show_metrics(line)
        for name, log in self._logs.items():
            for warning in logs.warnings(log.read()):
                self._display.say(f"warning from {name}: {warning}", "yellow")

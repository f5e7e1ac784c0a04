"""The commands that read what a run has recorded."""

import shutil
import signal
from pathlib import Path
from typing import Annotated

import typer

from instar_protocol.errors import InstarError
from instar_services.cli.arguments import Overrides, RunFolder

_SIZE_WITHOUT_TERMINAL = (160, 24)  # columns and lines


def export(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(help="The .parquet or .jsonl file to write.")],
    text: Annotated[bool, typer.Option("--text", help="Add the decoded text.")] = False,
) -> None:
    """Write a run's trajectories, a row for each segment, during the run or after it."""
    from instar.records.export import export as export_rows

    count = export_rows(folder, out, text)
    print(f"Wrote {count} rows to {out}")


def tail(
    folder: RunFolder,
    last: Annotated[int, typer.Option("--last", "-n", min=0, help="Start so many groups back.")] = 10,
    follow: Annotated[bool, typer.Option(help="Go on until the run ends.")] = True,
    whole: Annotated[bool, typer.Option("--whole", help="Show each episode whole, with its context.")] = False,
) -> None:
    """Show a run's groups as they come."""
    from instar_services.launch.tail import tail as show_groups

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    width = None if whole else shutil.get_terminal_size(_SIZE_WITHOUT_TERMINAL).columns
    show_groups(folder, last, follow, width)


def report(
    folder: RunFolder, out: Annotated[Path | None, typer.Option(help="By default report.html in the folder.")] = None
) -> None:
    """Write one HTML file with a run's curves and a browser for its episodes."""
    from instar.records.report import write_report

    if out is None:
        out = folder / "report.html"
    if out.suffix not in (".html", ".htm"):
        raise InstarError(f"cannot write {out}: its name must end in .html")
    write_report(folder, out)
    print(f"The report is in {out.resolve()}")


def replay(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(help="A new folder, for the metrics and the model.")],
    overrides: Overrides = None,
) -> None:
    """Train again on a recorded run's batches, with no engine."""
    from instar_services.trainer.replay import replay as replay_run

    replay_run(folder, out, overrides or ())
    print(f"Finished. The model is in {out / 'final'}")

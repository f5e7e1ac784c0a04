"""The commands that read what a run has recorded."""

import shutil
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from instar.records.terminal import escape_output, printable
from instar_protocol.errors import InstarError
from instar_services.cli.arguments import Overrides, RunFolder

_SIZE_WITHOUT_TERMINAL = (160, 24)  # columns and lines


def export(
    folder: RunFolder,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="With --model: model.name, if that has moved.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The .parquet or .jsonl file to write trajectories to.")] = None,
    text: Annotated[bool, typer.Option("--text", help="With --out: add the decoded text.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="With --out: add a row for each failed episode.")] = False,
    model: Annotated[Path | None, typer.Option(help="A new folder, to write a checkpoint to as a model.")] = None,
    step: Annotated[
        int | None, typer.Option(help="With --model: the checkpoint's step. By default the latest.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, typer.Option(help="With --model: of the weights. By default float32.")
    ] = None,
) -> None:
    """Write a run's trajectories as a table, or one of its checkpoints as a model, during the run or after it."""
    if not out and not model:
        raise InstarError("give --out FILE for the trajectories, or --model FOLDER for a model")
    if not out and (text or failed):
        raise InstarError("--text and --failed go with --out")
    if not model and (step is not None or dtype or overrides):
        raise InstarError("--step, --dtype and overrides go with --model")
    if out:
        from instar.records.export import export as export_rows

        print(f"Wrote {export_rows(folder, out, text, failed)} rows to {out}")
    if model:
        from instar_services.trainer.converting import export_model

        checkpoint = export_model(folder, model, step, dtype or "float32", overrides or ())
        print(f"Wrote {checkpoint} as a model to {model}")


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
    folders: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="A run's folder, or several to compare.")],
    out: Annotated[
        Path | None, typer.Option(help="By default report.html in the first folder, or for several comparison.html.")
    ] = None,
) -> None:
    """Write one HTML file with the findings, curves and episodes of a run, or of several."""
    from instar.records.report import write_report
    from instar_services.config.keys import default_values

    first, *others = folders
    if out is None:
        out = first / ("comparison.html" if others else "report.html")
    if out.suffix not in (".html", ".htm"):
        raise InstarError(f"cannot write {out}: its name must end in .html")
    for name, finding in write_report(first, out, others, default_values()):
        print(printable(f"{name}, {finding}" if others else str(finding)))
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


def regrade(
    folder: RunFolder,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG.toml] [KEY=VALUE]...", help="Today's config. By default the run's own."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A .parquet or .jsonl file, for a row for each episode.")] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Run tools, Env.reset and the functions of ctx.once again.")
    ] = False,
) -> None:
    """Play today's agent and rewards against a run's recorded replies, with no model."""
    from instar.records import run_files
    from instar_services.agent_pool.regrade import regrade as regrade_run
    from instar_services.agent_pool.regrade_output import summary, write_rows
    from instar_services.config import load_config

    if not (folder / run_files.TRAJECTORIES).exists():
        raise InstarError(f"{folder} has no recorded episodes")
    if out and out.suffix not in (".jsonl", ".parquet"):
        raise InstarError(f"cannot write {out}: its name must end in .parquet or .jsonl")
    if out and out.resolve() == (folder / run_files.METRICS).resolve():
        raise InstarError(f"{out} is the run's own metrics file")
    overrides = settings or []
    config_file = folder / run_files.CONFIG
    if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()):
        config_file = Path(overrides.pop(0))
    config = load_config(config_file, overrides, trains=False)

    escape_output()  # agents print here, and their errors are shown
    rows = regrade_run(folder, config, rerun)
    print(*summary(rows), sep="\n")
    if out:
        write_rows(rows, out)
        print(f"Wrote {len(rows)} rows to {out}")

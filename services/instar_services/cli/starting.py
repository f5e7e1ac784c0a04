"""The commands that come before a run: write a project, and try one of its episodes."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from instar.records.terminal import escape_output, printable
from instar_protocol.errors import InstarError
from instar_protocol.messages import FailedEpisode
from instar_services.cli.arguments import ConfigFile, Overrides
from instar_services.config import load_config
from instar_services.launch import exit_codes
from instar_services.launch.demo import write_starter

_MAX_ROW = 10**7  # each earlier row is read, and a generator may have no end


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="By default this folder.")] = Path()) -> None:
    """Write a small project that runs: a config, reward functions and prompts."""
    names = write_starter(folder)
    print(printable(f"Wrote {', '.join(names)} in {folder.resolve()}. Next:"))
    if folder.resolve() != Path.cwd():
        print(printable(f"  cd {shlex.quote(str(folder))}"))
    print('  instar try task.toml --reply "It is 44."\n  instar run task.toml\n  instar report runs/task')


def try_episode(
    config: ConfigFile,
    overrides: Overrides = None,
    row: Annotated[int | None, typer.Option(min=0, max=_MAX_ROW, help="The prompt's row, from 0.")] = None,
    source: Annotated[str | None, typer.Option(help="Take the row from the source of this name.")] = None,
    held_out: Annotated[bool, typer.Option("--eval", help="Take the row from the held-out prompts.")] = False,
    reply: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="What the model answers. Repeat it for each call.")
    ] = None,
    episode: Annotated[
        str | None, typer.Option(metavar="ID", help="Replay this episode of the run in run.dir.")
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="With --episode: run tools, Env.reset and the functions of ctx.once again.")
    ] = False,
) -> None:
    """Play one episode in this process, where print and breakpoint() work, and show its tokens and rewards."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # they would show as escapes. It is read at the import.
    from instar_services.trying.episodes import play, trial_of_record, trial_of_row
    from instar_services.trying.transcript import Transcript

    if episode is not None and (row is not None or source or held_out):
        raise InstarError("--episode has its own prompt, so it takes no --row, --source or --eval")
    if rerun and episode is None:
        raise InstarError("--rerun goes with --episode")
    settings = load_config(config, overrides or (), trains=False)
    console = Console(file=sys.stdout, highlight=False, markup=False, emoji=False, soft_wrap=True)
    escape_output()  # agents print what the model wrote

    if episode is None:
        trial = trial_of_row(settings, "eval" if held_out else "train", source, row or 0)
    else:
        trial = trial_of_record(settings, episode, rerun)
    tried = play(trial, settings, reply or ())
    Transcript(console, tried.kit.chat).show(trial, tried)
    if any(isinstance(outcome, FailedEpisode) for outcome in tried.outcomes):
        raise typer.Exit(exit_codes.FAILED)

"""Lists the commands, and ends the process. A command imports slow modules itself, so that the others stay quick."""

import multiprocessing.util
import os
import shutil
import sys
import traceback
from typing import NoReturn

import typer

from instar.records.terminal import printable
from instar_services.cli import deploying, live, records, starting, training
from instar_services.launch import exit_codes

app = typer.Typer(
    help="Asynchronous reinforcement learning for LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# In the order of `instar --help`.
app.command("init")(starting.init)
app.command("try")(starting.try_episode)
app.command("run")(training.run)
app.command("join")(deploying.join)
app.command("helm-values")(deploying.helm_values)
app.command("check")(training.check)
app.command("eval")(training.evaluate)
app.command("host", hidden=True)(training.host)
app.command("demo")(training.demo)
app.command("serve")(deploying.serve)
app.command("status")(live.status)
app.command("scale")(live.scale)
app.command("export")(records.export)
app.command("tail")(records.tail)
app.command("report")(records.report)
app.command("replay")(records.replay)
app.command("regrade")(records.regrade)


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its code."""
    code = exit_codes.FAILED
    try:
        app()
    except SystemExit as stop:  # Typer ends this way on success too
        code = exit_codes.of_exit(stop)
    except Exception as error:
        if exit_codes.is_explained(error):
            exit_codes.print_error(error)
        else:
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
    _exit_at_once(code)


def _exit_at_once(code: int) -> NoReturn:
    """A thread that is stuck in an agent or a model load would hold up the usual exit without limit."""
    if "multiprocessing.forkserver" in sys.modules:  # which leaves its folder for the usual exit to delete
        shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)

"""The commands that run a piece of a run, or describe one for Kubernetes."""

import contextlib
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from instar.records.terminal import printable
from instar_protocol.errors import InstarError
from instar_services import serving
from instar_services.cli.arguments import MAX_GPUS, ConfigFile, GpuMemory, Overrides, RunFolder
from instar_services.config import load_config
from instar_services.launch import exit_codes, helm, run_folder, slurm_node


class ServiceRole(StrEnum):
    """The choices of `instar serve`."""

    AGENT_POOL = "agent-pool"
    ROUTER = "router"
    ENGINE = "engine"
    TRAINER = "trainer"
    BROADCASTER = "broadcaster"


def serve(
    role: Annotated[ServiceRole, typer.Argument(help="The service to run.")],
    config: ConfigFile,
    overrides: Overrides = None,
    service_id: Annotated[str, typer.Option("--id", help="Its name in the run. By default a new one.")] = "",
    host: Annotated[str, typer.Option(help="The address at which other services reach it.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For metrics and probes. 0 takes a free one.")] = 0,
    frozen: Annotated[bool, typer.Option("--frozen", help="For an engine: serve frozen.model.")] = False,
    job: Annotated[str, typer.Option(hidden=True)] = "",
) -> None:
    """Run one service, on the bus in bus.url or INSTAR_BUS_URL, or else in the live run in run.dir."""
    if frozen and role != ServiceRole.ENGINE:
        raise InstarError("only an engine can be --frozen")
    has_launcher = bool(job)  # only the launcher passes --job
    with exit_codes.supervised() if has_launcher else contextlib.nullcontext():
        settings = load_config(config, overrides or (), trains=job != "eval")
        if role == ServiceRole.TRAINER and not has_launcher and run_folder.is_finished(settings):
            print(run_folder.already_finished(settings))
            return
        placement = serving.find_placement(settings, role, service_id, host, port)
        serving.serve(role, placement, settings, "frozen" if frozen else (job or "train"), has_launcher)


def join(folder: RunFolder) -> None:
    """Fill this machine with engines for a live `instar run --slurm`, until that ends."""
    slurm_node.serve_node(folder.resolve(), index=None)


def helm_values(
    config: ConfigFile,
    gpus: Annotated[int, typer.Option(min=0, max=MAX_GPUS, help="On each node of the cluster. 0 runs on CPUs.")],
    overrides: Overrides = None,
    include: Annotated[
        list[Path] | None, typer.Option(exists=True, help="Another text file or folder that the agent needs.")
    ] = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Print the Helm chart's values for a config: its plan, itself, and its small files."""
    settings = load_config(config, overrides or ())
    values = helm.helm_values(settings, gpus, include or (), _print_note, gpu_memory)
    print(helm.as_text(values))


def _print_note(note: str) -> None:
    print(printable(note), file=sys.stderr)  # stdout is for the values alone

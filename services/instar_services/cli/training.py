"""The commands that launch all of a run's services."""

from pathlib import Path
from typing import Annotated

import typer

from instar_protocol.errors import InstarError
from instar_services import jobs
from instar_services.cli.arguments import MAX_GPUS, ConfigFile, GpuMemory, Overrides
from instar_services.cli.records import report
from instar_services.config import load_config
from instar_services.launch import slurm_node
from instar_services.launch.demo import demo_config, fresh_folder
from instar_services.launch.dry_run import show_plan, show_plan_elsewhere
from instar_services.launch.hosting import host_services
from instar_services.launch.launcher import launch, stop_on_signals
from instar_services.launch.run_folder import FINAL, already_finished, is_finished
from instar_services.launch.targets import choose_target

_MAX_NODES = 4096


def run(
    config: ConfigFile,
    overrides: Overrides = None,
    ray: Annotated[str, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: auto, or HOST:PORT.")] = "",
    slurm: Annotated[bool, typer.Option("--slurm", help="Run on all nodes of the srun around this.")] = False,
    host: Annotated[str, typer.Option(help="On a cluster: the address at which other nodes reach this one.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")] = False,
    nodes: Annotated[
        int | None, typer.Option(min=1, max=_MAX_NODES, help="For --dry-run: assume so many nodes.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, max=MAX_GPUS, help="For --dry-run: assume so many on each.")
    ] = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Train: start a private bus and all five services, and watch over them."""
    settings = load_config(config, overrides or ())
    elsewhere = any(option is not None for option in (nodes, gpus, gpu_memory))
    _check_run_flags(bool(ray), slurm, bool(host), dry_run, elsewhere)
    slurm_index = slurm_node.node_index() if slurm else 0

    if not dry_run and is_finished(settings):
        print(already_finished(settings))
    elif slurm_index > 0:  # srun runs this command on each node, and only the first is the launcher
        if not dry_run:
            slurm_node.serve_node(Path(settings.run.dir), slurm_index)
    elif elsewhere:
        show_plan_elsewhere(settings, nodes, gpus, gpu_memory)
    elif dry_run:
        show_plan(settings, choose_target(ray, slurm, host))
    else:
        target = choose_target(ray, slurm, host)
        stop_on_signals()  # after joining Ray, which sets a handler of its own
        launch(settings, "train", target)
        print(f"Finished. The model is in {Path(settings.run.dir, FINAL)}")


def _check_run_flags(ray: bool, slurm: bool, host: bool, dry_run: bool, elsewhere: bool) -> None:
    on_cluster = ray or slurm
    clashes = [ray and slurm, host and not on_cluster, elsewhere and on_cluster, elsewhere and not dry_run]
    if any(clashes):
        raise InstarError(
            "give at most one of --ray and --slurm, --host with one of them, --nodes, --gpus and "
            "--gpu-memory only with --dry-run and neither"
        )


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Try a model and config before a long run: chat template, log-prob gap, experts and a push."""
    jobs.check(config, overrides or ())


def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[
        str, typer.Option(help="A model's folder or hub id, or a run's checkpoints/step-N. By default model.name.")
    ] = "",
    samples: Annotated[int | None, typer.Option(min=1, help="For each prompt; pass@k goes up to it.")] = None,
) -> None:
    """Score a model on data.eval with the config's agent, without training. Prints one line of JSON last."""
    jobs.evaluate(config, overrides or (), model, samples)


def host(config: ConfigFile, overrides: Overrides = None) -> None:
    """The other end of `instar.launch`."""
    host_services(config, overrides or ())


def demo(overrides: Overrides = None) -> None:
    """Teach a small model to add, in a few minutes on a laptop's CPU."""
    config = demo_config()
    overrides = [f"run.dir={fresh_folder()}", *(overrides or ())]
    run(config, overrides)
    report([Path(load_config(config, overrides).run.dir)])

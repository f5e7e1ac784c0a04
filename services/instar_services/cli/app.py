"""The `instar` command. Each subcommand imports what it needs, so that the others stay quick."""

import contextlib
import copy
import gc
import importlib.util
import itertools
import json
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_services.config import Config, load_config, run_arguments
from instar_services.launch import logs
from instar_services.launch import slurm as slurm_target
from instar_services.launch.display import print_table, printable
from instar_services.launch.dry_run import show_plan
from instar_services.launch.launcher import launch, stand_in
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Service
from instar_services.launch.supervisor import Outside

app = typer.Typer(
    help="Asynchronous reinforcement learning for LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The run's config.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For example train.lr=1e-5.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
GpuMemory = Annotated[
    float | None,
    typer.Option(min=1, metavar="GIB", help="For another place: assume so much on each GPU. By default 80."),
]

_UNTRACKED = ("log.tensorboard=false", "log.wandb=")


class ServiceRole(StrEnum):
    AGENT_POOL = "agent-pool"
    ROUTER = "router"
    ENGINE = "engine"
    TRAINER = "trainer"
    BROADCASTER = "broadcaster"


@app.command()
def run(
    config: ConfigFile,
    overrides: Overrides = None,
    ray: Annotated[str, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: auto, or HOST:PORT.")] = "",
    slurm: Annotated[bool, typer.Option("--slurm", help="Run on all nodes of the srun around this.")] = False,
    host: Annotated[str, typer.Option(help="On a cluster: the address at which other nodes reach this one.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")] = False,
    nodes: Annotated[int | None, typer.Option(min=1, max=4096, help="For --dry-run: assume so many nodes.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, max=256, help="For --dry-run: assume so many on each.")] = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Train: start a private bus and all five services, and watch over them."""
    settings = load_config(config, overrides or ())
    imagined = (nodes, gpus, gpu_memory) != (None, None, None)
    if (ray and slurm) or (host and not (ray or slurm)) or (imagined and (ray or slurm or not dry_run)):
        raise InstarError(
            "give at most one of --ray and --slurm, --host with one of them, --nodes, --gpus and "
            "--gpu-memory only with --dry-run and neither"
        )
    if slurm and (index := slurm_target.node_index()):
        if not dry_run:
            slurm_target.serve_node(Path(settings.run.dir), index)
        return
    target = slurm_target.Allocation(host) if slurm else _ray_cluster(ray, host) if ray else Machine()
    if dry_run:
        show_plan(settings, target, nodes, gpus, gpu_memory)
        return
    _launch(settings, "train", target)
    print(f"Finished. The model is in {Path(settings.run.dir, 'final')}")


@app.command()
def join(folder: RunFolder) -> None:
    """Fill this machine with engines for a live `instar run --slurm`, until that ends."""
    slurm_target.serve_node(folder.resolve(), None)


@app.command("helm-values")
def helm_values(
    config: ConfigFile,
    gpus: Annotated[int, typer.Option(min=0, max=256, help="On each node of the cluster. 0 runs on CPUs.")],
    overrides: Overrides = None,
    include: Annotated[
        list[Path] | None, typer.Option(exists=True, help="Another text file or folder that the agent needs.")
    ] = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Print the Helm chart's values for a config: its plan, itself, and its small files."""
    from instar_services.launch import helm

    settings = load_config(config, overrides or ())
    values = helm.helm_values(
        settings, gpus, include or (), lambda note: print(printable(note), file=sys.stderr), gpu_memory
    )
    print(helm.as_text(values))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Try a model and config before a long run: chat template, log-prob gap, experts and a push."""
    from instar.records.run_files import FINDINGS

    folder = _scratch_folder("check")
    _launch(
        load_config(config, [*(overrides or ()), f"run.dir={folder}", "run.name=", *_UNTRACKED]), "check", Machine()
    )
    findings = json.loads((folder / FINDINGS).read_text())
    for finding in findings:
        print(printable(f"{'ok  ' if finding['passed'] else 'FAIL'}  {finding['topic']}: {finding['detail']}"))
    if not all(finding["passed"] for finding in findings):
        raise InstarError(f"the check failed; the services' logs are in {folder / 'logs'}")
    shutil.rmtree(folder)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[
        str, typer.Option(help="A model's folder or hub id, or a run's checkpoints/step-N. By default model.name.")
    ] = "",
    samples: Annotated[int | None, typer.Option(min=1, help="For each prompt; pass@k goes up to it.")] = None,
) -> None:
    """Score a model on data.eval with the config's agent, without training. Prints one line of JSON last."""
    from instar.records.run_files import METRICS

    scratch = _scratch_folder("eval")
    settings = load_config(
        config, [*(overrides or ()), f"run.dir={scratch / 'run'}", "run.name=", *_UNTRACKED], trains=False
    )
    if not settings.data.eval:
        raise InstarError("instar eval needs prompts in data.eval")
    if model and Path(model, "instar.json").exists():
        from instar_services.trainer.service import convert_checkpoint

        own = Path(model).resolve().parents[1] / "config.toml"
        convert_checkpoint(
            load_config(own) if own.exists() else copy.deepcopy(settings), Path(model), scratch / "model"
        )
        model = str(scratch / "model")
    elif model and Path(Path(model).parts[0]).exists() and not Path(model, "config.json").exists():
        raise InstarError(f"--model: {model} is neither a model's folder, such as a run's final, nor a checkpoint")
    settings.model.name = str(Path(model).resolve()) if model and Path(model).is_dir() else model or settings.model.name
    settings.eval.samples_per_prompt = samples or settings.eval.samples_per_prompt
    settings.train = settings.train.for_eval()
    _launch(settings, "eval", Machine())
    figures = json.loads((scratch / "run" / METRICS).read_text())
    print(json.dumps({name.removeprefix("eval_"): v for name, v in figures.items() if name.startswith("eval_")}))
    shutil.rmtree(scratch)


@app.command(hidden=True)
def host(config: ConfigFile, overrides: Overrides = None) -> None:
    """The other end of `instar.launch`."""
    pipe, sys.stdout, ended = sys.stdout, sys.stderr, threading.Event()

    def ready(address: BusAddress, trainer: Service) -> None:
        # It is too late to keep the script's threads from spinning, so they leave half the cores to the engines.
        sharers = 2 if trainer.contends else 1
        threads = 0 if "OMP_NUM_THREADS" in os.environ else max(1, trainer.threads // sharers)
        print(json.dumps(run_arguments(settings, address) | {"threads": threads}), file=pipe, flush=True)

    def wait_for_parent() -> None:
        sys.stdin.read()
        ended.set()

    threading.Thread(target=wait_for_parent, daemon=True).start()
    try:
        settings = load_config(config, overrides or ())
        if settings.train.ranks > 1:
            raise InstarError("instar.launch() has one rank; for more, name the loop in train.loop")
        _launch(settings, "train", Machine(), Outside(ready, ended))
    except (InstarError, OSError) as error:
        print(json.dumps({"error": str(error)}), file=pipe, flush=True)


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Teach a small model to add, in a few minutes on a laptop's CPU."""
    package = Path(__file__).parents[1]
    example = package / "demo" if (package / "demo").is_dir() else package.parents[1] / "examples" / "addition"
    folders = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    fresh = next(folder for folder in folders if not folder.exists())
    config, changes = example / "addition.toml", [f"run.dir={fresh}", *(overrides or ())]
    run(config, changes)
    report(Path(load_config(config, changes).run.dir))


@app.command()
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
    from instar_protocol.actor import GARBAGE_THRESHOLD, Placement
    from instar_services.launch.status import find_bus

    if frozen and role != ServiceRole.ENGINE:
        raise InstarError("only an engine can be --frozen")
    settings = load_config(config, overrides or (), trains=job != "eval")
    credentials = Credentials.from_environment(take=True)
    if url := settings.bus.url or os.environ.get("INSTAR_BUS_URL"):
        address = BusAddress(url, settings.run.name, credentials)
    else:
        try:
            address, _ = find_bus(Path(settings.run.dir), credentials)
        except InstarError as error:
            raise InstarError(f"serve needs bus.url or INSTAR_BUS_URL, since {error}") from None
    logs.configure()
    placement = Placement(address, service_id or f"{role}-{os.urandom(3).hex()}", host, port)
    if role == ServiceRole.TRAINER:
        importlib.import_module("instar_services.preload")
    elif role != ServiceRole.ENGINE:
        gc.set_threshold(GARBAGE_THRESHOLD)
    module = importlib.import_module(f"instar_services.{role.replace('-', '_')}.service")
    if role != ServiceRole.TRAINER:
        module.build(placement, settings, "frozen" if frozen else job or "train").main()
        return
    with contextlib.nullcontext() if job or os.environ.get("RANK", "0") != "0" else stand_in(settings, address):
        module.serve(placement, settings, job or "train")


@app.command()
def status(folder: RunFolder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the services of a live run."""
    from instar_services.launch.status import services

    rows = services(folder)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(rows)


@app.command()
def scale(
    folder: RunFolder,
    changes: Annotated[list[str], typer.Argument(metavar="ROLE=N...", help="engine, frozen, agent-pool or router.")],
) -> None:
    """Change how many replicas a live `instar run` has. Those that leave finish their work first."""
    from instar_services.launch import status

    pairs = [change.partition("=") for change in changes]
    for role, _, count in pairs:
        if role not in status.SCALABLE or not count.isdecimal() or int(count) > 1024:
            raise InstarError(
                f"each change must be ROLE=N, with N up to 1024 and ROLE one of {', '.join(status.SCALABLE)}"
            )
    status.scale(folder, {role: int(count) for role, _, count in pairs})
    print(f"Scaling to {' '.join(changes)}")


@app.command()
def export(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(help="The .parquet or .jsonl file to write.")],
    text: Annotated[bool, typer.Option("--text", help="Add the decoded text.")] = False,
) -> None:
    """Write a run's trajectories, a row for each segment, during the run or after it."""
    from instar.records.export import export

    print(f"Wrote {export(folder, out, text)} rows to {out}")


@app.command()
def tail(
    folder: RunFolder,
    last: Annotated[int, typer.Option("--last", "-n", min=0, help="Start so many groups back.")] = 10,
    follow: Annotated[bool, typer.Option(help="Go on until the run ends.")] = True,
    whole: Annotated[bool, typer.Option("--whole", help="Show each episode whole, with its context.")] = False,
) -> None:
    """Show a run's groups as they come."""
    from instar_services.launch.tail import tail

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    tail(folder, last, follow, None if whole else shutil.get_terminal_size((160, 24)).columns)


@app.command()
def report(
    folder: RunFolder, out: Annotated[Path | None, typer.Option(help="By default report.html in the folder.")] = None
) -> None:
    """Write one HTML file with a run's curves and a browser for its episodes."""
    from instar.records.report import write_report

    out = out or folder / "report.html"
    if out.suffix not in (".html", ".htm"):
        raise InstarError(f"cannot write {out}: its name must end in .html")
    write_report(folder, out)
    print(f"The report is in {out.resolve()}")


@app.command()
def replay(
    folder: RunFolder,
    out: Annotated[Path, typer.Option(help="A new folder, for the metrics and the model.")],
    overrides: Overrides = None,
) -> None:
    """Train again on a recorded run's batches, with no engine."""
    from instar_services.trainer.replay import replay

    replay(folder, out, overrides or ())
    print(f"Finished. The model is in {out / 'final'}")


def _scratch_folder(job: str) -> Path:
    return Path(tempfile.gettempdir(), f"instar-{job}-{os.urandom(6).hex()}")


def _ray_cluster(address: str, host: str) -> Machine:
    if not importlib.util.find_spec("ray"):
        raise InstarError("--ray needs Ray on every node: pip install ray")
    from instar_services.launch.ray_cluster import RayCluster

    return RayCluster(address, host)


def _launch(config: Config, job: str, target: Machine, outside: Outside | None = None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, _interrupt)
    launch(config, job, target, outside)


def _interrupt(number: int, _: object) -> None:
    for repeated in (signal.SIGTERM, signal.SIGHUP):  # a container's wrapper passes on the one that it got too
        signal.signal(repeated, lambda *_: None)
    name = signal.Signals(number).name
    print(f"\ninstar: stopping on {name}, once the trainer has saved; Ctrl-C stops at once", file=sys.stderr)
    sys.exit(128 + number)


def main() -> None:
    code = 1
    try:
        app()
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except (ConnectionError, TimeoutError):  # these pass, so the launcher should try again
        traceback.print_exc()
    except (InstarError, OSError) as error:
        print(logs.ERROR_PREFIX + printable(str(error) or repr(error)), file=sys.stderr)
    except Exception:
        traceback.print_exc()
    # A thread that is stuck in an agent or a model load would hold up the usual exit without limit.
    if "multiprocessing.forkserver" in sys.modules:  # it leaves this to the usual exit
        shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)

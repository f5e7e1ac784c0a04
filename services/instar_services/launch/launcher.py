"""Checks a run, starts its bus, hands its services to the supervisor, and ends them all."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path

from instar.run import records
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_services.backends import engine_backend
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.launch import preflight, status
from instar_services.launch.display import Display
from instar_services.launch.machine import Machine
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import Node, Service, plan_services, vllm_memory_share
from instar_services.launch.processes import Children
from instar_services.launch.supervisor import Outside, Supervisor
from instar_services.launch.trackers import check_trackers, tracking

_GRACE_SECONDS = 3.0
_SAVE_SECONDS = 600.0


def launch(config: Config, job: str, target: Machine, outside: Outside | None = None) -> None:
    """Returns only if the trainer finished its job: "train", "check" or "eval"."""
    folder, display = Path(config.run.dir), Display(config.train.steps, plain=outside is not None)
    backend = prepare(config, job, target)
    server = None if config.bus.url else find_server(config.bus.server, display.say)

    with claim(config), Children(folder / "logs") as children, target.opened(config, children):
        if server:
            address = start_server(server, folder / "bus", config.run.name, children, target.host)
        else:
            address = BusAddress(config.bus.url or "", config.run.name, Credentials.from_environment())
        verb = {"train": "Training", "check": "Checking", "eval": "Evaluating"}[job]
        display.say(f"{verb} {config.model.name} with the {backend} engine in {folder}")
        plan = _planner(config, job, target, fixed_memory=backend == "vllm")
        supervisor = Supervisor(
            folder, address, children, target, display, plan, config.run.hang_timeout, job == "train", outside
        )
        with status.advertise(folder, address, private=server is not None), display, tracking(config, display.say):
            grace = _GRACE_SECONDS
            try:
                asyncio.run(supervisor.run())
            except SystemExit:  # by a signal; Ctrl-C cuts the wait short
                grace = _SAVE_SECONDS
                raise
            finally:
                children.stop([name for name in children.running if name.startswith("trainer")], grace)
                children.stop([name for name in children.running if name != "bus"], _GRACE_SECONDS)
                children.stop(children.running, _GRACE_SECONDS)


def plan_for(config: Config, job: str, target: Machine) -> list[Service]:
    nodes = [Node(node.cores, 0) for node in target.nodes] if config.model.device == "cpu" else target.nodes
    services = plan_services(config, nodes, job)
    target.check(services)
    return services


def prepare(config: Config, job: str, target: Machine) -> str:
    """Finds what mistakes it can, and fits the config to the target. Returns the engines' backend."""
    on_gpu = config.model.device != "cpu" and any(node.gpus for node in target.nodes)
    target.adapt(config)
    share = vllm_memory_share(plan_for(config, job, target))
    preflight.check_files(config)
    preflight.check_trainer(config, on_gpu)
    check_trackers(config)
    models = {"model.name": config} | ({"frozen.model": config.for_frozen()} if config.frozen.model else {})
    for key, served in reversed(models.items()):
        preflight.check_model(served.model.name, key)
        backend = engine_backend(served, on_gpu)
        if backend == "vllm" and share:
            served.engine.vllm.setdefault("gpu_memory_utilization", share)
    return backend


def _planner(
    config: Config, job: str, target: Machine, fixed_memory: bool
) -> Callable[[dict[str, int]], list[Service]]:
    first_share = vllm_memory_share(plan_for(config, job, target)) or 1

    def plan(counts: dict[str, int]) -> list[Service]:
        nonlocal config
        changed = copy.deepcopy(config)
        for role, count in counts.items():
            getattr(changed, status.SCALABLE[role]).replicas = count
        services = plan_for(changed, job, target)
        if fixed_memory and (vllm_memory_share(services) or 1) < first_share:
            raise InstarError("no GPU is free for another engine; start one elsewhere with `instar serve engine`")
        config = changed
        return services

    return plan


@contextlib.contextmanager
def stand_in(config: Config, address: BusAddress) -> Iterator[None]:
    """For a trainer with no launcher above it: what that would do for the run's folder."""
    preflight.check_files(config)
    check_trackers(config)
    folder = Path(config.run.dir)
    with claim(config), status.advertise(folder, address, private=False), tracking(config, print, show_progress=True):
        yield


@contextlib.contextmanager
def claim(config: Config) -> Iterator[None]:
    """Takes the folder for this run, unless that would overwrite another's work."""
    folder = Path(config.run.dir)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "run.lock").exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with records.lock(folder / "run.lock", f"a run is live in {folder}"):
        if saved := records.checkpoints(folder):
            check_resume(config, load_config(folder / records.CONFIG), int(saved[-1].name.removeprefix("step-")))
        elif (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")
        records.replace_file(folder / records.CONFIG, dump_config(config))
        yield

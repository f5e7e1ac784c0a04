"""Checks a run, starts its bus, hands its services to the supervisor, and ends them all."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from instar.records import run_files
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.config.backends import engine_backend
from instar_services.launch import preflight, status
from instar_services.launch.display import Display
from instar_services.launch.machine import Machine
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import Service, plan_services, vllm_memory_share
from instar_services.launch.processes import Children
from instar_services.launch.sizes import Sizes, check_disk, served_configs, size_plan
from instar_services.launch.supervisor import Outside, Supervisor
from instar_services.launch.trackers import check_trackers, tracking

_GRACE_SECONDS = 3.0
_SAVE_SECONDS = 600.0


def launch(config: Config, job: str, target: Machine, outside: Outside | None = None) -> None:
    """Returns only if the trainer finished its job: "train", "check" or "eval"."""
    folder, display = Path(config.run.dir), Display(config.train.steps, plain=outside is not None)
    backend, sizes = prepare(config, job, target, own_loop=outside is not None)
    if sizes:
        sizes.refuse_problems()
        for warning in dict.fromkeys(sizes.warnings):
            display.say(f"warning: {warning}", "yellow")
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


def plan_for(config: Config, job: str, target: Machine, running: Iterable[Service] = ()) -> list[Service]:
    """The config's services on the target's nodes."""
    nodes = [replace(node, gpus=0) for node in target.nodes] if config.model.device == "cpu" else target.nodes
    services = plan_services(config, nodes, job, running)
    target.check(services)
    return services


def prepare(
    config: Config, job: str, target: Machine, own_loop: bool = False, always_size: bool = False
) -> tuple[str, Sizes | None]:
    """Finds what mistakes it can, and fits the config to the target. Returns the engines' backend, and the sizes.

    Sizing takes seconds, so on CPUs it needs `always_size`. With `own_loop`, a script of the user's is the trainer.
    """
    on_gpu = config.model.device != "cpu" and any(node.gpus for node in target.nodes)
    target.adapt(config)
    services = plan_for(config, job, target)
    has_images = preflight.check_files(config)
    preflight.check_trainer(config, on_gpu)
    check_trackers(config)
    served = served_configs(config)
    for key, each in served.items():
        preflight.check_model(each.model.name, key)
    backends = {key: engine_backend(each, on_gpu) for key, each in served.items()}

    sizes = None
    if config.run.check_sizes and (on_gpu or always_size):
        sizes = size_plan(config, backends, services, target.nodes, has_images, own_loop)
        if job == "train":
            check_disk(config, sizes)
    if share := vllm_memory_share(services):
        for key, each in served.items():
            if backends[key] == "vllm":
                each.engine.vllm.setdefault("gpu_memory_utilization", share)
    return backends["model.name"], sizes


def _planner(
    config: Config, job: str, target: Machine, fixed_memory: bool
) -> Callable[[dict[str, int]], list[Service]]:
    running = plan_for(config, job, target)
    first_share = vllm_memory_share(running) or 1

    def plan(counts: dict[str, int]) -> list[Service]:
        nonlocal config, running
        changed = copy.deepcopy(config)
        for role, count in counts.items():
            getattr(changed, status.SCALABLE[role]).replicas = count
        services = plan_for(changed, job, target, running)
        if fixed_memory and (vllm_memory_share(services) or 1) < first_share:
            raise InstarError("no GPU is free for another engine; start one elsewhere with `instar serve engine`")
        config = changed
        running = services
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
    with run_files.lock(folder / "run.lock", f"a run is live in {folder}"):
        if saved := run_files.checkpoints(folder):
            check_resume(config, load_config(folder / run_files.CONFIG), int(saved[-1].name.removeprefix("step-")))
        elif (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")
        run_files.replace_file(folder / run_files.CONFIG, dump_config(config))
        yield

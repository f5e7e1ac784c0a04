"""Checks a run, starts its bus, hands its services to the supervisor, and ends them all."""

import asyncio
import contextlib
import copy
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path

from instar.run import records
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_services.backends import engine_backend
from instar_services.config import Config, check_resume, dump_config, load_config
from instar_services.launch import preflight, status
from instar_services.launch.display import Display
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import Service, plan_services, usable_cores, visible_gpus, vllm_memory_share
from instar_services.launch.processes import Children
from instar_services.launch.supervisor import Outside, Supervisor

_GRACE_SECONDS = 3.0
_SAVE_SECONDS = 600.0


def launch(config: Config, job: str = "train", outside: Outside | None = None) -> None:
    """Returns only if the trainer finished its job: "train", "check" or "eval"."""
    folder, display = Path(config.run.dir), Display(config.train.steps, plain=outside is not None)
    gpus = [] if config.model.device == "cpu" else visible_gpus()
    preflight.check_files(config)
    preflight.check_trainer(config, gpus)
    plan_services(config, usable_cores(), gpus, job)
    models = {"model.name": config} | ({"frozen.model": config.for_frozen()} if config.frozen.model else {})
    for key, served in reversed(models.items()):
        preflight.check_model(served.model.name, key)
        backend = engine_backend(served, on_gpu=bool(gpus))
        if backend == "vllm" and (share := vllm_memory_share(config, gpus, job)):
            served.engine.vllm.setdefault("gpu_memory_utilization", share)
    server = None if config.bus.url else find_server(config.bus.server, display.say)

    with _claim(config), Children(folder / "logs") as children:
        records.replace_text(folder / "config.toml", dump_config(config))
        if server:
            address = start_server(server, folder / "bus", config.run.name, children)
        else:
            address = BusAddress(config.bus.url or "", config.run.name, Credentials.from_environment())
        verb = {"train": "Training", "check": "Checking", "eval": "Evaluating"}[job]
        display.say(f"{verb} {config.model.name} with the {backend} engine in {folder}")
        plan = _planner(config, gpus, job, fixed_memory=backend == "vllm")
        supervisor = Supervisor(
            folder, address, children, display, plan, config.run.hang_timeout, job == "train", outside
        )
        with status.advertise(folder, address, private=server is not None), display:
            grace = _GRACE_SECONDS
            try:
                asyncio.run(supervisor.run())
            except SystemExit:  # by a signal; a second one cuts the wait short
                grace = _SAVE_SECONDS
                raise
            finally:
                children.stop([name for name in children.running if name.startswith("trainer")], grace)
                children.stop([name for name in children.running if name != "bus"], _GRACE_SECONDS)
                children.stop(children.running, _GRACE_SECONDS)


def _planner(
    config: Config, gpus: list[str], job: str, fixed_memory: bool
) -> Callable[[dict[str, int]], list[Service]]:
    first_share = vllm_memory_share(config, gpus, job) or 1

    def plan(counts: dict[str, int]) -> list[Service]:
        nonlocal config
        changed = copy.deepcopy(config)
        for role, count in counts.items():
            getattr(changed, status.SCALABLE[role]).replicas = count
        if fixed_memory and (vllm_memory_share(changed, gpus, job) or 1) < first_share:
            raise InstarError("no GPU is free for another engine; start one elsewhere with `instar serve engine`")
        services, config = plan_services(changed, usable_cores(), gpus, job), changed
        return services

    return plan


@contextlib.contextmanager
def _claim(config: Config) -> Iterator[None]:
    """Takes the folder for this run, unless that would overwrite another's work."""
    folder = Path(config.run.dir)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "run.lock").exists():
        raise InstarError(f"{folder} holds files that are not a run's; choose another run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "run.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InstarError(f"a run is live in {folder}") from None
        if saved := records.checkpoints(folder):
            check_resume(config, load_config(folder / "config.toml"), int(saved[-1].name.removeprefix("step-")))
        elif (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another run.dir")
        yield

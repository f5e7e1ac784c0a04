"""The way from a checked config to a live run: plan it, start the bus, supervise the services, and end them all."""

import asyncio
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from instar_protocol.access import BusAddress, Credentials
from instar_services.config import Config
from instar_services.config.backends import engine_backend
from instar_services.launch import exit_codes, preflight, status
from instar_services.launch.display import Display
from instar_services.launch.machine import Machine
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.plan import is_trainer, usable_nodes, vllm_memory_share
from instar_services.launch.processes import Children
from instar_services.launch.run_folder import checkpoint_step, claim
from instar_services.launch.scaling import Layout
from instar_services.launch.sizes import Sizes, check_disk, served_configs, size_plan
from instar_services.launch.supervisor import BUS, OutsideTrainer, Supervisor
from instar_services.launch.trackers import check_trackers, tracking

_GRACE_SECONDS = 3.0  # between SIGTERM and SIGKILL
_CLOSE_SECONDS = 15.0  # the same, for an agent pool, which closes its environments
_SAVE_SECONDS = 600.0  # the same, for a trainer that has a checkpoint to write
_VERBS = {"train": "Training", "check": "Checking", "eval": "Evaluating"}


@dataclass(frozen=True)
class RunPlan:
    """All that is decided about a run before any process starts."""

    layout: Layout  # its services, with the node and GPUs of each
    backend: str  # of the policy's engines
    sizes: Sizes  # its memory and disk; empty if they were not estimated


def launch(config: Config, job: str, target: Machine, outside: OutsideTrainer | None = None) -> None:
    """Runs a job ("train", "check" or "eval") on the target. Returns only if the trainer finished it."""
    plan = plan_run(config, job, target, own_loop=outside is not None)
    plan.sizes.refuse_problems()
    display = Display(config.train.steps, plain=outside is not None)
    for warning in dict.fromkeys(plan.sizes.warnings):
        display.warn(warning)

    folder = Path(config.run.dir)
    server = None if config.bus.url else find_server(config.bus.server, display.say)
    with claim(config, display.warn), Children(folder / "logs") as children, target.opened(config, children):
        if server:
            address = start_server(server, folder / "bus", config.run.name, children, target.host)
        else:
            address = BusAddress(config.bus.url or "", config.run.name, Credentials.from_environment())
        display.say(f"{_VERBS[job]} {config.model.name} with the {plan.backend} engine in {folder}")
        supervisor = Supervisor(
            folder=folder,
            address=address,
            children=children,
            target=target,
            display=display,
            layout=plan.layout,
            fixed_memory=plan.backend == "vllm",
            hang_seconds=config.run.hang_timeout,
            may_restart=job == "train",
            outside=outside,
        )
        with status.advertise(folder, address, private=server is not None), display, tracking(config, display.say):
            try:
                _supervise(supervisor, children)
            except (SystemExit, KeyboardInterrupt):
                if job == "train":
                    print(f"instar: {_how_to_go_on(folder)}", file=sys.stderr)
                raise


def plan_run(config: Config, job: str, target: Machine, own_loop: bool = False, always_size: bool = False) -> RunPlan:
    """Places the services, checks what they need, and sizes them. Raises InstarError for a mistake.

    This is the last step that changes the config: it sets what depends on the target, such as shares of a GPU.
    Sizing takes seconds, so on CPUs it needs `always_size`. With `own_loop`, a script of the user's is the trainer.
    """
    target.adapt(config)
    layout = Layout(config, job, target)

    on_gpu = any(node.gpus for node in usable_nodes(config, target.nodes))
    has_images = preflight.check_files(config)
    preflight.check_trainer(config, on_gpu)
    check_trackers(config)
    served = served_configs(config)
    for key, model_config in served.items():
        preflight.check_model(model_config.model.name, key)
    backends = {key: engine_backend(model_config, on_gpu) for key, model_config in served.items()}

    sizes = Sizes()
    if config.run.check_sizes and (on_gpu or always_size):
        sizes = size_plan(config, backends, layout.services, target.nodes, has_images, own_loop)
        if job == "train":
            check_disk(config, sizes)
    share = vllm_memory_share(layout.services)
    for key, model_config in served.items():
        if share and backends[key] == "vllm":  # for a shared GPU that sizing has not split
            model_config.engine.vllm.setdefault("gpu_memory_utilization", share)
    return RunPlan(layout, backends["model.name"], sizes)


def stop_on_signals() -> None:
    """Turns SIGINT, SIGTERM and SIGHUP into a SystemExit, on which `launch` lets the trainer save."""
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run must outlive its terminal
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(number: int, _: object) -> None:
    for repeated in (signal.SIGTERM, signal.SIGHUP):  # a container's wrapper passes on the signal that it got too
        signal.signal(repeated, _do_nothing)
    name = signal.Signals(number).name
    print(f"\ninstar: stopping on {name}, after any update under way; Ctrl-C stops at once", file=sys.stderr)
    sys.exit(exit_codes.for_signal(number))


def _how_to_go_on(folder: Path) -> str:
    if step := checkpoint_step(folder):
        return f"stopped. The same command goes on from the checkpoint of step {step}"
    return "stopped with no checkpoint. The same command starts over"


def _do_nothing(*_: object) -> None:
    """A signal handler that, unlike SIG_IGN, child processes do not inherit."""


def _supervise(supervisor: Supervisor, children: Children) -> None:
    """However the run ends, the trainer stops first, so that it can save, and the bus stops last."""
    trainer_grace = _GRACE_SECONDS
    try:
        asyncio.run(supervisor.run())
    except SystemExit:  # by a signal; a Ctrl-C cuts the wait short
        trainer_grace = _SAVE_SECONDS
        raise
    finally:
        children.stop([name for name in children.running if is_trainer(name)], trainer_grace)
        children.stop([name for name in children.running if name.startswith("agent-pool")], _CLOSE_SECONDS)
        children.stop([name for name in children.running if name != BUS], _GRACE_SECONDS)
        children.stop(children.running, _GRACE_SECONDS)

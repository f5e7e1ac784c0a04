"""`instar.connect` and `instar.launch`: the two ways for a training loop to get its `Run`."""

import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from instar.run.handle import Run
from instar.run.handover import handed_over_arguments
from instar.run.hosting import HostedServices
from instar.run.settings import RunSettings
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import Placement
from instar_protocol.errors import InstarError

# The arguments that a run cannot do without, and the environment variables that may give them.
_REQUIRED = {"bus_url": "INSTAR_BUS_URL", "name": "INSTAR_RUN_NAME", "dir": "INSTAR_RUN_DIR"}


def connect(
    bus_url: str | None = None,
    *,
    name: str | None = None,
    dir: str | Path | None = None,
    token: str | None = None,
    seed: int | None = None,
    engines: int | None = None,
    host: str | None = None,
    port: int | None = None,
    timeout: float | None = None,
    consistency_tolerance: float | None = None,
    routing_replay: bool | None = None,
    push_timeout: float | None = None,
    delta_pushes: bool | None = None,
    retention_gb: float | None = None,
    reference_check: bool | None = None,
    stall_timeout: float | None = None,
) -> Run:
    """Joins a run as its trainer.

    In a `train.loop` file, each argument that is left out comes from the config. Elsewhere these defaults apply.

    Args:
        bus_url: The NATS server. By default INSTAR_BUS_URL.
        name: The run's name on that bus. By default INSTAR_RUN_NAME.
        dir: The folder for the run's metrics, trajectories and checkpoints. By default INSTAR_RUN_DIR.
        token: The bus's token. By default INSTAR_BUS_TOKEN.
        seed: Seeds the prompts' order and the sampling. By default 0.
        engines: How many engines the first publish waits for. By default 1.
        host: The address at which engines reach this process. By default loopback.
        port: The port that serves this process's metrics. By default a free one.
        timeout: Seconds, for each wait for a service or for the next group. By default 1800.
        consistency_tolerance: As `train.consistency_tolerance` in the config.
        routing_replay: Whether the trainer uses the experts that the engine chose. By default it does, if the model
            has experts and the engines can report them.
        push_timeout: As `engine.push_timeout`.
        delta_pushes: As `engine.delta_pushes`.
        retention_gb: As `bus.retention_gb`.
        reference_check: As `train.reference_check`.
        stall_timeout: Seconds that the loop may stand still, before this process exits for something to restart it.
            By default 0, which only warns.
    """
    # This must stay the first statement, where the locals are just the arguments.
    given = {argument: value for argument, value in locals().items() if value is not None}
    from_environment = {argument: os.environ.get(variable) for argument, variable in _REQUIRED.items()}
    return _open_run(from_environment | handed_over_arguments() | given)


def launch(config: str | Path, *overrides: str) -> Run:
    """Starts a bus and all services but the trainer, and joins them as their trainer.

    `config` is a TOML file, and each override has the form "key=value". The services end when the run closes.
    """
    services = HostedServices(config, overrides)
    try:
        torch.set_num_threads(services.trainer_threads or torch.get_num_threads())
        return _open_run(services.connect_arguments, services)
    except BaseException:
        services.stop()
        raise


def _open_run(arguments: dict[str, Any], services: HostedServices | None = None) -> Run:
    """Makes the run. Beside the arguments of `connect`, a launcher may give `credentials` and `config`, as dicts."""
    for argument, variable in _REQUIRED.items():
        if not arguments.get(argument):
            raise InstarError(f"instar.connect() needs `{argument}`, or {variable} in the environment")
    rest = dict(arguments)

    launchers_credentials = rest.pop("credentials", None)
    credentials = Credentials(**launchers_credentials) if launchers_credentials else Credentials.from_environment()
    if "token" in rest:
        credentials = dataclasses.replace(credentials, token=rest.pop("token"))
    address = BusAddress(rest.pop("bus_url"), rest.pop("name"), credentials)
    placement = Placement(address, "trainer", rest.pop("host", "127.0.0.1"), rest.pop("port", 0))

    sections = {section: SimpleNamespace(**keys) for section, keys in rest.pop("config", {}).items()}
    folder = Path(rest.pop("dir"))
    return Run(placement, RunSettings(folder, **rest), SimpleNamespace(**sections), services)

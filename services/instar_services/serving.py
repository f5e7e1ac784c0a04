"""`instar serve`: runs one service in this process. The launcher starts each of its services this way too."""

import contextlib
import gc
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import GARBAGE_THRESHOLD, Placement
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch import logs, preflight, status
from instar_services.launch.run_folder import claim
from instar_services.launch.trackers import check_trackers, tracking


def find_placement(config: Config, role: str, service_id: str, host: str, port: int) -> Placement:
    """Returns the service's bus, id and address. With no `service_id`, it gets a new one."""
    if not service_id:
        service_id = f"{role}-{os.urandom(3).hex()}"
    return Placement(_find_bus(config), service_id, host, port)


def serve(role: str, placement: Placement, config: Config, job: str, has_launcher: bool) -> None:
    """Runs the service until it ends. Only its own module is imported, so that the light services need no torch."""
    logs.configure()
    if role == "trainer":
        _serve_trainer(placement, config, job, has_launcher)
        return
    if role != "engine":
        gc.set_threshold(GARBAGE_THRESHOLD)
    module = importlib.import_module(f"instar_services.{role.replace('-', '_')}.service")
    module.build(placement, config, job).main()


def _serve_trainer(placement: Placement, config: Config, job: str, has_launcher: bool) -> None:
    importlib.import_module("instar_services.preload")
    from instar_services.trainer import service

    is_rank_0 = os.environ.get("RANK", "0") == "0"
    with contextlib.ExitStack() as stack:
        if is_rank_0 and not has_launcher:
            stack.enter_context(_in_place_of_launcher(config, placement.bus))
        service.serve(placement, config, job)


@contextlib.contextmanager
def _in_place_of_launcher(config: Config, address: BusAddress) -> Iterator[None]:
    """Does for the run's folder what a launcher would: checks, claims and advertises it, and shows its metrics."""
    preflight.check_files(config)
    check_trackers(config)
    folder = Path(config.run.dir)
    with claim(config), status.advertise(folder, address, private=False), tracking(config, print, show_progress=True):
        yield


def _find_bus(config: Config) -> BusAddress:
    credentials = Credentials.from_environment(take=True)
    url = config.bus.url or os.environ.get("INSTAR_BUS_URL")
    if url:
        return BusAddress(url, config.run.name, credentials)
    try:
        return status.find_bus(Path(config.run.dir), credentials).address
    except InstarError as error:
        raise InstarError(f"serve needs bus.url or INSTAR_BUS_URL, since {error}") from None

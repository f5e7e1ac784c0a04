"""A Ray cluster as a target. Each service's process is the child of a Ray actor, on the GPUs that Ray assigns."""

import contextlib
import dataclasses
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from instar.records.run_files import CONFIG
from instar.records.terminal import printable
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch import exit_codes
from instar_services.launch.logs import NEW_LIFE
from instar_services.launch.machine import Machine, start_service
from instar_services.launch.plan import Node, Service
from instar_services.launch.processes import Children, Process, RemoteProcess

_PLACE_SECONDS = 30.0  # for Ray to find room for a service
_LIGHT_SERVICE_CPUS = 0.1  # reserved for a service that runs no model
_CONCURRENT_CALLS = 2  # on an actor: `wait` blocks one, and `terminate` needs another


class RayCluster(Machine):
    """The nodes of a running Ray cluster. The launcher itself, with the bus, must be on one of them."""

    def __init__(self, address: str, host: str | None) -> None:
        if address.startswith("ray://"):
            raise InstarError("the launcher holds the bus, so it must run on a node: use --ray auto or HOST:PORT")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InstarError(f"cannot join the Ray cluster at {address!r}: {error}") from None
        self.host = host or ray.util.get_node_ip_address()
        self.nodes = _nodes_with_cpus()
        if not self.nodes:
            raise InstarError(f"the Ray cluster at {address!r} has no node with CPUs")
        self._placement_groups: dict[str, Any] = {}  # by service id; the trainer's ranks are all under "trainer"

    def check(self, services: list[Service]) -> None:
        """Refuses a plan that shares GPUs, and keeps any other for `opened`."""
        if sum(len(service.gpus) for service in services) > sum(node.gpus for node in self.nodes):
            raise InstarError("on Ray, each engine and each trainer rank needs GPUs of its own")
        self._services = services

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        """Reserves room for all services before any starts, and leaves the cluster at the end."""
        try:
            # The largest come first, or the small would scatter over the nodes and leave no node whole.
            for service in sorted(self._services, key=_gpus_reserved_together, reverse=True):
                self._reserve(service)
            with super().opened(config, children):
                yield
        finally:
            ray.shutdown()  # which ends our actors and placement groups

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        """Starts an actor, which starts the service. Raises InstarError if Ray has no room."""
        group = self._reserve(service)
        gpu_count = len(service.gpus)
        cpu_count = group.bundle_specs[service.rank]["CPU"]
        actor_class: Any = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count)(_ServiceActor)
        place = PlacementGroupSchedulingStrategy(group, service.rank)
        actor_class = actor_class.options(scheduling_strategy=place, max_concurrency=_CONCURRENT_CALLS)

        if service.threads:  # Ray would set 1
            environment = environment | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(service.threads))}
        as_actor_sees_it = dataclasses.replace(service, gpus=tuple(range(gpu_count)))  # it sees no other GPUs
        actor = actor_class.remote(self._folder, as_actor_sees_it, environment)
        return _ActorProcess(actor, self._children.log(service.id))

    def free(self, service: Service) -> None:
        """Gives the service's CPUs and GPUs back to the cluster."""
        if service.id in self._placement_groups:
            remove_placement_group(self._placement_groups.pop(service.id))

    def _reserve(self, service: Service) -> Any:
        """Returns the service's placement group. A trainer's ranks share one, so that all get their GPUs or none."""
        key = "trainer" if service.role == "trainer" else service.id
        bundle = {"CPU": 1 if service.threads else _LIGHT_SERVICE_CPUS, "GPU": len(service.gpus)}
        if key not in self._placement_groups:
            fits_one_node = any(min(node.gpus, node.cores) >= service.ranks for node in self.nodes)
            strategy = "STRICT_PACK" if fits_one_node else "PACK"
            self._placement_groups[key] = placement_group([bundle] * service.ranks, strategy)
        if not self._placement_groups[key].wait(_PLACE_SECONDS):
            remove_placement_group(self._placement_groups.pop(key))
            raise InstarError(f"Ray has no room for {key}: {service.ranks} times {bundle}")
        return self._placement_groups[key]


def _nodes_with_cpus() -> list[Node]:
    nodes = []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            resources = node["Resources"]
            nodes.append(Node(int(resources["CPU"]), int(resources.get("GPU", 0))))
    return nodes


def _gpus_reserved_together(service: Service) -> int:
    return service.ranks * len(service.gpus)


class _ServiceActor:
    """Runs on the service's node, as the parent of the service's process."""

    def __init__(self, folder: Path, service: Service, environment: dict[str, str]) -> None:
        self._name = service.id
        self._problem: str | None = None
        host = ray.util.get_node_ip_address()
        if not (folder / CONFIG).exists():
            self._problem = f"the node {host} does not see {folder}"
            return
        self._children = Children(folder / "logs")  # its guard ends the process if this actor dies
        self._process = start_service(self._children, folder, service, environment, host)

    def __repr__(self) -> str:
        return self._name  # for Ray's dashboard

    def pid(self) -> int | str:
        """Returns the process's id, or else the reason why there is no process."""
        return self._problem if self._problem else self._process.pid

    def wait(self) -> int:
        return self._process.wait()

    def terminate(self) -> None:
        self._process.terminate()


class _ActorProcess(RemoteProcess):
    """The launcher's handle on the process of a `_ServiceActor`."""

    def __init__(self, actor: Any, log: Path) -> None:
        self._actor = actor
        self._log = log
        self._future_pid = actor.pid.remote()
        self._future_code = actor.wait.remote()

    def poll(self) -> int | None:
        if self.code is not None:
            return self.code
        try:
            if self.pid is None:
                self.pid = self._fetch_pid()
            self.code = ray.get(self._future_code, timeout=0)
            ray.kill(self._actor)
        except ray.exceptions.GetTimeoutError:  # it is still starting, or running
            pass
        except ray.exceptions.RayError as error:
            self.kill()
            if self.pid is None:  # the actor never came up, as on a node without Instar
                self.code = exit_codes.LOST
                with self._log.open("a") as log:
                    log.write(printable(f"{NEW_LIFE}{error}\n"))
        return self.code

    def terminate(self) -> None:
        if self.code is None:
            self._actor.terminate.remote()

    def kill(self) -> None:
        if self.code is None:
            self.code = -signal.SIGKILL
            ray.kill(self._actor)

    def _fetch_pid(self) -> int:
        answer = ray.get(self._future_pid, timeout=0)
        if isinstance(answer, str):
            self.kill()
            raise InstarError(f"run.dir must be on a file system that all nodes share, but {answer}")
        return answer

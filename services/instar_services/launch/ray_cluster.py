"""A Ray cluster as a target. Each service is an actor that holds its process, on the GPUs that Ray assigns."""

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
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch.logs import NEW_LIFE
from instar_services.launch.machine import Machine, start_service
from instar_services.launch.plan import Node, Service
from instar_services.launch.processes import Children, Process, RemoteProcess

_PLACE_SECONDS = 30.0


class RayCluster(Machine):
    def __init__(self, address: str, host: str | None) -> None:
        if address.startswith("ray://"):
            raise InstarError("the launcher holds the bus, so it must run on a node: use --ray auto or HOST:PORT")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InstarError(f"cannot join the Ray cluster at {address!r}: {error}") from None
        self.host = host or ray.util.get_node_ip_address()
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self.nodes = [Node(int(node["CPU"]), int(node.get("GPU", 0))) for node in resources]
        if not self.nodes:
            raise InstarError(f"the Ray cluster at {address!r} has no node with CPUs")
        self._groups: dict[str, Any] = {}

    def check(self, services: list[Service]) -> None:
        if sum(len(service.gpus) for service in services) > sum(node.gpus for node in self.nodes):
            raise InstarError("on Ray, each engine and each trainer rank needs GPUs of its own")
        self._plan = services

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        try:
            # The largest first, or the small would scatter over the nodes and split them.
            for service in sorted(self._plan, key=lambda service: -service.ranks * len(service.gpus)):
                self._reserve(service)
            with super().opened(config, children):
                yield
        finally:
            ray.shutdown()  # which ends our actors and placement groups

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        group = self._reserve(service)
        needs, place = group.bundle_specs[service.rank], PlacementGroupSchedulingStrategy(group, service.rank)
        holder: Any = ray.remote(num_cpus=needs["CPU"], num_gpus=len(service.gpus))(_Holder)
        own = dataclasses.replace(service, gpus=tuple(range(len(service.gpus))))  # the actor sees no others
        if service.threads:  # Ray would set 1
            environment = environment | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(service.threads))}
        actor = holder.options(scheduling_strategy=place, max_concurrency=2).remote(self._folder, own, environment)
        return _ActorProcess(actor, self._children.log(service.id))

    def _reserve(self, service: Service) -> Any:
        """A trainer's ranks share one placement group, so they get their GPUs all together or not at all."""
        key = "trainer" if service.role == "trainer" else service.id
        needs = {"CPU": 1 if service.threads else 0.1, "GPU": len(service.gpus)}
        if key not in self._groups:
            one_node = any(min(node.gpus, node.cores) >= service.ranks for node in self.nodes)
            self._groups[key] = placement_group([needs] * service.ranks, "STRICT_PACK" if one_node else "PACK")
        if not self._groups[key].wait(_PLACE_SECONDS):
            remove_placement_group(self._groups.pop(key))
            raise InstarError(f"Ray has no room for {key}: {service.ranks} times {needs}")
        return self._groups[key]

    def free(self, service: Service) -> None:
        if service.id in self._groups:
            remove_placement_group(self._groups.pop(service.id))


class _Holder:
    def __init__(self, folder: Path, service: Service, environment: dict[str, str]) -> None:
        self._name, host = service.id, ray.util.get_node_ip_address()
        self._problem = None if (folder / CONFIG).exists() else f"the node {host} does not see {folder}"
        if self._problem is None:
            self._children = Children(folder / "logs")  # its guard ends the process if this actor dies
            self._process = start_service(self._children, folder, service, environment, host)

    def __repr__(self) -> str:
        return self._name  # for Ray's dashboard

    def pid(self) -> int | str:
        return self._problem or self._process.pid

    def wait(self) -> int:
        return self._process.wait()

    def terminate(self) -> None:
        self._process.terminate()


class _ActorProcess(RemoteProcess):
    def __init__(self, actor: Any, log: Path) -> None:
        self._log = log
        self._actor, self._started, self._ended = actor, actor.pid.remote(), actor.wait.remote()

    def poll(self) -> int | None:
        try:
            if self.code is None and self.pid is None:
                if isinstance(answer := ray.get(self._started, timeout=0), str):
                    raise InstarError(f"run.dir must be on a file system that all nodes share, but {answer}")
                self.pid = answer
            if self.code is None:
                self.code = ray.get(self._ended, timeout=0)
                ray.kill(self._actor)
        except ray.exceptions.GetTimeoutError:
            pass
        except ray.exceptions.RayError as error:
            self.kill()
            if self.pid is None:  # the actor never came up, as on a node without Instar
                self.code = 2
                with self._log.open("a") as log:
                    log.write(f"{NEW_LIFE}{error}\n")
        except InstarError:
            self.kill()
            raise
        return self.code

    def terminate(self) -> None:
        if self.code is None:
            self._actor.terminate.remote()

    def kill(self) -> None:
        if self.code is None:
            self.code = -signal.SIGKILL
            ray.kill(self._actor)

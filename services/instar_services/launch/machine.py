"""Where a run's services start. This machine is one such target, and the base of Slurm's and Ray's."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from instar.records.run_files import CONFIG
from instar_services.config import Config
from instar_services.launch.plan import Service, this_node, visible_gpus
from instar_services.launch.processes import Children, Process

# glibc would hand each large tensor back to the kernel, and pay for its pages again at the next step. Huge pages
# make the first touch cheap too.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


class Machine:
    def __init__(self) -> None:
        self.host = LOOPBACK  # at which all services reach this process's machine
        self.nodes = [this_node()]

    def adapt(self, config: Config) -> None:
        """Changes the settings that depend on the target."""

    def check(self, services: list[Service]) -> None:
        """Refuses a plan that only this target cannot run."""

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        self._folder, self._children = Path(config.run.dir), children
        yield

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        """Raises InstarError if there is no place for it."""
        return start_service(self._children, self._folder, service, environment, self.host)

    def free(self, service: Service) -> None:
        """It has ended for good."""

    def guests(self) -> list[Service]:
        """Engines beyond the plan, on nodes that are lent to the run just now."""
        return []


def start_service(
    children: Children, folder: Path, service: Service, environment: Mapping[str, str], host: str
) -> subprocess.Popen[bytes]:
    """On this machine, whichever node of the run that is."""
    command = [sys.executable, "-P", "-m", "instar_services", "serve", service.role, str(folder / CONFIG)]
    command += ["--id", service.id, "--job", service.job, "--host", host]
    return children.spawn(
        service.id, command, {**_QUIET_LIBRARIES, **compute_environment(service, host), **environment}
    )


def compute_environment(service: Service, host: str) -> dict[str, str]:
    if not service.threads:
        return {}
    defaults = {"OMP_NUM_THREADS": str(service.threads), **ALLOCATOR}
    # A thread that spins for long at a barrier keeps the one that it waits for off the core.
    defaults["GOMP_SPINCOUNT"] = "1000" if service.contends else "30000"
    if interface := _interface_of(host):  # or gloo would listen wherever the machine's name resolves
        defaults["GLOO_SOCKET_IFNAME"] = interface
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    shown = visible_gpus() if service.gpus else []
    if service.role == "engine":
        shown = [shown[index] for index in service.gpus]
    if service.ranks > 1:  # a rank sees all of its node's GPUs, which lets NCCL find the direct links
        place = {"RANK": service.rank, "LOCAL_RANK": (*service.gpus, 0)[0], "WORLD_SIZE": service.ranks}
        environment |= {name: str(number) for name, number in place.items()}
    return environment | {"CUDA_VISIBLE_DEVICES": ",".join(shown)}


def _interface_of(host: str) -> str | None:
    if host.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == socket.gethostbyname(host):
                    return name
    return None

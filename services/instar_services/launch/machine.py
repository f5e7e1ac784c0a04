"""Where a run's services start. This machine is one such target, and the base class of Slurm's and Ray's."""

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
_QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}

# Linux's request for an interface's address. It takes and returns a `struct ifreq`.
_SIOCGIFADDR = 0x8915
_IFREQ_BYTES = 40
_IFREQ_ADDRESS = slice(20, 24)


class Machine:
    """Starts services as children of this process. Other targets override the methods that they need."""

    def __init__(self) -> None:
        self.host = LOOPBACK  # the address at which all services reach this process's machine
        self.nodes = [this_node()]

    def adapt(self, config: Config) -> None:
        """Changes the settings that depend on the target."""

    def check(self, services: list[Service]) -> None:
        """Refuses a plan that only this target cannot run."""

    @contextlib.contextmanager
    def opened(self, config: Config, children: Children) -> Iterator[None]:
        """Readies the target for one run. Services can be started inside the block."""
        self._folder = Path(config.run.dir)
        self._children = children
        yield

    def start(self, service: Service, environment: dict[str, str]) -> Process:
        """Starts a service with these extra environment variables. Raises InstarError if there is no place for it."""
        return start_service(self._children, self._folder, service, environment, self.host)

    def free(self, service: Service) -> None:
        """Gives up the place of a service that has ended for good."""

    def guests(self) -> list[Service]:
        """Returns the engines beyond the plan, on nodes that are lent to the run just now."""
        return []


def start_service(
    children: Children, folder: Path, service: Service, environment: Mapping[str, str], host: str
) -> subprocess.Popen[bytes]:
    """Starts a service of the run in `folder` on this machine, whichever node of the run that is."""
    command = [sys.executable, "-P", "-m", "instar_services", "serve", service.role, str(folder / CONFIG)]
    command += ["--id", service.id, "--job", service.job, "--host", host]
    variables = {**_QUIET_LIBRARIES, **compute_environment(service, host), **environment}
    return children.spawn(service.id, command, variables)


def compute_environment(service: Service, host: str) -> dict[str, str]:
    """Returns the variables that give a trainer or an engine its threads, GPUs and rank. Other services get none."""
    if not service.threads:
        return {}
    defaults = _default_environment(service, host)
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    if service.ranks > 1:
        environment["RANK"] = str(service.rank)
        environment["LOCAL_RANK"] = str(service.gpus[0] if service.gpus else 0)
        environment["WORLD_SIZE"] = str(service.ranks)
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(_gpus_shown_to(service))
    return environment


def _default_environment(service: Service, host: str) -> dict[str, str]:
    """Returns the variables that the user's own environment may override."""
    defaults = {"OMP_NUM_THREADS": str(service.threads), **ALLOCATOR}
    # A thread that spins for long at a barrier keeps the thread that it waits for off the core.
    defaults["GOMP_SPINCOUNT"] = "1000" if service.contends else "30000"
    if interface := _interface_of(host):  # or gloo would listen wherever the machine's name resolves
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return defaults


def _gpus_shown_to(service: Service) -> list[str]:
    """An engine sees only its own GPUs. A trainer rank sees all of its node's, which lets NCCL find direct links."""
    if not service.gpus:
        return []
    on_node = visible_gpus()
    if service.role == "engine":
        return [on_node[index] for index in service.gpus]
    return on_node


def _interface_of(host: str) -> str | None:
    """Returns the name of the network interface that has this host's address, if there is one."""
    if host.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(_IFREQ_BYTES, b"\0"))
                if socket.inet_ntoa(ifreq[_IFREQ_ADDRESS]) == socket.gethostbyname(host):
                    return name
    return None

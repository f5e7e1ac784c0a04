"""Picks where a run starts: on this machine, on a Slurm allocation, or on a Ray cluster."""

import importlib.util

from instar_protocol.errors import InstarError
from instar_services.launch.machine import Machine
from instar_services.launch.slurm import Allocation


def choose_target(ray_address: str, slurm: bool, host: str) -> Machine:
    """Returns the target. On a cluster, `host` is the address at which other nodes reach this one, or "" to guess."""
    if slurm:
        return Allocation(host)
    if not ray_address:
        return Machine()
    if not importlib.util.find_spec("ray"):
        raise InstarError("--ray needs Ray on every node: pip install ray")
    from instar_services.launch.ray_cluster import RayCluster

    return RayCluster(ray_address, host)

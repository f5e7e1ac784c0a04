"""Prints a run's plan and sizes, and starts nothing."""

from instar_services.config import Config
from instar_services.launch.display import print_table, printable
from instar_services.launch.launcher import plan_for, prepare
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Node, most_engines
from instar_services.launch.sizes import Sizes, assumed_gpu_bytes, gib, size_plan_elsewhere


def show_plan(config: Config, target: Machine, nodes: int | None, gpus: int | None, gpu_memory: float | None) -> None:
    """With any of the last three, it is for another place. Raises InstarError, at the end, if the plan does not fit."""
    if (nodes, gpus, gpu_memory) == (None, None, None):
        sizes = prepare(config, "train", target, always_size=True)[1] or Sizes()
    else:
        here = target.nodes[0]
        target.nodes = [Node(here.cores, here.gpus if gpus is None else gpus, assumed_gpu_bytes(gpu_memory))] * (
            nodes or 1
        )
        sizes = size_plan_elsewhere(config, plan_for(config, "train", target), target.nodes)
    services = plan_for(config, "train", target)
    print_table(
        [
            {
                "service": service.id,
                "node": str(service.node),
                "GPUs": ",".join(map(str, service.gpus)),
                "threads": service.threads,
                "on each GPU": gib(sizes.gpu[service.id]) if service.id in sizes.gpu else "",
                "host memory": gib(sizes.host[service.id]) if service.id in sizes.host else "",
            }
            for service in services
        ]
    )
    disk = [f"Checkpoints and the final model take up to {gib(sizes.disk)} of disk"] if sizes.disk else []
    for line in dict.fromkeys([*disk, *sizes.notes, *(f"warning: {warning}" for warning in sizes.warnings)]):
        print(printable(line))
    if total := sum(node.gpus for node in target.nodes):
        used = len({(service.node, gpu) for service in services for gpu in service.gpus})
        each = f", of {gib(target.nodes[0].gpu_bytes)} each" if target.nodes[0].gpu_bytes else ""
        print(f"{used} of {total} GPUs are used{each}")
        if nodes and (most := most_engines(config, target.nodes)) > config.engine.replicas:
            print(f"Under Slurm, engines fill the rest: {most} in all")
    sizes.refuse_problems()

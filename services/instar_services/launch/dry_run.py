"""`instar run --dry-run`: prints a run's plan and sizes, and starts nothing."""

from instar_services.config import Config
from instar_services.launch.display import print_table, printable
from instar_services.launch.launcher import plan_run
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Node, Service, gpu_users, most_engines, plan_services, this_node, usable_nodes
from instar_services.launch.sizes import Sizes, assumed_gpu_bytes, gib, size_plan_elsewhere


def show_plan(config: Config, target: Machine) -> None:
    """Prints the plan for the target. Raises InstarError, at the end, if the plan does not fit."""
    plan = plan_run(config, "train", target, always_size=True)
    _print_plan(plan.layout.services, plan.sizes, target.nodes)
    plan.sizes.refuse_problems()


def show_plan_elsewhere(config: Config, node_count: int | None, gpus: int | None, gpu_memory: float | None) -> None:
    """Does the same for assumed nodes, each with so many GPUs of so many GiB. By default there is one, like this."""
    here = this_node()
    node = Node(here.cores, here.gpus if gpus is None else gpus, assumed_gpu_bytes(gpu_memory))
    nodes = [node] * (node_count or 1)
    services = plan_services(config, usable_nodes(config, nodes))
    sizes = size_plan_elsewhere(config, services, nodes)
    _print_plan(services, sizes, nodes)
    if node_count and node.gpus and (most := most_engines(config, nodes)) > config.engine.replicas:
        print(f"Under Slurm, engines fill the rest: {most} in all")
    sizes.refuse_problems()


def _print_plan(services: list[Service], sizes: Sizes, nodes: list[Node]) -> None:
    print_table([_row(service, sizes) for service in services])

    lines = []
    if sizes.disk:
        lines.append(f"Checkpoints and the final model take up to {gib(sizes.disk)} of disk")
    lines += sizes.notes
    lines += [f"warning: {warning}" for warning in sizes.warnings]
    for line in dict.fromkeys(lines):  # replicas give the same lines
        print(printable(line))

    if total := sum(node.gpus for node in nodes):
        each = f", of {gib(nodes[0].gpu_bytes)} each" if nodes[0].gpu_bytes else ""
        print(f"{len(gpu_users(services))} of {total} GPUs are used{each}")


def _row(service: Service, sizes: Sizes) -> dict[str, object]:
    return {
        "service": service.id,
        "node": str(service.node),
        "GPUs": ",".join(str(gpu) for gpu in service.gpus),
        "threads": service.threads,
        "on each GPU": gib(sizes.gpu[service.id]) if service.id in sizes.gpu else "",
        "host memory": gib(sizes.host[service.id]) if service.id in sizes.host else "",
    }

"""How many lanes fit, and what each one gets."""

import math
from collections.abc import Iterable
from typing import Any

from analysis.errors import InputError
from orchestrator.lanes.messages import LaneResources, Layout, Node, ResourceRequest

# Memory that a lane takes on the driver's machine: Ray Train's helper processes, and the worker if it runs there too.
HELPERS_BYTES = 1.5e9
WORKER_BYTES = 2e9
HEAD_RESERVE_BYTES = 6e9  # for Ray's own processes, MLflow, the driver and results on their way
SLACK = 1e-9  # so that three thirds make a whole


def lay_out(
    requests: Iterable[ResourceRequest],
    max_concurrent: int | None,
    nodes: list[Node],
    driver_memory: int,
    embedded: bool,
) -> Layout:
    """Deliberately blind to the number of trials: a trial's threads decide the last digits of its result."""
    for_lanes = driver_memory - HEAD_RESERVE_BYTES * (not embedded)
    most = max_concurrent or max(1, int(for_lanes // (HELPERS_BYTES + WORKER_BYTES * embedded)))
    shapes = {request: _shape(request, nodes, most, embedded) for request in requests}
    return Layout(shapes, {shape: min(most, _room(shape, nodes, embedded)) for shape in shapes.values()}, most, nodes)


def lay_out_on_trust(requests: Iterable[ResourceRequest], lanes: int, nodes_now: list[Node]) -> Layout:
    """For a cluster that may grow in ways that cannot be seen from here."""
    shapes = {request: _shape(request, nodes_now, lanes, embedded=False) for request in requests}
    return Layout(shapes, dict.fromkeys(shapes.values(), lanes), lanes, None)


def launchable_nodes(config: dict[str, Any]) -> list[Node]:
    """The largest cluster that the autoscaler can make from a cluster file."""
    head, workers = [], []
    for name, kind in config["available_node_types"].items():
        node = Node(*(kind.get("resources", {}).get(resource, 0) for resource in ("CPU", "GPU")))
        head += [node] * (name == config["head_node_type"])
        workers += [node] * kind.get("max_workers", 0 if name == config["head_node_type"] else config["max_workers"])
    return head + workers


def fit_together(shapes: Iterable[LaneResources], nodes: list[Node]) -> bool:
    """By first fit, largest first. A lane's share of a GPU has to come from a single one."""
    cpus_left, gpus_left = [node.cpus for node in nodes], [[1.0] * int(node.gpus) for node in nodes]
    for shape in sorted(shapes, key=lambda shape: (shape.gpus, shape.cpus), reverse=True):
        for place, gpus in enumerate(gpus_left):
            gpu = next((number for number, left in enumerate(gpus) if left + SLACK >= shape.gpus), None)
            if cpus_left[place] + SLACK >= shape.cpus and (gpu is not None or not shape.gpus):
                cpus_left[place] -= shape.cpus
                if gpu is not None:
                    gpus[gpu] -= shape.gpus
                break
        else:
            return False
    return True


def _shape(request: ResourceRequest, nodes: list[Node], most: int, embedded: bool) -> LaneResources:
    gpus = float(any(node.gpus for node in nodes)) if request.gpus is None else request.gpus
    return LaneResources(request.cpus or (max(1, nodes[0].cpus // most) if embedded and not gpus else 1), gpus)


def _room(shape: LaneResources, nodes: list[Node], embedded: bool) -> int:
    advice = "" if embedded else " If such a node will be added on demand, set `resources.max_concurrent`."
    if not (suitable := [node for node in nodes if node.gpus or not shape.gpus]):
        where = "torch finds none on this machine" if embedded else "no node of the cluster has one"
        raise InputError(f"the sweep asks for a GPU (`resources.gpus: {shape.gpus:g}`), and {where}.{advice}")
    room = 0
    for node in suitable:
        by_cpus = math.floor(node.cpus / shape.cpus + SLACK)
        room += min(by_cpus, int(node.gpus) * math.floor(1 / shape.gpus + SLACK)) if shape.gpus else by_cpus
    if not room:
        place, largest = "this machine" if embedded else "the cluster's largest node", max(n.cpus for n in suitable)
        raise InputError(f"a trial needs {shape.cpus:g} CPUs (`resources.cpus`), and {place} has {largest:g}.{advice}")
    return room

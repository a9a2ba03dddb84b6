"""Work out how many lanes fit on the hardware, and how many CPUs and GPUs each one gets."""

import math
import sys
from collections.abc import Iterable

from analysis.errors import InputError
from orchestrator.lanes.messages import LaneResources, Layout, Node, ResourceRequest

# An embedded Ray allows this much for each lane: its libraries, its network and a batch's activations.
WORKER_BYTES = 3.5e9
# A cluster's head node holds only each lane's controller, and its results on their way to the store.
HEAD_BYTES_PER_LANE = 0.1e9
# On a cluster, this much is set aside for Ray's own processes, MLflow, the driver and results that are not yet stored.
HEAD_RESERVE_BYTES = 6e9
ROUNDING_TOLERANCE = 1e-9  # This lets three thirds of a GPU fit on one GPU despite floating-point rounding.


def compute_layout(
    requests: Iterable[ResourceRequest],
    max_concurrent: int | None,
    nodes: list[Node],
    driver_memory: int,
    embedded: bool,
) -> Layout:
    """Decide each request's CPUs and GPUs and how many lanes fit. Raise InputError if a request fits on no node.

    The number of trials is deliberately ignored. A trial's number of threads changes the last digits of its result, so
    it must not depend on how many trials are left.
    """
    # The nodes of an embedded Ray are one allocation, so each is taken to have as much memory as the driver's.
    by_memory = len(nodes) * max(1, int(driver_memory // WORKER_BYTES)) if embedded else lanes_on_a_head(driver_memory)
    max_lanes = max_concurrent or by_memory
    granted = {request: _resolve_request(request, nodes, max_lanes, embedded) for request in requests}
    capacity = {resources: min(max_lanes, _count_fitting(resources, nodes, embedded)) for resources in granted.values()}
    return Layout(granted, capacity, max_lanes, nodes)


def lanes_on_a_head(memory_bytes: int) -> int:
    """Count the lanes that a cluster's head node with this much memory can look after."""
    return max(1, int((memory_bytes - HEAD_RESERVE_BYTES) // HEAD_BYTES_PER_LANE))


def assume_layout(requests: Iterable[ResourceRequest], max_lanes: int, current_nodes: list[Node]) -> Layout:
    """Assume that `max_lanes` lanes will fit. This is for a cluster that may add nodes of which nothing is known."""
    granted = {request: _resolve_request(request, current_nodes, max_lanes, embedded=False) for request in requests}
    return Layout(granted, dict.fromkeys(granted.values(), max_lanes), max_lanes, None)


def assume_one_worker(requests: Iterable[ResourceRequest], max_concurrent: int | None, worker: Node) -> Layout:
    """Lay out the lanes of a single worker of a cluster, whatever its head node could carry."""
    return compute_layout(requests, max_concurrent or sys.maxsize, [worker], 0, embedded=False)


def fit_together(lanes: Iterable[LaneResources], nodes: list[Node]) -> bool:
    """Return whether all these lanes can run on the nodes at the same time.

    The largest lane is placed first, and each goes to the first node that can hold it. A lane's share of a GPU has to
    come from a single GPU.
    """
    cpus_left, gpus_left = [node.cpus for node in nodes], [[1.0] * int(node.gpus) for node in nodes]
    for lane in sorted(lanes, key=lambda lane: (lane.gpus, lane.cpus), reverse=True):
        for node_index, shares in enumerate(gpus_left):
            gpu = next((index for index, left in enumerate(shares) if left + ROUNDING_TOLERANCE >= lane.gpus), None)
            if cpus_left[node_index] + ROUNDING_TOLERANCE >= lane.cpus and (gpu is not None or not lane.gpus):
                cpus_left[node_index] -= lane.cpus
                if gpu is not None:
                    shares[gpu] -= lane.gpus
                break
        else:
            return False
    return True


def _resolve_request(request: ResourceRequest, nodes: list[Node], max_lanes: int, embedded: bool) -> LaneResources:
    """Fill in what the request leaves unset.

    By default a lane gets one GPU if any node has one, and one CPU. The exception is lanes without a GPU on an embedded
    Ray, which share out all of the machine's cores.
    """
    gpus = float(any(node.gpus for node in nodes)) if request.gpus is None else request.gpus
    if request.cpus or gpus or not embedded:
        return LaneResources(request.cpus or 1, gpus)
    lanes_per_node = math.ceil(max_lanes / len(nodes))
    return LaneResources(max(1, min(node.cpus for node in nodes) // lanes_per_node), gpus)


def _count_fitting(resources: LaneResources, nodes: list[Node], embedded: bool) -> int:
    """Count the lanes with these resources that the nodes can hold. Raise InputError if they can hold none."""
    cpus, gpus = resources
    advice = "" if embedded else " If the cluster adds such a node on demand, set `resources.max_concurrent`."
    if not (suitable := [node for node in nodes if node.gpus or not gpus]):
        problem = "torch can use none on this machine" if embedded else "no node of the cluster has one"
        raise InputError(f"the sweep asks for a GPU (`resources.gpus: {gpus:g}`), but {problem}.{advice}")
    count = 0
    for node in suitable:
        by_cpus = math.floor(node.cpus / cpus + ROUNDING_TOLERANCE)
        count += min(by_cpus, int(node.gpus) * math.floor(1 / gpus + ROUNDING_TOLERANCE)) if gpus else by_cpus
    if not count:
        machine = "this machine" if embedded else "the cluster's largest node"
        available = max(node.cpus for node in suitable)
        raise InputError(f"a trial needs {cpus:g} CPUs (`resources.cpus`), but {machine} has {available:g}.{advice}")
    return count

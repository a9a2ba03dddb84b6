"""Work out which nodes a cluster can have, how many lanes fit on them, and the CPUs and GPUs that each lane gets."""

import copy
import math
import sys
from collections.abc import Iterable
from typing import Any

from analysis.errors import InputError, pluralize
from orchestrator.lanes.messages import LaneResources, Layout, Machine, Node, ResourceRequest

# An embedded Ray allows this much for each worker: its libraries, its network and a batch's activations.
WORKER_BYTES = 3.5e9
# A cluster's head node holds Ray Train's helper processes for each pool. One that trains with DDP also loads torch.
HEAD_BYTES_PER_POOL, HEAD_BYTES_PER_DDP_POOL = 0.6e9, 1e9
# Ray Train replaces a pool's workers one at a time, and frees their hardware only together. So pools stay small.
MAX_LANES_IN_A_POOL = 8
# On a cluster, this much is set aside for Ray's own processes, MLflow, the driver and results that are not yet stored.
HEAD_RESERVE_BYTES = 6e9
ROUNDING_TOLERANCE = 1e-9  # This lets three thirds of a GPU fit on one GPU despite floating-point rounding.
# While the head node keeps Ray from launching a node type, this key of `provider` holds the type's own settings.
OWN_SETTINGS_KEY = "ordsweep_held_back"


def compute_layout(
    requests: Iterable[ResourceRequest],
    max_concurrent: int | None,
    nodes: list[Node],
    driver_memory: int,
    embedded: bool,
    autoscales: bool = False,
) -> Layout:
    """Decide each request's CPUs and GPUs and how many lanes fit. Raise InputError if a request can never be met.

    The number of trials is deliberately ignored. A trial's number of threads changes the last digits of its result, so
    it must not depend on how many trials are left.
    """
    # The nodes of an embedded Ray are one allocation, so each is taken to have as much memory as the driver's.
    n_workers = len(nodes) * max(1, int(driver_memory // WORKER_BYTES))
    granted: dict[ResourceRequest, LaneResources] = {}
    capacity: dict[LaneResources, int] = {}
    limits = []
    for request in requests:
        limit = max_concurrent or max(1, n_workers // request.workers)
        resources = granted[request] = _resolve_request(request, nodes, limit, embedded)
        n_fitting = _count_fitting(resources, nodes, embedded)
        if autoscales and not resources.gpus:
            n_fitting = _count_without_gpu_machines(resources, nodes, request.is_light) or n_fitting
        if not embedded:
            limit = max_concurrent or _lanes_on_a_head(driver_memory, resources, nodes)
        capacity[resources] = max(capacity.get(resources, 0), min(limit, n_fitting))
        limits.append(limit)
    return Layout(granted, capacity, max(limits, default=1), nodes)


def assume_layout(requests: Iterable[ResourceRequest], max_lanes: int, current_nodes: list[Node]) -> Layout:
    """Assume that `max_lanes` lanes will fit. This is for a cluster that may add nodes of which nothing is known."""
    granted = {request: _resolve_request(request, current_nodes, max_lanes, embedded=False) for request in requests}
    return Layout(granted, dict.fromkeys(granted.values(), max_lanes), max_lanes, None)


def describe_overload(layout: Layout, head: Machine) -> str | None:
    """Return a warning if `max_concurrent` asks for more lanes than a cluster's head node has memory for."""
    for resources, n_lanes in layout.capacity.items():
        if n_lanes > (n_safe := _lanes_on_a_head(head.memory_bytes, resources, layout.nodes or [])):
            return (
                f"Warning: the head node's {head.memory_bytes / 1e9:.1f} GB are enough for about {n_safe} of the "
                f"{n_lanes} trials that may run at once. Give it more memory, or lower `resources.max_concurrent`."
            )
    return None


def layout_for_nodes(
    requests: Iterable[ResourceRequest], nodes: list[Node], max_concurrent: int | None = None
) -> Layout:
    """Lay out the lanes of these nodes of a cluster, whatever its head node could carry."""
    return compute_layout(requests, max_concurrent or sys.maxsize, nodes, 0, embedded=False)


def fit_together(lanes: Iterable[LaneResources], nodes: list[Node]) -> bool:
    """Return whether all these lanes can run on the nodes at the same time.

    The largest worker is placed first, and each goes to the first node that can hold it. A share of a GPU has to
    come from a single GPU.
    """
    cpus_left, gpus_left = [node.cpus for node in nodes], [[1.0] * int(node.gpus) for node in nodes]
    workers = [lane for lane in lanes for _ in range(lane.workers)]
    for lane in sorted(workers, key=lambda lane: (lane.gpus, lane.cpus), reverse=True):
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

    By default a worker gets one GPU if any node has one, and one CPU. The exception is workers without a GPU on an
    embedded Ray, which share out all of the machine's cores.
    """
    gpus = float(any(node.gpus for node in nodes)) if request.gpus is None else request.gpus
    if request.cpus or gpus or not embedded:
        return LaneResources(request.cpus or 1, gpus, request.workers)
    workers_per_node = math.ceil(max_lanes * request.workers / len(nodes))
    return LaneResources(max(1, min(node.cpus for node in nodes) // workers_per_node), gpus, request.workers)


def _count_fitting(resources: LaneResources, nodes: list[Node], embedded: bool) -> int:
    """Count the lanes with these resources that the nodes can hold. Raise InputError if they can hold none."""
    cpus, gpus, workers = resources
    if not (suitable := [node for node in nodes if node.gpus or not gpus]):
        problem = "torch can use none on this machine" if embedded else "no node of the cluster has one"
        raise InputError(f"the sweep asks for a GPU (`resources.gpus: {gpus:g}`), but {problem}.")
    if not (room := sum(_workers_on(node, resources) for node in suitable)):
        machine = "this machine" if embedded else "the cluster's largest node"
        available = max(node.cpus for node in suitable)
        raise InputError(f"a trial needs {cpus:g} CPUs (`resources.cpus`), but {machine} has {available:g}.")
    if room < workers:
        place = "the cluster" if not embedded else "this machine" if len(nodes) == 1 else "the job"
        raise InputError(
            f"a trial needs {workers} workers (`resources.workers`) with {describe_hardware(cpus, gpus)} each, but "
            f"{place} has room for {pluralize(room, 'worker')}."
        )
    return room // workers


def _count_without_gpu_machines(resources: LaneResources, nodes: list[Node], is_light: bool) -> int:
    """Count the lanes that fit on the nodes without a GPU. If none does, light jobs get a single GPU machine."""
    room = sum(_workers_on(node, resources) for node in nodes if not node.gpus) // resources.workers
    return room or (max(_workers_on(node, resources) for node in nodes) if is_light else 0)


def _lanes_on_a_head(memory_bytes: int, resources: LaneResources, nodes: list[Node]) -> int:
    """Count the lanes that a cluster's head node with this much memory can look after."""
    if resources.workers > 1:
        return max(1, int((memory_bytes - HEAD_RESERVE_BYTES) // HEAD_BYTES_PER_DDP_POOL))
    on_smallest_node = min(filter(None, (_workers_on(node, resources) for node in nodes)), default=1)
    n_pools = max(1, int((memory_bytes - HEAD_RESERVE_BYTES) // HEAD_BYTES_PER_POOL))
    return n_pools * min(on_smallest_node, MAX_LANES_IN_A_POOL)


def _workers_on(node: Node, resources: LaneResources) -> int:
    by_cpus = math.floor(node.cpus / resources.cpus + ROUNDING_TOLERANCE)
    if not resources.gpus:
        return by_cpus
    return min(by_cpus, int(node.gpus) * math.floor(1 / resources.gpus + ROUNDING_TOLERANCE))


def describe_hardware(cpus: float, gpus: float) -> str:
    return f"{cpus:g} {'CPUs' if cpus > 1 else 'CPU'}" + (f" and {gpus:g} GPU" if gpus else "")


def as_configured(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the head node's cluster file as `ray up` left it, before any node type was held back."""
    config = copy.deepcopy(config)
    for name, own_settings in config.get("provider", {}).pop(OWN_SETTINGS_KEY, {}).items():
        config["available_node_types"][name] = own_settings
    return config


def launchable_nodes(config: dict[str, Any]) -> list[Node]:
    """List the nodes of the largest cluster that the autoscaler can make from a cluster file, with the head first.

    If `max_workers` is too low for all workers, those without a GPU keep up to half of it.
    """
    head, workers, limit = [], [], config["max_workers"]
    for name, node_type in as_configured(config)["available_node_types"].items():
        node = Node(*(node_type.get("resources", {}).get(resource, 0) for resource in ("CPU", "GPU")))
        if is_head := name == config["head_node_type"]:
            head.append(node)
        workers += [node] * node_type.get("max_workers", 0 if is_head else limit)
    without_gpu = [node for node in workers if not node.gpus]
    with_gpu = _largest([node for node in workers if node.gpus], limit - min(len(without_gpu), limit // 2))
    return head + with_gpu + _largest(without_gpu, limit - len(with_gpu))


def _largest(nodes: list[Node], count: int) -> list[Node]:
    largest = sorted(nodes, key=lambda node: (node.gpus, node.cpus), reverse=True)[:count]
    # A trial that fits only the type with the most CPUs can run too, so one such node stays in the list.
    if len(largest) > 1 and (most_cpus := max(nodes, key=lambda node: (node.cpus, node.gpus))) not in largest:
        largest[-1] = most_cpus
    return largest

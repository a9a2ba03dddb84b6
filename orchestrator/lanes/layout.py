"""How many lanes fit, and what each one gets."""

import math
from typing import NamedTuple

from analysis.errors import InputError
from orchestrator.lanes.messages import Layout, Request

# Memory that a lane takes on the driver's machine: Ray Train's helper processes, and the worker if it runs there too.
HELPERS_BYTES = 1.5e9
WORKER_BYTES = 2e9


class Node(NamedTuple):
    cpus: float
    gpus: float


def lay_out(request: Request, nodes: list[Node], driver_memory: int, embedded: bool) -> Layout:
    """Deliberately blind to the number of trials: a trial's threads decide the last digits of its result."""
    most = max(1, int(driver_memory // (HELPERS_BYTES + WORKER_BYTES * embedded)))
    if request.max_concurrent is not None:
        most = request.max_concurrent
    gpus = float(any(node.gpus for node in nodes)) if request.gpus is None else request.gpus
    cpus = request.cpus or (max(1, nodes[0].cpus // most) if embedded and not gpus else 1)

    place = "this machine" if embedded else "the cluster's largest node"
    if gpus and not any(node.gpus for node in nodes):
        where = "torch finds none on this machine" if embedded else "no node of the cluster has one"
        raise InputError(f"the sweep asks for a GPU (`resources.gpus: {gpus:g}`), and {where}. Remove that setting.")
    fitting = sum(
        min(math.floor(node.cpus / cpus + 1e-9), int(node.gpus) * math.floor(1 / gpus + 1e-9) if gpus else most)
        for node in nodes
    )
    if not fitting:
        largest = max(node.cpus for node in nodes if node.gpus or not gpus)
        raise InputError(f"a trial needs {cpus:g} CPUs (`resources.cpus`), and {place} has {largest:g}.")
    return Layout(min(fitting, most), cpus, gpus)

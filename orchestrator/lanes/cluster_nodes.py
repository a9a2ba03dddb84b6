"""Read from a cluster file which nodes its autoscaler can start."""

import copy
from typing import Any

from orchestrator.lanes.messages import Node

# While the head node keeps Ray from launching a node type, this key of `provider` holds the type's own settings.
OWN_SETTINGS_KEY = "ordsweep_held_back"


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

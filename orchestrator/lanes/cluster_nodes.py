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
    """List the nodes of the largest cluster that the autoscaler can make from a cluster file, with the head first."""
    head, workers = [], []
    for name, node_type in as_configured(config)["available_node_types"].items():
        node = Node(*(node_type.get("resources", {}).get(resource, 0) for resource in ("CPU", "GPU")))
        if is_head := name == config["head_node_type"]:
            head.append(node)
        workers += [node] * node_type.get("max_workers", 0 if is_head else config["max_workers"])
    largest = sorted(workers, key=lambda node: (node.gpus, node.cpus), reverse=True)[: config["max_workers"]]
    # A trial that fits only the type with the most CPUs can run too, so one such node stays in the list.
    if len(largest) > 1 and (most_cpus := max(workers, key=lambda node: (node.cpus, node.gpus))) not in largest:
        largest[-1] = most_cpus
    return head + largest

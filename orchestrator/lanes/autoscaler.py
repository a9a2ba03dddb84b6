"""Learn from Ray's autoscaler which nodes it can start."""

from typing import Any

from orchestrator.lanes.messages import Node


def launchable_nodes(config: dict[str, Any]) -> list[Node]:
    """List the nodes of the largest cluster that the autoscaler can make from a cluster file, with the head first."""
    head, workers = [], []
    for name, node_type in config["available_node_types"].items():
        node = Node(*(node_type.get("resources", {}).get(resource, 0) for resource in ("CPU", "GPU")))
        if is_head := name == config["head_node_type"]:
            head.append(node)
        workers += [node] * node_type.get("max_workers", 0 if is_head else config["max_workers"])
    return head + workers

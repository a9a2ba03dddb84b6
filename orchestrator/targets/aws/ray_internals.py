"""Everything that uses Ray's private functions."""

import copy
from pathlib import Path
from typing import Any


def validate_cluster_config(config: dict[str, Any]) -> None:
    """Raise the error that `ray up` would raise for this cluster file, if there is one."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(copy.deepcopy(config)))


def address_of_local_head() -> str | None:
    """Return the HOST:PORT of the cluster that `ray start` last started on this machine, if there is one."""
    from ray._private.utils import read_ray_address

    return read_ray_address()


def head_log_folder(gcs_address: str, timeout_seconds: int) -> Path:
    """Return the folder on the head node in which the cluster at this address keeps its logs."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    nodes = GcsClient(gcs_address).get_all_node_info(timeout=timeout_seconds).values()
    head = max((node for node in nodes if node.is_head_node), key=lambda node: node.start_time_ms)
    return Path(head.session_dir, "logs")

"""Every call to Ray's private parts. Another version of Ray may change any of them, so no sweep may depend on one.

Their failure costs only the fall-back to other kinds of worker, the line that says why no worker has come, and an early
word on a cluster file that `ray up` would refuse.
"""

import copy
from pathlib import Path
from typing import Any

VALID_FILE = {"cluster_name": "valid", "provider": {"type": "aws", "region": "us-east-1"}}


def describe_change() -> str | None:
    """Return why the installed Ray does not suit this file, as far as that can be told without a cluster."""
    try:
        from ray._raylet import GcsClient  # type: ignore[attr-defined]  # noqa: F401
        from ray.autoscaler.v2.sdk import get_cluster_status  # noqa: F401

        address_of_local_head()
        _validate(VALID_FILE)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def describe_refusal(config: dict[str, Any]) -> str | None:
    """Return why `ray up` would refuse this cluster file, or None if it would not or Ray cannot be asked."""
    import jsonschema  # Every worker imports this file.

    try:
        _validate(VALID_FILE)
    except Exception:  # The fault is not the file's, whatever Ray would say of it.
        return None
    try:
        _validate(config)
    except jsonschema.ValidationError as error:
        return f"Ray refuses {'.'.join(map(str, error.absolute_path)) or 'the file'}: {error.message}"
    except Exception as error:
        return f"Ray refuses the file: {error}"
    return None


def _validate(config: dict[str, Any]) -> None:
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(copy.deepcopy(config)))


def address_of_local_head() -> str | None:
    """Return the HOST:PORT of the cluster that `ray start` last started on this machine, if there is one."""
    from ray._private.utils import read_ray_address

    return read_ray_address()


def list_launches(gcs_address: str, timeout_seconds: int) -> tuple[list[str], list[str], list[tuple[float, str]]]:
    """Return the type of each node that has been asked for, of each being set up, and of each refusal with its time."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(gcs_address, timeout_seconds)
    return (
        [launch.ray_node_type_name for launch in status.pending_launches for _ in range(launch.count)],
        [node.ray_node_type_name for node in status.pending_nodes],
        [(launch.failed_ts_s or 0, launch.ray_node_type_name) for launch in status.failed_launches],
    )


def head_log_folder(gcs_address: str, timeout_seconds: int) -> Path:
    """Return the folder on the head node in which the cluster at this address keeps its logs."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    nodes = GcsClient(gcs_address).get_all_node_info(timeout=timeout_seconds).values()
    head = max((node for node in nodes if node.is_head_node), key=lambda node: node.start_time_ms)
    return Path(head.session_dir, "logs")

"""Everything that relies on Ray's private functions or undocumented settings. Check this file when upgrading Ray.

Ray is imported inside the functions, because the driver reads the settings here and must not import Ray itself.
"""

import copy
import os
import secrets
import site
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.training.allocator import ALLOCATOR_SETTINGS

COMMON_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The preemption watcher would cost one more process for each lane. A lost lane is replaced without its help.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # This sets how often a lane that is waiting for a node asks the queue whether it is still needed.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Results are recorded in MLflow only.
}
CLUSTER_FILE_ON_HEAD = "ray_bootstrap_config.yaml"  # `ray up` copies the cluster file to this name in HOME.


def worker_environment() -> dict[str, str]:
    """Return the settings that a worker needs from the moment its process starts."""
    # torch's idle threads would otherwise spin. On a busy machine they then use up the time of those that have work.
    return ALLOCATOR_SETTINGS | {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}


def ray_environment(scratch: Path, embedded: bool) -> dict[str, str]:
    """Return the environment in which to start Ray. It keeps an embedded Ray from contacting any other computer."""
    environment = os.environ | COMMON_SETTINGS
    if paths := environment.get("PYTHONPATH"):  # Relative paths would break, since the host runs in another folder.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    if not embedded:
        return environment
    # Even with usage statistics off, Ray contacts cloud metadata addresses to learn where it is running, unless this
    # file is in its HOME. The scratch folder therefore serves as HOME.
    (scratch / CLUSTER_FILE_ON_HEAD).write_text("{}")
    environment.pop("RAY_ADDRESS", None)
    # Ray would start its workers at niceness 15, where any other work on the machine starves them.
    environment.setdefault("RAY_worker_niceness", "0")
    return (
        environment
        | worker_environment()
        | {
            "HOME": str(scratch),
            "PYTHONUSERBASE": site.getuserbase(),  # Python would otherwise look for user packages in the new HOME.
            "RAY_TMPDIR": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This makes Ray listen on loopback only, even on Linux.
            "RAY_preload_python_modules": "orchestrator.lanes.quick_imports",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    )


def is_rays_own_exit(error: BaseException) -> bool:
    """Return whether Ray raised this SystemExit to end the worker, as opposed to a plugin that called `sys.exit`."""
    return hasattr(error, "ray_terminate_msg") or hasattr(error, "is_ray_terminate")


def node_memory_bytes() -> int:
    """Return this node's memory. In a container that is the container's limit, which psutil does not see."""
    from ray._common.utils import get_system_memory

    return get_system_memory()


def before_each_start_of_workers(action: Callable[[], None]) -> Any:
    """Make a Ray Train callback that calls `action` before each attempt to start the workers.

    If `action` raises an error, the Ray Train run ends.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class Callback(ControllerCallback):
        def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
            action()

    return Callback()


def lean_trainer(*arguments: Any, may_autoscale: bool, **keywords: Any) -> Any:
    """Make a DataParallelTrainer without the helper processes that a lane does not need. Each costs 2 s and 200 MB.

    One serves Ray Data's datasets, and a lane has none. Another frees a lane's CPUs and GPUs if its controller is
    killed, which Ray does by itself for whatever a dead actor had reserved. The third asks an autoscaler for nodes.
    """
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class AskForNoNodes(FixedScalingPolicy):
        def _send_resource_request(self) -> None:
            pass

        _maybe_send_resource_request = _cancel_resource_request = _send_resource_request

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unneeded = DatasetsCallback | PlacementGroupCleanerCallback
            return [each for each in super()._create_default_callbacks() if not isinstance(each, unneeded)]

        def _initialize_and_run_controller(self, **settings: Any) -> Any:
            if not may_autoscale:
                settings["scaling_policy"] = AskForNoNodes(settings["scaling_policy"].scaling_config)
            return super()._initialize_and_run_controller(**settings)

    return Trainer(*arguments, **keywords)


def validate_cluster_config(config: dict[str, Any]) -> None:
    """Raise the error that `ray up` would raise for this cluster file, if there is one."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(copy.deepcopy(config)))

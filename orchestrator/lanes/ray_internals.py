"""Everything that relies on Ray's private functions or undocumented settings. Check this file when upgrading Ray.

Ray is imported inside the functions, because the driver reads the settings here and must not import Ray itself.
"""

import asyncio
import os
import secrets
import site
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.training.allocator import ALLOCATOR_SETTINGS

COMMON_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The preemption watcher would cost one more process for each lane. A lost lane is replaced without its help.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",  # Each controller would take over the host's logging.
    # This sets how often a lane that is waiting for a node asks the queue whether it is still needed.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Results are recorded in MLflow only.
}
CLUSTER_FILE_ON_HEAD = "ray_bootstrap_config.yaml"  # `ray up` copies the cluster file to this name in HOME.
# Ray makes sockets inside the scratch folder, and a socket's whole path is limited to about 100 characters.
MAX_SCRATCH_PARENT_LENGTH = 20


def make_scratch_folder() -> Path:
    """Make a private folder for Ray's temporary files on this machine."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="ord-", dir=parent if len(parent) <= MAX_SCRATCH_PARENT_LENGTH else "/tmp"))


def worker_environment() -> dict[str, str]:
    """Return the settings that a worker needs from the moment its process starts."""
    # torch's idle threads would otherwise spin. On a busy machine they then use up the time of those that have work.
    return ALLOCATOR_SETTINGS | {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}


def ray_environment(scratch: Path, embedded: bool, has_other_nodes: bool = False) -> dict[str, str]:
    """Return the environment in which to start Ray. It keeps an embedded Ray from contacting any outside computer."""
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
            # With 0, Ray listens on loopback only, even on Linux.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(has_other_nodes)),
            "RAY_preload_python_modules": "orchestrator.lanes.quick_imports",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    )


def is_rays_own_exit(error: BaseException) -> bool:
    """Return whether Ray raised this SystemExit to end the worker, as opposed to a plugin that called `sys.exit`."""
    return hasattr(error, "ray_terminate_msg") or hasattr(error, "is_ray_terminate")


def before_each_start_of_workers(action: Callable[[], None]) -> Any:
    """Make a Ray Train callback that calls `action` before each attempt to start the workers.

    If `action` raises an error, the Ray Train run ends.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class Callback(ControllerCallback):
        def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
            action()

    return Callback()


def lean_trainer(*arguments: Any, **keywords: Any) -> Any:
    """Make a DataParallelTrainer that starts one worker and no other process. The caller of `fit` is its controller.

    Ray Train would start up to five helpers on the head node, at about 200 MB and 2 s each, and a lane needs none:

    - the controller, which only watches the worker;
    - one that lets several workers wait for each other, and one that serves Ray Data's datasets;
    - one that frees the worker's CPUs and GPUs if the controller dies, which Ray does by itself when a job ends;
    - one that asks an autoscaler for nodes. The autoscaler also sees what a waiting worker needs, and unlike a request,
      which lasts for minutes, that need ends with the job.
    """
    import ray
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2._internal.execution.worker_group import WorkerGroup, state, worker_group
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    # Ray Train has no hook for leaving this helper out. These lines affect only the process that calls `fit`.
    vars(worker_group)["SynchronizationActor"] = _NoActor()
    vars(state)["_shutdown_sync_actor"] = lambda _: None

    class LoneWorker(WorkerGroup):
        def _init_train_context_on_workers(self, workers: Any, sync_actor: Any, train_context_args: Any) -> None:
            (worker,) = workers
            context = worker.actor.init_train_context.remote(
                train_run_context=self._train_run_context,
                distributed_context=worker.distributed_context,
                storage_context=self._storage_context,
                worker_callbacks=self._worker_callbacks_to_propagate,
                # A worker calls these two only to report to Ray Train, which a lane never does.
                synchronization_actor=None,
                controller_actor=None,
                **{name: values[0] for name, values in train_context_args.items()},
            )
            ray.get(context)

    class Controller(TrainController):
        worker_group_cls = LoneWorker

    class NoRequestsForNodes(FixedScalingPolicy):
        def _send_resource_request(self) -> None:
            pass

        _maybe_send_resource_request = _cancel_resource_request = _send_resource_request

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unneeded = DatasetsCallback | PlacementGroupCleanerCallback
            return [each for each in super()._create_default_callbacks() if not isinstance(each, unneeded)]

        def _initialize_and_run_controller(self, **settings: Any) -> Any:
            settings["scaling_policy"] = NoRequestsForNodes(settings["scaling_policy"].scaling_config)
            controller = Controller(**settings)
            asyncio.run(controller.run())
            return controller.get_result()

    return Trainer(*arguments, **keywords)


class _NoActor:
    """Takes the place of an actor's class, and starts nothing."""

    def options(self, **_: Any) -> "_NoActor":
        return self

    remote = options

"""The environment variables that Ray and its workers are started with. Check this file when upgrading Ray.

Ray does not document those that keep an embedded Ray on this machine. A test traces every network call to guard them.
"""

import os
import secrets
import site
import tempfile
from pathlib import Path

from orchestrator.lanes.messages import LaneResources, RayLocation
from trainables.training.allocator import ALLOCATOR_SETTINGS

COMMON_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The preemption watcher would cost one more process for each pool. A lost lane is replaced without its help.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon Ray Train notices a worker that has died or exited
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",  # how long a pool waits for the hardware that was reserved for it
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Results are recorded in MLflow only.
}
# An embedded Ray has no dashboard, and its processes need not keep gathering figures for one.
NOBODY_IS_WATCHING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_enable_ray_event": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
SECONDS_TO_LEAVE_A_CLUSTER = 10
CLUSTER_FILE_ON_HEAD = "ray_bootstrap_config.yaml"  # `ray up` copies the cluster file to this name in HOME.
# Ray makes sockets inside the scratch folder, and a socket's whole path is limited to about 100 characters.
MAX_SCRATCH_PARENT_LENGTH = 20


def make_scratch_folder() -> Path:
    """Make a private folder for Ray's temporary files on this machine."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="ord-", dir=parent if len(parent) <= MAX_SCRATCH_PARENT_LENGTH else "/tmp"))


def worker_environment(location: RayLocation, resources: LaneResources) -> dict[str, str]:
    """Return the settings that a worker needs from the moment its process starts."""
    # torch's idle threads would otherwise spin. On a busy machine they then use up the time of those that have work.
    settings = ALLOCATOR_SETTINGS | {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
    settings["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # Ray Train would replace `print` by a call to its own logger.
    # Ray would leave all GPUs visible, and torch's optimisers open one even for tensors on the CPU.
    if not resources.gpus:
        settings["CUDA_VISIBLE_DEVICES"] = ""
    return settings | ({"HOME": location.user_home} if location.is_embedded else {})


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
        | NOBODY_IS_WATCHING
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

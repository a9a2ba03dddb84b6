"""The environment in which Ray is started, so that an embedded run stays on this computer."""

import os
import secrets
import site
from pathlib import Path

EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Each lane's preemption watcher is one more process, and a lost lane is restarted with or without it.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # How often a lane that waits for a node asks whether it is still needed.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # MLflow is the only record
}
CLUSTER_FILE_ON_HEAD = "ray_bootstrap_config.yaml"  # where `ray up` leaves it, in the home folder


def ray_environment(scratch: Path, embedded: bool) -> dict[str, str]:
    environment = os.environ | EVERYWHERE
    if paths := environment.get("PYTHONPATH"):  # the host runs in another folder
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    if not embedded:
        return environment
    # Even with statistics off, Ray asks cloud metadata addresses where it is, unless this file is in its HOME.
    (scratch / CLUSTER_FILE_ON_HEAD).write_text("{}")
    environment.pop("RAY_ADDRESS", None)
    return environment | {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise follow HOME
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback; it works on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }

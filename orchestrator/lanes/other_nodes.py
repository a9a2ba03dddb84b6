"""Extend an embedded Ray over the other machines of a batch job. Run as a program, this joins one machine to it."""

import os
import shutil
import signal
import subprocess
import sys
import time

from analysis.errors import InputError, pluralize
from orchestrator.lanes.machine import require_allocated_gpus, this_machine
from orchestrator.lanes.messages import OtherNodes
from orchestrator.lanes.ray_settings import make_scratch_folder, ray_environment

SECONDS_TO_JOIN = 600  # Importing torch from a busy shared file system can take minutes.


def start_other_nodes(nodes: OtherNodes) -> None:
    """Start Ray on the other machines, and wait until all have joined. They inherit this process's token."""
    import ray

    address, deadline = ray.get_runtime_context().gcs_address, time.monotonic() + SECONDS_TO_JOIN
    launcher = subprocess.Popen([*nodes.launcher, sys.executable, "-P", "-m", __name__, address])
    while n_missing := 1 + nodes.n_nodes - sum(node["Alive"] for node in ray.nodes()):
        if launcher.poll() is not None or time.monotonic() > deadline:
            raise InputError(
                f"{pluralize(n_missing, 'node')} of the job did not join Ray at {address}. Every node needs this "
                "installation of ordsweep at the same path, and must be able to use its GPUs and to reach the others. "
                "The sweep's log has their output."
            )
        time.sleep(0.5)


def _join(address: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This lets the scratch folder be deleted.
    require_allocated_gpus()
    machine, scratch = this_machine(), make_scratch_folder()
    environment = ray_environment(scratch, embedded=True, has_other_nodes=True)
    options = [f"--address={address}", f"--num-cpus={machine.cores}", f"--num-gpus={machine.gpus}"]
    # Another job on this machine may run Ray too, so no port is fixed.
    options += [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    try:
        subprocess.run(
            [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={scratch}", *options],
            cwd=scratch,
            env=environment | {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]},
            check=True,
        )
    except KeyboardInterrupt:
        pass  # The job is over.
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _join(sys.argv[1])

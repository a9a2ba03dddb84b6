"""What a sweep needs to know and do inside its Slurm job."""

import os
import signal
from types import FrameType

from orchestrator.lanes.messages import OtherNodes
from orchestrator.targets.slurm.programs import call_slurm

# srun would read these from the job, and give a node's one task only what the job asked for each of several.
PER_TASK_OPTIONS = ("CPUS_PER_TASK", "TRES_PER_TASK", "NTASKS_PER_GPU", "GPU_BIND", "TRES_BIND")


class TimeLimitIsNear(KeyboardInterrupt):
    """Interrupts the sweep as Ctrl-C would, shortly before Slurm would end the job."""


def interrupt_before_the_time_limit() -> None:
    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeLimitIsNear

    signal.signal(signal.SIGUSR1, interrupt)


def requeue() -> None:
    call_slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])


def other_nodes() -> OtherNodes | None:
    """Describe the job's nodes besides this one, or return None if it has no others."""
    if (n_nodes := int(os.environ["SLURM_JOB_NUM_NODES"])) == 1:
        return None
    # The step has one task on every node, with all that the job has there. A step on fewer nodes could not inherit the
    # job's request for GPUs, so this node's task is started too, and exits at once.
    without_task_options = ["env", *(f"--unset=SLURM_{name}" for name in PER_TASK_OPTIONS)]
    srun = ["srun", f"--nodes={n_nodes}", f"--ntasks={n_nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
    srun += ["--wait=0", "--kill-on-bad-exit=0", "--mpi=none", "--export=ALL", "--chdir=/"]
    unless_here = ["sh", "-c", '[ "$SLURMD_NODENAME" = "$0" ] || exec "$@"', os.environ["SLURMD_NODENAME"]]
    return OtherNodes(n_nodes - 1, (*without_task_options, *srun, *unless_here))

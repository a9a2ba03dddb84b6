"""Find how much of this machine ordsweep may use, which under Slurm, `taskset` or Docker is less than all of it."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import psutil

from analysis.errors import RunError
from orchestrator.console import warn
from orchestrator.lanes.messages import Machine

# torch counts a GPU without using it, so it also counts one whose driver or generation is too old for its kernels.
USE_EVERY_GPU = """
import torch
for index in range(torch.cuda.device_count()):
    (torch.ones(1, device=f"cuda:{index}") + 1).item()
"""
SECONDS_TO_TRY_GPUS = 300


def this_machine() -> Machine:
    return Machine(usable_cores(), usable_gpus(), usable_memory_bytes())


def usable_cores() -> int:
    """Count the cores that this process's affinity, its container and its Slurm job all allow."""
    return min(joblib.cpu_count(), _slurm_number("SLURM_CPUS_ON_NODE") or sys.maxsize)


def usable_memory_bytes() -> int:
    # Not every Slurm enforces a job's memory with a control group. One that does not may still kill the job.
    megabytes = _slurm_number("SLURM_MEM_PER_NODE") or (
        _slurm_number("SLURM_MEM_PER_CPU") * _slurm_number("SLURM_CPUS_ON_NODE")
        or _slurm_number("SLURM_MEM_PER_GPU") * _slurm_number("SLURM_GPUS_ON_NODE")
    )
    return min(psutil.virtual_memory().total, megabytes * 2**20 or sys.maxsize, *control_group_limits())


def control_group_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's control group and of those above it. Only Linux has any."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # A line without controllers is of version 2 of control groups.
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        path = Path(group.lstrip("/"))
        for each in (path, *path.parents):
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                yield int((root / "sys/fs/cgroup" / folder / each / name).read_text())


@cache
def usable_gpus() -> int:
    """Count the GPUs, or warn and return 0 if torch cannot compute on all of them."""
    import torch

    if not (count := torch.cuda.device_count()):
        return 0
    try:
        # Another process tries them, because this one would otherwise hold memory on each for as long as it lives.
        command = [sys.executable, "-P", "-c", USE_EVERY_GPU]
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=SECONDS_TO_TRY_GPUS)
        return count
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines()
        cause = next((line for line in reversed(lines) if "Error: " in line), f"exit status {error.returncode}")
    except subprocess.TimeoutExpired:
        cause = f"no answer in {SECONDS_TO_TRY_GPUS} s"
    warn(
        f"torch {torch.__version__} cannot compute on a GPU of this machine, so only the CPU is used ({cause}). "
        "Install a newer NVIDIA driver, or a build of torch that suits the driver and the GPU. If only some GPUs "
        "are at fault, name the others in CUDA_VISIBLE_DEVICES."
    )
    return 0


def require_allocated_gpus() -> None:
    """End a batch job whose GPUs cannot be used. Nobody would see a warning, and it would train on CPUs for hours."""
    if _slurm_number("SLURM_GPUS_ON_NODE") and not usable_gpus():
        raise RunError(
            f"the job was given GPUs on {socket.gethostname()}, but torch cannot compute on them. Check that torch is "
            "a build for CUDA which suits that node's driver and GPUs."
        )


def _slurm_number(variable: str) -> int:
    """Return the number in one of Slurm's environment variables, or 0 if there is none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0

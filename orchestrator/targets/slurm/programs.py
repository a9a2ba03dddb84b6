"""Call Slurm's programs."""

import os
import shutil
import subprocess

from analysis.errors import InputError, RunError

SECONDS_TO_ANSWER = 120
# These say how to reach Slurm. Its other variables describe a job.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def has_slurm() -> bool:
    return shutil.which("squeue") is not None


def call_slurm(program: str, *arguments: str) -> str:
    """Return what the program prints. Raise an error with Slurm's own message if it fails."""
    try:
        done = subprocess.run(
            [program, *arguments],
            env=_outside_any_job(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SECONDS_TO_ANSWER,
        )
    except FileNotFoundError:
        raise InputError(f"Slurm's program {program} is not here. Run this on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"Slurm's program {program} has not answered in {SECONDS_TO_ANSWER} s") from None
    if done.returncode:
        # What sbatch refuses is nearly always one of the user's options.
        raise (InputError if program == "sbatch" else RunError)(f"{program} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _outside_any_job() -> dict[str, str]:
    """Return the environment without the cores, memory and GPUs of this process, which a new job would inherit.

    The user's defaults for squeue and scancel are left out too, because they would hide a job from those programs.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name in CLIENT_VARIABLES or not name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_", "CUDA_VISIBLE_DEVICES"))
    }

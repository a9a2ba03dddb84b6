"""Call Slurm's programs."""

import shutil
import subprocess

from analysis.errors import InputError, RunError

SECONDS_TO_ANSWER = 120


def has_slurm() -> bool:
    return shutil.which("squeue") is not None


def call_slurm(program: str, *arguments: str) -> str:
    """Return what the program prints. Raise an error with Slurm's own message if it fails."""
    try:
        done = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS_TO_ANSWER
        )
    except FileNotFoundError:
        raise InputError(f"Slurm's program {program} is not here. Run this on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"Slurm's program {program} has not answered in {SECONDS_TO_ANSWER} s") from None
    if done.returncode:
        # What sbatch refuses is nearly always one of the user's options.
        raise (InputError if program == "sbatch" else RunError)(f"{program} failed: {done.stderr.strip()}")
    return done.stdout.strip()

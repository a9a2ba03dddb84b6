"""A cluster that Slurm manages, and whose nodes share the home's file system.

On the login node, `cluster` submits, follows and stops a sweep's job, and `options` reads what it asks for. Inside
the job, `allocation` finds the nodes and handles the time limit. Slurm's programs are called through `programs`.
"""

# These are in the sweep's folder under `slurm/` in the home.
JOB_FILES = PLAN_FILE, SCRIPT_FILE, OUTPUT_FILE = "plan.json", "job.sh", "output.log"
SECONDS_OF_NOTICE = 60  # Slurm sends SIGUSR1 at least this long before the time limit.

"""`ordsweep cluster slurm-job`: what a Slurm job runs for a sweep that was submitted to it."""

from pathlib import Path

from analysis.errors import RunError
from analysis.stored import runs
from orchestrator.commands.run import driving
from orchestrator.commands.run_plan import run_plan
from orchestrator.commands.run_summary import RunSummary
from orchestrator.console import say, warn
from orchestrator.lanes.client import locate_ray
from orchestrator.lanes.machine import require_allocated_gpus
from orchestrator.store.home import Home
from orchestrator.store.namesakes import checkpoints_name
from orchestrator.store.storage import ALL_SHARDS_FOLDER, all_checkpoint_folders
from orchestrator.targets.bundle import unpack_plan
from orchestrator.targets.slurm import PLAN_FILE, allocation


def run_in_slurm(folder: Path, name: str) -> RunSummary | None:
    """Run the plan that `submit` left in this home. At the time limit, requeue the job and return None."""
    home = Home(folder)
    plan, run_arguments = unpack_plan((home.slurm_folder(name) / PLAN_FILE).read_bytes(), "Submit it again.")
    require_allocated_gpus()
    location, saved_at_start = locate_ray(None, allocation.other_nodes()), _saved_work(home, name)
    if location.machine.cores < location.machine.gpus:
        warn("the job has fewer cores than GPUs, and each trial needs a core. Add --cpus-per-gpu to its options.")
    try:
        with driving(plan.sweep, home, location) as executor:
            return run_plan(plan, home, executor, **run_arguments)
    except allocation.TimeLimitIsNear:
        if _saved_work(home, name) == saved_at_start:
            raise RunError(
                "the job reached its time limit without finishing a trial or saving a checkpoint. It is not requeued, "
                "since it would do the same again. Give it more time, or lower `resources.checkpoint_seconds`."
            ) from None
    say("The job's time limit is near, so it goes back into Slurm's queue. The sweep will resume when it runs again.")
    allocation.requeue()
    return None


def _saved_work(home: Home, name: str) -> object:
    """Return a value that changes when a run of the sweep finishes, or a checkpoint or a shard of features is saved."""
    client = home.client()
    experiment = runs.find_experiment(client, name)
    found = client.search_runs([experiment.experiment_id], "status = 'FINISHED'") if experiment else []
    folders = [*(all_checkpoint_folders(checkpoints_name(experiment)) if experiment else ()), ALL_SHARDS_FOLDER]
    files = {key: version for folder in folders for key, version in home.storage.versions(folder).items()}
    return {(run.info.run_id, len(run.data.tags)) for run in found}, files

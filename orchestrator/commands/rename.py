"""`ordsweep rename`: give a sweep another name."""

import tempfile
from contextlib import suppress

from mlflow.entities import Experiment

from analysis.errors import InputError
from analysis.stored.runs import find_experiment, read_plan
from orchestrator.console import say
from orchestrator.store.home import Home, PathLike, as_file_name
from orchestrator.store.namesakes import claim_inputs
from orchestrator.store.report_folders import folders_of_sweep
from orchestrator.sweep.schema import validate_sweep_name
from orchestrator.targets.choosing import open_target
from orchestrator.tidying.sweep_files import checkpoint_sizes, find_sweep, keeping_stopped, own_records


def rename(name: str, new_name: str, *, cluster: PathLike | None = None, home: PathLike | None = None) -> None:
    """Rename a sweep, with its checkpoints, reports and log. Its registered models keep their names and URIs."""
    try:
        new_name = validate_sweep_name(new_name)
    except ValueError as error:
        raise InputError(f"{new_name!r} cannot be the new name: {error}") from None
    local_home = Home(home)
    with open_target(local_home, cluster, name) as target:
        experiment, client = find_sweep(target.home, name), target.home.client_for_writing()
        find_experiment(client, name)  # This refuses one that was deleted in MLflow.
        if client.get_experiment_by_name(new_name) or new_name in local_home.submitted_sweeps():
            raise InputError(f"the name {new_name!r} is taken. Choose another, or free it with `ordsweep delete`.")
        with target.home.keeping_files(), keeping_stopped(target, name), keeping_stopped(target, new_name):
            client.rename_experiment(experiment.experiment_id, new_name)
            with suppress(InputError):  # A sweep without a plan claims nothing.
                renamed = client.get_experiment(experiment.experiment_id)
                claim_inputs(target.home, renamed, read_plan(client, renamed))
            _move_checkpoints(target.home, experiment, new_name)
            _move_reports_and_logs(target.home, experiment, new_name)
        if cluster_file := local_home.submitted_sweeps().get(name):
            local_home.remember_cluster(new_name, cluster_file)
            local_home.retire_submitted_name(name)
        target.save_store()


def _move_checkpoints(home: Home, experiment: Experiment, new_name: str) -> None:
    name = as_file_name(experiment.name)
    for key in checkpoint_sizes(home, experiment):
        with tempfile.TemporaryFile() as file:
            home.storage.get(key, file)
            file.seek(0)
            home.storage.put(key.replace(f"/{name}", f"/{new_name}", 1), file)
        home.storage.delete(key)


def _move_reports_and_logs(home: Home, experiment: Experiment, new_name: str) -> None:
    name = as_file_name(experiment.name)
    for path in [*folders_of_sweep(home, experiment), *own_records(home, experiment, name)]:
        ending = path.name.removeprefix(name if path.is_file() else path.name.partition("@")[0])
        if path == home.last_run_file(name):
            path.unlink()
        elif (moved := path.with_name(new_name + ending)).exists():
            say(f"{path} stays where it is, because {moved} exists.")
        else:
            path.rename(moved)

"""`ordsweep rename`, `delete` and `clean`. None of them touches a running sweep or breaks a registered model."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from mlflow.entities import Experiment

from analysis.errors import InputError
from analysis.stored.runs import find_experiment, read_plan
from orchestrator.console import say
from orchestrator.store.home import Home, PathLike, as_file_name
from orchestrator.store.namesakes import claim_inputs
from orchestrator.store.report_folders import folders_of_sweep
from orchestrator.sweep.sweep_name import validate_sweep_name
from orchestrator.targets.choosing import open_target
from orchestrator.targets.target import Target
from orchestrator.tidying.cached_files import unused_copies_on_s3, unused_files
from orchestrator.tidying.items import Confirm, Deletion, Item, delete_if_confirmed
from orchestrator.tidying.sweep_files import (
    SweepFiles,
    all_sweeps,
    checkpoint_sizes,
    find_sweep,
    keeping_stopped,
    own_records,
)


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


def delete(
    name: str,
    *,
    dry_run: bool = False,
    confirm: Confirm | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> list[Deletion]:
    """Delete a sweep's runs, checkpoints and reports, and return what went. Its registered models go on working.

    `confirm` gets the list first, and nothing is deleted unless it returns true. `dry_run` only returns the list.
    """
    with open_target(local_home := Home(home), cluster, name) as target:

        @contextmanager
        def survey() -> Iterator[list[Item]]:
            experiment = find_sweep(target.home, name)
            target.home.client_for_writing()
            with keeping_stopped(target, name):
                (files := SweepFiles(target.home, experiment)).check_deletable()
                yield files.everything()

        if (deletions := delete_if_confirmed(survey, dry_run, confirm)) and not dry_run:
            if cluster is None or local_home.submitted_sweeps().get(name) == Path(cluster).expanduser().absolute():
                local_home.retire_submitted_name(as_file_name(name))
            target.home.compact_store()
            target.save_store()
    return deletions


def clean(
    *,
    dry_run: bool = False,
    confirm: Confirm | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> list[Deletion]:
    """Delete stale runs, and the packed datasets, features and weights that no sweep uses. Return what went.

    The names of patients and images that earlier releases stored in MLflow go too.

    `confirm` gets the list first, and nothing is deleted unless it returns true. `dry_run` only returns the list.
    """
    if not (resolved_home := Home(home)).folder.exists() and cluster is None:
        return []
    with open_target(resolved_home, cluster) as target:
        if target.home.has_store:
            target.home.client_for_writing()
        deletions = delete_if_confirmed(partial(_survey, target, cluster is None, said=set()), dry_run, confirm)
        if not dry_run and (deletions or not target.active_sweeps()):  # A `delete` that was killed has not done this.
            target.home.compact_store()
        if deletions and not dry_run:
            target.save_store()
    return deletions


@contextmanager
def _survey(target: Target, is_local: bool, said: set[str]) -> Iterator[list[Item]]:
    def say_once(text: str) -> None:
        if text not in said:
            say(text)
        said.add(text)

    with target.home.alone_if_possible() as is_alone, ExitStack() as leases:
        items, sweeps = [], []
        is_alone = is_alone and not target.active_sweeps()  # A job that waits in a queue holds no lock yet.
        for experiment in (experiments := all_sweeps(target.home)):
            try:
                leases.enter_context(keeping_stopped(target, experiment.name))
            except InputError:
                say_once(f"The sweep {experiment.name} is running, so it is left alone.")
                is_alone = False
                continue
            # The experiment is read again, since its driver may have stored another plan before it ended.
            sweeps.append(
                files := SweepFiles(target.home, target.home.client().get_experiment(experiment.experiment_id))
            )
            items += files.stale()
        live = [files for files in sweeps if not files.is_deleted]
        if not is_alone:
            say_once("Another command is using the home, so packed datasets, features, weights and models all stay.")
        elif unknown := [files.name for files in live if files.plan is None and files.has_runs]:
            say_once(f"The plan of {unknown[0]} cannot be read, so packed datasets, features and weights all stay.")
        else:
            items += [item for files in live for item in files.unregistered_models()]
            plans = [files.plan for files in live if files.plan]
            items += unused_copies_on_s3(target.home, plans, experiments)
            if is_local and _knows_every_sweep(target.home):
                items += unused_files(target.home, plans, experiments)
            elif is_local:
                say_once("Another store may use this home, so packed datasets, features and weights all stay.")
        # These come last, because they write files, for which a full disk first has to make room.
        yield items + [item for files in live for item in files.names(items, say_once)]


def _knows_every_sweep(home: Home) -> bool:
    """Return False if sweeps that use the home's files may be recorded in a store other than the selected one."""
    if not home.owns_store:
        return not home.database.exists()
    return home.has_store or not (home.submitted_sweeps() or any(home.folder.glob("logs/*")))

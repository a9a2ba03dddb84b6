"""`ordsweep clean`: free the disk space that no sweep's latest plan needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from analysis.errors import InputError
from orchestrator.console import say
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.base import Target
from orchestrator.targets.choosing import open_target
from orchestrator.tidying.cached_files import unused_copies_on_s3, unused_files
from orchestrator.tidying.items import Confirm, Deletion, Item, delete_if_confirmed
from orchestrator.tidying.sweep_files import SweepFiles, all_sweeps, keeping_stopped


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

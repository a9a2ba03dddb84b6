"""`ordsweep delete`: remove a sweep for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.store.home import Home, PathLike, as_file_name
from orchestrator.targets.choosing import open_target
from orchestrator.tidying.items import Confirm, Deletion, Item, delete_if_confirmed
from orchestrator.tidying.sweep_files import SweepFiles, find_sweep, keeping_stopped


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

"""List the runs and files of one sweep, and say which of them are stale. A model's files are never listed."""

import glob
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from mlflow.entities import Experiment, Run, ViewType
from mlflow.entities.model_registry import ModelVersion

from analysis.errors import InputError, describe_unknown
from analysis.outages import DiskFull, read_in_threads
from analysis.report.manifest import remove_report
from analysis.stored import runs
from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import local_path
from analysis.studies.from_sweep import PARALLEL_DOWNLOADS
from orchestrator.console import say
from orchestrator.store import database
from orchestrator.store.damaged_runs import DAMAGED_TAG
from orchestrator.store.home import Home, as_file_name
from orchestrator.store.lease import already_running_error, home_lease
from orchestrator.store.namesakes import checkpoints_name, withdraw_claim
from orchestrator.store.report_folders import drafts_in, folders_of_sweep
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.storage import LocalStorage, all_checkpoint_folders, size_on_disk
from orchestrator.store.sweep_artifacts import address_of
from orchestrator.store.upgrade import shares_its_folder
from orchestrator.store.weights import delete_weights, surplus_weights
from orchestrator.targets import slurm
from orchestrator.targets.target import Target
from orchestrator.tidying.items import Item, path_item
from orchestrator.tidying.stored_names import StoredNames

DELETED_PREFIX = "@deleted-"  # With this name an experiment stops occupying its own, which a deleted one would keep.


def all_sweeps(home: Home) -> list[Experiment]:
    """List the experiments that ordsweep made, including those that were deleted in MLflow."""
    found = home.client().search_experiments(ViewType.ALL) if home.has_store else ()
    return sorted(filter(runs.is_sweep, found), key=lambda experiment: experiment.name)


def find_sweep(home: Home, name: str) -> Experiment:
    by_name = {experiment.name: experiment for experiment in all_sweeps(home)}
    if name not in by_name:
        raise InputError(
            describe_unknown("sweep", name, (each for each in by_name if not each.startswith(DELETED_PREFIX)))
        )
    return by_name[name]


@contextmanager
def keeping_stopped(target: Target, name: str) -> Iterator[None]:
    """Raise an InputError if the sweep is running. It cannot be started from this home until the block ends."""
    if target.phase(name) is not None:
        raise already_running_error(name)
    with home_lease(target.home, name):
        yield


def checkpoint_sizes(home: Home, experiment: Experiment) -> dict[str, int]:
    """Return the size of each of the sweep's checkpoints, by its key."""
    if (
        runs.MARK_TAG not in experiment.tags
        and home.has_namesake_of(experiment)
        and isinstance(home.storage, LocalStorage)
    ):
        return {}  # An earlier release made the sweep, whose folders are also those of its namesake.
    folders = all_checkpoint_folders(checkpoints_name(experiment))
    return {key: size for folder in folders for key, size in home.storage.sizes(folder).items()}


def own_records(home: Home, experiment: Experiment, name: str) -> list[Path]:
    """List the sweep's logs, its memory of its last run and its Slurm folder, apart from any that are a namesake's."""
    by_name = [home.folder / "logs" / f"{as_file_name(name)}.log", home.last_run_file(name), home.slurm_folder(name)]
    paths = [home.log_file(name), *([] if home.has_namesake_of(experiment) else by_name)]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def _remove_report(folder: Path) -> None:
    for draft in drafts_in(folder):
        shutil.rmtree(draft)
    remove_report(folder)
    if folder.exists():
        say(f"{folder} stays, because it has files that you added or changed. They may name patients.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class SweepFiles:
    def __init__(self, home: Home, experiment: Experiment) -> None:
        self._home, self._client, self.experiment, self.name = home, home.client(), experiment, experiment.name
        self._delete_file = partial(self._client.delete_file, experiment.artifact_location)
        self.original_store = home.original_of(experiment)

    @property
    def is_deleted(self) -> bool:
        return self.experiment.lifecycle_stage != "active" or self.name.startswith(DELETED_PREFIX)

    @cached_property
    def plan(self) -> StoredPlan | None:
        """The sweep's latest plan, or None if it cannot be read."""
        with suppress(InputError):
            return runs.read_plan(self._client, self.experiment)
        return None

    @property
    def has_runs(self) -> bool:
        return bool(self._runs)

    @property
    def disk_bytes(self) -> int:
        """The size of its artifacts, models, checkpoints and reports."""
        reports = sum(map(size_on_disk, folders_of_sweep(self._home, self.experiment)))
        return sum(self._sizes.values()) + sum(checkpoint_sizes(self._home, self.experiment).values()) + reports

    @property
    def model_names(self) -> tuple[str, ...]:
        location = f"{self.experiment.artifact_location}/"
        return tuple(
            sorted({version.name for address, version in self._versions.items() if address.startswith(location)})
        )

    def check_deletable(self) -> None:
        if self.original_store:
            raise InputError(
                f"the files of {self.name} are on S3, and also belong to {self.original_store}, of which this store "
                "is a copy. Delete the sweep there."
            )
        if holding := [run.info.run_id for run in self._runs if self._run_holds_a_model(run)]:
            raise InputError(
                f"the run {holding[0]} holds the files of a registered model, which `mlflow gc` would delete with it. "
                f"Make a version with files of its own (`ordsweep register {self.name}`), and delete "
                "the older version in MLflow first."
            )

    def everything(self) -> list[Item]:
        """List the steps that delete the sweep.

        It is marked as deleted first, and keeps its name until the last step. So after a kill, both `delete` and
        `clean` find all that is left of it.
        """
        home, name, experiment_id = self._home, self.name, self.experiment.experiment_id
        items = [
            Item(
                f"the sweep {name}" + (", which was deleted in MLflow" if self.is_deleted else ""),
                f"sweep {experiment_id} {name}",
                0,
                self._mark_deleted,
            ),
            *self._reports_and_logs(),
        ]
        items += [
            Item(f"checkpoints of {name}", key, size, partial(home.storage.delete, key))
            for key, size in checkpoint_sizes(home, self.experiment).items()
        ]
        items += self.unregistered_models()
        if not self._shares_its_folder:
            items += [
                self._artifact_item(f"plans and frozen trunks of {name}", path)
                for path in self._sizes
                if path.startswith(("plan-", "weights/"))
            ]
        items += [self._run_item(f"runs of {name}", run, is_marked=True) for run in self._runs]
        return [*items, Item("", f"rows {experiment_id}", 0, self._erase)]

    def _reports_and_logs(self) -> list[Item]:
        items = [
            Item(f"reports of {self.name}", str(folder), size_on_disk(folder), partial(_remove_report, folder))
            for folder in folders_of_sweep(self._home, self.experiment)
        ]
        names = {self.name}
        # A sweep that was renamed in MLflow has its records under the name with which it last ran.
        if self.plan and self._client.get_experiment_by_name(former := self.plan.settings["name"]) is None:
            names.add(former)
        for path in (path for name in sorted(names) for path in own_records(self._home, self.experiment, name)):
            if path.is_dir():  # Slurm's folder may also hold files of the user's.
                items += [path_item("", path / name) for name in slurm.JOB_FILES if (path / name).exists()]
                items.append(Item("", str(path), 0, partial(_remove_if_empty, path)))
            else:
                items += [
                    path_item("", each) for each in (path, *path.parent.glob(f"{glob.escape(path.name)}.*.partial"))
                ]
        return items

    def stale(self) -> list[Item]:
        """List what the sweep's latest plan does not need. A run that a user logged, or registered, is left alone."""
        if self.original_store:
            return []
        if self.is_deleted:
            # A server keeps the rows of what was deleted, so there only files and the name are left to free.
            is_done = self.name.startswith(DELETED_PREFIX) and not any(map(self._size_of_run, self._runs))
            return [] if self._home.is_served and is_done else self.everything()
        # Until every search has ended, the plan does not say which of the finished trials it will use.
        if self.plan is None or (self.plan.tuning and self.plan.tuning.awaited):
            return []
        trial_ids = {trial.trial_id for trial in self.plan.trials}
        in_use = {runs.TRIAL_TAG: trial_ids, runs.RETRAINED_TAG: trial_ids, runs.TUNING_TAG: set()}
        if self.plan.tuning and self.plan.tuning.runs is None:
            del in_use[runs.TUNING_TAG]  # Release 0.1.0 did not record which of them its searches rest on.
        elif self.plan.tuning:
            in_use[runs.TUNING_TAG] = set(self.plan.tuning.runs or ())
        items = []
        for run in self._runs:
            tags = run.data.tags
            if self._run_holds_a_model(run):
                continue
            if run.info.lifecycle_stage != "active":
                if tags.keys() & {runs.FORMAT_TAG, runs.REPORT_TAG} and (
                    self._size_of_run(run) or not self._home.is_served
                ):
                    items.append(self._run_item(f"runs of {self.name} that were deleted in MLflow", run))
            elif run.info.run_id in self._registered:
                continue
            elif DAMAGED_TAG in tags:
                items.append(self._run_item(f"runs of {self.name} whose outputs were damaged", run))
            elif any(tag in tags and tags[tag] not in ids for tag, ids in in_use.items()):
                items.append(self._run_item(f"runs of {self.name} that are not in its latest plan", run))
        items += self._surplus_weights(self.plan)
        needed = {*self.plan.cached_files, self.experiment.tags[runs.PLAN_TAG]}
        return items + [
            self._artifact_item(f"earlier plans and frozen trunks of {self.name}", path)
            for path in self._sizes
            if path.startswith(("plan-", "weights/")) and path not in needed and not self._shares_its_folder
        ]

    def _surplus_weights(self, plan: StoredPlan) -> list[Item]:
        def size(run: Run) -> int:
            return self._sizes.get(f"{run.info.run_id}/artifacts/{WEIGHTS_FILE}", 0)

        what = f"weights of {self.name} that its `keep_models` does not keep"
        with_weights = (run for run in self._runs if size(run) and run.info.lifecycle_stage == "active")
        return [
            Item(what, f"weights {run.info.run_id}", size(run), partial(delete_weights, self._client, run))
            for run in surplus_weights(plan, with_weights)
            if run.info.run_id not in self._registered
        ]

    def names(self, going: list[Item], tell: Callable[[str], None]) -> list[Item]:
        """List the steps that take names out of what stays once the items in `going` are deleted."""
        if self.original_store or self.is_deleted:
            return []
        keys = {item.key for item in going}
        staying = [run for run in self._runs if run.info.run_id not in keys and run.info.lifecycle_stage == "active"]
        return StoredNames(self._home, self.experiment, tell).items(self.plan, staying)

    def unregistered_models(self) -> list[Item]:
        """List the files of model versions that have been deleted from the registry."""
        run_ids = set() if self.original_store else {run.info.run_id for run in self._runs}
        folders = {
            Path(*parts[:2]).as_posix()
            for path in self._sizes
            if (parts := Path(path).parts)[0] == database.MODELS_FOLDER
        }
        return [
            self._artifact_item(f"models of {self.name} that are no longer registered", folder)
            for folder in sorted(folders)
            if folder.rpartition("-")[2] in run_ids
            and not self._holds_a_model(f"{self.experiment.artifact_location}/{folder}")
        ]

    @cached_property
    def _runs(self) -> list[Run]:
        return self._client.search_runs([self.experiment.experiment_id], "", ViewType.ALL)

    @cached_property
    def _versions(self) -> dict[str, ModelVersion]:
        """Every registered model version in the store, by the address of its files."""
        return {address_of(self._client, each): each for each in self._client.search_model_versions()}

    @cached_property
    def _registered(self) -> set[str | None]:
        return {version.run_id for version in self._versions.values()}

    @cached_property
    def _shares_its_folder(self) -> bool:
        return shares_its_folder(self._client, self.experiment, self._runs)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The size of each of the sweep's artifacts, by its path."""
        sizes: dict[str, int] = {}
        folders, files_in = [""], partial(self._client.files, self.experiment.artifact_location)
        while folders:
            listings = read_in_threads(files_in, folders, PARALLEL_DOWNLOADS)
            entries = [entry for listing in listings for entry in listing.values()]
            sizes |= {entry.path: entry.file_size or 0 for entry in entries if not entry.is_dir}
            folders = [entry.path for entry in entries if entry.is_dir]
        return sizes

    @cached_property
    def _size_by_path(self) -> Counter[str]:
        """The size of each artifact and of each folder of them."""
        totals: Counter[str] = Counter()
        for path, size in self._sizes.items():
            for each in (path, *map(str, PurePosixPath(path).parents)):
                totals[each] += size
        return totals

    def _size_of_run(self, run: Run) -> int:
        return 0 if self._run_holds_a_model(run) else self._size_by_path[run.info.run_id]

    def _holds_a_model(self, folder: str) -> bool:
        return any(f"{address}/".startswith(f"{folder}/") for address in self._versions)

    def _run_holds_a_model(self, run: Run) -> bool:
        return self._holds_a_model(run.info.artifact_uri) or self._holds_a_model(f"runs:/{run.info.run_id}")

    def _run_item(self, what: str, run: Run, is_marked: bool = False) -> Item:
        def delete() -> None:
            # It or its sweep is marked first, so that an interruption cannot leave a finished run without its files.
            if not is_marked:
                self._client.delete_run(run.info.run_id)
            self._delete_files_of(run)
            self._client.erase("run", run.info.run_id)

        return Item(what, run.info.run_id, self._size_of_run(run), delete)

    def _delete_files_of(self, run: Run) -> None:
        if not self._run_holds_a_model(run):
            self._delete_file(run.info.run_id)

    def _artifact_item(self, what: str, path: str) -> Item:
        address = f"{self.experiment.artifact_location}/{path}"
        return Item(what, address, self._size_by_path[path], partial(self._delete_file, path))

    def _mark_deleted(self) -> None:
        try:
            if self.experiment.lifecycle_stage == "active":
                self._client.delete_experiment(self.experiment.experiment_id)
        except DiskFull:
            # Even this change needs room, so the files go first. A kill now leaves a sweep that shows as unfinished.
            for item in self.everything():
                if item.disk_bytes and item.key not in {run.info.run_id for run in self._runs}:
                    item.delete()
            for run in self._runs:
                self._delete_files_of(run)
            self._client.delete_experiment(self.experiment.experiment_id)

    def _erase(self) -> None:
        withdraw_claim(self._home, self.experiment)
        folders = [self._home.folder / each for each in all_checkpoint_folders(checkpoints_name(self.experiment))]
        if folder := local_path(self.experiment.artifact_location):
            folders += [folder / "weights", folder / database.MODELS_FOLDER, folder]
        for folder in folders:
            _remove_if_empty(folder)
        experiment_id = self.experiment.experiment_id
        if self._client.erase("experiment", experiment_id):
            return
        # A server keeps the experiment, which would keep its name. Only an active experiment can be renamed.
        self._client.restore_experiment(experiment_id)
        self._client.rename_experiment(experiment_id, DELETED_PREFIX + experiment_id)
        self._client.delete_experiment(experiment_id)

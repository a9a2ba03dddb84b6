"""`ordsweep pull`: copy the cluster's runs and registered models from S3 into a local home."""

import os
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from mlflow.entities import ViewType

from analysis.errors import InputError, RunError, pluralize
from analysis.outages import read_in_threads, waiting_out_outages
from analysis.stored.run_store import RunStore
from orchestrator.console import say, warn
from orchestrator.store import database
from orchestrator.store.display import DESCRIPTION_TAG
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import DRIVER_TAG
from orchestrator.store.packed_datasets import PULLED_FOLDER, keep_appearances
from orchestrator.store.storage import S3Storage
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.connection import ClusterIsDown
from orchestrator.targets.aws.store_copy import download_store
from orchestrator.targets.choosing import open_cluster
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar

MAX_PARALLEL_DOWNLOADS = 16


class Contents(NamedTuple):
    """What a pull must not lose by replacing a store. A report can be written again, so its run does not count."""

    runs: set[str]
    versions: set[tuple]
    edits: set[tuple]  # the aliases, descriptions and notes, which a user may have set

    @classmethod
    def of(cls, store: RunStore) -> Self:
        experiments = [each.experiment_id for each in store.search_experiments(ViewType.ALL)]
        finished = store.search_runs(experiments, "status = 'FINISHED' AND run_name != 'report'", ViewType.ALL)
        notes = {run.info.run_id: run.data.tags.get(DESCRIPTION_TAG) for run in finished}
        versions = store.search_model_versions()
        return cls(
            set(notes),
            {(each.name, each.version, each.run_id, each.creation_timestamp) for each in versions},
            {(model.name, *alias) for model in store.search_registered_models() for alias in model.aliases.items()}
            | {(each.name, each.version, each.description) for each in versions}
            | {(run_id, note) for run_id, note in notes.items() if note is not None},
        )


def pull(into: PathLike, *, cluster: PathLike = DEFAULT_CLUSTER_FILE) -> Path:
    """Copy the cluster's store and artifacts into the home `into`, and return that home's path.

    Pulling again fetches only what is new.
    """
    cluster_file, folder = ClusterFile.read(cluster), Path(into).expanduser().resolve()
    home = Home(folder, database.uri_of(folder / "mlflow.db"))
    _ask_head_to_save_store(cluster_file, home)
    with waiting_out_outages(say), home.store_lock(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        # The store is downloaded before the artifacts. A run is marked FINISHED only once its artifacts are in S3,
        # so in this order every finished run in the copy gets all of its artifacts.
        if not download_store(cluster_file.storage, Path(scratch, "mlflow.db")):
            raise InputError(
                f"there is nothing to pull: no cluster has saved a store in {cluster_file.storage.address}"
            )
        database.create_or_migrate(fetched := Path(scratch, "mlflow.db"))
        remote = RunStore(database.uri_of(fetched))
        has_local_edits = home.has_store and _compare_stores(home, remote)
        _download_new(cluster_file.storage, "artifacts/", folder)
        # The datasets' descriptions hold the names and attributes that runs lack, and the images that a model saw.
        _download_new(cluster_file.storage, "datasets/", folder / PULLED_FOLDER, ".json")
        keep_appearances(home, cluster_file.storage)
        for sweep in remote.search_experiments():  # A driver that runs on the cluster does not write to this copy.
            remote.delete_experiment_tag(sweep.experiment_id, DRIVER_TAG)
        database.update_artifact_addresses(fetched, home.artifacts, f"{cluster_file.storage.address}/artifacts")
        if home.has_store:
            _back_up_store(home, has_local_edits)
            database.copy_over(fetched, home.database)
        else:
            fetched.replace(home.database)
    for name, submitted_to in home.clusters_with_models().items():
        if submitted_to == cluster_file.path:
            home.remember_cluster(name, None)
    return folder


def _ask_head_to_save_store(cluster: ClusterFile, home: Home) -> None:
    """Ask the head node to save its store to S3 now. If the cluster is down, the last saved copy is the newest."""
    try:
        with open_cluster(home, cluster.path) as target:
            target.save_store()
    except ClusterIsDown:
        pass
    except (InputError, RunError) as error:
        warn(f"the head node could not be asked to save its store, so its last saved copy is pulled: {error}")


def _compare_stores(home: Home, remote: RunStore) -> bool:
    """Return whether the local store has edits of its own. Raise an InputError if it has runs or models of its own."""
    database.create_or_migrate(home.database)
    here, there = Contents.of(RunStore(home.tracking_uri)), Contents.of(remote)
    for noun, lost in (("run", here.runs - there.runs), ("model version", here.versions - there.versions)):
        if lost:
            raise InputError(
                f"{home.folder} has {pluralize(len(lost), noun)} that the cluster's store lacks. "
                "Pulling here would replace the local store, so pull into another folder."
            )
    return not here.edits <= there.edits


def _back_up_store(home: Home, has_edits: bool) -> None:
    """Copy the local store. If it may hold a user's edits, give the copy a name that no later pull will take."""
    backup = home.folder / "mlflow.db.before-pull"
    if has_edits:
        backup = next(path for number in count(1) if not (path := Path(f"{backup}-{number}")).exists())
        warn(f"the cluster's aliases and notes replace some that differ here. The earlier store is kept as {backup}.")
    database.snapshot(home.tracking_uri, backup)


def _download_new(bucket: S3Storage, prefix: str, folder: Path, ending: str = "") -> None:
    """Copy the files whose keys start with `prefix` and end with `ending`, unless `folder` already has them."""

    def is_new(key: str, item: dict[str, Any]) -> bool:
        path = folder / key
        if key.endswith("/") or ".." in key.split("/"):
            return False  # ordsweep writes no such key: it is a folder marker, or could lead outside the home.
        return not path.exists() or (path.stat().st_size, path.stat().st_mtime) != _size_and_time(item)

    def download(key: str) -> None:
        (path := folder / key).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # A running sweep deletes a run's weights when a better run finishes.
            with atomic_write(path) as draft, draft.open("wb") as file:
                if not bucket.get(key, file):
                    raise FileNotFoundError(key)
            os.utime(path, (_size_and_time(new_files[key])[1],) * 2)
        advance(new_files[key]["Size"])

    new_files = {key: item for key, item in bucket.listing(prefix) if key.endswith(ending) and is_new(key, item)}
    total = sum(item["Size"] for item in new_files.values())
    with progress_bar(f"Fetching {pluralize(len(new_files), 'file')}, {total / 1e6:,.0f} MB", total) as advance:
        list(read_in_threads(download, list(new_files), MAX_PARALLEL_DOWNLOADS))


def _size_and_time(item: dict[str, Any]) -> tuple[int, int]:
    return item["Size"], int(item["LastModified"].timestamp())

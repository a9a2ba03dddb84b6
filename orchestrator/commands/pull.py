"""`ordsweep pull`: copy the cluster's runs and registered models from S3 into a local home."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from analysis.errors import InputError, RunError, pluralize
from orchestrator.console import warn
from orchestrator.store import database
from orchestrator.store.appearances import keep_appearances
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import DRIVER_TAG
from orchestrator.store.outages import retry_store_call
from orchestrator.store.packed_datasets import PULLED_FOLDER
from orchestrator.store.storage import S3Storage
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.connection import ClusterIsDown
from orchestrator.targets.aws.store_copy import download_store
from orchestrator.targets.choosing import open_cluster
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar

MAX_PARALLEL_DOWNLOADS = 16
# A pull replaces the local store. These queries list the records that it must not destroy by doing so.
# A report's run does not count, because the report can be written again from the other runs.
QUERIES_FOR_LOCAL_WORK = {
    "run": "SELECT run_uuid FROM {}.runs WHERE name != 'report' AND status = 'FINISHED'",
    "model version": "SELECT name, version, run_id, creation_time FROM {}.model_versions",
}
# These list what a user may have set in the local store. A pull replaces them, and keeps that store for good.
QUERIES_FOR_LOCAL_EDITS = [
    "SELECT name, alias, version FROM {}.registered_model_aliases",
    "SELECT name, version, description FROM {}.model_versions",
    "SELECT run_uuid, value FROM {}.tags WHERE key = 'mlflow.note.content' AND run_uuid IN "
    "(SELECT run_uuid FROM runs WHERE name != 'report' AND status = 'FINISHED')",
]


def pull(into: PathLike, *, cluster: PathLike = DEFAULT_CLUSTER_FILE) -> Path:
    """Copy the cluster's store and artifacts into the home `into`, and return that home's path.

    Pulling again fetches only what is new.
    """
    cluster_file, folder = ClusterFile.read(cluster), Path(into).expanduser().resolve()
    home = Home(folder, database.uri_of(folder / "mlflow.db"))
    _ask_head_to_save_store(cluster_file, home)
    with home.store_lock(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        # The store is downloaded before the artifacts. A run is marked FINISHED only once its artifacts are in S3,
        # so in this order every finished run in the copy gets all of its artifacts.
        if not retry_store_call(lambda: download_store(cluster_file.storage, Path(scratch, "mlflow.db"))):
            raise InputError(
                f"there is nothing to pull: no cluster has saved a store in {cluster_file.storage.address}"
            )
        database.create_or_migrate(fetched := Path(scratch, "mlflow.db"))
        _refuse_to_lose_work(home, fetched)
        retry_store_call(lambda: _download_new(cluster_file.storage, "artifacts/", folder))
        # The datasets' descriptions hold the names and attributes that runs lack, and the images that a model saw.
        retry_store_call(lambda: _download_new(cluster_file.storage, "datasets/", folder / PULLED_FOLDER, ".json"))
        retry_store_call(lambda: keep_appearances(home, cluster_file.storage))
        with database.transaction(fetched) as connection:
            database.replace_address_prefix(
                connection, f"{cluster_file.storage.address}/artifacts", home.artifacts.as_uri()
            )
            # A driver that is running on the cluster does not write to this copy.
            connection.execute("DELETE FROM experiment_tags WHERE key = ?", (DRIVER_TAG,))
        database.update_artifact_addresses(fetched, home.artifacts)
        if home.has_store:
            _back_up_store(home, fetched)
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


def _refuse_to_lose_work(home: Home, fetched: Path) -> None:
    """Raise an InputError if the local store has finished runs or model versions that the fetched store lacks."""
    if not home.has_store:
        return
    for noun, query in QUERIES_FOR_LOCAL_WORK.items():
        if n_lost := _count_only_local(home, fetched, query):
            raise InputError(
                f"{home.folder} has {pluralize(n_lost, noun)} that the cluster's store lacks. "
                "Pulling here would replace the local store, so pull into another folder."
            )


def _back_up_store(home: Home, fetched: Path) -> None:
    """Copy the local store. If it may hold a user's edits, give the copy a name that no later pull will take."""
    backup = home.folder / "mlflow.db.before-pull"
    if any(_count_only_local(home, fetched, query) for query in QUERIES_FOR_LOCAL_EDITS):
        backup = next(path for number in count(1) if not (path := Path(f"{backup}-{number}")).exists())
        warn(f"the cluster's aliases and notes replace some that differ here. The earlier store is kept as {backup}.")
    database.snapshot(home.tracking_uri, backup)


def _count_only_local(home: Home, fetched: Path, query: str) -> int:
    """Count the rows that the query finds in the local store, and not in the fetched one."""
    with database.transaction(home.database) as connection:
        connection.execute("ATTACH DATABASE ? AS fetched", (str(fetched),))
        return len(connection.execute(f"{query.format('main')} EXCEPT {query.format('fetched')}").fetchall())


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
    with (
        progress_bar(f"Fetching {pluralize(len(new_files), 'file')}, {total / 1e6:,.0f} MB", total) as advance,
        ThreadPoolExecutor(MAX_PARALLEL_DOWNLOADS) as pool,
    ):
        list(pool.map(download, new_files))


def _size_and_time(item: dict[str, Any]) -> tuple[int, int]:
    return item["Size"], int(item["LastModified"].timestamp())

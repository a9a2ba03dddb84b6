"""`ordsweep pull`: the cluster's runs and registered models, from S3 into a home of their own."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.errors import InputError, RunError, pluralize
from orchestrator.console import warn
from orchestrator.store import database
from orchestrator.store.home import Home, PathLike
from orchestrator.store.outages import retry_store_call
from orchestrator.store.storage import S3Storage
from orchestrator.targets.aws import DEFAULT_FILE
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.connection import ClusterIsDown
from orchestrator.targets.aws.store_copy import download_store
from orchestrator.targets.choosing import open_cluster
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar

DOWNLOADS_AT_ONCE = 16
# What a home's store has that a pull must not take away. A report is made anew from the runs.
OWN_WORK = {
    "run": "SELECT run_uuid FROM {}.runs WHERE name != 'report' AND status = 'FINISHED'",
    "model version": "SELECT name, version, run_id FROM {}.model_versions",
}


def pull(into: PathLike, *, cluster: PathLike = DEFAULT_FILE) -> Path:
    """Copy the cluster's store and artifacts into the home `into`. Pulling again fetches only what is new."""
    file, folder = ClusterFile.read(cluster), Path(into).expanduser().resolve()
    home = Home(folder, database.uri_of(folder / "mlflow.db"))
    _ask_for_a_fresh_copy(file, home)
    with home.store_lock(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        # The store comes first: a run is FINISHED only after its artifacts are there.
        if not retry_store_call(lambda: download_store(file.storage, Path(scratch, "mlflow.db"))):
            raise InputError(f"there is nothing to pull: no cluster has saved a store in {file.storage.address}")
        database.make_current(fetched := Path(scratch, "mlflow.db"))
        _refuse_to_lose_work(home, fetched)
        retry_store_call(lambda: _download_artifacts(file.storage, folder))
        with database.opened(fetched) as connection:
            database.readdress(connection, f"{file.storage.address}/artifacts", home.artifacts.as_uri())
        database.follow_move(fetched, home.artifacts)
        if home.has_store:
            database.snapshot(home.tracking_uri, folder / "mlflow.db.before-pull")  # for notes and aliases set here
            database.copy_over(fetched, home.database)
        else:
            fetched.replace(home.database)
    for name, submitted_to in home.submitted_sweeps().items():
        if submitted_to == file.path:
            home.remember_cluster(name, None)
    return folder


def _ask_for_a_fresh_copy(cluster: ClusterFile, home: Home) -> None:
    try:
        with open_cluster(home, cluster.path) as target:
            target.save_store()
    except ClusterIsDown:
        pass
    except (InputError, RunError) as error:
        warn(f"taking the head's last copy, since it could not be asked for a new one: {error}")


def _refuse_to_lose_work(home: Home, fetched: Path) -> None:
    if not home.has_store:
        return
    with database.opened(home.database) as connection:
        connection.execute("ATTACH DATABASE ? AS fetched", (str(fetched),))
        for noun, query in OWN_WORK.items():
            if lost := connection.execute(f"{query.format('main')} EXCEPT {query.format('fetched')}").fetchall():
                raise InputError(
                    f"{home.folder} has {pluralize(len(lost), noun)} that the cluster's store lacks. "
                    "Pull into another folder."
                )


def _download_artifacts(bucket: S3Storage, folder: Path) -> None:
    def is_new(key: str, item: dict[str, Any]) -> bool:
        path = folder / key
        if key.endswith("/") or ".." in key.split("/"):
            return False  # no file of ours
        return not path.exists() or (path.stat().st_size, path.stat().st_mtime) != _size_and_time(item)

    def download(key: str) -> None:
        (path := folder / key).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # A running sweep deletes a run's weights when a better run finishes.
            with atomic_write(path) as draft, draft.open("wb") as file:
                if not bucket.get(key, file):
                    raise FileNotFoundError(key)
            os.utime(path, (_size_and_time(wanted[key])[1],) * 2)
        advance(wanted[key]["Size"])

    wanted = {key: item for key, item in bucket.listing("artifacts/") if is_new(key, item)}
    total = sum(item["Size"] for item in wanted.values())
    with (
        progress_bar(f"Fetching {pluralize(len(wanted), 'file')}, {total / 1e6:,.0f} MB", total) as advance,
        ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool,
    ):
        list(pool.map(download, wanted))


def _size_and_time(item: dict[str, Any]) -> tuple[int, int]:
    return item["Size"], int(item["LastModified"].timestamp())

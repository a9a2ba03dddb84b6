"""The home is the folder that holds all saved state, including the MLflow store. It can be moved or copied."""

import os
import sqlite3
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from filelock import FileLock
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from analysis.errors import InputError, explain_os_error
from orchestrator.store import database
from orchestrator.store.outages import retry_store_call
from orchestrator.store.storage import LocalStorage, S3Storage, cached_key

if TYPE_CHECKING:  # MLflow takes seconds to import, and a report on a results file does not need it.
    from mlflow import MlflowClient

PathLike = str | os.PathLike[str]


class Home:
    """The paths inside a home, together with its MLflow store and its storage for large files.

    An argument that is left out is taken from the environment: `folder` from ORDSWEEP_HOME, `tracking_uri` from
    MLFLOW_TRACKING_URI, and `bucket` from ORDSWEEP_STORAGE. Without those, everything is kept in ./ordsweep-runs.
    """

    def __init__(
        self, folder: PathLike | None = None, tracking_uri: str | None = None, bucket: S3Storage | None = None
    ) -> None:
        self.folder = Path(folder or os.environ.get("ORDSWEEP_HOME") or "ordsweep-runs").expanduser().resolve()
        if any(path.exists() and not path.is_dir() for path in (self.folder, *self.folder.parents)):
            raise InputError(
                f"{self.folder} cannot be the home folder: a file is in the way. Set ORDSWEEP_HOME to another folder."
            )
        self.database = self.folder / "mlflow.db"
        self.artifacts = self.folder / "artifacts"
        self.datasets = self.folder / "datasets"
        self.tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or database.uri_of(self.database)
        # The home owns its store if the store is the SQLite file inside this folder.
        self.owns_store = (
            self.tracking_uri.startswith("sqlite:")
            and Path(make_url(self.tracking_uri).database or "").resolve() == self.database
        )
        self._client: MlflowClient | None = None
        address = os.environ.get("ORDSWEEP_STORAGE")
        self.storage = bucket or (S3Storage(address) if address else LocalStorage(self.folder))

    @property
    def has_store(self) -> bool:
        """Whether the store exists. A store outside the home is assumed to exist."""
        return not self.owns_store or self.database.exists()

    @property
    def is_served(self) -> bool:
        """Whether the store is reached through an MLflow server."""
        return self.tracking_uri.startswith(("http:", "https:"))

    @property
    def store_display_name(self) -> str:
        """The store's path or address for use in messages, with any database password hidden."""
        if self.owns_store:
            return str(self.database)
        return make_url(self.tracking_uri).render_as_string() if "://" in self.tracking_uri else self.tracking_uri

    def report_folder(self, name: str) -> Path:
        return self.folder / "reports" / name

    def log_file(self, name: str) -> Path:
        return self.subfolder("logs") / f"{name}.log"

    def remember_cluster(self, name: str, cluster_file: Path | None) -> None:
        """Record the cluster on which a sweep was last started, so that later commands about the sweep look there.

        A `cluster_file` of None means that they should look in this home.
        """
        if cluster_file is None:
            (self.folder / "submitted" / name).unlink(missing_ok=True)
        else:
            (self.subfolder("submitted") / name).write_text(str(cluster_file), encoding="utf-8")

    def submitted_sweeps(self) -> dict[str, Path]:
        """Map the name of each sweep that was last started on a cluster to that cluster's file."""
        return {
            record.name: Path(record.read_text(encoding="utf-8")) for record in (self.folder / "submitted").glob("*")
        }

    def leased_sweeps(self) -> list[str]:
        """Return the names that have a lease holder on record. A holder that was killed leaves its record behind."""
        return [record.name for record in (self.folder / "locks/holders").glob("*")]

    @property
    def artifact_root(self) -> str:
        return f"{self.storage.address}/artifacts" if isinstance(self.storage, S3Storage) else self.artifacts.as_uri()

    def artifact_location(self, name: str) -> str | None:
        """Return the address for a new sweep's artifacts, or None to let an MLflow server choose it."""
        if isinstance(self.storage, S3Storage):
            return f"{self.artifact_root}/{name}"
        return None if self.is_served else (self.artifacts / name).as_uri()

    def upload_inputs(self, paths: Iterable[str]) -> None:
        """Copy files from the folder of packed datasets to S3, if that is where this home's workers fetch them from."""
        if isinstance(self.storage, S3Storage):
            for path in paths:
                retry_store_call(partial(self.storage.upload_cached, self.datasets, path))

    def read_cached(self, path: str, destination: BinaryIO) -> bool:
        """Copy a file from the folder of packed datasets, or else from the storage, which is all that a head node has.

        Return False if neither has it.
        """
        return any(storage.get(cached_key(path), destination) for storage in (LocalStorage(self.folder), self.storage))

    def client(self, create: bool = False) -> "MlflowClient":
        """Return an MLflow client for the store. With `create`, a missing store is created.

        Only the first call checks the store, so that a later call does not report an outage as bad input.
        """
        self._client = self._client or self._open_store(create)
        return self._client

    def _open_store(self, create: bool) -> "MlflowClient":
        """Connect to the store. The home's own store is first created, migrated or updated after a move, as needed."""
        from mlflow.exceptions import MlflowException

        if not (create or self.has_store):
            raise InputError(
                f"there are no runs in {self.folder}. Run a sweep first, or set ORDSWEEP_HOME to where they are."
            )
        try:
            if not self.owns_store:
                return self._connect()
            with self.store_lock():
                database.create_or_migrate(self.database)
                client = self._connect()
                database.update_artifact_addresses(self.database, self.artifacts)
                return client
        except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError) as error:
            raise InputError(f"cannot open the MLflow store {self.store_display_name}: {error}") from error

    def store_lock(self) -> FileLock:
        """Return the lock that keeps two processes from creating, migrating or replacing the store at the same time."""
        return FileLock(self.subfolder("locks") / ".store")

    def subfolder(self, name: str) -> Path:
        """Return a folder inside the home, and create it if it does not exist."""
        with explain_os_error(f"cannot write to {self.folder}", "Set ORDSWEEP_HOME to another folder."):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def _connect(self) -> "MlflowClient":
        from mlflow import MlflowClient

        client = MlflowClient(self.tracking_uri, registry_uri=self.tracking_uri)
        client.search_experiments(max_results=1)  # This raises an error if the store cannot be reached.
        return client

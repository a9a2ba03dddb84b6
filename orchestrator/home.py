"""The folder that holds all state, and the MLflow store in it. The folder can be moved or copied."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from analysis.errors import InputError, require_format

if TYPE_CHECKING:  # MLflow takes seconds to import, and the report of a results file does without it
    from mlflow import MlflowClient

FORMAT_VERSION = 1
# MLflow stores absolute addresses in these columns.
ADDRESS_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


class Home:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder or os.environ.get("ORDSWEEP_HOME") or "ordsweep-runs").expanduser().resolve()
        if any(path.exists() and not path.is_dir() for path in (self.folder, *self.folder.parents)):
            raise InputError(f"{self.folder} cannot be the home folder: a file is in the way. Set ORDSWEEP_HOME.")
        self.database = self.folder / "mlflow.db"
        self.artifacts = self.folder / "artifacts"
        self.datasets = self.folder / "datasets"
        own_uri = URL.create("sqlite", database=str(self.database)).render_as_string()
        self.tracking_uri = os.environ.get("MLFLOW_TRACKING_URI") or own_uri
        self._own_store = (
            self.tracking_uri.startswith("sqlite:")
            and Path(make_url(self.tracking_uri).database or "").resolve() == self.database
        )

    @property
    def has_store(self) -> bool:
        return not self._own_store or self.database.exists()

    @property
    def shown_store(self) -> str:
        """Without the password that a database's address may hold."""
        if self._own_store:
            return str(self.database)
        return make_url(self.tracking_uri).render_as_string() if "://" in self.tracking_uri else self.tracking_uri

    def report_folder(self, name: str) -> Path:
        return self.folder / "reports" / name

    def log_file(self, name: str) -> Path:
        return self._subfolder("logs") / f"{name}.log"

    def artifact_location(self, name: str) -> str | None:
        """Where a new sweep's artifacts go. None lets an MLflow server choose."""
        return None if self.tracking_uri.startswith(("http:", "https:")) else (self.artifacts / name).as_uri()

    def client(self, create: bool = False) -> "MlflowClient":
        from mlflow.exceptions import MlflowException

        if not (create or self.has_store):
            raise InputError(
                f"there are no runs in {self.folder}. Run a sweep first, or set ORDSWEEP_HOME to where they are."
            )
        try:
            if not self._own_store:
                return self._connect()
            # Processes that create or move the store at the same moment would crash each other.
            with FileLock(self._subfolder("locks") / ".store"):
                client = self._connect()
                self._follow_move()
                return client
        except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError) as error:
            raise InputError(f"cannot open the MLflow store {self.shown_store}: {error}") from error

    @contextmanager
    def lease(self, name: str) -> Iterator[None]:
        """One driver per sweep. The operating system releases the lock however the process ends."""
        try:
            held = FileLock(self._subfolder("locks") / name).acquire(timeout=0)
        except Timeout:
            raise InputError(f"the sweep {name!r} is already running. See `ordsweep status {name}`.") from None
        with held:
            yield

    def _subfolder(self, name: str) -> Path:
        try:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}. Set ORDSWEEP_HOME.") from None
        return self.folder / name

    def _connect(self) -> "MlflowClient":
        from mlflow import MlflowClient

        client = MlflowClient(self.tracking_uri, registry_uri=self.tracking_uri)
        client.search_experiments(max_results=1)  # creates the tables, or shows that the store cannot be reached
        return client

    def _follow_move(self) -> None:
        """Point the store at the artifacts beside it, if the folder is not where it last was."""
        with closing(sqlite3.connect(self.database, timeout=60)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS ordsweep_home (format_version INTEGER, artifacts TEXT)")
            recorded = database.execute("SELECT format_version, artifacts FROM ordsweep_home").fetchone()
            if recorded is None:
                database.execute("INSERT INTO ordsweep_home VALUES (?, ?)", (FORMAT_VERSION, str(self.artifacts)))
                return
            require_format(recorded[0], FORMAT_VERSION, f"The store {self.database}")
            before = Path(recorded[1])
            if before == self.artifacts:
                return
            for old, new in ((before.as_uri(), self.artifacts.as_uri()), (before, self.artifacts)):
                for table, column in ADDRESS_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": f"{old}/", "new": f"{new}/"},
                    )
            database.execute("UPDATE ordsweep_home SET artifacts = ?", (str(self.artifacts),))

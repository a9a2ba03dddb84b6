"""The home is the folder that holds all saved state, including the MLflow store. It can be moved or copied."""

import atexit
import errno
import fcntl
import itertools
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from analysis.errors import InputError, explain_os_error
from analysis.outages import DiskFull, as_store_error, waiting_out_outages
from orchestrator.console import say
from orchestrator.store import database
from orchestrator.store.storage import LocalStorage, S3Storage
from trainables.settings import content_hash

if TYPE_CHECKING:  # MLflow takes seconds to import, and a report on a results file does not need it.
    from mlflow.entities import Experiment

    from analysis.stored.run_store import RunStore

PathLike = str | os.PathLike[str]
OTHER_FOLDER = "Set ORDSWEEP_HOME to another folder."


def as_file_name(name: str) -> str:
    """Return a sweep's name as one part of a path. MLflow's UI lets an experiment be renamed to any text."""
    return re.sub(r"/|^\.+$", "_", name)[:200]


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
            raise InputError(f"{self.folder} cannot be the home folder: a file is in the way. {OTHER_FOLDER}")
        self.database = self.folder / "mlflow.db"
        self.artifacts = self.folder / "artifacts"
        self.datasets = self.folder / "datasets"
        self._given_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        # The home owns its store if the store is the SQLite file inside this folder.
        self.owns_store = (self._sqlite_file if self._given_uri else self.database.resolve()) == self.database
        # This is set when the store is opened, if it is a lone copy of another whose artifacts it still points to.
        self._original_store: Path | None = None
        self._client: RunStore | None = None
        address = os.environ.get("ORDSWEEP_STORAGE")
        self.storage = bucket or (S3Storage(address) if address else LocalStorage(self.folder))
        # Where a packed dataset may be. A head node has its own only on S3.
        self.places = [*([LocalStorage(self.folder)] if isinstance(self.storage, S3Storage) else []), self.storage]

    @cached_property
    def tracking_uri(self) -> str:
        return self._given_uri or database.uri_of(self.database)

    @property
    def _sqlite_file(self) -> Path | None:
        is_sqlite = self.tracking_uri.startswith("sqlite:")
        return Path(database.parse_uri(self.tracking_uri).database or "").resolve() if is_sqlite else None

    @property
    def has_store(self) -> bool:
        """Whether the store exists. A store outside the home is assumed to exist."""
        return not self.owns_store or self.database.exists()

    def surely_lacks(self, name: str) -> bool:
        """Whether the store has no sweep of this name, as far as that can be told without importing MLflow."""
        if self.owns_store and self.has_store:
            with suppress(sqlite3.Error):
                return not database.has_experiment(self.database, name)
        return not self.has_store

    @property
    def is_self_contained(self) -> bool:
        """Whether the store and the storage are both inside the folder, as they are by default."""
        return self.owns_store and isinstance(self.storage, LocalStorage)

    @property
    def is_read_only(self) -> bool:
        return self.folder.exists() and not os.access(self.folder, os.W_OK)

    @property
    def is_served(self) -> bool:
        """Whether the store is reached through an MLflow server. That of a managed one need not be a web address."""
        return not (database.is_database(self.tracking_uri) or urlsplit(self.tracking_uri).scheme in ("", "file"))

    @property
    def store_display_name(self) -> str:
        """The store's path or address for use in messages, with any database password hidden."""
        if self.owns_store:
            return str(self.database)
        return str(database.parse_uri(self.tracking_uri)) if "://" in self.tracking_uri else self.tracking_uri

    def report_folder(self, name: str) -> Path:
        self.create()
        return self.folder / "reports" / as_file_name(name)

    def log_file(self, name: str) -> Path:
        """Return the sweep's log. That of a sweep in another store than the home's has a mark of that store."""
        mark = "" if self.owns_store else f"@{content_hash(self.store_display_name)[:6]}"
        return self.subfolder("logs") / f"{as_file_name(name)}{mark}.log"

    def last_run_file(self, name: str) -> Path:
        return self.folder / "cache" / f"{as_file_name(name)}.zip"

    def slurm_folder(self, name: str) -> Path:
        """Return the folder for the script, the plan and the output of a sweep's Slurm job."""
        return self.folder / "slurm" / as_file_name(name)

    def remember_cluster(self, name: str, cluster_file: Path | None) -> None:
        """Record the cluster on which a sweep was last started, so that later commands about the sweep look there.

        A `cluster_file` of None means that they should look in this home.
        """
        (self.folder / "formerly-submitted" / name).unlink(missing_ok=True)
        if cluster_file is None:
            (self.folder / "submitted" / name).unlink(missing_ok=True)
        else:
            (self.subfolder("submitted") / name).write_text(str(cluster_file), encoding="utf-8")

    def submitted_sweeps(self) -> dict[str, Path]:
        """Map the name of each sweep that was last started on a cluster to that cluster's file."""
        return self._cluster_files("submitted")

    def retire_submitted_name(self, name: str) -> None:
        """Free the name of a renamed or deleted sweep. Its models keep that name, and stay on its cluster."""
        if (record := self.folder / "submitted" / name).exists():
            record.replace(self.subfolder("formerly-submitted") / name)

    def clusters_with_models(self) -> dict[str, Path]:
        """Map each name under which a sweep may have registered models on a cluster to that cluster's file."""
        return self._cluster_files("formerly-submitted") | self.submitted_sweeps()

    def _cluster_files(self, folder: str) -> dict[str, Path]:
        return {record.name: Path(record.read_text(encoding="utf-8")) for record in (self.folder / folder).glob("*")}

    @property
    def artifact_root(self) -> str:
        return f"{self.storage.address}/artifacts" if isinstance(self.storage, S3Storage) else self.artifacts.as_uri()

    def artifact_location(self, name: str) -> str | None:
        """Return the address for a new sweep's artifacts, or None to let an MLflow server choose it."""
        from mlflow.entities import ViewType

        is_on_s3 = isinstance(self.storage, S3Storage)
        if self.is_served and not is_on_s3:
            return None
        # A sweep that has been renamed keeps the folder of its first name.
        taken = {each.artifact_location for each in self.client().search_experiments(ViewType.ALL)}
        names = itertools.chain([name], (f"{name}@{number}" for number in itertools.count(2)))
        addresses = (f"{self.artifact_root}/{each}" if is_on_s3 else (self.artifacts / each).as_uri() for each in names)
        # In releases 0.1.0 and 0.2.0, another store's sweep of this name also took the plain folder.
        taken |= {plan.parent.as_uri() for plan in self.artifacts.glob("*/plan-*.json")}
        return next(address for address in addresses if address not in taken)

    def upload_inputs(self, paths: Iterable[str]) -> None:
        """Copy files from the folder of packed datasets to S3, if that is where this home's workers fetch them from."""
        if isinstance(self.storage, S3Storage):
            with waiting_out_outages(say):
                self.storage.require_private()
                for path in paths:
                    self.storage.upload_cached(self.datasets, path)

    def client(self, create: bool = False) -> "RunStore":
        """Return the store. With `create`, a missing store is created.

        Only the first call checks the store, so that a later call does not report an outage as bad input.
        """
        self._client = self._client or self._open_store(create)
        return self._client

    def client_for_writing(self, create: bool = False) -> "RunStore":
        """Return the client, unless changing this store's artifacts would change those of another store."""
        self.require_writable()
        client = self.client(create)
        if self._original_store is not None:
            raise InputError(
                f"{self._sqlite_file} is a copy of {self._original_store} and points to the same artifacts, so this "
                "would change the original. Copy the whole home folder, and set ORDSWEEP_HOME to the copy."
            )
        return client

    def require_writable(self) -> None:
        if self.is_read_only:
            raise InputError(
                f"the home {self.folder} is read-only, and this command writes to it. "
                "Copy the folder, and set ORDSWEEP_HOME to the copy."
            )

    def may_change(self, experiment: "Experiment") -> bool:
        """Whether a command that is meant to read may also store something with this sweep."""
        return not (self.is_read_only or self.original_of(experiment))

    def has_namesake_of(self, experiment: "Experiment") -> bool:
        """Whether this sweep is in another store, such as a cluster's, and the home's own has one of its name."""
        if self.owns_store or not self.database.exists():
            return False
        namesake = Home(self.folder, database.uri_of(self.database)).client().get_experiment_by_name(experiment.name)
        return namesake is not None and namesake.creation_time != experiment.creation_time

    def original_of(self, experiment: "Experiment") -> Path | None:
        """Return the store from which this one was copied, if both point to the same files of this sweep."""
        with_files_on_s3 = Path(experiment.tags.get(database.ORIGINAL_STORE_TAG, ""))
        is_shared = with_files_on_s3.is_file() and with_files_on_s3 != self.database
        return with_files_on_s3 if is_shared else self._original_store

    @contextmanager
    def keeping_files(self) -> Iterator[None]:
        """Keep `ordsweep clean` from deleting files that the block has made or found, and no sweep lists yet."""
        is_new = not self.folder.exists()
        try:
            with nullcontext() if self.is_read_only else self.lock(".files", fcntl.LOCK_SH):
                yield
        finally:
            # A command that had nothing to store, such as that of a refused sweep, leaves no home behind.
            if is_new and {path.name for path in self.folder.glob("*")} <= {"locks", "logs"}:
                shutil.rmtree(self.folder, ignore_errors=True)

    def alone_if_possible(self) -> AbstractContextManager[bool]:
        """Yield whether no command is keeping files. If none is, none can begin to until the block ends."""
        return self.lock(".files", fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextmanager
    def lock(self, name: str, operation: int = fcntl.LOCK_EX) -> Iterator[bool]:
        """Hold one of the home's locks for the block. Yield False if it is taken and `operation` does not wait."""
        self.require_writable()
        with explain_os_error(f"cannot write to {self.folder}", OTHER_FOLDER):
            file = (self.subfolder("locks") / name).open("a+")
        with file:
            yield self.try_to_lock(file, operation)

    def try_to_lock(self, file: IO[Any], operation: int) -> bool:
        try:
            fcntl.flock(file, operation)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise InputError(
                f"the file system of {self.folder} has no file locks ({error.strerror}), which ordsweep needs. "
                "Set ORDSWEEP_HOME to a folder on another file system."
            ) from None
        return True

    def _open_store(self, create: bool) -> "RunStore":
        """Connect to the store. The home's own store is first created, migrated or updated after a move, as needed."""
        from analysis.stored.run_store import RunStore

        if not (create or self.has_store):
            raise InputError(
                f"there are no runs in {self.folder}. Run a sweep first, or set ORDSWEEP_HOME to where they are."
            )
        if re.match(r"databricks(-uc)?(:|$)", self.tracking_uri):
            raise InputError(
                "MLFLOW_TRACKING_URI names Databricks, whose rules for the names of experiments and models ordsweep "
                "does not follow. Set it to another MLflow server or a database, or unset it."
            )
        try:
            if self.owns_store and not self.is_read_only:
                with self.store_lock():
                    self._prepare(self.database)
                    return RunStore(self.tracking_uri)
            if self.owns_store:
                self._read_through_a_copy()
            elif (file := self._sqlite_file) is None or file.exists():
                database.require_current(self.tracking_uri, self.store_display_name)
                if file:
                    self._follow_copied_store(file)
            return RunStore(self.tracking_uri)
        except Exception as error:
            if isinstance(failure := as_store_error(error), DiskFull):
                raise failure from error
            if not (failure or isinstance(error, ImportError)):
                raise
            raise InputError(f"cannot open the MLflow store {self.store_display_name}: {error}") from error

    def _prepare(self, file: Path, may_add_artifacts: bool = True) -> None:
        """Make a home's store ready for use, whether it is new, was written by an earlier release or has been moved."""
        from orchestrator.store.upgrade import copy_models_out_of_runs

        database.create_or_migrate(file)
        database.update_artifact_addresses(file, self.artifacts)
        if may_add_artifacts:
            copy_models_out_of_runs(file)

    def _follow_copied_store(self, file: Path) -> None:
        """If MLFLOW_TRACKING_URI names the store of another home, use that home's artifacts, wherever it is now."""
        if (recorded := database.recorded_artifacts(file)) is None:
            return
        if file.name == self.database.name and (file.parent / "artifacts").is_dir():
            self.artifacts = file.parent / "artifacts"
            self._prepare(file)  # This never migrates, since `require_current` has passed.
        elif (original := recorded.parent / self.database.name).exists() and original != file:
            self._original_store = original

    def _read_through_a_copy(self) -> None:
        """Use a temporary copy of a read-only store, which may need a migration or the addresses of a moved home."""
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="ordsweep-"), ignore_errors=True)
        database.copy_over(self.database, copy := Path(folder, self.database.name))
        self._prepare(copy, may_add_artifacts=False)
        self.tracking_uri = database.uri_of(copy)

    def store_lock(self) -> AbstractContextManager[bool]:
        """Return the lock that keeps two processes from creating, migrating or replacing the store at the same time."""
        return self.lock(".store")

    def compact_store(self) -> None:
        """Wipe what is left of deleted rows in a SQLite store. If room is lacking, that is left to the next call."""
        if self.has_store and (file := self._sqlite_file):
            with suppress(sqlite3.OperationalError), database.transaction(file) as connection:
                connection.execute("VACUUM")

    def create(self) -> None:
        """Create the folder, so that only its owner can enter it. A folder that is in use keeps its permissions."""
        with explain_os_error(f"cannot write to {self.folder}", OTHER_FOLDER):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(OSError):  # An empty folder that was made for the home may belong to somebody else.
            if not any(self.folder.iterdir()) and not self.is_read_only:
                self.folder.chmod(0o700)

    def subfolder(self, name: str) -> Path:
        """Return a folder inside the home, and create it if it does not exist and the home can be written."""
        self.create()
        if not self.is_read_only:
            with explain_os_error(f"cannot write to {self.folder}", OTHER_FOLDER):
                (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

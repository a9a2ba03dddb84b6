"""Keep a copy of the head node's MLflow store in S3, where it outlives the cluster."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from analysis.outages import call_store
from orchestrator.console import say
from orchestrator.store import database
from orchestrator.store.home import Home
from orchestrator.store.storage import S3Storage

STORE_KEY = "store/mlflow.db"


def download_store(storage: S3Storage, destination: Path) -> bool:
    """Download the copy of the store. Return False if there certainly is none.

    Any other failure raises an error, so that an empty store never takes the place of a full one.
    """
    with destination.open("wb") as file:
        return storage.get(STORE_KEY, file)


class StoreCopy:
    def __init__(self, home: Home, storage: S3Storage) -> None:
        self._home, self._storage = home, storage
        self._lock = FileLock(home.subfolder("locks") / ".store-copy")
        # This file holds the S3 version of the copy that this head node last read or wrote.
        self._version_file = home.folder / "store-copy.version"
        self._times_at_last_save: tuple[int, ...] | None = None

    def restore(self) -> None:
        """Download the store to a new head node. An existing store is kept, since it is at least as new as its copy."""
        with self._lock:
            if self._home.has_store or (version := self._storage.version(STORE_KEY)) is None:
                return
            with database.replace_atomically(self._home.database) as draft:
                download_store(self._storage, draft)
                self._version_file.write_text(version)
            say(f"Restored the store from {self._storage.address}/{STORE_KEY}")

    def save(self) -> None:
        """Upload a snapshot of the store, unless the store is known not to have changed since the last upload."""
        with self._lock, tempfile.TemporaryDirectory(dir=self._home.folder) as folder:
            if (times := self._modification_times()) is not None and times == self._times_at_last_save:
                return
            copy = call_store(lambda: self._snapshot(folder))
            self._set_aside_unknown_copy()
            for backup in self._home.folder.glob("mlflow.db.before-*"):  # A migration leaves these backups.
                if self._storage.version(f"store/{backup.name}") is None:
                    with backup.open("rb") as file:
                        self._storage.put(f"store/{backup.name}", file)
            with copy.open("rb") as file:
                self._storage.put(STORE_KEY, file)
            self._version_file.write_text(self._storage.version(STORE_KEY) or "")
            self._times_at_last_save = times

    def _snapshot(self, folder: str) -> Path:
        """Copy the store into a new file in this folder, so that a failed attempt is not in the next one's way."""
        database.snapshot(self._home.tracking_uri, copy := Path(tempfile.mkdtemp(dir=folder), "mlflow.db"))
        return copy

    def _modification_times(self) -> tuple[int, ...] | None:
        """Return the times of the store's files, which change with every write, or None if the store is not a file."""
        if not self._home.owns_store:
            return None
        return tuple(path.stat().st_mtime_ns for path in sorted(self._home.folder.glob("mlflow.db*")))

    def _set_aside_unknown_copy(self) -> None:
        """Save the copy in S3 under another name if it is not the one that this head node last read or wrote.

        Such a copy may hold runs that this store lacks. Another cluster of the same name may have written it, or
        `store` in the cluster file may have been changed.
        """
        known_version = self._version_file.read_text() if self._version_file.exists() else None
        if self._storage.version(STORE_KEY) not in (None, known_version):
            aside_key = f"store/set-aside-{datetime.now(UTC):%Y%m%dT%H%M%S}.db"
            self._storage.copy(STORE_KEY, aside_key)
            say(f"The store in S3 was not written by this head node. It is kept as {self._storage.address}/{aside_key}")

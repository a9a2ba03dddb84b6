"""The copy in S3 of the head's MLflow store, which outlives the cluster."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from orchestrator.console import say
from orchestrator.store import database
from orchestrator.store.home import Home
from orchestrator.store.storage import S3Storage

STORE_KEY = "store/mlflow.db"


def download_store(storage: S3Storage, destination: Path) -> bool:
    """False if there is no copy. Any doubt raises, so that an empty store never takes the place of a full one."""
    with destination.open("wb") as file:
        return storage.get(STORE_KEY, file)


class StoreCopy:
    def __init__(self, home: Home, storage: S3Storage) -> None:
        self._home, self._storage = home, storage
        self._lock = FileLock(home.subfolder("locks") / ".store-copy")
        self._known_version = home.folder / "store-copy.version"  # of the copy that this head last read or wrote
        self._saved_state: tuple[int, ...] | None = None

    def restore(self) -> None:
        """On a new head. One that already has a store keeps it, since it is at least as new as its copy."""
        with self._lock:
            if self._home.has_store or (version := self._storage.version(STORE_KEY)) is None:
                return
            with database.replacing(self._home.database) as draft:
                download_store(self._storage, draft)
                self._known_version.write_text(version)
            say(f"Restored the store from {self._storage.address}/{STORE_KEY}")

    def save(self) -> None:
        with self._lock, tempfile.TemporaryDirectory(dir=self._home.folder) as folder:
            if (state := self._state()) is not None and state == self._saved_state:
                return
            database.snapshot(self._home.tracking_uri, copy := Path(folder, "mlflow.db"))
            self._set_aside_a_strangers_copy()
            for backup in self._home.folder.glob("mlflow.db.before-*"):  # from a migration
                if self._storage.version(f"store/{backup.name}") is None:
                    with backup.open("rb") as file:
                        self._storage.put(f"store/{backup.name}", file)
            with copy.open("rb") as file:
                self._storage.put(STORE_KEY, file)
            self._known_version.write_text(self._storage.version(STORE_KEY) or "")
            self._saved_state = state

    def _state(self) -> tuple[int, ...] | None:
        """Changes with every write. None for a store that is not a file."""
        if not self._home.owns_store:
            return None
        return tuple(path.stat().st_mtime_ns for path in sorted(self._home.folder.glob("mlflow.db*")))

    def _set_aside_a_strangers_copy(self) -> None:
        """It may hold runs that this store lacks: another cluster of this name wrote it, or `store` was changed."""
        known = self._known_version.read_text() if self._known_version.exists() else None
        if self._storage.version(STORE_KEY) not in (None, known):
            aside = f"store/set-aside-{datetime.now(UTC):%Y%m%dT%H%M%S}.db"
            self._storage.copy(STORE_KEY, aside)
            say(f"The store in S3 was not written from here. It is kept as {self._storage.address}/{aside}")

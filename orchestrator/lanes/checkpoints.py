"""When a lane saves a checkpoint. One that cannot be saved or read costs time, and never the trial."""

import io
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from orchestrator.store.outages import describe_store_error, retry_store_call
from orchestrator.store.storage import Storage
from trainables.training.checkpoint import Checkpoint, DamagedCheckpoint


class TrialCheckpoints:
    def __init__(self, storage: Storage, key: str, every_seconds: float | None, tell: Callable[[str], None]) -> None:
        self._storage, self._key, self._every_seconds, self._tell = storage, key, every_seconds, tell
        self._last_saved = time.monotonic()
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._uploader.shutdown()  # or an upload could land after the driver has deleted the finished trial's

    def latest(self) -> Checkpoint | None:
        content = retry_store_call(self._download, self._tell)
        try:
            return None if content is None else Checkpoint.from_bytes(content)
        except DamagedCheckpoint as error:
            self._tell(f"The checkpoint {self._key} is damaged ({error}), so its trial starts from the first epoch.")
            return None

    def is_due(self) -> bool:
        has_waited = self._every_seconds is not None and time.monotonic() - self._last_saved >= self._every_seconds
        return has_waited and (self._upload is None or self._upload.done())

    def save(self, checkpoint: Checkpoint) -> None:
        """Training goes on during the upload."""
        self._upload = self._uploader.submit(self._put, checkpoint.to_bytes())
        self._last_saved = time.monotonic()

    def _download(self) -> bytes | None:
        content = io.BytesIO()
        return content.getvalue() if self._storage.get(self._key, content) else None

    def _put(self, content: bytes) -> None:
        try:
            self._storage.put(self._key, io.BytesIO(content))
        except Exception as error:
            self._tell(f"Warning: a checkpoint was not saved: {describe_store_error(error) or error}")

"""Save and load a trial's checkpoint. One that is damaged or was not saved costs time, but never fails the trial."""

import io
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from safetensors import SafetensorError

from orchestrator.store.storage import Storage
from trainables.training.checkpoint import Checkpoint, DamagedCheckpoint


class TrialCheckpoints:
    """Keeps the latest checkpoint of one trial in the storage, under `key`.

    A checkpoint is due every `every_seconds`, or never if that is None. `notify` receives messages for the user.
    """

    def __init__(self, storage: Storage, key: str, every_seconds: float | None, notify: Callable[[str], None]) -> None:
        self._storage, self._key, self._every_seconds, self._notify = storage, key, every_seconds, notify
        self._last_saved = time.monotonic()
        self._uploader = ThreadPoolExecutor(1)
        self._last_upload: Future[None] | None = None

    def close(self) -> None:
        """Wait for any upload, which could otherwise arrive after the driver has deleted the trial's checkpoint."""
        self._uploader.shutdown()

    def latest(self) -> Checkpoint | None:
        """Return the saved checkpoint, or None if there is none or it is damaged."""
        if not self._storage.get(self._key, content := io.BytesIO()):
            return None
        try:
            return Checkpoint.from_bytes(content.getvalue())
        except DamagedCheckpoint as error:
            self._notify(f"The checkpoint {self._key} is damaged ({error}), so its trial starts from the first epoch.")
            return None

    def is_due(self) -> bool:
        """Return whether it is time for another checkpoint and the previous upload has ended."""
        is_time = self._every_seconds is not None and time.monotonic() - self._last_saved >= self._every_seconds
        return is_time and (self._last_upload is None or self._last_upload.done())

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint to a temporary file, and upload that in a thread so that training can continue."""
        try:
            self._last_upload = self._uploader.submit(self._upload, _write_temporary_file(checkpoint))
        except (OSError, SafetensorError) as error:
            self._notify(f"Warning: a checkpoint was not saved, because the temporary folder cannot hold it: {error}")
        self._last_saved = time.monotonic()

    def _upload(self, file: BinaryIO) -> None:
        try:
            with file:
                self._storage.put(self._key, file)
        except Exception as error:
            self._notify(f"Warning: a checkpoint was not saved: {error}")


def _write_temporary_file(checkpoint: Checkpoint) -> BinaryIO:
    """Return the checkpoint's file, open but already deleted, so that a lane killed in an upload leaves nothing."""
    with TemporaryDirectory(prefix="ordsweep-checkpoint-") as folder:
        checkpoint.write(path := Path(folder, "checkpoint.safetensors"))
        return path.open("rb")

"""Keep a sweep's large files, either in the home folder or in a folder on S3 that every node can reach."""

import io
import os
import shutil
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Protocol

from analysis.errors import InputError
from analysis.outages import Missing, call_store
from trainables.data.files.atomic import atomic_write
from trainables.data.files.folders import FileState
from trainables.data.files.progress_bar import progress_bar
from trainables.data.files.s3 import S3Prefix

CHUNK_BYTES = 64 * 2**20
# With these HTTP statuses, a store says that it lacks a feature or a policy, or that the key may not ask for it.
CANNOT_SAY = (400, 401, 403, 404, 405, 501)


class Storage(Protocol):
    """A place for files, each of which appears whole or not at all. A file's key is a path with forward slashes."""

    def put(self, key: str, source: BinaryIO) -> None: ...

    def get(self, key: str, destination: BinaryIO) -> bool:
        """Copy a file into `destination`. Return False only if it certainly does not exist; any doubt raises."""


class ListedStorage(Storage):
    """A storage whose files can also be listed, which a worker never needs."""

    @abstractmethod
    def states(self, folder: str) -> dict[str, FileState]:
        """Return the size of each file in `folder` and below it, and a stamp that changes when it is written."""

    def read(self, key: str) -> bytes | None:
        """Return a file's content, or None if it certainly does not exist."""
        content = io.BytesIO()
        return content.getvalue() if self.get(key, content) else None

    def keys(self, folder: str) -> list[str]:
        return list(self.states(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        return {key: state.size for key, state in self.states(folder).items()}


def cached_key(path: str) -> str:
    """Return the key of a file whose path is relative to the folder of packed datasets."""
    return f"datasets/{path}"


def dataset_key(fingerprint: str, file_name: str) -> str:
    return cached_key(f"{fingerprint}/{file_name}")


def checkpoint_folder(sweep: str) -> str:
    return f"checkpoints/{sweep}/"


def all_checkpoint_folders(sweep: str) -> list[str]:
    """List the folders for a sweep's trials, its tuning runs, its retrained trials and those that it scores late."""
    return [checkpoint_folder(sweep + suffix) for suffix in ("", "@tuning", "@retrained", "@external")]


def trial_files_prefix(sweep: str, trial_id: str) -> str:
    return f"{checkpoint_folder(sweep)}{trial_id}."


def checkpoint_key(sweep: str, trial_id: str) -> str:
    return f"{trial_files_prefix(sweep, trial_id)}safetensors"


def new_weights_key(sweep: str, trial_id: str) -> str:
    """Return a key under which a trial's final weights wait until the driver has stored the rest of its result.

    Each attempt gets its own, so that a worker which was given up on cannot replace another's weights.
    """
    return f"{trial_files_prefix(sweep, trial_id)}weights-{uuid.uuid4().hex[:12]}.safetensors"


# Until a set of features is complete, its shards lie among the checkpoints, where workers may write. No sweep's name
# starts with @.
ALL_SHARDS_FOLDER = checkpoint_folder("@features")


def shard_folder(features_key: str) -> str:
    return f"{ALL_SHARDS_FOLDER}{features_key}/"


def shard_key(shard_id: str) -> str:
    return f"{ALL_SHARDS_FOLDER}{shard_id}.npy"


def size_on_disk(path: Path) -> int:
    """Return the bytes of a file, or of all the files under a folder. A running sweep may be deleting some of them."""
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            total += 0 if each.is_dir() else each.stat().st_size
    return total


class LocalStorage(ListedStorage):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, key: str, source: BinaryIO) -> None:
        self.put_chunks(key, iter(lambda: source.read(CHUNK_BYTES), b""))

    def put_chunks(self, key: str, chunks: Iterable[bytes]) -> None:
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.folder / key) as draft, draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())  # Without this, a power cut could leave a file that looks complete but holds zeros.

    def exists(self, key: str) -> bool:
        return (self.folder / key).exists()

    def get(self, key: str, destination: BinaryIO) -> bool:
        try:
            with (self.folder / key).open("rb") as file:
                shutil.copyfileobj(file, destination)
        except FileNotFoundError:
            return False
        return True

    def get_range(self, key: str, start: int, length: int) -> bytes:
        """Return a part of a file, or no bytes if the file does not exist."""
        with suppress(FileNotFoundError), (self.folder / key).open("rb") as file:
            return os.pread(file.fileno(), length, start)
        return b""

    @contextmanager
    def on_disk(self, keys: list[str]) -> Iterator[list[Path]]:
        """Yield where these files can be read on this machine until the block ends."""
        yield [self.folder / key for key in keys]

    def delete(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def states(self, folder: str) -> dict[str, FileState]:
        states = {}
        for path in (self.folder / folder).rglob("*"):
            with suppress(FileNotFoundError):  # A running sweep may be deleting it.
                if path.is_file():
                    stat = path.stat()
                    states[path.relative_to(self.folder).as_posix()] = FileState(stat.st_size, str(stat.st_mtime_ns))
        return states


class S3Storage(S3Prefix, ListedStorage):
    """Its methods wait and fail as `analysis.outages` says."""

    def __init__(self, address: str, region: str | None = None) -> None:
        super().__init__(address, region)
        if not address.startswith("s3://") or not self.bucket:
            raise InputError(f"ORDSWEEP_STORAGE should look like s3://bucket/folder, but is {address!r}")

    def __reduce__(self) -> tuple[type, tuple[str, str | None]]:
        """Pickle only the address and the region."""
        return type(self), (self.address, self.region)  # Each process has to make its own S3 client.

    def put(self, key: str, source: BinaryIO) -> None:
        start = source.tell()

        def upload() -> None:
            source.seek(start)
            # boto3 closes what it is given, also if it fails.
            kept_open = SimpleNamespace(read=source.read, seek=source.seek, tell=source.tell, close=lambda: None)
            self.client.upload_fileobj(kept_open, self.bucket, self.prefix + key)

        call_store(upload, writes=True)

    def put_chunks(self, key: str, chunks: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as file:
            file.writelines(chunks)
            file.seek(0)
            self.put(key, file)

    def exists(self, key: str) -> bool:
        return self.version(key) is not None

    def get(self, key: str, destination: BinaryIO) -> bool:
        start = destination.tell()

        def download() -> None:
            destination.truncate(destination.seek(start))
            self.client.download_fileobj(self.bucket, self.prefix + key, destination)

        try:
            call_store(download)
        except Missing:
            destination.truncate(destination.seek(start))  # It may have been deleted half way through.
            return False
        return True

    def get_range(self, key: str, start: int, length: int) -> bytes:
        part = {"Bucket": self.bucket, "Key": self.prefix + key, "Range": f"bytes={start}-{start + length - 1}"}
        with suppress(Missing):
            return call_store(lambda: self.client.get_object(**part)["Body"].read())
        return b""

    @contextmanager
    def on_disk(self, keys: list[str]) -> Iterator[list[Path]]:
        with tempfile.TemporaryDirectory() as folder:
            for key in keys:
                (path := Path(folder, key)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    if not self.get(key, file):
                        raise FileNotFoundError(key)
            yield [Path(folder, key) for key in keys]

    def version(self, key: str) -> str | None:
        """Return text that changes whenever the file's content does, or None if there is no such file."""
        with suppress(Missing):
            return call_store(lambda: self.head(key)["ETag"])
        return None

    def copy(self, key: str, new_key: str) -> None:
        source = {"Bucket": self.bucket, "Key": self.prefix + key}
        call_store(lambda: self.client.copy(source, self.bucket, self.prefix + new_key), writes=True)

    def delete(self, key: str) -> None:
        call_store(lambda: self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key), writes=True)

    def listing(self, folder: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        return iter(call_store(lambda: list(S3Prefix.listing(self, folder))))

    def states(self, folder: str) -> dict[str, FileState]:
        return {key: FileState(item["Size"], item["ETag"]) for key, item in self.listing(folder)}

    def require_private(self) -> None:
        """Refuse a bucket that S3 says is public. Other stores of objects, and keys with few rights, cannot say."""

        def ask(question: Callable[..., dict[str, Any]]) -> dict[str, Any]:
            try:
                return question(Bucket=self.bucket)
            except self.client.exceptions.ClientError as error:
                if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") not in CANNOT_SAY:
                    raise
                return {}

        def is_public() -> bool:
            grants = ask(self.client.get_bucket_acl).get("Grants", [])
            if any("/groups/global/" in grant["Grantee"].get("URI", "") for grant in grants):
                return True
            return ask(self.client.get_bucket_policy_status).get("PolicyStatus", {}).get("IsPublic", False)

        if call_store(is_public):
            raise InputError(f"the bucket {self.bucket} is public. Set ORDSWEEP_STORAGE to a private one.")

    def upload_cached(self, cache: Path, path: str) -> None:
        """Upload a file from the folder of packed datasets, unless it is on S3. Its path identifies its content."""
        if not self.exists(key := cached_key(path)):
            with progress_bar(f"Uploading {path}", (file := cache / path).stat().st_size) as advance:
                call_store(lambda: self.client.upload_file(str(file), self.bucket, self.prefix + key, Callback=advance))

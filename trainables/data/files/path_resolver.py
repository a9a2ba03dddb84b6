"""Turn a path from a sweep file (local, s3:// or a URL) into a file or a folder that can be read."""

import hashlib
import http.client
import re
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from filelock import FileLock

from analysis.errors import InputError, explain_os_error
from trainables.data.files.atomic import atomic_write
from trainables.data.files.folders import Folder, LocalFolder, ZipFolder, read_within_limit
from trainables.data.files.progress_bar import progress_bar
from trainables.data.files.s3 import S3Folder
from trainables.settings import content_hash

MAX_DOWNLOAD_BYTES = 100 * 2**30
TIMEOUT_SECONDS = 30


class DataNotDownloaded(InputError):
    """A public dataset has not been downloaded yet. The message says what to fetch and where to put it.

    `ordsweep plan` shows the message and carries on without the dataset.
    """


class NoSuchPath(InputError):
    """A local file or folder that a sweep file names does not exist."""


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def parent_of(path: str) -> str:
    """Return the folder that holds a local or s3:// path, which may be written with either kind of slash."""
    return path.replace("\\", "/").rpartition("/")[0] or ("/" if path.startswith("/") else ".")


@contextmanager
def cache_lock(lock: Path) -> Iterator[None]:
    """Hold a lock file in the cache. If the block fails, remove the empty folders that were made for the lock."""
    new_folders = [folder for folder in lock.parents if not folder.exists()]
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            yield
    except BaseException as error:
        with suppress(OSError):
            if new_folders and list(lock.parent.iterdir()) == [lock]:
                lock.unlink()
            for folder in new_folders:
                folder.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"cannot write under {lock.parent}: {error.strerror or error}") from error
        raise


@dataclass(frozen=True)
class PathResolver:
    """Opens the paths that a sweep file gives for its datasets."""

    base: Path  # the folder from which relative paths start
    cache: Path  # the folder for packed datasets and downloads

    def local(self, path: str) -> Path:
        """Return a path on this machine. Backslashes count as slashes, unless the path exists as it is written."""
        if re.match(r"\w+://", path):
            raise InputError(f"{path}: this must be a local path or start with s3://. Download the data first.")
        as_written = self.base / Path(path).expanduser()
        return as_written if as_written.exists() else self.base / Path(path.replace("\\", "/")).expanduser()

    def folder(self, path: str) -> Folder:
        """Open a folder or a zip archive, on this machine or on S3."""
        if path.startswith("s3://"):
            return ZipFolder(self.file(path)) if path.lower().endswith(".zip") else S3Folder(path)
        if not (local := self.local(path)).exists():
            raise NoSuchPath(f"the folder {local} does not exist")
        # The cache's parent is the home. It may lie among the user's images, and its own pictures are not data.
        return LocalFolder(local, without=self.cache.parent) if local.is_dir() else ZipFolder(local)

    def file(self, path: str, checksum: str | None = None) -> Path:
        """Return the local path of a file, downloading it into the cache if it is remote. A URL needs a checksum."""
        if is_url(path):
            assert checksum is not None
            name = PurePosixPath(urlsplit(path).path).name or "download.npz"
            if (manual_copy := self.base / name).is_file() and _has_checksum(manual_copy, checksum):
                return manual_copy
            return self._fetch_once(checksum, name, lambda draft: _download(path, checksum, draft, manual_copy))
        if path.startswith("s3://"):
            bucket, name = S3Folder(parent_of(path)), path.rpartition("/")[2]
            local = self._fetch_once([path, bucket.state(name)], name, lambda draft: bucket.download(name, draft))
        elif (local := self.local(path)).is_dir():
            raise InputError(f"{local} is a folder, not a file")
        elif not local.is_file():
            raise NoSuchPath(f"the file {local} does not exist")
        if checksum is not None and not _has_checksum(local, checksum):
            raise InputError(f"{path} does not have the checksum {checksum}")
        return local

    def read(self, path: str) -> bytes:
        """Return the content of a small local or s3:// file, without leaving a copy in the cache."""
        if path.startswith("s3://"):
            return read_file(S3Folder(parent_of(path)), path.rpartition("/")[2])
        local = self.local(path) if is_url(path) else self.file(path)  # `self.local` refuses a URL with a clear error.
        return read_file(LocalFolder(local.parent), local.name)

    def _fetch_once(self, identity: object, name: str, fetch: Callable[[Path], None]) -> Path:
        """Return the cached file for `identity`. If there is none yet, `fetch` is called to write it."""
        file = self.cache / "downloads" / f"{content_hash(identity)}-{name[-100:]}"
        if file.exists():  # Looking needs no lock, so the cache may be read-only.
            return file
        with cache_lock(file.with_suffix(".lock")):
            if not file.exists():
                with atomic_write(file, holding_lock=True) as draft:
                    fetch(draft)
        return file


def read_file(folder: Folder, name: str) -> bytes:
    """Return the content of a file in `folder`, or raise an `InputError` that says why it cannot be read."""
    with explain_os_error(f"cannot read {name} in {folder}"):
        return read_within_limit(folder, name)


def _has_checksum(path: Path, checksum: str) -> bool:
    """Check a file against a checksum of the form `md5:DIGITS` or `sha256:DIGITS`."""
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def _download(url: str, checksum: str, destination: Path, manual_copy: Path) -> None:
    """Download `url` to `destination`, and verify its checksum.

    If the download fails, the error asks the user to fetch the file some other way and save it as `manual_copy`.
    """
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, destination.open("wb") as file:
            total = int(response.headers.get("Content-Length", 0))
            with progress_bar(f"Downloading {manual_copy.name}", total or None) as advance:
                while chunk := response.read(2**16):
                    if max(total, file.tell()) > MAX_DOWNLOAD_BYTES:
                        raise InputError(f"{url} is larger than the limit of 100 GB")
                    advance(file.write(chunk))
    except (OSError, ValueError, http.client.HTTPException) as error:
        wrong_copy_note = " The file that is there now has another checksum." if manual_copy.exists() else ""
        raise DataNotDownloaded(
            f"could not download {url} ({getattr(error, 'reason', error)}).\n"
            f"Download it some other way, and save it as {manual_copy}.{wrong_copy_note}"
        ) from None
    if not _has_checksum(destination, checksum):
        raise InputError(
            f"the file from {url} does not have the checksum {checksum}. "
            "Either the download was cut short, or the file has changed."
        )

"""From a path in a sweep file (local, s3:// or a URL) to something that can be read."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from filelock import FileLock

from analysis.errors import InputError
from trainables.data.files.atomic import atomic_write
from trainables.data.files.downloads import download, has_checksum
from trainables.data.files.folders import Folder, LocalFolder, ZipFolder, read_within_limit
from trainables.data.files.s3 import S3Folder
from trainables.settings import content_hash


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def parent_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0] or ("/" if path.startswith("/") else ".")


@contextmanager
def cache_lock(lock: Path) -> Iterator[None]:
    """Hold a lock in the cache. If the work fails, folders that were made only for it go again."""
    made = [folder for folder in lock.parents if not folder.exists()]
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            yield
    except BaseException as error:
        with suppress(OSError):
            if made and list(lock.parent.iterdir()) == [lock]:
                lock.unlink()
            for folder in made:
                folder.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"cannot write under {lock.parent}: {error.strerror or error}") from error
        raise


@dataclass(frozen=True)
class PathResolver:
    base: Path  # where relative paths start
    cache: Path  # where packed datasets and downloads go; the folder around it holds no images of the user's

    def local(self, path: str) -> Path:
        if re.match(r"\w+://", path):
            raise InputError(f"{path}: this path may be local or s3://, and nothing else")
        as_written = self.base / Path(path).expanduser()
        return as_written if as_written.exists() else self.base / Path(path.replace("\\", "/")).expanduser()

    def folder(self, path: str) -> Folder:
        if path.startswith("s3://"):
            return ZipFolder(self.file(path)) if path.lower().endswith(".zip") else S3Folder(path)
        if not (local := self.local(path)).exists():
            raise InputError(f"the folder {local} does not exist")
        return LocalFolder(local, without=self.cache.parent) if local.is_dir() else ZipFolder(local)

    def file(self, path: str, checksum: str | None = None) -> Path:
        """The file on this machine, downloaded if need be."""
        if is_url(path):
            assert checksum is not None
            name = PurePosixPath(urlsplit(path).path).name or "download.npz"
            if (by_hand := self.base / name).is_file() and has_checksum(by_hand, checksum):
                return by_hand
            return self._cached(checksum, name, lambda scratch: download(path, checksum, scratch, by_hand))
        if path.startswith("s3://"):
            bucket, name = S3Folder(parent_of(path)), path.rpartition("/")[2]
            local = self._cached([path, bucket.state(name)], name, lambda scratch: bucket.download(name, scratch))
        elif not (local := self.local(path)).is_file():
            raise InputError(
                f"{local} is a folder, not a file" if local.is_dir() else f"the file {local} does not exist"
            )
        if checksum is not None and not has_checksum(local, checksum):
            raise InputError(f"{path} does not have the checksum {checksum}")
        return local

    def read(self, path: str) -> bytes:
        """A small file's content, with no copy left in the cache."""
        if path.startswith("s3://"):
            return read_whole(S3Folder(parent_of(path)), path.rpartition("/")[2])
        local = self.file(path) if not is_url(path) else self.local(path)
        return read_whole(LocalFolder(local.parent), local.name)

    def _cached(self, identity: object, name: str, fetch: Callable[[Path], None]) -> Path:
        file = self.cache / "downloads" / f"{content_hash(identity)}-{name[-100:]}"
        with cache_lock(file.with_suffix(".lock")):
            if not file.exists():
                with atomic_write(file, holding_lock=True) as draft:
                    fetch(draft)
        return file


def read_whole(folder: Folder, name: str) -> bytes:
    try:
        return read_within_limit(folder, name)
    except OSError as error:
        raise InputError(f"cannot read {name} in {folder}: {error.strerror or error}") from None

"""Folders of files: on this machine or in a zip archive, which is read in place and never unpacked."""

import os
import re
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from analysis.errors import InputError

MOST_FILES = 5_000_000
LARGEST_FILE_BYTES = 500 * 2**20
LARGEST_ARCHIVE_BYTES = 2**40
# What operating systems and notebooks leave among a user's files.
CLUTTER = re.compile(r"(^|/)(\.[^/]*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)(/|$)", re.IGNORECASE)


class FileState(NamedTuple):
    size: int
    stamp: str  # different whenever the content may have changed


class Folder(Protocol):
    """Files are named by their path inside the folder, with forward slashes. Reading one may raise OSError."""

    @property
    def files(self) -> list[str]: ...

    def state(self, name: str) -> FileState: ...

    def read(self, name: str) -> bytes: ...


def read_within_limit(folder: Folder, name: str) -> bytes:
    if folder.state(name).size > LARGEST_FILE_BYTES:
        raise OSError(f"it is larger than the limit of {LARGEST_FILE_BYTES // 2**20} MB")
    return folder.read(name)


def check_file_count(count: int, folder: object) -> None:
    if count > MOST_FILES:
        raise InputError(f"{folder} holds more files than the limit of {MOST_FILES:,}")


class LocalFolder:
    def __init__(self, path: Path, without: Path | None = None) -> None:
        self.path, self._without = path, without and without.resolve()

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def files(self) -> list[str]:
        def refuse(error: OSError) -> None:
            # Passing over a folder that cannot be listed would drop its images without a word.
            raise InputError(f"cannot list the folder {error.filename}: {error.strerror}")

        found: list[str] = []
        for top, folders, names in os.walk(self.path, onerror=refuse, followlinks=True):
            here = Path(top)
            folders[:] = [name for name in folders if not CLUTTER.search(name) and not _leads_back(here / name)]
            folders[:] = [name for name in folders if (here / name).resolve() != self._without]
            prefix = "" if here == self.path else f"{here.relative_to(self.path).as_posix()}/"
            found += [prefix + name for name in names if not CLUTTER.search(name)]
            check_file_count(len(found), self)
        return sorted(found)

    def state(self, name: str) -> FileState:
        status = (self.path / name).stat()
        # The change time and the inode catch a file that was replaced by one of the same size and date.
        return FileState(status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.resolve() == parent.resolve() for parent in folder.parents)


class ZipFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(f"{path} is neither a folder nor a whole zip archive ({error}). Unpack it.") from None
        members = self._archive.infolist()
        check_file_count(len(members), self)
        if sum(member.file_size for member in members) > LARGEST_ARCHIVE_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 1 TB")
        self._members = {member.filename.replace("\\", "/").removeprefix("./"): member for member in members}
        if escaping := [name for name in self._members if re.search(r"^/|^\w:|(^|/)\.\.(/|$)", name)]:
            raise InputError(f"{path} has a member that points outside the archive: {escaping[0]!r}")

    def __str__(self) -> str:
        return str(self._path)

    @cached_property
    def files(self) -> list[str]:
        return sorted(name for name in self._members if name and not name.endswith("/") and not CLUTTER.search(name))

    def state(self, name: str) -> FileState:
        member = self._members[name]
        return FileState(member.file_size, f"{member.file_size} {member.CRC} {member.date_time}")

    def read(self, name: str) -> bytes:
        try:
            with self._archive.open(self._members[name]) as member:
                return member.read(self._members[name].file_size + 1)  # bounded, whatever the stream expands to
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OSError(error) from None

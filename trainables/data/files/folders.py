"""List and read the files in a local folder or a zip archive. An archive is read in place and never unpacked."""

import os
import re
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from analysis.errors import InputError
from trainables.data.preprocessing import MAX_FEATURES_BYTES, MAX_FILE_BYTES

MAX_FILES = 5_000_000
FEATURES_EXTENSION = re.compile(r"\.(h5|hdf5|npy|pt)$", re.IGNORECASE)
MAX_ARCHIVE_BYTES = 2**40
# This matches hidden files, and the others that operating systems and notebooks leave among a user's files.
IGNORED_FILES = re.compile(r"(^|/)(\.[^/]*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)(/|$)", re.IGNORECASE)


class FileState(NamedTuple):
    """What is known about a file without reading it.

    Its repr is hashed into the stamp of a source, so renaming the class or a field makes every source be packed again.
    """

    size: int  # in bytes
    stamp: str  # a text that changes whenever the content may have changed


class Folder(Protocol):
    """The interface that local folders, zip archives and folders on S3 share.

    A file's name is its path inside the folder, with forward slashes. `files` lists all names in sorted order,
    including those in subfolders. Reading a file may raise OSError.
    """

    @property
    def files(self) -> list[str]: ...

    def state(self, name: str) -> FileState: ...

    def read(self, name: str, n_bytes: int | None = None) -> bytes:
        """Return the file's content, or only its first `n_bytes`."""


def read_within_limit(folder: Folder, name: str) -> bytes:
    """Return the content of a file, or raise OSError if it is larger than the limit for its kind."""
    limit = MAX_FEATURES_BYTES if FEATURES_EXTENSION.search(name) else MAX_FILE_BYTES
    if folder.state(name).size > limit:
        raise OSError(f"it is larger than the limit of {limit // 2**20:,} MB")
    return folder.read(name)


def check_file_count(count: int, folder: object) -> None:
    if count > MAX_FILES:
        raise InputError(f"{folder} holds more files than the limit of {MAX_FILES:,}")


class LocalFolder:
    """A folder on this machine. If the folder `without` lies inside it, that one is left out of `files`."""

    def __init__(self, path: Path, without: Path | None = None) -> None:
        self.path, self._without = path, without and without.resolve()

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def files(self) -> list[str]:
        def refuse(error: OSError) -> None:
            # By default os.walk skips a folder that it cannot list, which would silently drop its images.
            raise InputError(f"cannot list the folder {error.filename}: {error.strerror}")

        files: list[str] = []
        for directory, subfolders, names in os.walk(self.path, onerror=refuse, followlinks=True):
            here = Path(directory)
            subfolders[:] = [
                name for name in subfolders if not IGNORED_FILES.search(name) and not _links_to_ancestor(here / name)
            ]
            subfolders[:] = [name for name in subfolders if (here / name).resolve() != self._without]
            prefix = "" if here == self.path else f"{here.relative_to(self.path).as_posix()}/"
            files += [prefix + name for name in names if not IGNORED_FILES.search(name)]
            check_file_count(len(files), self)
        return sorted(files)

    def state(self, name: str) -> FileState:
        status = (self.path / name).stat()
        # The change time and the inode catch a file that was replaced by one of the same size and date.
        return FileState(status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}")

    def read(self, name: str, n_bytes: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            return file.read(n_bytes)


def _links_to_ancestor(folder: Path) -> bool:
    """Check whether a folder is a symbolic link to a folder above it, which would make the listing endless."""
    return folder.is_symlink() and any(folder.resolve() == parent.resolve() for parent in folder.parents)


class ZipFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(f"{path} is neither a folder nor a complete zip archive ({error}). Unpack it.") from None
        members = self._archive.infolist()
        check_file_count(len(members), self)
        if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 1 TB")
        self._members = {member.filename.replace("\\", "/").removeprefix("./"): member for member in members}
        if escaping := [name for name in self._members if re.search(r"^/|^\w:|(^|/)\.\.(/|$)", name)]:
            raise InputError(f"{path} has a member that points outside the archive: {escaping[0]!r}")

    def __str__(self) -> str:
        return str(self._path)

    @cached_property
    def files(self) -> list[str]:
        return sorted(
            name for name in self._members if name and not name.endswith("/") and not IGNORED_FILES.search(name)
        )

    def state(self, name: str) -> FileState:
        member = self._members[name]
        return FileState(member.file_size, f"{member.file_size} {member.CRC} {member.date_time}")

    def read(self, name: str, n_bytes: int | None = None) -> bytes:
        try:
            with self._archive.open(self._members[name]) as member:
                # The read is bounded, in case the data expands to more than the size that the archive declares.
                return member.read(n_bytes or self._members[name].file_size + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OSError(error) from None

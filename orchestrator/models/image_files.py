"""Find and read the image files that a user gives to a model."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from analysis.errors import abbreviate_list, pluralize, problem_of, raise_if_problems
from orchestrator.console import say
from orchestrator.store.home import PathLike
from trainables.data.files.folders import LocalFolder, read_within_limit
from trainables.data.formats.image_files import kinds_of_files

BATCH_SIZE = 64
BATCH_FULL_AT_BYTES = 256 * 2**20
Key = TypeVar("Key")


def list_image_files(given: PathLike | Iterable[PathLike]) -> list[Path]:
    files_and_folders = [given] if isinstance(given, str | os.PathLike) else given
    files, problems = [], []
    for path in (Path(entry).expanduser() for entry in files_and_folders):
        if path.is_dir():
            folder = LocalFolder(path)
            is_image = {name: kind != "other" for name, kind in kinds_of_files(folder).items()}
            files += (images := [path / name for name in folder.files if is_image[name]])
            if not images:
                problems.append(problem_of("no images", f"there are no images in {path}"))
            elif others := [name for name in folder.files if not is_image[name]]:
                say(
                    f"Skipping {pluralize(len(others), 'file')} in {path} without a known image extension: "
                    f"{abbreviate_list(others, 3)}"
                )
        elif path.exists():
            files.append(path)
        else:
            problems.append(problem_of("no file", f"there is no file or folder {path}"))
    raise_if_problems(problems or ([] if files else ["no images were given"]))
    return files


def read_image_file(path: Path) -> tuple[bytes, str | None]:
    """Return the file's content, or else the reason why it cannot be read."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError("it is not a plain file")  # Reading a pipe or a device might never end.
        return read_within_limit(LocalFolder(path.parent), path.name), None
    except OSError as error:
        return b"", f"the file cannot be read: {error.strerror or error}"


def printable_path(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def in_batches(images: Iterable[tuple[Key, Any]]) -> Iterator[dict[Key, Any]]:
    """Group files' bytes or arrays of pixels, each with a key, into batches of limited length and of limited size."""
    batch, n_bytes = {}, 0
    for key, content in images:
        batch[key] = content
        n_bytes += memoryview(content).nbytes
        if len(batch) == BATCH_SIZE or n_bytes > BATCH_FULL_AT_BYTES:
            yield batch
            batch, n_bytes = {}, 0
    if batch:
        yield batch

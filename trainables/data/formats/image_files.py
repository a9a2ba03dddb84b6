"""Find the image file that each row of a source refers to.

A *reference* is the text by which a row names its image. It may lack the extension or the leading folders.
"""

import hashlib
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from analysis.errors import InputError, abbreviate_list
from trainables.data.files.folders import Folder, LocalFolder, ZipFolder, read_within_limit
from trainables.data.preprocessing import UnreadableImage
from trainables.data.source import Dropped, FoundImages, ImageToRead

IMAGE_EXTENSION = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|webp|gif|p[pgbn]m)$", re.IGNORECASE)


def without_extension(name: str) -> str:
    return IMAGE_EXTENSION.sub("", name)


class FileFinder:
    """Matches a reference to the end of a file's path, with or without its extension and ignoring letter case."""

    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._file_set = set(files)
        # For each number of path components, this maps path endings of that length to the files that have them.
        self._index_by_depth: dict[int, dict[str, list[str]]] = {}

    def matches(self, reference: str) -> list[str]:
        """Return the files that a reference could mean.

        An exact match wins. After that, files that are not in a further subfolder are preferred, and then files whose
        letter case agrees with the reference.
        """
        if reference in self._file_set:
            return [reference]
        depth = reference.count("/") + 1
        if depth not in self._index_by_depth:
            self._index_by_depth[depth] = defaultdict(list)
            for file in self._files:
                ending = _fold_case("/".join(file.split("/")[-depth:]))
                for key in {ending, without_extension(ending)}:
                    self._index_by_depth[depth][key].append(file)
        matching = self._index_by_depth[depth].get(_fold_case(reference), [])
        nearest = [file for file in matching if not _extra_depth(file, reference)] or matching
        return [file for file in nearest if without_extension(file).endswith(without_extension(reference))] or nearest


def _extra_depth(file: str, reference: str) -> int:
    """Return how many more folders the file's path has than the reference names."""
    return file.count("/") - reference.count("/")


def find_images(folder: Folder, references: list[str], locations: list[str]) -> FoundImages:
    """Locate the file of each reference in `folder`, without opening it. `locations` names each row for messages."""
    finder = FileFinder(folder.files)
    matches = [finder.matches(reference) for reference in references]
    # If some images lie directly in the folder that their rows name, then a file of the right name in a subfolder is
    # probably something else, such as a mask. It must not stand in for a missing image.
    folders_with_direct_matches = {
        posixpath.dirname(reference)
        for reference, matching in zip(references, matches, strict=True)
        if matching and not _extra_depth(matching[0], reference)
    }
    stamp, total_bytes = hashlib.sha256(), 0
    files: list[str] = []
    missing_by_row: dict[int, Dropped] = {}
    problems = []
    first_row_of_file: dict[str, str] = {}
    for row, (reference, where, matching) in enumerate(zip(references, locations, matches, strict=True)):
        hint = ""
        if (
            matching
            and _extra_depth(matching[0], reference)
            and posixpath.dirname(reference) in folders_with_direct_matches
        ):
            matching, hint = [], f". If {matching[0]} is meant, write that path in the row."
        files.append(matching[0] if matching else reference)
        if len(matching) > 1:
            problems.append(
                f"{where}: {reference!r} could be {abbreviate_list(matching)}. Write the file's whole name."
            )
        elif matching and first_row_of_file.setdefault(matching[0], where) != where:
            problems.append(
                f"{where}: {reference!r} is the same file as in {first_row_of_file[matching[0]]}. Keep one row."
            )
        try:
            state = folder.state(matching[0]) if matching else None
        except OSError:
            state = None  # The file is a broken symbolic link.
        if state is None:
            missing_by_row[row] = Dropped(where, f"there is no image {reference!r} in {folder}{hint}")
        elif not state.size:
            missing_by_row[row] = Dropped(where, f"{files[row]} is empty")
        stamp.update(repr((where, files[row], state)).encode())
        total_bytes += state.size if state else 0

    def read(row: int) -> tuple[str, bytes]:
        try:
            content = read_within_limit(folder, files[row])
        except OSError as error:
            # An error from the operating system, such as a disk fault or a missing permission, may be temporary. It
            # stops the packing, so that the image is neither skipped nor recorded in the cache as unreadable.
            if error.errno is not None:
                raise InputError(f"cannot read {files[row]} in {folder}: {error.strerror}") from None
            raise UnreadableImage(f"cannot be read: {error}") from None
        return hashlib.sha256(content).hexdigest()[:32], content

    def iterate() -> Iterator[ImageToRead | Dropped]:
        for row, where in enumerate(locations):
            yield missing_by_row[row] if row in missing_by_row else ImageToRead(where, files[row], partial(read, row))

    remote = not isinstance(folder, LocalFolder | ZipFolder)
    return FoundImages(iterate, stamp.hexdigest(), list(missing_by_row.values()), problems, total_bytes, remote)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

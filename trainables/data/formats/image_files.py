"""Find the image file that each row of a source refers to.

A *reference* is the text by which a row names its image. It may lack the extension or the leading folders.
"""

import hashlib
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from analysis.errors import InputError, abbreviate_list, problem_of, quoted
from trainables.data.files.folders import Folder, LocalFolder, ZipFolder, read_within_limit
from trainables.data.preprocessing import DICOM_MARK_END, UnreadableImage, is_dicom
from trainables.data.source import Dropped, FoundImages, ImageToRead, Row

IMAGE_EXTENSION = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|webp|gif|p[pgbn]m)$", re.IGNORECASE)
DICOM_EXTENSION = re.compile(r"\.(dcm|dicom|dic|ima)$", re.IGNORECASE)
DICOM_NOT_ASKED_FOR = "a DICOM file among other images. To read those too, set `dicom: true`"


def is_dicom_file(folder: Folder, file: str) -> bool:
    """Recognise a DICOM image by its extension. Scanners often write none, and then its first bytes decide."""
    name = posixpath.basename(file)
    if re.search(r"\.\d*[^\W\d]\w{0,4}$", name) or name.upper() == "DICOMDIR":
        return bool(DICOM_EXTENSION.search(name))
    try:
        return is_dicom(folder.read(file, DICOM_MARK_END))
    except OSError:
        return False


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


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
                ending = fold_case("/".join(file.split("/")[-depth:]))
                for key in {ending, without_extension(ending), DICOM_EXTENSION.sub("", ending)}:
                    self._index_by_depth[depth][key].append(file)
        matching = self._index_by_depth[depth].get(fold_case(reference), [])
        # A DICOM file is meant only if no other is, since it often lies beside a copy that was converted from it.
        matching = [file for file in matching if not DICOM_EXTENSION.search(file)] or matching
        nearest = [file for file in matching if not _extra_depth(file, reference)] or matching
        return [file for file in nearest if without_extension(file).endswith(without_extension(reference))] or nearest


def _extra_depth(file: str, reference: str) -> int:
    """Return how many more folders the file's path has than the reference names."""
    return file.count("/") - reference.count("/")


class Located(NamedTuple):
    """A row's file, which exists and is not empty."""

    folder: Folder
    file: str

    def read(self, n_bytes: int | None = None) -> bytes:
        """Return the file's content or its first `n_bytes`, or raise `UnreadableImage`."""
        try:
            return self.folder.read(self.file, n_bytes) if n_bytes else read_within_limit(self.folder, self.file)
        except OSError as error:
            # An error from the operating system, such as a disk fault or a missing permission, may be temporary. It
            # stops the packing, so that the image is neither skipped nor recorded in the cache as unreadable.
            if error.errno is not None:
                raise InputError(f"cannot read {self.file} in {self.folder}: {error.strerror}") from None
            raise UnreadableImage(f"cannot be read: {error}") from None


@dataclass(frozen=True)
class FoundFiles(FoundImages):
    """Images that are files, whose DICOM tags can be read before they are packed."""

    files: list[Located | Dropped] = field(default_factory=list)
    may_be_dicom: bool = False  # whether some may be DICOM files, and would then be read as such


def find_files(open_folder: Callable[[str], Folder], rows: list[Row], dicom_among_others: bool = False) -> FoundFiles:
    """Find each row's file without opening it. `open_folder` is given a `Row.folder`.

    Without `dicom_among_others`, DICOM is read only if there is nothing else.
    """
    folder_of = {path: open_folder(path) for path in dict.fromkeys(row.folder for row in rows)}
    files: list[Located | Dropped] = []
    problems: list[str] = []
    first_row_of_file: dict[str, str] = {}
    stamp, total_bytes = hashlib.sha256(), 0
    for row, (matching, hint) in zip(rows, _match_all(rows, folder_of), strict=True):
        where, folder, file = row.where, folder_of[row.folder], matching[0] if matching else row.image
        if len(matching) > 1:
            message = f"{where}: {quoted(row.image)} could be {abbreviate_list(matching)}. Write the file's whole name."
            problems.append(problem_of("ambiguous", message))
        elif matching and (first := first_row_of_file.setdefault(f"{str(folder).rstrip('/')}/{file}", where)) != where:
            message = f"{where}: {quoted(row.image)} is the same file as in {first}. Keep one row."
            problems.append(problem_of("same file", message))
        try:
            state = folder.state(file) if matching else None
        except OSError:
            state = None  # The file is a broken symbolic link.
        if state is None:
            files.append(
                Dropped(where, problem_of("no image", f"there is no image {quoted(row.image)} in {folder}{hint}"))
            )
        elif not state.size:
            files.append(Dropped(where, problem_of("empty file", f"{file} is empty")))
        else:
            files.append(Located(folder, file))
            total_bytes += state.size
        stamp.update(repr((where, file, state)).encode())

    is_ordinary = [bool(IMAGE_EXTENSION.search(each.file)) for each in files if isinstance(each, Located)]
    accepts_dicom = dicom_among_others or not any(is_ordinary)
    may_be_dicom = accepts_dicom and not all(is_ordinary)

    def read(located: Located) -> tuple[str, bytes]:
        if is_dicom(content := located.read()) and not accepts_dicom:
            raise UnreadableImage(f"is {DICOM_NOT_ASKED_FOR}")
        return hashlib.sha256(content).hexdigest()[:32], content

    def iterate() -> Iterator[ImageToRead | Dropped]:
        for row, each in zip(rows, files, strict=True):
            yield each if isinstance(each, Dropped) else ImageToRead(row.where, each.file, partial(read, each))

    return FoundFiles(
        iterate,
        stamp.hexdigest() + (" with DICOM" if may_be_dicom else ""),
        missing=[each for each in files if isinstance(each, Dropped)],
        problems=problems,
        total_bytes=total_bytes,
        remote=any(not isinstance(folder, LocalFolder | ZipFolder) for folder in folder_of.values()),
        files=files,
        may_be_dicom=may_be_dicom,
    )


def _match_all(rows: list[Row], folder_of: dict[str, Folder]) -> Iterator[tuple[list[str], str]]:
    """Yield the files that each row could mean, and a hint to give if there are none.

    If some images lie directly in the folder that their rows name, then a file of the right name in a subfolder is
    probably something else, such as a mask. It must not stand in for a missing image.
    """
    finder_of = {path: FileFinder(folder.files) for path, folder in folder_of.items()}
    matches = [finder_of[row.folder].matches(row.image) for row in rows]
    named_folders = [(row.folder, posixpath.dirname(row.image)) for row in rows]
    with_direct_matches = {
        named
        for row, matching, named in zip(rows, matches, named_folders, strict=True)
        if matching and not _extra_depth(matching[0], row.image)
    }
    for row, matching, named in zip(rows, matches, named_folders, strict=True):
        if matching and _extra_depth(matching[0], row.image) and named in with_direct_matches:
            yield [], f". If {matching[0]} is meant, write that path in the row."
        else:
            yield matching, ""

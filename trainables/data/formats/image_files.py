"""Find the image file that each row of a source refers to.

A *reference* is the text by which a row names its image. It may lack the extension or the leading folders.
"""

import hashlib
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

from analysis.errors import InputError, abbreviate_list, problem_of
from trainables.data.files.folders import Folder, LocalFolder, ZipFolder, read_within_limit
from trainables.data.preprocessing import DICOM_MARK_END, UnreadableImage, is_dicom
from trainables.data.source import Dropped, FoundImages, ImageToRead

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


class Reference(NamedTuple):
    where: str  # the location of its row, for messages
    folder: Folder
    image: str


class ImageFiles:
    """The file of each reference, found without opening it. `located` has a `Dropped` for each that has none."""

    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self.located: list[Located | Dropped] = []
        self._problems: list[str] = []
        self._stamp, self._total_bytes = hashlib.sha256(), 0
        self._first_row_of_file: dict[str, str] = {}
        finder_of = {folder: FileFinder(folder.files) for folder in {each.folder for each in references}}
        matches = [finder_of[folder].matches(image) for _, folder, image in references]
        # If some images lie directly in the folder that their rows name, then a file of the right name in a subfolder
        # is probably something else, such as a mask. It must not stand in for a missing image.
        with_direct_matches = {
            (folder, posixpath.dirname(image))
            for (_, folder, image), matching in zip(references, matches, strict=True)
            if matching and not _extra_depth(matching[0], image)
        }
        for reference, matching in zip(references, matches, strict=True):
            _, folder, image = reference
            if (
                matching
                and _extra_depth(matching[0], image)
                and (folder, posixpath.dirname(image)) in with_direct_matches
            ):
                self._add(reference, [], f". If {matching[0]} is meant, write that path in the row.")
            else:
                self._add(reference, matching)

    def _add(self, reference: Reference, matching: list[str], hint: str = "") -> None:
        where, folder, image = reference
        file = matching[0] if matching else image
        if len(matching) > 1:
            self._problems.append(
                problem_of(
                    "ambiguous",
                    f"{where}: {image!r} could be {abbreviate_list(matching)}. Write the file's whole name.",
                )
            )
        elif (
            matching
            and (first := self._first_row_of_file.setdefault(f"{str(folder).rstrip('/')}/{file}", where)) != where
        ):
            self._problems.append(
                problem_of("same file", f"{where}: {image!r} is the same file as in {first}. Keep one row.")
            )
        try:
            state = folder.state(file) if matching else None
        except OSError:
            state = None  # The file is a broken symbolic link.
        if state is None:
            self.located.append(
                Dropped(where, problem_of("no image", f"there is no image {image!r} in {folder}{hint}"))
            )
        else:
            self.located.append(
                Located(folder, file) if state.size else Dropped(where, problem_of("empty file", f"{file} is empty"))
            )
            self._total_bytes += state.size
        self._stamp.update(repr((where, file, state)).encode())

    @cached_property
    def _is_ordinary(self) -> list[bool]:
        return [bool(IMAGE_EXTENSION.search(each.file)) for each in self.located if isinstance(each, Located)]

    def reads_dicom(self, dicom_among_others: bool) -> bool:
        """Check whether some files may be DICOM and would be read as such."""
        return not all(self._is_ordinary) and (dicom_among_others or not any(self._is_ordinary))

    def to_read(self, dicom_among_others: bool) -> FoundImages:
        """Return the images for packing. Without `dicom_among_others`, DICOM is read only if there is nothing else."""
        accepts_dicom = dicom_among_others or not any(self._is_ordinary)

        def read(located: Located) -> tuple[str, bytes]:
            if is_dicom(content := located.read()) and not accepts_dicom:
                raise UnreadableImage(f"is {DICOM_NOT_ASKED_FOR}")
            return hashlib.sha256(content).hexdigest()[:32], content

        def iterate() -> Iterator[ImageToRead | Dropped]:
            for (where, _, _), each in zip(self._references, self.located, strict=True):
                yield each if isinstance(each, Dropped) else ImageToRead(where, each.file, partial(read, each))

        return FoundImages(
            iterate,
            self._stamp.hexdigest() + (" with DICOM" if self.reads_dicom(dicom_among_others) else ""),
            [each for each in self.located if isinstance(each, Dropped)],
            self._problems,
            self._total_bytes,
            remote=any(not isinstance(folder, LocalFolder | ZipFolder) for _, folder, _ in self._references),
        )


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

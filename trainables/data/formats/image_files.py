"""Find the image file that each row of a source refers to.

A *reference* is the text by which a row names its image. It may lack the extension or the leading folders.
A DICOM series counts as one file, which has the name of its folder.
"""

import hashlib
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from PIL import Image

from analysis.errors import InputError, abbreviate_list, problem_of, quoted
from trainables.data.files.folders import (
    FEATURES_EXTENSION,
    FileState,
    Folder,
    LocalFolder,
    ZipFolder,
    read_within_limit,
)
from trainables.data.preprocessing import FILE_FORMATS, UnreadableImage, is_dicom, open_dicom
from trainables.data.source import Dropped, FileKind, FoundImages, ImageToRead, Row
from trainables.data.volumes import MAX_SIDE

IMAGE_EXTENSION = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|webp|gif|p[pgbn]m)$", re.IGNORECASE)
DICOM_EXTENSION = re.compile(r"\.(dcm|dicom|dic|ima)$", re.IGNORECASE)
NIFTI_EXTENSION = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
VOLUME_EXTENSION = re.compile(f"{NIFTI_EXTENSION.pattern}|{DICOM_EXTENSION.pattern}", re.IGNORECASE)
ARRAY_EXTENSION = re.compile(r"\.npy$", re.IGNORECASE)  # Beside scans, these are probably copies or features.
SLIDE_EXTENSION = re.compile(r"\.(svs|ndpi|mrxs|scn|czi|vsi|bif|isyntax|(ome\.|qp)?tiff?)$", re.IGNORECASE)
DICOM_NOT_ASKED_FOR = "a DICOM file among other images. To read those too, set `dicom: true`"
ANY_EXTENSION = re.compile(r"\.\d*[^\W\d]\w{0,4}$")
# This is the tag that gives a DICOM file's class, with the value for a directory of other files.
DICOM_DIRECTORY = re.compile(rb"\x02\x00\x02\x00.{4}1\.2\.840\.10008\.1\.3\.10(?![\d.])", re.DOTALL)
WORD_OR_NUMBER = re.compile(r"(?:[^\W_]|(?<=\d)\.(?=\d))+")
FIRST_BYTES, PARALLEL_READS = 512, 16
HEADER_BYTES = 2**16  # A DICOM file's tags nearly always end within this many bytes.
MAX_SERIES_BYTES = 2**30

Kind = Literal["image", "image without extension", "dicom", "other"]


def kinds_of_files(folder: Folder) -> dict[str, Kind]:
    """Recognise each file by its extension. Scanners and servers often write none, and then its first bytes decide."""
    kinds: dict[str, Kind] = {file: "image" if IMAGE_EXTENSION.search(file) else "other" for file in folder.files}
    to_open = [file for file, kind in kinds.items() if kind == "other" and may_be_image(file)]
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        each = map if isinstance(folder, LocalFolder | ZipFolder) else pool.map
        return kinds | dict(zip(to_open, each(partial(_kind_by_content, folder), to_open), strict=True))


def may_be_image(file: str) -> bool:
    return bool(IMAGE_EXTENSION.search(file) or DICOM_EXTENSION.search(file) or not ANY_EXTENSION.search(file))


def _kind_by_content(folder: Folder, file: str) -> Kind:
    try:
        start = folder.read(file, FIRST_BYTES)
    except OSError:
        start = b""
    if DICOM_DIRECTORY.search(start) or posixpath.basename(file).upper() == "DICOMDIR":
        return "other"
    if is_dicom(start) or DICOM_EXTENSION.search(file):
        return "dicom"
    Image.init()
    tests = (Image.OPEN[name][1] for name in FILE_FORMATS)
    return "image without extension" if any(test and test(start) for test in tests) else "other"


def series_in(files: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the files that may be DICOM images, by the subfolder in which they directly lie. None is opened."""
    series = defaultdict(list)
    for file in files:
        parent, name = posixpath.split(file)
        if (DICOM_EXTENSION.search(name) or not ANY_EXTENSION.search(name)) and name.upper() != "DICOMDIR":
            series[parent].append(file)
    return {parent: tuple(members) for parent, members in series.items()}


def hint_at_kind(file: str) -> str:
    """Say which key would read a file that is no picture, or return "" if none would."""
    hints = ["To read features, set `features: true`."] if FEATURES_EXTENSION.search(file) else []
    if NIFTI_EXTENSION.search(file) or ARRAY_EXTENSION.search(file):
        hints.append("To read volumes, set `size: [depth, height, width]`.")
    return " ".join(hints)


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def without_extension(name: str) -> str:
    return IMAGE_EXTENSION.sub("", name)


class FileFinder:
    """Matches a reference to the end of a file's path, with or without its extension and ignoring letter case."""

    def __init__(self, files: list[str], extension: re.Pattern[str] | None = None) -> None:
        """`extension` is given for files that are no pictures, and then all of them are of the kind that is wanted."""
        self._files, self._extension = files, extension
        self._file_set = set(files)
        # For each number of path components, this maps path endings of that length to the files that have them.
        self._index_by_depth: dict[int, dict[str, list[str]]] = {}
        self._sorted_by_depth: dict[int, list[tuple[str, str]]] = {}  # the ending and the path of each image

    def matches(self, reference: str, has_wildcard: bool = False) -> list[str]:
        """Return the files that a reference could mean.

        An exact match wins. After that, files that are not in a further subfolder are preferred, and then files whose
        letter case agrees with the reference.
        """
        if reference in self._file_set:
            return [reference]
        matching = self._fitting_wildcard(reference) if has_wildcard else self._ending_with(reference)
        # A DICOM file is meant only if no other is, since it often lies beside a copy that was converted from it.
        # What a wildcard fits may be no such copy, but a mask.
        if not has_wildcard or len({_stem_of(file) for file in matching}) == 1:
            matching = [file for file in matching if not DICOM_EXTENSION.search(file)] or matching
        nearest = [file for file in matching if not _extra_depth(file, reference)] or matching
        return [file for file in nearest if without_extension(file).endswith(without_extension(reference))] or nearest

    def hint(self, row: Row) -> str:
        """Show a file that is there, for a row that matches none."""
        if row.template and "*" not in row.template and (longer := self._fitting_wildcard(f"{row.image}*")):
            template = (row.template + "*").replace("'", "''")
            return f". If {longer[0]} is meant, set `image_column: '{template}'`."
        if not (images := self._sorted_images(row.image.count("/") + 1)):
            return ", which holds no images"
        _, nearest = images[min(bisect_left(images, (fold_case(row.image),)), len(images) - 1)]
        return f". It has files such as {nearest}."

    def _sorted_images(self, depth: int) -> list[tuple[str, str]]:
        if depth not in self._sorted_by_depth:
            images = self._files if self._extension else filter(may_be_image, self._files)
            self._sorted_by_depth[depth] = sorted((_ending(file, depth), file) for file in images)
        return self._sorted_by_depth[depth]

    def _fitting_wildcard(self, reference: str) -> list[str]:
        """The * never stands for a piece of a word or a number, so `70*` does not fit `7000_left.png`."""
        start, _, end = fold_case(reference).partition("*")
        images, matching = self._sorted_images(reference.count("/") + 1), []
        for position in range(bisect_left(images, (start,)), len(images)):
            ending, file = images[position]
            if not ending.startswith(start):
                break
            if any(_has_ends(name, start, end) for name in self._with_and_without_extension(ending)):
                matching.append(file)
        return matching

    def _ending_with(self, reference: str) -> list[str]:
        depth = reference.count("/") + 1
        if depth not in self._index_by_depth:
            self._index_by_depth[depth] = defaultdict(list)
            for file in self._files:
                for key in self._with_and_without_extension(_ending(file, depth)):
                    self._index_by_depth[depth][key].append(file)
        return self._index_by_depth[depth].get(fold_case(reference), [])

    def _with_and_without_extension(self, name: str) -> set[str]:
        return {name, without_extension(name), (self._extension or DICOM_EXTENSION).sub("", name)}


class VolumeFinder(FileFinder):
    """Also matches the folder of a DICOM series, or any folder above it, which then stands for the series inside."""

    def __init__(self, files: list[str], series: dict[str, tuple[str, ...]]) -> None:
        self._series_in: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, series):
            for above in PurePosixPath(name).parents[:-1]:
                self._series_in[str(above)].append(name)
        self._series_in |= {name: [name] for name in series if name}
        extension = VOLUME_EXTENSION if any(map(VOLUME_EXTENSION.search, files)) else ARRAY_EXTENSION
        volumes = {*filter(extension.search, files), *self._series_in, *chain(*series.values())}
        super().__init__(sorted(volumes), extension)

    def matches(self, reference: str, has_wildcard: bool = False) -> list[str]:
        matching = super().matches(reference, has_wildcard)
        return list(dict.fromkeys(name for each in matching for name in self._series_in.get(each, [each])))


class FeaturesFinder(FileFinder):
    """Also matches the name of the slide's own file, such as `7.svs` for `7.h5`."""

    def __init__(self, files: list[str]) -> None:
        super().__init__(list(filter(FEATURES_EXTENSION.search, files)), FEATURES_EXTENSION)

    def matches(self, reference: str, has_wildcard: bool = False) -> list[str]:
        return super().matches(reference, has_wildcard) or super().matches(SLIDE_EXTENSION.sub("", reference))


def _has_ends(name: str, start: str, end: str) -> bool:
    """Check whether a name starts and ends with these texts, and neither stops inside a word or a number."""
    cuts = len(start), len(name) - len(end)
    is_inside = any(word.start() < cut < word.end() for word in WORD_OR_NUMBER.finditer(name) for cut in cuts)
    return name.startswith(start) and name.endswith(end) and cuts[0] <= cuts[1] and not is_inside


def _stem_of(file: str) -> str:
    return DICOM_EXTENSION.sub("", without_extension(_ending(file, 1)))


def _ending(file: str, depth: int) -> str:
    return fold_case("/".join(file.split("/")[-depth:]))


def _extra_depth(file: str, reference: str) -> int:
    """Return how many more folders the file's path has than the reference names."""
    return file.count("/") - reference.count("/")


class Located(NamedTuple):
    """A row's file, which exists and is not empty."""

    folder: Folder
    file: str
    members: tuple[str, ...] = ()  # the files in it that may be slices, if it is the folder of a DICOM series

    def state(self) -> FileState:
        if not self.members:
            return self.folder.state(self.file)
        states = {file: self.folder.state(file) for file in self.members}
        return FileState(sum(state.size for state in states.values()), repr(states))

    def content(self) -> bytes | list[bytes]:
        """Return the bytes of the file, or of each DICOM file of the series, or raise `UnreadableImage`."""
        if not self.members:
            return self.read()
        if len(self.members) > MAX_SIDE or self.state().size > MAX_SERIES_BYTES:
            raise UnreadableImage(f"is larger than the limit of {MAX_SIDE:,} files and {MAX_SERIES_BYTES // 2**30} GiB")
        contents = {file: Located(self.folder, file).read() for file in self.members}
        for file, content in contents.items():
            if not is_dicom(content) and (DICOM_EXTENSION.search(file) or not content):
                raise UnreadableImage(f"holds {posixpath.basename(file)}, which is not a whole DICOM file")
        return list(filter(is_dicom, contents.values()))

    def tag(self, name: str, start: bytes) -> str | None:
        """Return a DICOM tag's value, which may be empty, or None if the file is not a readable DICOM image.

        `start` is the file's first `HEADER_BYTES`. The rest is read only if the tags go on.
        """
        if not is_dicom(start):
            return None
        value = _value_in(start, name)
        return _value_in(self.read(), name) if value is None else value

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


def _value_in(content: bytes, tag: str) -> str | None:
    """Return the tag's value, or None if the content is damaged or ends before the tags that describe the pixels."""
    try:
        header = open_dicom(content, stop_before_pixels=True, specific_tags=[tag, "Rows"])
        return str(header.get(tag) or "").strip().casefold() if "Rows" in header else None
    except Exception:  # pydicom raises many kinds of error for a damaged file.
        return None


@dataclass(frozen=True)
class FoundFiles(FoundImages):
    """Images that are files, whose DICOM tags can be read before they are packed."""

    files: list[Located | Dropped] = field(default_factory=list)
    may_be_dicom: bool = False  # whether some may be DICOM files, and would then be read as such


def find_files(
    open_folder: Callable[[str], Folder], rows: list[Row], dicom_among_others: bool = False, kind: FileKind = "picture"
) -> FoundFiles:
    """Find each row's file without opening it. `open_folder` is given a `Row.folder`.

    Without `dicom_among_others`, DICOM is read only if there is nothing else.
    """
    folder_of = {path: open_folder(path) for path in dict.fromkeys(row.folder for row in rows)}
    series_of = {path: series_in(folder.files) if kind == "volume" else {} for path, folder in folder_of.items()}
    finder_of = {path: _finder_for(kind, folder.files, series_of[path]) for path, folder in folder_of.items()}
    files: list[Located | Dropped] = []
    problems: list[str] = []
    first_row_of_file: dict[str, str] = {}
    stamp, total_bytes = hashlib.sha256(), 0
    for row, (matching, hint) in zip(rows, _match_all(rows, finder_of), strict=True):
        where, folder, file = row.where, folder_of[row.folder], matching[0] if matching else row.image
        if len(matching) > 1:
            advice = (
                "Add the end of its name after the * in `image_column`"
                if "*" in row.template
                else "Write the file's whole name"
            )
            message = f"{where}: {quoted(row.image)} could be {abbreviate_list(matching)}. {advice}."
            problems.append(problem_of("ambiguous", message))
        elif matching and (first := first_row_of_file.setdefault(f"{str(folder).rstrip('/')}/{file}", where)) != where:
            message = f"{where}: {quoted(row.image)} is the same file as in {first}. Keep one row."
            problems.append(problem_of("same file", message))
        located = Located(folder, file, series_of[row.folder].get(file, ()))
        try:
            state = located.state() if matching else None
        except OSError:
            state = None  # The file is a broken symbolic link.
        if state is None:
            files.append(
                Dropped(where, problem_of("no image", f"there is no image {quoted(row.image)} in {folder}{hint}"))
            )
        elif not state.size:
            files.append(Dropped(where, problem_of("empty file", f"{file} is empty")))
        else:
            files.append(located)
            total_bytes += state.size
        stamp.update(repr((where, file, state)).encode())

    is_ordinary = [bool(IMAGE_EXTENSION.search(each.file)) for each in files if isinstance(each, Located)]
    accepts_dicom = dicom_among_others or not any(is_ordinary)
    may_be_dicom = accepts_dicom and not all(is_ordinary) and kind != "features"

    def read(located: Located) -> tuple[str, bytes | list[bytes]]:
        if kind == "picture" and (hint := hint_at_kind(located.file)):
            raise UnreadableImage(f"is not a picture. {hint}")
        if isinstance(content := located.content(), list):  # The names of a series' files do not matter.
            digests = sorted(hashlib.sha256(each).digest() for each in content)
            return hashlib.sha256(b"".join(digests)).hexdigest()[:32], content
        if is_dicom(content) and not accepts_dicom:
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


def _finder_for(kind: FileKind, files: list[str], series: dict[str, tuple[str, ...]]) -> FileFinder:
    if kind == "features":
        return FeaturesFinder(files)
    return VolumeFinder(files, series) if kind == "volume" else FileFinder(files)


def _match_all(rows: list[Row], finder_of: dict[str, FileFinder]) -> Iterator[tuple[list[str], str]]:
    """Yield the files that each row could mean, and a hint to give if there are none.

    If some images lie directly in the folder that their rows name, then a file of the right name in a subfolder is
    probably something else, such as a mask. It must not stand in for a missing image.
    """
    matches = [finder_of[row.folder].matches(row.image, "*" in row.template) for row in rows]
    named_folders = [(row.folder, posixpath.dirname(row.image)) for row in rows]
    with_direct_matches = {
        named
        for row, matching, named in zip(rows, matches, named_folders, strict=True)
        if matching and not _extra_depth(matching[0], row.image)
    }
    for row, matching, named in zip(rows, matches, named_folders, strict=True):
        is_inside = bool(matching) and matching[0].startswith(f"{row.image}/")  # The row names a folder above a series.
        if matching and _extra_depth(matching[0], row.image) and named in with_direct_matches and not is_inside:
            yield [], f". If {matching[0]} is meant, write that path in the row."
        else:
            yield matching, "" if matching else finder_of[row.folder].hint(row)

"""Find the file that each row of a source means."""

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
from trainables.data.source import Dropped, Images, ImageToRead

IMAGE_EXTENSION = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|webp|gif|p[pgbn]m)$", re.IGNORECASE)


def without_extension(name: str) -> str:
    return IMAGE_EXTENSION.sub("", name)


class FileFinder:
    """Matches a reference to the end of a path, with or without its extension and whatever its letter case."""

    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._exact = set(files)
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    def matches(self, reference: str) -> list[str]:
        if reference in self._exact:
            return [reference]
        depth = reference.count("/") + 1
        if depth not in self._by_depth:
            self._by_depth[depth] = defaultdict(list)
            for file in self._files:
                ending = _folded("/".join(file.split("/")[-depth:]))
                for key in {ending, without_extension(ending)}:
                    self._by_depth[depth][key].append(file)
        found = self._by_depth[depth].get(_folded(reference), [])
        direct = [file for file in found if not _levels_deeper(file, reference)] or found
        return [file for file in direct if without_extension(file).endswith(without_extension(reference))] or direct


def _levels_deeper(file: str, reference: str) -> int:
    return file.count("/") - reference.count("/")


def find_images(folder: Folder, references: list[str], wheres: list[str]) -> Images:
    finder = FileFinder(folder.files)
    matches = [finder.matches(reference) for reference in references]
    # Where some images are right where their rows say, a namesake in a subfolder is another thing, such as a mask.
    in_place = {
        posixpath.dirname(reference)
        for reference, found in zip(references, matches, strict=True)
        if found and not _levels_deeper(found[0], reference)
    }
    stamp, total_bytes = hashlib.sha256(), 0
    files: list[str] = []
    faults: dict[int, str] = {}
    problems = []
    first_user: dict[str, str] = {}
    for row, (reference, where, found) in enumerate(zip(references, wheres, matches, strict=True)):
        namesake = ""
        if found and _levels_deeper(found[0], reference) and posixpath.dirname(reference) in in_place:
            found, namesake = [], f". If {found[0]} is meant, write that."
        files.append(found[0] if found else reference)
        if len(found) > 1:
            problems.append(f"{where}: {reference!r} could be {abbreviate_list(found)}. Write the file's whole name.")
        elif found and first_user.setdefault(found[0], where) != where:
            problems.append(f"{where}: {reference!r} is the same file as in {first_user[found[0]]}. Keep one row.")
        try:
            state = folder.state(found[0]) if found else None
        except OSError:
            state = None  # a link that leads nowhere
        if state is None:
            faults[row] = f"there is no image {reference!r} in {folder}{namesake}"
        elif not state.size:
            faults[row] = f"{files[row]} is empty"
        stamp.update(repr((where, files[row], state)).encode())
        total_bytes += state.size if state else 0

    def read(row: int) -> tuple[str, bytes]:
        try:
            content = read_within_limit(folder, files[row])
        except OSError as error:
            # The disk's fault or a permission's may pass, so it is never skipped or remembered.
            if error.errno is not None:
                raise InputError(f"cannot read {files[row]} in {folder}: {error.strerror}") from None
            raise UnreadableImage(f"cannot be read: {error}") from None
        return hashlib.sha256(content).hexdigest()[:32], content

    def each() -> Iterator[ImageToRead | Dropped]:
        for row, where in enumerate(wheres):
            if row in faults:
                yield Dropped(where, faults[row])
            else:
                yield ImageToRead(where, files[row], partial(read, row))

    missing = [Dropped(wheres[row], fault) for row, fault in faults.items()]
    remote = not isinstance(folder, LocalFolder | ZipFolder)
    return Images(each, stamp.hexdigest(), missing, problems, total_bytes, remote)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

"""Find the file that each row of a source means."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from analysis.errors import some
from trainables.data.places import Folder, LocalFolder, ZipFolder, read_within_limit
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
        direct = [file for file in found if file.count("/") + 1 == depth] or found
        return [file for file in direct if without_extension(file).endswith(without_extension(reference))] or direct


def find_images(folder: Folder, references: list[str], wheres: list[str]) -> Images:
    finder = FileFinder(folder.files)
    stamp, total_bytes = hashlib.sha256(), 0
    files: list[str] = []
    faults: dict[int, str] = {}
    problems = []
    first_user: dict[str, str] = {}
    for row, (reference, where) in enumerate(zip(references, wheres, strict=True)):
        found = finder.matches(reference)
        files.append(found[0] if found else reference)
        if len(found) > 1:
            problems.append(f"{where}: {reference!r} could be {some(found)}. Write the file's whole name.")
        elif found and first_user.setdefault(found[0], where) != where:
            problems.append(f"{where}: {reference!r} is the same file as in {first_user[found[0]]}. Keep one row.")
        try:
            state = folder.state(found[0]) if found else None
        except OSError:
            state = None  # a link that leads nowhere
        if state is None:
            faults[row] = f"there is no image {reference!r} in {folder}"
        elif not state.size:
            faults[row] = f"{files[row]} is empty"
        stamp.update(repr((files[row], state)).encode())
        total_bytes += state.size if state else 0

    def read(row: int) -> tuple[str, bytes]:
        try:
            content = read_within_limit(folder, files[row])
        except OSError as error:
            raise UnreadableImage(f"cannot be read: {error.strerror or error}") from None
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

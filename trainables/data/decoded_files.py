"""Find a file's prepared images in a dataset that was packed earlier, so that it need not be decoded again.

Beside a packed dataset's pixels lies a note on each of its files, in the same order. A file is recognised by the hash
of its bytes, and never by its name or date. The note's seal covers that hash, the pixels and all that the note says, so
a damaged note or dataset only makes the file be decoded.
"""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np

from trainables.data.dataset import IMAGES_FILE
from trainables.data.opening import OpenedFile
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Hashes
from trainables.settings import content_hash

NOTE = np.dtype([("key", "S8"), ("seal", "S16"), ("facts", "S136")])
DECODERS = ("imagecodecs", "nibabel", "numpy", "pillow", "pydicom")


class DecodedFiles:
    """The files in a cache's packed datasets that were prepared with these settings, by this code."""

    def __init__(self, cache: Path, settings: Preprocessing) -> None:
        self.notes_file = f"decoded-{content_hash([settings.to_json(), _code_version()])}.notes"
        self._shape = (settings.depth or 1, *settings.image_shape)
        self._sources: list[Path] = []
        self._keys, self._places = np.empty(0, NOTE["key"]), np.empty((0, 2), np.int32)
        # The newest dataset comes first, since it may have decoded what is damaged in an older one.
        for file in sorted(cache.glob(f"*/{self.notes_file}"), key=lambda file: -file.stat().st_mtime_ns):
            with suppress(OSError, ValueError):
                self._add(file, np.memmap(file, NOTE, "r")["key"])

    def _add(self, file: Path, keys: np.ndarray) -> None:
        places = np.column_stack([np.full(len(keys), len(self._sources)), np.arange(len(keys))])
        self._keys, first = np.unique(np.concatenate([self._keys, keys]), return_index=True)
        self._places = np.concatenate([self._places, places], dtype=np.int32)[first]
        self._sources.append(file)

    def find(self, digest: str) -> OpenedFile | None:
        position = self._keys.searchsorted(key := _key(digest))
        if key not in self._keys[position : position + 1]:
            return None
        source, row = self._places[position].tolist()
        with suppress(OSError, ValueError):
            note = _read_row(self._sources[source], row, NOTE)
            images = _read_row(self._sources[source].with_name(IMAGES_FILE), row, np.dtype((np.uint8, self._shape)))
            if note["seal"] == _seal(digest, facts := note["facts"].item(), images):
                picture, effects, share_cut = json.loads(facts)
                return OpenedFile(Hashes.of_file(digest, picture), images, None, set(effects), share_cut)
        return None


def note_on(file: OpenedFile) -> bytes:
    assert file.images is not None
    digest, picture, is_recognised = file.hashes
    facts = json.dumps([picture if is_recognised else None, sorted(file.effects), float(file.share_cut)]).encode()
    return np.array((_key(digest), _seal(digest, facts, file.images), facts), NOTE).tobytes()


def _key(digest: str) -> bytes:
    return hashlib.sha256(digest.encode()).digest()[:8].rstrip(b"\0")  # NumPy drops those zeros too.


def _seal(digest: str, facts: bytes, images: np.ndarray) -> bytes:
    return hashlib.sha256(digest.encode() + facts + images.tobytes()).digest()[:16].rstrip(b"\0")


def _read_row(file: Path, row: int, kind: np.dtype) -> np.ndarray:
    with file.open("rb") as stream:
        stream.seek(row * kind.itemsize)
        return np.frombuffer(stream.read(kind.itemsize), kind, count=1)[0]


@cache
def _code_version() -> list[str]:
    """Another decoder may give other pixels, and copies of its pictures would then go unnoticed."""
    own = [file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    return [*own, *(each.version for name in DECODERS for each in distributions(name=name))]

"""Describe one set of features, the shards in which it is computed, and the file in which it is kept.

This module avoids torch, because shards pass through the queue of work.
"""

import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import InputError, pluralize
from trainables.recipe import Augmentation, Flip, Precision
from trainables.settings import Settings, content_hash
from trainables.trial import NUMERICS_VERSION, Plugin

FORMAT_VERSION = 1  # It names the folder, since a .npy file has no place for it.
FOLDER = f"features/v{FORMAT_VERSION}/"  # relative to the folder of packed datasets
# A shard is what a killed worker loses. This many pixels take a small transformer about 15 seconds on one core.
PIXELS_PER_SHARD = 2**22
# A large dataset gets larger shards, because each costs a few calls to the storage. Their rows are limited, because a
# worker holds a shard's features in memory.
PREFERRED_MAX_SHARDS, MAX_ROWS_PER_SHARD = 1000, 4096
HEADER_BYTES = 128  # NumPy pads the header of every such file to this length.


class FeatureSet(Settings):
    """Everything that affects one row of features for each of a dataset's images. All of it is hashed into `key`."""

    fingerprint: str
    architecture: str
    plugin: Plugin | None  # the one that defines the architecture
    weights: str
    precision: Precision
    standardize: bool
    augment: Augmentation | None  # For view 0 this holds only the crop.
    average_flips: Flip | None
    view: int  # 0 for the images as they are, and from 1 for each augmented copy

    @property
    def key(self) -> str:
        drawn = ["by content"] if self.view else []  # Release 0.2.0 drew a view by the image's place in its dataset.
        return content_hash([NUMERICS_VERSION, self.model_dump(mode="json", exclude_none=True), *drawn])

    @property
    def file(self) -> str:
        """The path of the finished file, relative to the folder of packed datasets."""
        return f"{FOLDER}{self.key}.npy"

    @property
    def trunk_key(self) -> str:
        """A key that is shared by all the sets that can lend each other rows."""
        return self.of_dataset("").key

    def of_dataset(self, fingerprint: str) -> Self:
        return self.model_copy(update={"fingerprint": fingerprint})

    def shards(self, rows: int | tuple[int, ...], size: tuple[int, ...], depth: int | None = None) -> list["Shard"]:
        """Divide these rows, or all of this many."""
        each = range(rows) if isinstance(rows, int) else rows
        preferred = max(PIXELS_PER_SHARD // math.prod(size), math.ceil(len(each) / PREFERRED_MAX_SHARDS))
        step = in_whole_volumes(min(preferred, MAX_ROWS_PER_SHARD), size, depth)
        return [Shard(self, size, each[start : start + step], depth) for start in range(0, len(each), step)]


def hash_each(images: np.ndarray, depth: int | None) -> np.ndarray:
    """Hash each picture among N x H x W x 3 packed images, or each volume. Its features and views depend on no more."""
    units = images.reshape(-1, depth or 1, *images.shape[-3:])
    return np.array([hashlib.sha256(repr(unit.shape).encode() + unit.tobytes()).digest() for unit in units], "S16")


def in_whole_volumes(n_rows: int, size: tuple[int, ...], depth: int | None) -> int:
    """Round a number of rows of features down, so that no volume's slices are parted. At least one is left."""
    unit = depth if depth and len(size) == 2 else 1
    return max(1, n_rows // unit) * unit


@dataclass(frozen=True)
class Shard:
    """Some rows of a set of features, which one worker computes and stores in one go."""

    features: FeatureSet
    size: tuple[int, ...]  # of what gives one row: a packed image, or a whole volume
    rows: range | tuple[int, ...]  # in rising order
    depth: int | None = None  # the number of slices in a volume, if the dataset has volumes

    @property
    def title(self) -> str:
        """Names the trunk and not an entry of the sweep, since entries that differ in their pooling share features."""
        unit = "volume" if len(self.size) == 3 else "slice" if self.depth else "image"
        return f"features of {self.features.architecture} for {pluralize(len(self.rows), unit)}"

    @property
    def id(self) -> str:
        rows = self.rows
        return f"{self.features.key}/" + (
            f"{rows.start}-{rows.stop}" if isinstance(rows, range) else content_hash(rows)
        )


def to_bytes(features: np.ndarray) -> bytes:
    np.save(content := io.BytesIO(), features, allow_pickle=False)
    return content.getvalue()


def join_rows(files: Sequence[Path], places: np.ndarray) -> Iterator[bytes]:
    """Yield a finished file in pieces. `places` has, for each row, the number of a file and a row of that file."""
    width = open_features(files[0]).shape[1]
    description = {"descr": "<f4", "fortran_order": False, "shape": (len(places), width)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
    yield header.getvalue()
    for piece in np.split(places, range(MAX_ROWS_PER_SHARD, len(places), MAX_ROWS_PER_SHARD)):
        rows = np.empty((len(piece), width), "<f4")
        for number in np.unique(piece[:, 0]):
            is_there = piece[:, 0] == number
            rows[is_there] = taken = open_features(files[number])[piece[is_there, 1]]
            if not np.isfinite(taken).all():
                raise _damaged(files[number], "it has values that are not finite")
        yield rows.tobytes()


def is_whole(header: bytes, n_bytes: int, n_rows: int) -> bool:
    """Judge from its first `HEADER_BYTES` and its size whether a shard or a finished file has all its rows."""
    try:
        np.lib.format.read_magic(stream := io.BytesIO(header))
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    except Exception:  # NumPy parses the header as Python, which raises many types of error.
        return False
    return shape[:1] == (n_rows,) and n_bytes == stream.tell() + math.prod(shape) * dtype.itemsize


def open_features(path: Path) -> np.ndarray:
    """Map a finished file into memory, as N x features of float32."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, reason: object) -> InputError:
    return InputError(f"{path} is damaged ({reason}). Delete it, and its features will be computed again.")

"""Describe one set of features, the shards in which it is computed, and the file in which it is kept.

This module avoids torch, because shards pass through the queue of work.
"""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analysis.errors import InputError, pluralize
from trainables.recipe import Augmentation, Flip, Precision
from trainables.settings import Settings, content_hash
from trainables.trial import NUMERICS_VERSION, Plugin

FORMAT_VERSION = 1  # It names the folder, since a .npy file has no place for it.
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
        return content_hash([NUMERICS_VERSION, self.model_dump(mode="json", exclude_none=True)])

    @property
    def file(self) -> str:
        """The path of the finished file, relative to the folder of packed datasets."""
        return f"features/v{FORMAT_VERSION}/{self.key}.npy"

    def shards(self, n_rows: int, size: tuple[int, ...], depth: int | None = None) -> list["Shard"]:
        preferred = max(PIXELS_PER_SHARD // math.prod(size), math.ceil(n_rows / PREFERRED_MAX_SHARDS))
        step = in_whole_volumes(min(preferred, MAX_ROWS_PER_SHARD), size, depth)
        return [Shard(self, size, range(start, min(start + step, n_rows)), depth) for start in range(0, n_rows, step)]


def in_whole_volumes(n_rows: int, size: tuple[int, ...], depth: int | None) -> int:
    """Round a number of rows of features down, so that no volume's slices are parted. At least one is left."""
    unit = depth if depth and len(size) == 2 else 1
    return max(1, n_rows // unit) * unit


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of a set of features, which one worker computes and stores in one go."""

    features: FeatureSet
    size: tuple[int, ...]  # of what gives one row: a packed image, or a whole volume
    rows: range
    depth: int | None = None  # the number of slices in a volume, if the dataset has volumes

    @property
    def title(self) -> str:
        """Names the trunk and not an entry of the sweep, since entries that differ in their pooling share features."""
        unit = "volume" if len(self.size) == 3 else "slice" if self.depth else "image"
        return f"features of {self.features.architecture} for {pluralize(len(self.rows), unit)}"

    @property
    def id(self) -> str:
        return f"{self.features.key}/{self.rows.start}-{self.rows.stop}"


def to_bytes(features: np.ndarray) -> bytes:
    np.save(content := io.BytesIO(), features, allow_pickle=False)
    return content.getvalue()


def join_shards(contents: Iterable[bytes], n_images: int) -> Iterator[bytes]:
    """Yield the pieces of the finished file, from its shards' contents in order. Only one is in memory at a time."""
    for position, content in enumerate(contents):
        rows = np.load(io.BytesIO(content), allow_pickle=False)
        if position == 0:
            description = np.lib.format.header_data_from_array_1_0(rows) | {"shape": (n_images, rows.shape[1])}
            np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
            yield header.getvalue()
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
        raise InputError(f"{path} is damaged ({error}). Delete it, and its features will be computed again.") from error

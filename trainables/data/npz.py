"""The `npz` format: arrays as in MedMNIST. They are read an image at a time, and no pickle is ever loaded."""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np

from analysis.errors import InputError, some
from trainables.data.samples import Samples
from trainables.data.source import MOST_CLASSES, Listing, Source

# The prefix of each pair of arrays, and the part that it holds.
PREFIXES = {"train_": "train", "val_": "validation", "test_": "test", "": None}


class Npz(Source):
    description = "NumPy arrays: `images` and `labels`, or MedMNIST's `train_`, `val_` and `test_` pairs"
    format: Literal["npz"]
    path: str
    classes: list[str] | None = None

    def read(self, folder: Path) -> Listing:
        path = folder / Path(self.path).expanduser()
        if not path.is_file():
            raise InputError(f"the file {path} does not exist")
        with _opened(path) as archive:
            prefixes = _prefixes(archive)
            shapes = [_image_shape(archive, f"{prefix}images") for prefix in prefixes]
            per_part = [_labels(archive, f"{p}labels", shape[0]) for p, shape in zip(prefixes, shapes, strict=True)]
        values = np.concatenate(per_part)
        if values.min() == values.max():
            raise InputError(f"{path} has one class only")
        n_classes = int(values.max() - values.min()) + 1
        if n_classes > MOST_CLASSES:
            raise InputError(f"{path}: its labels span {n_classes:,} classes; the limit is {MOST_CLASSES}")
        classes = self.classes or [str(value) for value in range(values.min(), values.max() + 1)]
        if len(classes) != n_classes:
            raise InputError(f"{path} has labels {values.min()} to {values.max()}, but `classes` names {len(classes)}")
        ids, parts = [], []
        for prefix, shape in zip(prefixes, shapes, strict=True):
            ids += [f"{prefix}{row}" for row in range(shape[0])]
            parts += [PREFIXES[prefix] or ""] * shape[0]
        samples = Samples(ids, values - values.min(), n_classes, parts=parts if all(parts) else None)
        warnings = [f"class {name!r} has no images" for name, n in zip(classes, samples.counts, strict=True) if not n]
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        return Listing(
            samples, classes, lambda: map(_with_digest, _images(path, prefixes)), stamp, shapes[0][1:3], warnings
        )


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a readable .npz file ({error})") from None


def _prefixes(archive: zipfile.ZipFile) -> list[str]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    prefixes = [prefix for prefix in PREFIXES if f"{prefix}images" in names or f"{prefix}labels" in names]
    expected = [prefix + kind for prefix in prefixes or [""] for kind in ("images", "labels")]
    if missing := [name for name in expected if name not in names]:
        raise InputError(f"no array named {' or '.join(missing)}. It holds: {some(names) or 'nothing'}.")
    return prefixes


def _header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(member) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        member
    )
    if dtype.hasobject:
        raise InputError(f"`{name}` holds pickled Python objects, which are never loaded. Save a plain array.")
    return shape, fortran, dtype


def _image_shape(archive: zipfile.ZipFile, name: str) -> tuple:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _header(member, name)
    if dtype != np.uint8:
        raise InputError(f"`{name}` is {dtype}. Save the images as uint8, from 0 to 255.")
    if len(shape) != 3 and not (len(shape) == 4 and shape[3] in (1, 3, 4)):
        raise InputError(f"`{name}` has shape {shape}. Save it as (N, height, width) or (N, height, width, channels).")
    return shape


def _labels(archive: zipfile.ZipFile, name: str, n_images: int) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _header(member, name)
        if shape not in ((n_images,), (n_images, 1)):
            raise InputError(f"`{name}` has shape {shape}, but one label for each of {n_images:,} images is needed")
        values = np.frombuffer(member.read(n_images * dtype.itemsize), dtype, n_images)
    if dtype.kind not in "biuf" or not (np.isfinite(values).all() and (values == values.astype(np.int64)).all()):
        raise InputError(f"`{name}` must hold whole numbers")
    return values.astype(np.int64)  # MedMNIST's uint8 would wrap around in a subtraction


def _images(path: Path, prefixes: list[str]) -> Iterator[np.ndarray]:
    with _opened(path) as archive:
        for prefix in prefixes:
            with archive.open(f"{prefix}images.npy") as member:
                shape, fortran, _ = _header(member, f"{prefix}images")
                one_image = shape[1:3] if shape[3:] == (1,) else shape[1:]
                if fortran:
                    whole = np.frombuffer(member.read(), np.uint8).reshape(shape, order="F")
                    yield from whole.reshape(shape[0], *one_image)
                else:
                    for _ in range(shape[0]):
                        yield np.frombuffer(member.read(math.prod(one_image)), np.uint8).reshape(one_image)


def _with_digest(pixels: np.ndarray) -> tuple[str, np.ndarray]:
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:32], pixels

"""The `npz` format: arrays as in MedMNIST. They are read an image at a time, and no pickle is ever loaded."""

import hashlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from analysis.errors import InputError, abbreviate_list, raise_if_problems
from trainables.data.files.folders import LARGEST_ARCHIVE_BYTES, LocalFolder
from trainables.data.files.path_resolver import PathResolver, is_url
from trainables.data.formats.grades import Grading, require_two_classes
from trainables.data.formats.rows import PART_NAMES
from trainables.data.preprocessing import MOST_PIXELS
from trainables.data.samples import Samples
from trainables.data.source import MOST_IMAGES, Dropped, Images, ImageToRead, Listing, Source

# The prefix of each pair of arrays, and the part that it holds.
PREFIXES = {**{f"{name}_": part for name, part in PART_NAMES.items()}, "": ""}


class Npz(Source, Grading):
    description = "NumPy arrays: `images` and `labels`, or MedMNIST's `train_`, `val_` and `test_` pairs"
    format: Literal["npz"]
    path: str
    checksum: str | None = None

    @field_validator("checksum")
    @classmethod
    def _with_its_algorithm(cls, checksum: str | None) -> str | None:
        if checksum is None:
            return None
        digits = checksum.lower().removeprefix("md5:").removeprefix("sha256:")
        if not re.fullmatch(r"([0-9a-f]{32}){1,2}", digits):
            raise ValueError("a checksum is md5: and 32 hexadecimal digits, or sha256: and 64")
        return f"{'md5' if len(digits) == 32 else 'sha256'}:{digits}"

    @model_validator(mode="after")
    def _urls_are_checked(self) -> Self:
        if is_url(self.path) and self.checksum is None:
            raise ValueError("a URL needs a `checksum`, so that everyone who runs the sweep gets the same data")
        return self

    def read(self, resolver: PathResolver) -> Listing:
        path = resolver.file(self.path, self.checksum)
        with _opened(path) as archive:
            shapes = {prefix: _image_shape(archive, f"{prefix}images") for prefix in _prefixes(archive)}
            grades = [grade for prefix in shapes for grade in _texts(archive, f"{prefix}labels", shapes[prefix][0])]
            ids = [f"{prefix}{row}" for prefix in shapes for row in range(shapes[prefix][0])]
            parts = [PREFIXES[prefix] for prefix in shapes for _ in range(shapes[prefix][0])]
            grouped = [prefix for prefix in shapes if f"{prefix}groups.npy" in archive.namelist()]
            groups = [group for prefix in grouped for group in _texts(archive, f"{prefix}groups", shapes[prefix][0])]
            scale = self.scale(grades)
            raise_if_problems(list(scale.problems.values()))
            labels = np.array([scale.labels.get(grade, -1) for grade in grades], dtype=np.int64)
            samples = Samples(ids, labels, len(scale.classes), groups or None, parts if all(parts) else None)
            samples = samples.take(np.flatnonzero(labels >= 0).tolist())
            require_two_classes(scale.classes, samples.counts)

        def each() -> Iterator[ImageToRead]:
            for sample, label, pixels in zip(ids, labels, _images(path, list(shapes)), strict=True):
                if label >= 0:
                    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:32]
                    yield ImageToRead.in_memory(sample, digest, pixels)

        stamp = LocalFolder(path.parent).state(path.name).stamp
        dropped = [Dropped(f"image {ids[row]}", scale.dropped[grades[row]]) for row in np.flatnonzero(labels < 0)]
        return Listing(samples, scale.classes, lambda: Images(each, stamp), next(iter(shapes.values()))[1:3], dropped)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a readable .npz file ({error})") from None


def _prefixes(archive: zipfile.ZipFile) -> list[str]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    prefixes = [prefix for prefix in PREFIXES if f"{prefix}images" in names or f"{prefix}labels" in names]
    expected = [prefix + kind for prefix in prefixes or [""] for kind in ("images", "labels")]
    if any(name.endswith("groups") for name in names):
        expected += [f"{prefix}groups" for prefix in prefixes]
    if unused := [name for name in names if name.endswith(("images", "labels", "groups")) and name not in expected]:
        raise InputError(
            f"the arrays {abbreviate_list(unused)} would be left out. Start their names with train_, val_ or test_."
        )
    if missing := [name for name in expected if name not in names]:
        raise InputError(f"no array named {' or '.join(missing)}. It holds: {abbreviate_list(names) or 'nothing'}.")
    return prefixes


def _header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(member)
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
    if shape[0] > MOST_IMAGES or not 0 < shape[1] * shape[2] <= MOST_PIXELS or math.prod(shape) > LARGEST_ARCHIVE_BYTES:
        raise InputError(
            f"`{name}` has shape {shape}; the limit is {MOST_IMAGES:,} images of {MOST_PIXELS:,} pixels, or 1 TB"
        )
    return shape


def _texts(archive: zipfile.ZipFile, name: str, n_images: int) -> list[str]:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _header(member, name)
        if shape not in ((n_images,), (n_images, 1)):
            raise InputError(f"`{name}` has shape {shape}, but one value for each of {n_images:,} images is needed")
        if dtype.kind not in "biufUS" or dtype.itemsize > 400:
            raise InputError(f"`{name}` must hold numbers or short names, not {dtype}")
        values = np.frombuffer(member.read(n_images * dtype.itemsize), dtype, n_images)
    return (values.astype(np.int8) if dtype.kind == "b" else values).astype(str).tolist()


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

"""The `npz` format: NumPy arrays, as in MedMNIST. Images are read one at a time, and no pickle is ever loaded."""

import hashlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import IO, Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, model_validator

from analysis.errors import InputError, abbreviate_list
from analysis.tables.cells import is_blank
from analysis.tables.patients import patient_columns
from trainables.data.files.folders import MAX_ARCHIVE_BYTES, LocalFolder
from trainables.data.files.path_resolver import PathResolver, is_url
from trainables.data.formats.general import GeneralSource
from trainables.data.formats.label_columns import patients_not_chosen
from trainables.data.formats.parts import PART_NAMES
from trainables.data.preprocessing import MAX_PIXELS
from trainables.data.source import MAX_IMAGES, FoundImages, ImageToRead, Row, Rows
from trainables.data.volumes import MAX_VOXELS

PREFIXES = [*(f"{name}_" for name in PART_NAMES), ""]  # what an array's name may start with, such as `val_`
MAX_CHANNELS = 4


def _normalize_checksum(checksum: str) -> str:
    """Return a checksum as `md5:DIGITS` or `sha256:DIGITS`. The number of digits decides which it is."""
    digits = checksum.lower().removeprefix("md5:").removeprefix("sha256:")
    if not re.fullmatch(r"([0-9a-f]{32}){1,2}", digits):
        raise ValueError("write the checksum as `md5:` and 32 hexadecimal digits, or as `sha256:` and 64 of them")
    return f"{'md5' if len(digits) == 32 else 'sha256'}:{digits}"


class Npz(GeneralSource):
    description = "NumPy arrays: `images` and `labels`, or MedMNIST's `train_`, `val_` and `test_` pairs"
    format: Literal["npz"]
    path: str
    checksum: Annotated[str, AfterValidator(_normalize_checksum)] | None = None
    group_column: str | None = "groups"  # An array stands for a column, so these keys are named as those of a table.
    split_column: str | None = None

    @model_validator(mode="after")
    def _require_checksum_for_url(self) -> Self:
        if is_url(self.path) and self.checksum is None:
            raise ValueError("a URL needs a `checksum`, so that everyone who runs the sweep gets the same data")
        return self

    def read_rows(self, resolver: PathResolver) -> Rows:
        path = resolver.file(self.path, self.checksum)
        with _open_archive(path) as archive:
            shapes = {prefix: self._read_shape(archive, f"{prefix}images") for prefix in _find_prefixes(archive)}
            if len(set(map(len, shapes.values()))) > 1:
                raise InputError("some of its arrays hold pictures, and others volumes")
            sizes = {prefix: shape[0] for prefix, shape in shapes.items()}
            grades = _read_column(archive, "labels", sizes)
            groups = self._read_groups(archive, sizes)
            parts, keys_for_parts = self._read_parts(archive, sizes)
        ids = [f"{prefix}{row}" for prefix in sizes for row in range(sizes[prefix])]
        rows = list(
            map(Row, (f"image {each}" for each in ids), ids, grades, groups or repeat(None), parts or repeat(None))
        )
        stamp, n_bytes = LocalFolder(path.parent).state(path.name).stamp, sum(map(math.prod, shapes.values()))

        def iterate(kept: set[str]) -> Iterator[ImageToRead]:
            for sample_id, pixels in zip(ids, _read_images(path, list(shapes)), strict=True):
                if sample_id in kept:
                    yield ImageToRead(sample_id, sample_id, partial(_with_digest, pixels))

        def find_images(kept: list[Row]) -> FoundImages:
            return FoundImages(partial(iterate, {row.image for row in kept}), stamp, total_bytes=n_bytes)

        size = next(iter(shapes.values()))[1:]
        return Rows(rows, find_images, str(path), size, keeps_order=True, keys_for_parts=keys_for_parts)

    def _read_shape(self, archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
        """Check an array of images, and return its shape without any channels: (N, [depth,] height, width)."""
        with archive.open(f"{name}.npy") as member:
            shape, _, dtype = _read_header(member, name)
        has_channels = len(shape) > 3 and shape[-1] in ((1, 3, 4) if len(shape) == 4 else (1,))
        sides = shape[1:-1] if has_channels else shape[1:]
        # An axis as short as this may hold channels, so only `size` can say that it holds slices.
        are_volumes = len(sides) == 3 and (self.file_kind == "volume" or min(sides) > MAX_CHANNELS)
        if self.features or not (are_volumes or len(sides) == 2):
            raise InputError(
                f"`{name}` has shape {shape}. Save it as (N, height, width) or (N, height, width, channels), or for "
                "volumes as (N, depth, height, width)."
            )
        if self.size and len(self.size) != len(sides):
            raise InputError(f"`{name}` has shape {shape}, so `size` needs {len(sides)} numbers")
        if dtype != np.uint8 and not (are_volumes and dtype.kind in "iuf"):
            raise InputError(f"`{name}` is {dtype}. Save the images as uint8, from 0 to 255.")
        limit, n_bytes = MAX_VOXELS if are_volumes else MAX_PIXELS, math.prod(shape) * dtype.itemsize
        if shape[0] > MAX_IMAGES or not 0 < math.prod(sides) <= limit or n_bytes > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"`{name}` has shape {shape}; the limit is {MAX_IMAGES:,} images of {limit:,} pixels, or 1 TB"
            )
        return shape[0], *sides

    def _read_groups(self, archive: zipfile.ZipFile, sizes: dict[str, int]) -> list[str] | None:
        columns, is_chosen = _columns_in(archive), "group_column" in self.model_fields_set
        if self.group_column and (is_chosen or self.group_column in columns):
            return _read_column(archive, self.group_column, sizes)
        if not is_chosen and (candidates := patient_columns(columns)):
            raise InputError(patients_not_chosen(candidates, lambda _: False))
        return None

    def _read_parts(self, archive: zipfile.ZipFile, sizes: dict[str, int]) -> tuple[list[str] | None, str | None]:
        """Return each image's part. If there are none, return the keys that would read any which the file names."""
        if self.split_column:
            words = ["" if is_blank(word) else word for word in _read_column(archive, self.split_column, sizes)]
        else:
            words = [prefix[:-1] for prefix, size in sizes.items() for _ in range(size)]
        part_of = {word: self.part_meant_by(word) or "" for word in dict.fromkeys(words)}
        if not (unknown := [repr(word) for word, part in part_of.items() if not part]):
            return [part_of[word] for word in words], None
        if self.split_column:
            raise InputError(f"the part {abbreviate_list(unknown)} is not known. List it in `part_names`.")
        keys = self.keys_to_keep_parts(None, words)
        for name in [] if "split_column" in self.model_fields_set else _columns_in(archive):
            with suppress(InputError):  # An array may hold anything.
                if not keys and name != "labels":
                    keys = self.keys_to_keep_parts(name, _read_column(archive, name, sizes))
        return None, keys


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open an .npz file as the zip archive that it is. Errors in reading it become an `InputError` that names it."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a readable .npz file ({error})") from None


def _find_prefixes(archive: zipfile.ZipFile) -> list[str]:
    """Return the prefixes that the arrays use, after checking that no array is missing or would be ignored."""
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


def _columns_in(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the arrays without their prefixes."""
    return list(dict.fromkeys(re.sub(rf"^({'|'.join(PREFIXES)})|\.npy$", "", name) for name in archive.namelist()))


def _read_column(archive: zipfile.ZipFile, name: str, sizes: dict[str, int]) -> list[str]:
    """Read the arrays of this name as text. `sizes` has the number of images for each prefix."""
    if missing := [prefix + name for prefix in sizes if f"{prefix}{name}.npy" not in archive.namelist()]:
        raise InputError(f"no array named {' or '.join(missing)}")
    return [value for prefix, size in sizes.items() for value in _read_as_text(archive, prefix + name, size)]


def _read_header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the header of an .npy file. Return the array's shape, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read(member)
    if dtype.hasobject:
        raise InputError(f"`{name}` holds pickled Python objects, which are never loaded. Save a plain array.")
    return shape, is_fortran_order, dtype


def _read_as_text(archive: zipfile.ZipFile, name: str, n_images: int) -> list[str]:
    """Read an array that has one grade or group for each image, and return its values as text."""
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _read_header(member, name)
        if shape not in ((n_images,), (n_images, 1)):
            raise InputError(f"`{name}` has shape {shape}, but one value for each of {n_images:,} images is needed")
        if dtype.kind not in "biufUS" or dtype.itemsize > 400:
            raise InputError(f"`{name}` must hold numbers or short names, not {dtype}")
        values = np.frombuffer(member.read(n_images * dtype.itemsize), dtype, n_images)
    return (values.astype(np.int8) if dtype.kind == "b" else values).astype(str).tolist()


def _read_images(path: Path, prefixes: list[str]) -> Iterator[np.ndarray]:
    with _open_archive(path) as archive:
        for prefix in prefixes:
            with archive.open(f"{prefix}images.npy") as member:
                shape, is_fortran_order, dtype = _read_header(member, f"{prefix}images")
                image_shape = shape[1:-1] if len(shape) > 3 and shape[-1] == 1 else shape[1:]
                if is_fortran_order:  # Each image's pixels are spread over the whole array, so all of it is read.
                    whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
                    yield from whole.reshape(shape[0], *image_shape)
                else:
                    for _ in range(shape[0]):
                        content = member.read(math.prod(image_shape) * dtype.itemsize)
                        yield np.frombuffer(content, dtype).reshape(image_shape)


def _with_digest(pixels: np.ndarray) -> tuple[str, np.ndarray]:
    layout = repr(pixels.shape) + ("" if pixels.dtype == np.uint8 else pixels.dtype.str)
    return hashlib.sha256(layout.encode() + pixels.tobytes()).hexdigest()[:32], pixels

"""Read the features that another program computed for the tiles of a slide, from an .h5, .npy or .pt file.

This file is copied into registered models, so it must import nothing from ordsweep. It needs NumPy, and imports h5py
and torch only for the files that need them. Its errors are ValueErrors, written to follow the file's name.
"""

import hashlib
import io
import math
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

MAX_TILES, MAX_WIDTH, MAX_NUMBERS = 500_000, 16_384, 2**29
NAMES = ("features", "feats")  # Trident and CLAM use the first, and STAMP the second.
HDF5_MARK, NPY_MARK, ZIP_MARK = b"\x89HDF\r\n\x1a\n", b"\x93NUMPY", b"PK\x03\x04"
OLD_TORCH_MARK = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # torch.save wrote no zip archive before torch 1.6.
_TORCH_LOCK = threading.Lock()  # torch has one list of the classes that it may load, for all threads.


class FeatureFile(NamedTuple):
    rows: np.ndarray  # tiles x features, float32
    # A hash of the name of the network that computed them, if the file gives it. The name itself is free text from a
    # header, so it is neither stored nor shown.
    extractor: str | None


class OtherFeatures(ValueError):
    """A file is whole, but has another kind of features than the dataset or the model."""


class _Refused(ValueError):
    """A file was understood, and cannot be used. Any other error comes from a library that could not read it."""


def read_features(content: bytes | np.ndarray, settings: Any) -> np.ndarray:
    """Return a file's features as float32, tiles x `settings.features`. `settings` is a `Preprocessing`."""
    return require_like(open_features(content), settings).rows


def require_like(file: FeatureFile, settings: Any) -> FeatureFile:
    if (width := file.rows.shape[1]) != settings.features:
        raise OtherFeatures(f"has {width:,} features for each tile, but {settings.features:,} are expected")
    if file.extractor and settings.extractor and file.extractor != settings.extractor:
        raise OtherFeatures("says that its features come from another extractor than the expected one")
    return file


def open_features(content: bytes | np.ndarray) -> FeatureFile:
    """Read features of any width from a file's bytes, whose start tells its format, or from an array."""
    extractor = None
    if isinstance(content, np.ndarray):
        array = content
    elif content.startswith(HDF5_MARK):
        with _explaining("is a damaged HDF5 file, or needs a plugin to be decompressed"):
            array, extractor = _read_hdf5(content)
    elif content.startswith(NPY_MARK):
        with _explaining("is a damaged .npy file"):
            array = _read_npy(content)
    elif content.startswith((ZIP_MARK, OLD_TORCH_MARK)):
        with _explaining("is a damaged .pt file, or holds objects other than arrays, which are never loaded"):
            array = _read_torch(content)
    else:
        raise ValueError("is not a file of features: it is no HDF5, .npy or .pt file" if content else "is empty")
    shape = _as_tiles(array.shape)
    _require_floats(array.dtype)
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(array, dtype=np.float32).reshape(shape)
    if n_broken := int((~np.isfinite(rows).all(axis=1)).sum()):
        raise ValueError(f"has features that are NaN or infinite, in {n_broken:,} of its {len(rows):,} tiles")
    return FeatureFile(rows, extractor)


@contextmanager
def _explaining(reason: str) -> Iterator[None]:
    """Give this reason in place of a library's error, whose text may quote the file."""
    try:
        yield
    except (_Refused, MemoryError, ImportError):
        raise
    except Exception:  # A damaged pickle or header can raise nearly anything.
        raise ValueError(reason) from None


def _as_tiles(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the numbers of tiles and of features in an array of this shape, if it is within the limits.

    One vector, as an encoder of whole slides gives, counts as one tile. A batch of one slide is that slide.
    """
    if not math.prod(shape):
        raise _Refused("has no tiles. Perhaps no tissue was found on the slide")
    if not shape or math.prod(shape[:-2]) > 1:
        raise _Refused(f"holds an array of the shape {tuple(shape)}, which is not tiles x features")
    n_tiles, width = math.prod(shape[:-1]), shape[-1]
    if n_tiles > MAX_TILES or width > MAX_WIDTH or n_tiles * width > MAX_NUMBERS:
        raise _Refused(
            f"has {n_tiles:,} tiles of {width:,} features. The limits are {MAX_TILES:,} tiles, {MAX_WIDTH:,} features "
            f"and {MAX_NUMBERS:,} numbers in all"
        )
    return n_tiles, width


def _require_floats(dtype: np.dtype) -> None:
    """Refuse whole numbers too, since those are the tiles' coordinates or pixels far more often than features."""
    if dtype.kind != "f":
        kind = "whole numbers" if dtype.kind in "iub" else "text or objects"
        raise _Refused(f"holds {kind}, but features are floating-point numbers")


def _name_of_features(arrays: Mapping) -> str:
    found = [name for name in NAMES if name in arrays]
    if len(found) > 1:
        raise _Refused("has both `features` and `feats`, so it is unclear which is meant")
    if not found:
        advice = ". It has `coords`, so it may be from the step that cuts the tiles" if "coords" in arrays else ""
        raise _Refused(f"has no array named `features` or `feats`{advice}")
    return found[0]


def _read_hdf5(content: bytes) -> tuple[np.ndarray, str | None]:
    import h5py

    with h5py.File.in_memory(content) as file:
        name = _name_of_features(file)
        # HDF5 can point into any other file on the machine, whose content would then escape the fingerprint.
        array = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
            raise _Refused(f"has a link or a group under `{name}`, and not the features themselves")
        _as_tiles(array.shape)
        _require_floats(array.dtype)
        if not _is_all_written(array):
            raise _Refused("has tiles whose features were never written")  # HDF5 would give zeros for them.
        extractor = array.attrs.get("encoder", file.attrs.get("extractor"))  # as Trident and STAMP name it
        return array[()], _hash_name(extractor)


def _is_all_written(array: Any) -> bool:
    if not array.chunks:
        return array.id.get_storage_size() > 0
    return array.id.get_num_chunks() >= np.ceil(np.divide(array.shape, array.chunks)).prod()


def _hash_name(name: object) -> str | None:
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    return hashlib.sha256(text.encode()).hexdigest()[:8] if isinstance(text, str) and text not in ("", "None") else None


def _read_npy(content: bytes) -> np.ndarray:
    file, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_by_column, dtype = read_header(file)
    _require_floats(dtype)
    n_numbers = math.prod(_as_tiles(shape))
    # np.save can append to an open file, and np.load would then silently give the first batch of tiles alone.
    if len(content) - file.tell() > n_numbers * dtype.itemsize:
        raise _Refused("has more data after its array. Save all its tiles as one array")
    return (
        np.frombuffer(content, dtype, n_numbers, file.tell()).reshape(shape, order="F" if is_by_column else "C").copy()
    )


def _read_torch(content: bytes) -> np.ndarray:
    """Load a tensor, as CLAM saves it, or a NumPy array, as Trident does. No code in the file is run."""
    import torch

    if content.startswith(ZIP_MARK):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise _Refused("is a compressed archive, which torch.save does not write")
    rebuild = np.empty(0).__reduce__()[0]
    parts_of_arrays: list = [np.ndarray, np.dtype, bytes]
    parts_of_arrays += [type(np.dtype(name)) for name in ("f2", "f4", "f8", "i4", "i8")]
    parts_of_arrays += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]  # NumPy 1, 2
    with _TORCH_LOCK, torch.serialization.safe_globals(parts_of_arrays):
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    if isinstance(saved, Mapping):
        saved = saved[_name_of_features(saved)]
    if isinstance(saved, torch.Tensor):
        _as_tiles(tuple(saved.shape))
        return (saved.float() if saved.is_floating_point() else saved).numpy(force=True)  # NumPy has no bfloat16.
    if not isinstance(saved, np.ndarray):
        raise _Refused("holds neither a tensor nor an array")
    return saved

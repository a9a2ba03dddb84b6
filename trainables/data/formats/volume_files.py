"""List the volumes in a folder, or its files of features, where no table names them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from trainables.data.files.folders import FEATURES_EXTENSION, Folder
from trainables.data.formats.image_files import (
    ARRAY_EXTENSION,
    DICOM_EXTENSION,
    HEADER_BYTES,
    NIFTI_EXTENSION,
    PARALLEL_READS,
    Located,
    series_in,
)
from trainables.data.preprocessing import UnreadableImage
from trainables.data.source import FileKind


def list_files(folder: Folder, kind: FileKind) -> tuple[list[str], list[str]]:
    """Return the names of the volumes or of the files of features, and then the files that are part of none.

    A DICOM series is named by its folder, which is "" if that is `folder` itself.
    """
    names = list(filter((FEATURES_EXTENSION if kind == "features" else NIFTI_EXTENSION).search, folder.files))
    series = series_in(folder.files) if kind == "volume" else {}
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        names += [name for found in pool.map(partial(_dicom_volumes, folder), series.items()) for name in found]
    names = names or list(filter(ARRAY_EXTENSION.search, folder.files))
    used = {file for name in names for file in series.get(name, [name])}
    return sorted(names), [file for file in folder.files if file not in used]


def _dicom_volumes(folder: Folder, series: tuple[str, tuple[str, ...]]) -> list[str]:
    """Return the folder if its files are slices, and its files if they have many frames. Only one image is opened."""
    name, files = series
    middle = len(files) // 2
    for file in files[middle:] + files[:middle]:
        located = Located(folder, file)
        with suppress(UnreadableImage):
            if (n_frames := located.tag("NumberOfFrames", located.read(HEADER_BYTES))) is not None:
                return list(files) if n_frames.isdecimal() and int(n_frames) > 1 else [name]
    return [name] if any(map(DICOM_EXTENSION.search, files)) else []  # Packing says that it is damaged.

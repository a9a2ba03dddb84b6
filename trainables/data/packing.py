"""Preprocess a source's images once, and save them as a packed dataset that all trials read.

Each packed dataset is a folder in the cache, named by its fingerprint. The folder appears complete or not at all.
Computing a fingerprint means reading every image, so the cache also has an index, which finds the fingerprint of an
unchanged source from its stamp, labels and preprocessing settings.
"""

import json
import os
import shutil
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from analysis.errors import InputError, pluralize, raise_if_problems
from trainables.data.dataset import IMAGES_FILE, Dataset, format_version_for, write_description
from trainables.data.files.atomic import atomic_write, draft_path
from trainables.data.files.path_resolver import cache_lock
from trainables.data.files.progress_bar import progress_bar
from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare
from trainables.data.samples import Samples
from trainables.data.source import Dropped, FoundImages, ImageToRead, Listing, Source
from trainables.settings import content_hash

# A source that is already known to have errors is refused. Its images are still opened, so that the message can list
# the damaged ones too, but only if they are small enough for that to be quick.
MAX_BYTES_OPENED_TO_LIST_PROBLEMS = 2**30
EXTRA_THREADS_FOR_REMOTE_IMAGES = 16
SKIP_ADVICE = "Repair or replace the images, or set `skip_unreadable: true` to drop them."


class Packed(NamedTuple):
    dataset: Dataset
    unreadable: list[Dropped]  # the images that `skip_unreadable` left out


def pack(source: Source, listing: Listing, cache: Path) -> Packed:
    """Return the packed dataset of a source, packing it into `cache` first unless an up-to-date one is there."""
    preprocessing = source.preprocessing(listing)
    try:
        images = listing.find_images()
    except InputError as error:
        if listing.problems:
            raise_if_problems([*listing.problems, str(error)])
        raise
    if listing.problems or images.problems or (images.missing and not source.skip_unreadable):
        _raise_all_problems(source, listing, images)

    version = format_version_for(listing.samples)
    index_key = content_hash([version, images.stamp, listing.samples.to_json(), vars(preprocessing)])
    index_file = cache / "index" / f"{index_key}.json"
    with cache_lock(index_file.with_suffix(".lock")):
        entry = json.loads(index_file.read_bytes()) if index_file.exists() else None
        if entry is None or not (cache / entry["fingerprint"]).is_dir():
            # The images go into a draft folder, since the fingerprint that names it is known only after reading them.
            with draft_path(index_file.with_suffix(""), holding_lock=True) as draft_folder:
                draft_folder.mkdir()
                samples, unreadable = _write_images(draft_folder / IMAGES_FILE, listing.samples, images, preprocessing)
                _check_unreadable(source, unreadable, len(samples))
                entry = {
                    "fingerprint": _move_into_cache(draft_folder, samples, preprocessing, cache),
                    "unreadable": unreadable,
                }
            with atomic_write(index_file, holding_lock=True) as draft:
                draft.write_text(json.dumps(entry))
    packed = Packed(Dataset.open(cache / entry["fingerprint"]), [Dropped(*pair) for pair in entry["unreadable"]])
    # The dataset may have been packed earlier with `skip_unreadable`, and the setting removed since.
    _check_unreadable(source, packed.unreadable, len(packed.dataset.samples))
    return packed


def _raise_all_problems(source: Source, listing: Listing, images: FoundImages) -> None:
    """Raise one error that lists the problems of the rows together with those of the images."""
    unreadable, advice = [], ""
    if not source.skip_unreadable:
        unreadable, advice = images.missing, "The other images have not been opened yet. "
        if images.total_bytes <= MAX_BYTES_OPENED_TO_LIST_PROBLEMS:
            results = _preprocess_all(images, source.preprocessing(listing))
            unreadable, advice = [result for result in results if isinstance(result, Dropped)], ""
    problems = listing.problems + images.problems + [f"{where}: {reason}" for where, reason in unreadable]
    raise_if_problems(problems, advice=advice + SKIP_ADVICE if unreadable else advice)


def _check_unreadable(source: Source, unreadable: list[Dropped], n_readable: int) -> None:
    """Raise an error that lists any unreadable images, unless the user chose to skip them and others remain."""
    if not (source.skip_unreadable and n_readable):
        advice = SKIP_ADVICE if n_readable else "No image could be read."
        raise_if_problems([f"{where}: {reason}" for where, reason in unreadable], advice=advice)


def _write_images(
    path: Path, samples: Samples, images: FoundImages, preprocessing: Preprocessing
) -> tuple[Samples, list[Dropped]]:
    """Write the pixels of all readable images to `path`. Return their samples, with digests, and the other images."""
    needed, free = len(samples) * preprocessing.height * preprocessing.width * 3, shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(f"packing needs {needed / 1e9:,.1f} GB under {path.parent}, and {free / 1e9:,.1f} GB are free")
    rows, digests, unreadable = [], [], []
    with path.open("wb") as file, progress_bar(f"Packing {pluralize(len(samples), 'image')}", len(samples)) as advance:
        for row, result in enumerate(_preprocess_all(images, preprocessing)):
            if isinstance(result, Dropped):
                unreadable.append(result)
            else:
                rows.append(row)
                digests.append(result[0])
                file.write(result[1])
            advance(1)
        file.flush()
        os.fsync(file.fileno())  # Without this, a power cut could leave a file that looks complete but holds zeros.
    return replace(samples.take(rows), digests=digests), unreadable


def _preprocess_all(images: FoundImages, preprocessing: Preprocessing) -> Iterator[tuple[str, bytes] | Dropped]:
    """Yield the digest and preprocessed pixels of each image in order, or `Dropped` if it is unreadable.

    Only a few images are in memory at a time. Threads are enough to use all cores, because Pillow and hashlib release
    the GIL.
    """

    def preprocess(image: ImageToRead | Dropped) -> tuple[str, bytes] | Dropped:
        if isinstance(image, Dropped):
            return image
        try:
            digest, content = image.read()
            return digest, prepare(content, preprocessing).tobytes()
        except UnreadableImage as error:
            return Dropped(image.where, f"{'the image' if image.name == image.where else image.name} {error}")

    threads = min(32, (os.cpu_count() or 1) + (EXTRA_THREADS_FOR_REMOTE_IMAGES if images.remote else 0))
    pending: deque[Future] = deque()
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `prepare` has its own limit on pixels.
        for image in images.iterate():
            pending.append(pool.submit(preprocess, image))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _move_into_cache(draft_folder: Path, samples: Samples, preprocessing: Preprocessing, cache: Path) -> str:
    """Add the description to the draft folder, rename the folder to its fingerprint, and return the fingerprint."""
    fingerprint = content_hash([samples.to_json(), vars(preprocessing)])
    write_description(draft_folder, fingerprint, samples, preprocessing)
    try:
        draft_folder.rename(cache / fingerprint)
    except OSError:
        # If the folder exists, another copy of the same source was packed first, which is not an error.
        if not (cache / fingerprint).is_dir():
            raise
    return fingerprint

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
from trainables.data.copies import without_copies
from trainables.data.dataset import IMAGES_FILE, Dataset, format_version_for, write_description
from trainables.data.files.atomic import atomic_write, draft_path
from trainables.data.files.path_resolver import cache_lock
from trainables.data.files.progress_bar import progress_bar
from trainables.data.preprocessing import Preprocessing, UnreadableImage, has_deep_colour, prepare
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
    dropped: list[Dropped]  # the images that `skip_unreadable` or `duplicates: drop` left out


class _Prepared(NamedTuple):
    digest: str
    pixels: bytes
    has_deep_colour: bool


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

    version, drops_copies = format_version_for(listing.samples, preprocessing), source.duplicates == "drop"
    identity = [version, images.stamp, listing.samples.to_json(), preprocessing.to_json()]
    index_key = content_hash([*identity, "without copies"] if drops_copies else identity)
    index_file = cache / "index" / f"{index_key}.json"
    with cache_lock(index_file.with_suffix(".lock")):
        entry = json.loads(index_file.read_bytes()) if index_file.exists() else None
        if entry is None or not (cache / entry["fingerprint"]).is_dir():
            # The images go into a draft folder, since the fingerprint that names it is known only after reading them.
            with draft_path(index_file.with_suffix(""), holding_lock=True) as draft_folder:
                draft_folder.mkdir()
                file = draft_folder / IMAGES_FILE
                samples, unreadable, used = _write_images(file, listing.samples, images, preprocessing)
                _check_unreadable(source, unreadable, len(samples))
                samples, copies = _remove_copies(file, samples) if drops_copies else (samples, [])
                fingerprint = _move_into_cache(draft_folder, samples, used, cache)
                entry = {"fingerprint": fingerprint, "unreadable": unreadable, "copies": copies}
            with atomic_write(index_file, holding_lock=True) as draft:
                draft.write_text(json.dumps(entry))
    dataset = Dataset.open(cache / entry["fingerprint"])
    unreadable, copies = ([Dropped(*pair) for pair in entry.get(kind, [])] for kind in ("unreadable", "copies"))
    # The dataset may have been packed earlier with `skip_unreadable`, and the setting removed since.
    _check_unreadable(source, unreadable, len(dataset.samples))
    return Packed(dataset, unreadable + copies)


def _raise_all_problems(source: Source, listing: Listing, images: FoundImages) -> None:
    """Raise one error that lists the problems of the rows together with those of the images."""
    unreadable, advice = [], ""
    if not source.skip_unreadable:
        unreadable, advice = images.missing, "The other images have not been opened yet. "
        if images.total_bytes <= MAX_BYTES_OPENED_TO_LIST_PROBLEMS:
            results = _preprocess_all(images, source.preprocessing(listing))
            unreadable, advice = [result for result in results if isinstance(result, Dropped)], ""
    problems = listing.problems + images.problems + [f"{where}: {reason}" for where, reason in unreadable]
    if len(images.missing) == len(listing.samples):  # Skipping them would leave nothing.
        advice = "No image was found. Check that `images` names their folder, and `image_column` their names."
    elif unreadable:
        advice += SKIP_ADVICE
    raise_if_problems(problems, advice=advice)


def _check_unreadable(source: Source, unreadable: list[Dropped], n_readable: int) -> None:
    """Raise an error that lists any unreadable images, unless the user chose to skip them and others remain."""
    if not (source.skip_unreadable and n_readable):
        advice = SKIP_ADVICE if n_readable else "No image could be read."
        raise_if_problems([f"{where}: {reason}" for where, reason in unreadable], advice=advice)


def _write_images(
    path: Path, samples: Samples, images: FoundImages, preprocessing: Preprocessing
) -> tuple[Samples, list[Dropped], Preprocessing]:
    """Write the pixels of all readable images to `path`.

    Return their samples, with digests, the other images, and the settings that had an effect. `deep_colour` is dropped
    from those if no image needed it, so that such a dataset has the same fingerprint as in release 0.1.0.
    """
    needed, free = len(samples) * preprocessing.height * preprocessing.width * 3, shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(f"packing needs {needed / 1e9:,.1f} GB under {path.parent}, and {free / 1e9:,.1f} GB are free")
    rows, digests, unreadable, met_deep_colour = [], [], [], False
    with path.open("wb") as file, progress_bar(f"Packing {pluralize(len(samples), 'image')}", len(samples)) as advance:
        for row, result in enumerate(_preprocess_all(images, preprocessing)):
            if isinstance(result, Dropped):
                unreadable.append(result)
            else:
                rows.append(row)
                digests.append(result.digest)
                met_deep_colour |= result.has_deep_colour
                file.write(result.pixels)
            advance(1)
        file.flush()
        os.fsync(file.fileno())  # Without this, a power cut could leave a file that looks complete but holds zeros.
    return replace(samples.take(rows), digests=digests), unreadable, replace(preprocessing, deep_colour=met_deep_colour)


def _remove_copies(path: Path, samples: Samples) -> tuple[Samples, list[Dropped]]:
    """Take the copies out of the file of pixels, by moving each remaining image up to its new row."""
    rows, remaining, dropped = without_copies(samples)
    if not rows:
        raise InputError("every image has a copy with another grade, so `duplicates: drop` would leave none")
    image_bytes = path.stat().st_size // len(samples)
    with path.open("r+b", buffering=0) as file:
        for new_row, row in enumerate(rows):
            if new_row != row:
                os.pwrite(file.fileno(), os.pread(file.fileno(), image_bytes, row * image_bytes), new_row * image_bytes)
        file.truncate(len(rows) * image_bytes)
        os.fsync(file.fileno())
    return remaining, dropped


def _preprocess_all(images: FoundImages, preprocessing: Preprocessing) -> Iterator[_Prepared | Dropped]:
    """Yield the digest and preprocessed pixels of each image in order, or `Dropped` if it is unreadable.

    Only a few images are in memory at a time. Threads are enough to use all cores, because Pillow and hashlib release
    the GIL.
    """

    def preprocess(image: ImageToRead | Dropped) -> _Prepared | Dropped:
        if isinstance(image, Dropped):
            return image
        try:
            digest, content = image.read()
            pixels = prepare(content, preprocessing).tobytes()
            is_deep = preprocessing.deep_colour and isinstance(content, bytes) and has_deep_colour(content)
            return _Prepared(digest, pixels, is_deep)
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
    fingerprint = content_hash([samples.to_json(), preprocessing.to_json()])
    write_description(draft_folder, fingerprint, samples, preprocessing)
    try:
        draft_folder.rename(cache / fingerprint)
    except OSError:
        # If the folder exists, another copy of the same source was packed first, which is not an error.
        if not (cache / fingerprint).is_dir():
            raise
    return fingerprint

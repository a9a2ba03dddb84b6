"""Pack a source once. The result is named by its fingerprint, and appears whole or not at all."""

import json
import os
import shutil
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from PIL import Image

from analysis.errors import InputError, pluralize, raise_if_problems
from trainables.data.dataset import FORMAT_VERSION, IMAGES_FILE, Dataset, write_description
from trainables.data.files.atomic import atomic_write, draft_of
from trainables.data.files.path_resolver import cache_lock
from trainables.data.files.progress_bar import progress_bar
from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare
from trainables.data.samples import Samples
from trainables.data.source import Dropped, Images, ImageToRead, Listing, Source
from trainables.settings import content_hash

# When a source is already known to be wrong, its images are opened for the sake of a full list only if that is quick.
MOST_BYTES_OPENED_IN_VAIN = 2**30
THREADS_WAITING_ON_THE_NETWORK = 16
SKIP_ADVICE = "Mend the images, or set `skip_unreadable: true` to drop them."


class Packed(NamedTuple):
    dataset: Dataset
    unreadable: list[Dropped]


def pack(source: Source, listing: Listing, cache: Path) -> Packed:
    """The packed dataset under `cache`, which is made unless the source is unchanged since it was last packed."""
    preprocessing = source.preprocessing(listing)
    try:
        images = listing.find_images()
    except InputError as error:
        if listing.problems:
            raise_if_problems([*listing.problems, str(error)])
        raise
    if listing.problems or images.problems or (images.missing and not source.skip_unreadable):
        _refuse_with_everything(source, listing, images)

    key = content_hash([FORMAT_VERSION, images.stamp, listing.samples.to_json(), vars(preprocessing)])
    pointer = cache / "index" / f"{key}.json"
    with cache_lock(pointer.with_suffix(".lock")):
        known = json.loads(pointer.read_bytes()) if pointer.exists() else None
        if known is None or not (cache / known["fingerprint"]).is_dir():
            # The folder is named by its fingerprint, which is known only once every image has been read.
            with draft_of(pointer.with_suffix(""), holding_lock=True) as scratch:
                scratch.mkdir()
                samples, unreadable = _write_images(scratch / IMAGES_FILE, listing.samples, images, preprocessing)
                _check_unreadable(source, unreadable, len(samples))
                known = {"fingerprint": _publish(scratch, samples, preprocessing, cache), "unreadable": unreadable}
            with atomic_write(pointer, holding_lock=True) as draft:
                draft.write_text(json.dumps(known))
    packed = Packed(Dataset.open(cache / known["fingerprint"]), [Dropped(*each) for each in known["unreadable"]])
    _check_unreadable(source, packed.unreadable, len(packed.dataset.samples))
    return packed


def _refuse_with_everything(source: Source, listing: Listing, images: Images) -> NoReturn:
    unreadable, advice = [], ""
    if not source.skip_unreadable:
        unreadable, advice = images.missing, "The other images have not been opened yet. "
        if images.total_bytes <= MOST_BYTES_OPENED_IN_VAIN:
            results = _prepared(images, source.preprocessing(listing))
            unreadable, advice = [result for result in results if isinstance(result, Dropped)], ""
    problems = listing.problems + images.problems + [f"{where}: {reason}" for where, reason in unreadable]
    raise_if_problems(problems, advice=advice + SKIP_ADVICE * bool(unreadable))
    raise AssertionError("there was no problem to list")


def _check_unreadable(source: Source, unreadable: list[Dropped], n_readable: int) -> None:
    if not (source.skip_unreadable and n_readable):
        advice = SKIP_ADVICE if n_readable else "No image could be read."
        raise_if_problems([f"{where}: {reason}" for where, reason in unreadable], advice=advice)


def _write_images(
    path: Path, samples: Samples, images: Images, preprocessing: Preprocessing
) -> tuple[Samples, list[Dropped]]:
    needed, free = len(samples) * preprocessing.height * preprocessing.width * 3, shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(f"packing needs {needed / 1e9:,.1f} GB under {path.parent}, and {free / 1e9:,.1f} GB are free")
    rows, digests, unreadable = [], [], []
    with path.open("wb") as file, progress_bar(f"Packing {pluralize(len(samples), 'image')}", len(samples)) as advance:
        for row, result in enumerate(_prepared(images, preprocessing)):
            if isinstance(result, Dropped):
                unreadable.append(result)
            else:
                rows.append(row)
                digests.append(result[0])
                file.write(result[1])
            advance(1)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave a whole-looking folder of zeros
    return replace(samples.take(rows), digests=digests), unreadable


def _prepared(images: Images, preprocessing: Preprocessing) -> Iterator[tuple[str, bytes] | Dropped]:
    """In order, with only a few images in memory. Threads suffice: Pillow and hashlib let go of the interpreter."""

    def one(image: ImageToRead | Dropped) -> tuple[str, bytes] | Dropped:
        if isinstance(image, Dropped):
            return image
        try:
            digest, content = image.read()
            return digest, prepare(content, preprocessing).tobytes()
        except UnreadableImage as error:
            return Dropped(image.where, f"{'the image' if image.name == image.where else image.name} {error}")

    threads = min(32, (os.cpu_count() or 1) + THREADS_WAITING_ON_THE_NETWORK * images.remote)
    pending: deque[Future] = deque()
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `prepare` has its own limit
        for image in images.each():
            pending.append(pool.submit(one, image))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _publish(scratch: Path, samples: Samples, preprocessing: Preprocessing, cache: Path) -> str:
    fingerprint = content_hash([samples.to_json(), vars(preprocessing)])
    write_description(scratch, fingerprint, samples, preprocessing)
    try:
        scratch.rename(cache / fingerprint)
    except OSError:
        if not (cache / fingerprint).is_dir():  # else another copy of the same source was packed first
            raise
    return fingerprint

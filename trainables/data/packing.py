"""Pack a source once. The result is named by its fingerprint, and appears whole or not at all."""

import shutil
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from trainables.data.dataset import IMAGES_FILE, Dataset, write_description
from trainables.data.preprocessing import Preprocessing, prepare
from trainables.data.source import Listing
from trainables.settings import content_hash


def pack(listing: Listing, preprocessing: Preprocessing, cache: Path) -> Dataset:
    """The packed dataset under `cache`, which is made unless the source is unchanged since it was last packed."""
    key = content_hash([listing.stamp, listing.samples.to_json(), vars(preprocessing)])
    index = cache / "index"
    index.mkdir(parents=True, exist_ok=True)
    pointer = index / key
    with FileLock(index / f"{key}.lock"):
        fingerprint = pointer.read_text() if pointer.exists() else ""
        if not (fingerprint and (cache / fingerprint).is_dir()):
            fingerprint = _pack_anew(listing, preprocessing, cache, scratch=index / f"{key}.partial")
            pointer.write_text(fingerprint)
    return Dataset.open(cache / fingerprint)


def _pack_anew(listing: Listing, preprocessing: Preprocessing, cache: Path, scratch: Path) -> str:
    scratch.mkdir(exist_ok=True)
    try:
        digests = []
        with (scratch / IMAGES_FILE).open("wb") as packed:
            for digest, pixels in listing.read_images():
                digests.append(digest)
                packed.write(prepare(pixels, preprocessing).tobytes())
        samples = replace(listing.samples, digests=digests)
        fingerprint = content_hash([samples.to_json(), vars(preprocessing)])
        write_description(scratch, fingerprint, samples, preprocessing)
        if not (cache / fingerprint).exists():
            scratch.rename(cache / fingerprint)
        return fingerprint
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

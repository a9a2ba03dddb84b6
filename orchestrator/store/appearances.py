"""Describe what a dataset's images look like, so that a model can tell when an image is unlike them."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from analysis.outages import read_in_threads
from analysis.scoring.appearance import Appearance
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import PULLED_FOLDER, PackedImages
from orchestrator.store.storage import S3Storage, dataset_key
from trainables.data.dataset import DESCRIPTION_FILE
from trainables.data.files.atomic import atomic_write

APPEARANCE_FILE = "appearance.json"
MAX_IMAGES = 1000
PARALLEL_READS = 8


def find_appearance(home: Home, fingerprint: str) -> Appearance | None:
    """Describe a packed dataset, or read what `pull` kept of it. Return None if the home has neither."""
    if (packed := PackedImages.find(home, fingerprint)) is not None:
        return _describe(packed)
    return _read(home.folder / PULLED_FOLDER / dataset_key(fingerprint, APPEARANCE_FILE))


def keep_appearances(home: Home, bucket: S3Storage) -> None:
    """Describe each dataset that `pull` has fetched the description of. Its pixels stay in the bucket."""
    with_bucket = Home(home.folder, home.tracking_uri, bucket)
    for description in (home.folder / PULLED_FOLDER).glob(dataset_key("*", DESCRIPTION_FILE)):
        file = description.with_name(APPEARANCE_FILE)
        if _read(file) is None and (packed := PackedImages.find(with_bucket, file.parent.name)) is not None:
            with atomic_write(file) as draft:
                draft.write_text(json.dumps(asdict(_describe(packed))), encoding="utf-8")


def _describe(packed: PackedImages) -> Appearance:
    """Describe a random sample of the images, without those of an official test part."""
    parts = packed.samples.parts
    rows = [row for row in range(len(packed.samples)) if parts is None or parts[row] != "test"]
    sample = np.random.default_rng(0).permutation(rows)[:MAX_IMAGES]
    return Appearance.fit(read_in_threads(packed.read, list(sample), PARALLEL_READS))


def _read(file: Path) -> Appearance | None:
    try:
        return Appearance(**json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None

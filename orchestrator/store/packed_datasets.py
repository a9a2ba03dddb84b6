"""Look things up in a home's packed datasets: pixels, and the groups that the runs of release 0.1.0 do not hold."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np

from analysis.results.results import FindPixels
from analysis.results.stored_plan import StoredPlan
from analysis.results.sweep_parts import FindGroups
from orchestrator.store.home import Home
from orchestrator.store.outages import retry_store_call
from orchestrator.store.storage import LocalStorage, Storage, dataset_key
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE, Dataset
from trainables.data.samples import Samples
from trainables.data.units import name_units

# `pull` puts the datasets' descriptions under this folder of the home. Among the packed datasets, a description
# without its images would pass for a damaged dataset.
PULLED_FOLDER = "pulled"


def groups_in(home: Home | None) -> FindGroups:
    if home is None:
        return lambda fingerprint: None
    # A head node has its packed datasets only in its storage on S3.
    places: list[Storage] = [LocalStorage(home.folder), LocalStorage(home.folder / PULLED_FOLDER), home.storage]

    @cache
    def find_groups(fingerprint: str) -> dict[str, str] | None:
        for place in places:
            if description := retry_store_call(partial(_read_description, place, fingerprint)):
                samples = Samples.from_json(description["samples"])
                return dict(zip(samples.ids, name_units(samples), strict=True))
        return None

    return find_groups


def _read_description(storage: Storage, fingerprint: str) -> dict | None:
    try:
        found = storage.get(dataset_key(fingerprint, DESCRIPTION_FILE), content := io.BytesIO())
        return json.loads(content.getvalue()) if found else None
    except (OSError, ValueError):
        return None


@contextmanager
def open_packed(home: Home, fingerprint: str) -> Iterator[Dataset | None]:
    """Yield a packed dataset, or None if it is gone. One that is only in the storage is fetched for the time being."""
    if (home.datasets / fingerprint / IMAGES_FILE).is_file():
        yield Dataset.open(home.datasets / fingerprint)
        return
    with tempfile.TemporaryDirectory() as scratch:

        def fetch(name: str) -> bool:
            with Path(scratch, name).open("wb") as file:
                return home.read_cached(f"{fingerprint}/{name}", file)

        yield Dataset.open(Path(scratch)) if fetch(DESCRIPTION_FILE) and fetch(IMAGES_FILE) else None


def pixels_in(home: Home, plan: StoredPlan) -> FindPixels:
    def find_pixels(name: str, part: str, ids: list[str]) -> list[np.ndarray]:
        dataset = plan.datasets[name]
        with open_packed(home, dataset.external.get(part, dataset).fingerprint) as packed:
            if packed is None:
                return []
            row_of = {image: row for row, image in enumerate(packed.samples.ids)}
            return [np.array(packed.images[row_of[image]]) for image in ids]

    return find_pixels

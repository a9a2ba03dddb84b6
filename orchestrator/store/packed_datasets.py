"""Look things up in a home's packed datasets: their samples, the names that runs lack, and their pixels."""

import io
import json
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.errors import InputError
from analysis.results.names import FindNames, Names
from analysis.results.results import FindPixels
from analysis.results.runs import StoredSweep
from analysis.results.stored_plan import StoredAttributes, StoredDataset, StoredExternal, StoredPlan
from orchestrator.planning.attributes_file import AttributesFile
from orchestrator.store.home import Home
from orchestrator.store.storage import LocalStorage, S3Storage, Storage, dataset_key
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE
from trainables.data.samples import Samples
from trainables.data.units import name_units

# `pull` puts the datasets' descriptions under this folder of the home. Among the packed datasets, a description
# without its images would pass for a damaged dataset.
PULLED_FOLDER = "pulled"


def find_samples(home: Home, fingerprint: str) -> Samples | None:
    """Return a packed dataset's ids, labels, groups and digests, or None if the home has no whole copy of them."""
    for place in _places(home):
        if description := _read_description(place, fingerprint):
            return Samples.from_json(description["samples"])
    return None


def open_sweep(home: Home, name: str, plan: StoredPlan | None = None) -> StoredSweep:
    """Read a sweep from the home's store, with the names that the home's packed datasets have for its images."""
    return StoredSweep(home.client(), name, plan, names_in(home))


def names_in(home: Home) -> FindNames:
    found: dict[tuple[str, str], Names | None] = {}

    def find(source: StoredDataset | StoredExternal) -> Names | None:
        if (key := (source.fingerprint, source.attributes_file)) not in found:
            attributes = _find_attributes(home, source)
            found[key] = None if attributes is None else find_names(home, source.fingerprint, attributes)
        return found[key]

    return find


def find_names(home: Home, fingerprint: str, attributes: StoredAttributes | None = None) -> Names | None:
    if (samples := find_samples(home, fingerprint)) is None:
        return None
    return Names(np.array(samples.ids), name_units(samples), attributes or StoredAttributes())


def add_to_dataset(home: Home, fingerprint: str, file: AttributesFile) -> None:
    """Put the file beside each description of the packed dataset that the home has."""
    for place in _places(home):
        if _read_description(place, fingerprint):
            place.put(dataset_key(fingerprint, file.name), io.BytesIO(file.content))


def _places(home: Home) -> list[Storage]:
    # A head node has its packed datasets only in its storage on S3.
    return [LocalStorage(home.folder), LocalStorage(home.folder / PULLED_FOLDER), home.storage]


def _find_attributes(home: Home, source: StoredDataset | StoredExternal) -> StoredAttributes | None:
    if not source.attributes_file:
        return source.attributes
    for place in _places(home):
        content = _read(place, source.fingerprint, source.attributes_file)
        if (file := AttributesFile(source.attributes_file, content)).is_whole:
            return file.parse()
    return None


def _read(storage: Storage, fingerprint: str, file_name: str) -> bytes:
    """Return a file of a packed dataset, or nothing if the storage lacks it."""
    storage.get(dataset_key(fingerprint, file_name), content := io.BytesIO())
    return content.getvalue()


def _read_description(storage: Storage, fingerprint: str) -> dict | None:
    try:
        return json.loads(_read(storage, fingerprint, DESCRIPTION_FILE))
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class PackedImages:
    """A packed dataset whose images are read one at a time, so that one on S3 need not be fetched whole."""

    storage: LocalStorage | S3Storage
    fingerprint: str
    samples: Samples
    shape: tuple[int, int, int]

    @classmethod
    def find(cls, home: Home, fingerprint: str) -> Self | None:
        for place in (LocalStorage(home.folder), home.storage):
            description = _read_description(place, fingerprint)
            if description and place.exists(dataset_key(fingerprint, IMAGES_FILE)):
                shape = description["preprocessing"]["height"], description["preprocessing"]["width"], 3
                return cls(place, fingerprint, Samples.from_json(description["samples"]), shape)
        return None

    def read(self, row: int) -> np.ndarray:
        key, length = dataset_key(self.fingerprint, IMAGES_FILE), math.prod(self.shape)
        if len(content := self.storage.get_range(key, int(row) * length, length)) < length:
            raise InputError(f"the packed dataset {self.fingerprint} is damaged. Delete it, and run `ordsweep data`.")
        return np.frombuffer(content, np.uint8).reshape(self.shape)


def pixels_in(home: Home, plan: StoredPlan) -> FindPixels:
    def find_pixels(name: str, part: str, ids: list[str]) -> list[np.ndarray]:
        dataset = plan.datasets[name]
        if (packed := PackedImages.find(home, dataset.external.get(part, dataset).fingerprint)) is None:
            return []
        return [packed.read(packed.samples.ids.index(image)) for image in ids]

    return find_pixels

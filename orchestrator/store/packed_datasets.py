"""Look things up in a home's packed datasets: their samples, the names that runs lack, their pixels and their look."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from analysis.errors import InputError
from analysis.outages import StoreError, read_in_threads
from analysis.scoring.appearance import Appearance
from analysis.stored.outputs import FindNames, Names
from analysis.stored.plan import StoredAttributes, StoredDataset, StoredExternal, StoredPlan
from analysis.studies.case_picture import picture_of_case
from analysis.studies.study import FindPixels
from orchestrator.store.home import Home
from orchestrator.store.storage import LocalStorage, S3Storage, cached_key, dataset_key, size_on_disk
from trainables.data.columns import CaseFile
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE
from trainables.data.files.atomic import atomic_write
from trainables.data.patients import name_patients
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Samples
from trainables.features.feature_set import hash_each, to_bytes

if TYPE_CHECKING:  # This loads MLflow.
    from analysis.stored.runs import StoredSweep

# `pull` puts the datasets' descriptions under this folder of the home. Among the packed datasets, a description
# without its images would pass for a damaged dataset.
PULLED_FOLDER = "pulled"
APPEARANCE_FILE = "appearance.json"
MAX_CASES_DESCRIBED, MAX_IMAGES_DESCRIBED, IMAGES_DESCRIBED_PER_CASE = 1000, 2400, 12
PARALLEL_READS = 8
HASHES_FILE = "hashes-v1.npy"
BYTES_HASHED_AT_ONCE = 2**24


def find_samples(home: Home, fingerprint: str) -> Samples | None:
    """Return a packed dataset's ids, labels, groups and digests, or None if the home has no whole copy of them."""
    return next((Samples.from_json(description["samples"]) for _, description in _copies(home, fingerprint)), None)


def open_sweep(home: Home, name: str, plan: StoredPlan | None = None) -> "StoredSweep":
    """Read a sweep from the home's store, with the names that the home's packed datasets have for its images."""
    from analysis.stored.runs import StoredSweep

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
    return Names(np.array(samples.ids), name_patients(samples), attributes or StoredAttributes())


def add_to_dataset(home: Home, fingerprint: str, file: CaseFile) -> None:
    """Put the file beside each description of the packed dataset that the home has."""
    for place, _ in _copies(home, fingerprint):
        place.put(dataset_key(fingerprint, file.name), io.BytesIO(file.content))


def _places(home: Home) -> list[LocalStorage | S3Storage]:
    """List where to look. S3 comes last, so that it need not answer for what the home has on its disk."""
    own_disk, *bucket = home.places
    return [own_disk, LocalStorage(home.folder / PULLED_FOLDER), *bucket]


def _find_attributes(home: Home, source: StoredDataset | StoredExternal) -> StoredAttributes | None:
    if not source.attributes_file:
        return source.attributes
    for place in _places(home):
        content = place.read(dataset_key(source.fingerprint, source.attributes_file)) or b""
        if (file := CaseFile("attributes", content)).name == source.attributes_file:
            return StoredAttributes(**file.parse())
    return None


def _copies(home: Home, fingerprint: str) -> Iterator[tuple[LocalStorage | S3Storage, dict]]:
    """Yield each place that has a whole description of the packed dataset, with that description."""
    for place in _places(home):
        with suppress(OSError, ValueError):
            if description := json.loads(place.read(dataset_key(fingerprint, DESCRIPTION_FILE)) or b"{}"):
                yield place, description


@dataclass(frozen=True)
class PackedImages:
    """A packed dataset whose images are read one at a time, so that one on S3 need not be fetched whole."""

    storage: LocalStorage | S3Storage
    fingerprint: str
    samples: Samples
    preprocessing: Preprocessing

    @classmethod
    def find(cls, home: Home, fingerprint: str) -> Self | None:
        for place, description in _copies(home, fingerprint):
            if place.exists(dataset_key(fingerprint, IMAGES_FILE)):
                samples = Samples.from_json(description["samples"])
                return cls(place, fingerprint, samples, Preprocessing(**description["preprocessing"]))
        return None

    def read(self, row: int) -> np.ndarray:
        """Return one packed image. `samples.offsets` says which rows a case has."""
        key, length = dataset_key(self.fingerprint, IMAGES_FILE), self.preprocessing.image_bytes
        if len(content := self.storage.get_range(key, int(row) * length, length)) < length:
            raise InputError(f"the packed dataset {self.fingerprint} is damaged. Delete it, and run `ordsweep data`.")
        return np.frombuffer(content, self.preprocessing.image_type).reshape(self.preprocessing.image_shape)

    def hashes(self) -> np.ndarray:
        key, settings = dataset_key(self.fingerprint, IMAGES_FILE), self.preprocessing
        n_bytes, unit = (
            int(self.samples.offsets[-1]) * settings.image_bytes,
            (settings.depth or 1) * settings.image_bytes,
        )
        if self.storage.sizes(dataset_key(self.fingerprint, "")).get(key) != n_bytes:
            return np.empty(0)
        step = unit * max(1, BYTES_HASHED_AT_ONCE // unit)

        def hash_piece(start: int) -> np.ndarray:
            pixels = np.frombuffer(self.storage.get_range(key, start, min(step, n_bytes - start)), np.uint8)
            return hash_each(pixels.reshape(-1, *settings.image_shape), settings.depth)

        return np.concatenate(list(read_in_threads(hash_piece, range(0, n_bytes, step), PARALLEL_READS)))

    def picture_of(self, case: str) -> np.ndarray:
        row = self.samples.ids.index(case)
        start, end = self.samples.offsets[row : row + 2].tolist()
        return picture_of_case(end - start, lambda place: self.read(start + place))

    def appearance(self) -> Appearance:
        """Describe a random sample of the cases, without those of an official test part.

        A few images stand for a large case. They vary more than whole cases do, so the limit errs on the wide side.
        """
        parts, offsets, random = self.samples.parts, self.samples.offsets, np.random.default_rng(0)
        rows = [row for row in range(len(self.samples)) if parts is None or parts[row] != "test"]
        cases = [
            offsets[row] + random.permutation(offsets[row + 1] - offsets[row])[:IMAGES_DESCRIBED_PER_CASE]
            for row in random.permutation(rows)[:MAX_CASES_DESCRIBED]
        ]
        n_cases = int((np.cumsum([len(images) for images in cases]) <= MAX_IMAGES_DESCRIBED).sum())

        def read_case(images: np.ndarray) -> np.ndarray:
            return np.stack([self.read(image) for image in images])

        return Appearance.fit(read_in_threads(read_case, cases[:n_cases], PARALLEL_READS))


def packed_sizes(home: Home) -> dict[str, int]:
    """Return the bytes of each packed dataset's pixels, on the home's disk or on S3, by its fingerprint."""
    sizes = {Path(key): size for bucket in home.places[1:] for key, size in bucket.sizes(cached_key("")).items()}
    sizes |= {file: size_on_disk(file) for file in home.datasets.glob(f"*/{IMAGES_FILE}")}
    return {file.parent.name: size for file, size in sorted(sizes.items()) if file.name == IMAGES_FILE}


def image_hashes(home: Home, fingerprint: str) -> np.ndarray:
    """Return `hash_each` of a packed dataset, or none if it is damaged. They are kept beside its pixels."""
    key = dataset_key(fingerprint, HASHES_FILE)
    for place in home.places:
        if content := place.read(key):
            with suppress(Exception):  # NumPy parses the header as Python, which raises many types of error.
                return np.load(io.BytesIO(content), allow_pickle=False)
    if (packed := PackedImages.find(home, fingerprint)) is None or not len(hashes := packed.hashes()):
        return np.empty(0)
    with suppress(OSError, StoreError):  # `plan` may be unable to write.
        packed.storage.put(key, io.BytesIO(to_bytes(hashes)))
    return hashes


def pixels_in(home: Home, plan: StoredPlan) -> FindPixels:
    def find_pixels(name: str, part: str, ids: list[str]) -> list[np.ndarray]:
        dataset = plan.datasets[name]
        if (packed := PackedImages.find(home, dataset.external.get(part, dataset).fingerprint)) is None:
            return []
        return [] if packed.preprocessing.features else list(map(packed.picture_of, ids))

    return find_pixels


def find_appearance(home: Home, fingerprint: str) -> Appearance | None:
    """Describe a dataset's images, so that a model can tell an unlike one. Return None if the home cannot."""
    if pulled := _read_appearance(home.folder / PULLED_FOLDER / dataset_key(fingerprint, APPEARANCE_FILE)):
        return pulled
    packed = PackedImages.find(home, fingerprint)
    return None if packed is None else packed.appearance()


def keep_appearances(home: Home, bucket: S3Storage) -> None:
    """Describe each dataset that `pull` has fetched the description of. Its pixels stay in the bucket."""
    with_bucket = Home(home.folder, home.tracking_uri, bucket)
    for description in (home.folder / PULLED_FOLDER).glob(dataset_key("*", DESCRIPTION_FILE)):
        file = description.with_name(APPEARANCE_FILE)
        if _read_appearance(file) is None and (packed := PackedImages.find(with_bucket, file.parent.name)) is not None:
            with atomic_write(file) as draft:
                draft.write_text(json.dumps(asdict(packed.appearance())), encoding="utf-8")


def _read_appearance(file: Path) -> Appearance | None:
    with suppress(OSError, ValueError):
        return Appearance(**json.loads(file.read_bytes()))
    return None

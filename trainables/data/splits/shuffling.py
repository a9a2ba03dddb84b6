"""Shuffle a dataset's patients by hashes, so that neither the order of rows nor a NumPy upgrade can change a split."""

import hashlib

import numpy as np

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list, pluralize
from trainables.data.patients import find_patients
from trainables.data.samples import Samples
from trainables.data.splits.split import Splitting
from trainables.settings import content_hash

MERGING_ADVICE = (
    "To merge neighbouring classes, cut numbers with `bins`, or list grades together, as in `classes: [0, [1, 2]]`."
)


class Patients:
    """The patients whom a split keeps whole. With `grouped: false`, each image stands for a patient of its own."""

    def __init__(self, samples: Samples, splitting: Splitting) -> None:
        self.of_image = find_patients(samples) if splitting.grouped else np.arange(len(samples))
        n_patients = self.of_image.max() + 1
        self.counts = np.zeros((n_patients, samples.n_classes), dtype=np.int64)  # each one's images of each class
        np.add.at(self.counts, (self.of_image, samples.labels), 1)
        self._seed, self.unit = splitting.seed, samples.unit
        self._hashes = np.full(n_patients, np.iinfo(np.uint64).max, dtype=np.uint64)  # the smallest of each one's ids
        np.minimum.at(self._hashes, self.of_image, _hash_ids(samples.ids))

    def random_keys(self, *purpose: int | str) -> np.ndarray:
        """Return a 64-bit number for each patient, from the seed and `purpose`. Sorting by them is a shuffle."""
        return _scramble(self._hashes ^ np.uint64(int(content_hash([self._seed, *purpose]), 16)))

    def describe_rare_classes(self, classes: list[str], min_patients: int, separator: str = ", ") -> str:
        """Say how large each class is that fewer than `min_patients` have, unless it has no images at all."""
        rare = [
            f"class {name!r} has {pluralize(per_patient.sum(), self.unit)}"
            + (f" in {pluralize(int(np.count_nonzero(per_patient)), 'group')}" if per_patient.max() > 1 else "")
            for name, per_patient in zip(classes, self.counts.T, strict=True)
            if 0 < np.count_nonzero(per_patient) < min_patients
        ]
        return abbreviate_list(rare, EXAMPLES_SHOWN, separator)


def _hash_ids(names: list[str]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, dtype="<u8")


def _scramble(keys: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a one-to-one map that sends similar keys far apart."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))

"""Shuffle a dataset's units with hashes, so that neither the order of rows nor a NumPy upgrade can change a split."""

import hashlib

import numpy as np

from analysis.errors import pluralize
from trainables.data.samples import Samples
from trainables.data.units import find_units
from trainables.settings import content_hash


class Units:
    """The sets of images that a split must keep together: a group, the copies of one image, or else a single image.

    Each unit has a key, the smallest hash of its images' ids. A shuffle mixes these keys with a salt, such as the seed
    and the split's number, and sorts the units by the result.
    """

    def __init__(self, samples: Samples, grouped: bool) -> None:
        self.of_image = find_units(samples) if grouped else np.arange(len(samples))
        n_units = self.of_image.max() + 1
        self.counts = np.zeros((n_units, samples.n_classes), dtype=np.int64)  # each unit's images of each class
        np.add.at(self.counts, (self.of_image, samples.labels), 1)
        self._keys = np.full(n_units, np.iinfo(np.uint64).max, dtype=np.uint64)
        np.minimum.at(self._keys, self.of_image, _hash_ids(samples.ids))

    def lots(self, *salt: int | str) -> np.ndarray:
        """Return a random 64-bit number for each unit. Sorting by these numbers shuffles the units."""
        return _scramble(self._keys ^ np.uint64(int(content_hash(salt), 16)))

    def describe_rare_classes(self, classes: list[str], min_units: int) -> list[str]:
        """Say how large each class is that occurs in fewer than `min_units` units, unless it has no images at all."""
        return [
            f"class {name!r} has {pluralize(images_per_unit.sum(), 'image')}"
            + (f" in {pluralize(int(np.count_nonzero(images_per_unit)), 'group')}" if images_per_unit.max() > 1 else "")
            for name, images_per_unit in zip(classes, self.counts.T, strict=True)
            if 0 < np.count_nonzero(images_per_unit) < min_units
        ]


def _hash_ids(names: list[str]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, dtype="<u8")


def _scramble(keys: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a one-to-one map that sends similar keys far apart."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))

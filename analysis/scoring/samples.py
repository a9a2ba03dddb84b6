"""Define the ways to vary the patients of a test part: leave each out in turn, or draw them with replacement.

They offer the same sums over images, with one row for each varied sample. Row 0 is always the test part as it is. A
metric that is written in terms of these sums is therefore computed for all samples at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import pandas as pd
import scipy  # It imports a submodule when that is first used, which spares each worker a second.

from analysis.scoring.predictions import Predictions

BOOTSTRAP_DRAWS = 500


def keys_of(names: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each name. Hashes are smaller than text, and much faster to sort and compare."""
    return pd.util.hash_array(names.astype(object) if names.dtype.kind == "U" else names, categorize=False)


def patients_of(predictions: Predictions) -> np.ndarray:
    """Return the key of each image's patient. Where the patients were lost, each image counts as one."""
    return keys_of(predictions.ids if predictions.patients is None else predictions.patients)


class Samples(ABC):
    @abstractmethod
    def sums(self, values: np.ndarray | None, bins: np.ndarray, n_bins: int) -> np.ndarray:
        """Add up the images' values within each bin, or count the images if `values` is None.

        `values` and `bins` have shape (images,). The result has shape (samples, n_bins).
        """

    def mean(self, values: np.ndarray) -> np.ndarray:
        one_bin = np.zeros(len(values), dtype=np.int64)
        return (self.sums(values, one_bin, 1) / self.sums(None, one_bin, 1))[:, 0]


class LeavingOneOut(Samples):
    """The jackknife. Row g + 1 is the test part without patient g. `patient_of` numbers each image's patient."""

    def __init__(self, patient_of: np.ndarray, n_patients: int) -> None:
        self.row_of = patient_of + 1  # for each image, the row that leaves it out
        self.n_rows = n_patients + 1

    def sums(self, values: np.ndarray | None, bins: np.ndarray, n_bins: int) -> np.ndarray:
        left_out = np.bincount(self.row_of * n_bins + bins, values, self.n_rows * n_bins).reshape(-1, n_bins)
        return left_out.sum(axis=0) - left_out

    def left_out(self, values: Callable[[], np.ndarray]) -> np.ndarray:
        """Return, for each row, the sum of the values of the images that it leaves out."""
        return np.bincount(self.row_of, values(), self.n_rows)


class AsItIs(Samples):
    """Row 0 alone, which leaves nothing out. `counts` says how many images each row stands for."""

    def __init__(self, counts: np.ndarray | None = None) -> None:
        self._counts = counts

    def sums(self, values: np.ndarray | None, bins: np.ndarray, n_bins: int) -> np.ndarray:
        if self._counts is not None:
            values = self._counts if values is None else self._counts * values
        return np.bincount(bins, values, n_bins)[None]

    def left_out(self, values: Callable[[], np.ndarray]) -> np.ndarray:
        return np.zeros(1)


class Bootstrap(Samples):
    """The Poisson bootstrap, in which each sample holds each patient a random number of times, once on average.

    That number depends only on the patient's key. Sample b therefore holds the same patients for every method and every
    split, so differences are paired and splits that share patients vary together.
    """

    def __init__(self, patient_of: np.ndarray, patient_keys: np.ndarray) -> None:
        self._patient_of, self._times_drawn = patient_of, _times_drawn(patient_keys.tobytes())

    def sums(self, values: np.ndarray | None, bins: np.ndarray, n_bins: int) -> np.ndarray:
        values = np.ones(len(bins)) if values is None else values
        shape = n_bins, len(self._times_drawn)
        by_patient = scipy.sparse.csc_array((values, (bins, self._patient_of)), shape, np.float32)
        return (by_patient @ self._times_drawn).T.astype(np.float64)

    def rows(self) -> Iterator[np.ndarray]:
        """Yield the images of each sample, with repeats. This is the slow way, for a metric that has no formula."""
        images = np.arange(len(self._patient_of))
        return (np.repeat(images, times[self._patient_of].astype(int)) for times in self._times_drawn.T)


@lru_cache(maxsize=1)  # All the runs of one split have the same patients, and are measured one after another.
def _times_drawn(patient_keys: bytes) -> np.ndarray:
    """Return how often each patient is in each sample, with shape (patients, 1 + BOOTSTRAP_DRAWS)."""
    # A patient is drawn k times if their random 64-bit number lies between the limits k - 1 and k.
    limits = (scipy.special.pdtr(np.arange(12), 1) * 2.0**64).astype(np.uint64)
    keys = np.frombuffer(patient_keys, np.uint64)
    times = np.ones((len(keys), 1 + BOOTSTRAP_DRAWS), np.float32)
    salts = keys_of(np.arange(1, 1 + BOOTSTRAP_DRAWS))
    for start in range(0, len(keys), 1000):  # Small pieces keep the temporary arrays small.
        salted = keys[start : start + 1000, None] ^ salts
        times[start : start + 1000, 1:] = np.searchsorted(limits, keys_of(salted.ravel())).reshape(salted.shape)
    return times

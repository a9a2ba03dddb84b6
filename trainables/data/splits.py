"""Repeated stratified holdouts that keep groups whole, or a source's own parts.

A split depends only on sample ids, labels, groups, duplicates, the seed and its number. Its randomness comes from
hashes and not from a library's generator, so neither the order of rows nor a NumPy upgrade can change it.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analysis.errors import InputError, abbreviate_list, pluralize
from trainables.data.samples import PARTS, Samples
from trainables.data.stratify import assign_units
from trainables.settings import Settings, content_hash

# With few groups, a shuffle can fail to put every class in every part although another one succeeds.
MOST_SHUFFLES = 100
VALIDATION_SHARE_OF_TUNING_PART = 0.3  # the part is small, and must still tell candidates apart


class Splitting(Settings):
    test: float = Field(default=0.2, ge=0, lt=1)
    validation: float = Field(default=0.1, gt=0, lt=1)  # a share of the images that are not test images
    seed: int = Field(default=0, ge=0)
    grouped: bool = True
    official: bool = False  # the source's own parts; the repeats are then seeds
    tuning_part: float | None = Field(default=None, gt=0, lt=1)  # a share of images that are never test images


@dataclass(frozen=True)
class Split:
    """Rows of the dataset, in ascending order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Splitter:
    """Splits one dataset. `classes` names the classes in messages."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str] | None = None) -> None:
        classes = classes or [str(label) for label in range(samples.n_classes)]
        self.split: Callable[[int], Split]
        self._tuning_split: Split | None = None
        if splitting.official and splitting.tuning_part:
            raise InputError("an official split needs no `tuning_part`: tuning uses its training and validation parts")
        if splitting.tuning_part:
            self._tuning_split, self.split = _with_tuning_part(samples, splitting, classes)
        elif splitting.official:
            fixed = _official_split(samples, splitting, classes)
            self.split = lambda number: fixed
        else:
            self.split = Holdouts(samples, splitting, classes).split

    def for_tuning(self, number: int) -> Split:
        """With no test image in any part."""
        split = self._tuning_split or self.split(number)
        return replace(split, test=split.test[:0])


def _with_tuning_part(
    samples: Samples, splitting: Splitting, classes: list[str]
) -> tuple[Split, Callable[[int], Split]]:
    """The tuning part's own split, and holdouts of the rest, which also train on that part."""

    def within(rows: np.ndarray, **changes: float | None) -> Callable[[int], Split]:
        holdouts = Holdouts(samples.take(rows.tolist()), splitting.model_copy(update=changes), classes)
        return lambda number: Split(*(rows[part] for part in vars(holdouts.split(number)).values()))

    first = within(np.arange(len(samples)), test=0, validation=splitting.tuning_part)(-1)
    try:
        for_tuning = within(first.validation, test=0, validation=VALIDATION_SHARE_OF_TUNING_PART)(0)
    except InputError as error:
        raise InputError(f"in the tuning part, {error} Or raise `tuning_part`.") from None
    of_the_rest = within(first.train)

    def split(number: int) -> Split:
        parts = of_the_rest(number)
        return replace(parts, train=np.union1d(parts.train, first.validation))

    return for_tuning, split


def _official_split(samples: Samples, splitting: Splitting, classes: list[str]) -> Split:
    if samples.parts is None:
        raise InputError("`splits: {official: true}` needs a source that names its own parts, and this one does not")
    train, validation, test = (np.flatnonzero(np.array(samples.parts) == part) for part in PARTS)
    if splitting.test and not len(test):
        raise InputError("the source has no test part. Set `splits: {official: true, test: 0}` to score on validation.")
    if absent := [classes[label] for label in np.setdiff1d(samples.labels, samples.labels[train])]:
        raise InputError(f"the source's training part has no image of class {abbreviate_list(map(repr, absent))}")
    if not len(validation):
        inner = Holdouts(samples.take(train.tolist()), splitting.model_copy(update={"test": 0}), classes).split(0)
        train, validation = train[inner.train], train[inner.validation]
    return Split(train, validation, test if splitting.test else test[:0])


class Holdouts:
    """Random splits. A unit is a set of images that must stay together: a group, or else one image."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        self._splitting = splitting
        self._classes = classes
        self._unit_of = units(samples) if splitting.grouped else np.arange(len(samples))
        n_units = self._unit_of.max() + 1
        self._unit_counts = np.zeros((n_units, samples.n_classes), dtype=np.int64)
        np.add.at(self._unit_counts, (self._unit_of, samples.labels), 1)
        self._unit_keys = np.full(n_units, np.iinfo(np.uint64).max, dtype=np.uint64)
        np.minimum.at(self._unit_keys, self._unit_of, _hashes(samples.ids))
        self._check_class_sizes()
        self._quotas = _quotas(samples.counts, splitting)

    def split(self, number: int) -> Split:
        for attempt in range(MOST_SHUFFLES):
            salt = np.uint64(int(content_hash([self._splitting.seed, number, attempt]), 16))
            order = np.argsort(_scramble(self._unit_keys ^ salt), kind="stable")
            assigned = assign_units(self._unit_counts[order], self._quotas)
            if assigned is not None:
                part_of = assigned[np.argsort(order)][self._unit_of]
                return Split(*(np.flatnonzero(part_of == part) for part in range(3)))
        raise InputError(
            "no way was found to put every class in every part while keeping groups whole: the rare classes share "
            "too few groups. Merge rare classes, or set `splits: {grouped: false}`."
        )

    def _check_class_sizes(self) -> None:
        needed = 3 if self._splitting.test else 2
        small = [
            f"class {name!r} has {pluralize(column.sum(), 'image')}"
            + (f" in {pluralize(int(np.count_nonzero(column)), 'group')}" if column.max() > 1 else "")
            for name, column in zip(self._classes, self._unit_counts.T, strict=True)
            if 0 < np.count_nonzero(column) < needed
        ]
        if small:
            raise InputError(
                f"{'; '.join(small)}: too small to split, since each of the {needed} parts needs its own. "
                "Add images, or merge the class with a neighbour."
            )


def units(samples: Samples) -> np.ndarray:
    """A number for each image, shared by images that a common group or identical bytes connect."""
    rows = np.arange(len(samples))
    firsts = [rows]
    for column in (samples.groups, samples.digests):
        if column is not None:
            first_row: dict[str, int] = {}
            firsts.append(np.array([first_row.setdefault(value, row) for row, value in enumerate(column)]))
    links = (np.tile(rows, len(firsts)), np.concatenate(firsts))
    return connected_components(coo_array((np.ones(len(links[0])), links)), directed=False)[1]


def _quotas(counts: np.ndarray, splitting: Splitting) -> np.ndarray:
    """Images wanted per part (train, validation, then test if there is one) and class."""
    test = _share_out(counts, splitting.test, leave=2) if splitting.test else np.zeros_like(counts)
    validation = _share_out(counts - test, splitting.validation, leave=1)
    return np.stack([counts - test - validation, validation, test][: 3 if splitting.test else 2])


def _share_out(counts: np.ndarray, share: float, leave: int) -> np.ndarray:
    """`share` of all images, rounded up, divided among classes by largest remainder; at least one of each class."""
    exact = [Fraction(str(share)) * int(count) for count in counts]  # 0.1 * 30 must not round up to 4
    quota = np.array([math.floor(value) for value in exact])
    by_remainder = sorted(range(len(counts)), key=lambda label: -(exact[label] % 1))
    quota[by_remainder[: math.ceil(sum(exact)) - quota.sum()]] += 1
    return np.where(counts > 0, np.clip(quota, 1, counts - leave), 0)


def _hashes(names: list[str]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, dtype="<u8")


def _scramble(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a one-to-one map under which similar keys land far apart."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))

"""Divide a dataset into training, validation and test parts, either at random or by its official split.

A random split is a holdout, or one fold of cross-validation. It is stratified (each part has about the same class
shares) and keeps each group in one part. It depends only on the sample ids, labels, groups and duplicates, the seed and
the split's number. Its randomness comes from hashes and not from a library's generator, so neither the order of rows
nor a NumPy upgrade can change it.

scikit-learn's splitters are not used because none of them draws holdouts of a chosen size that are both stratified and
grouped, and because their results can change with the order of the rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Literal

import numpy as np
from pydantic import Field

from analysis.errors import EXAMPLES_SHOWN, InputError, abbreviate_list
from trainables.data.folds import MERGING_ADVICE, OwnFolds, RandomFolds
from trainables.data.leaks import require_every_class, shares_no_unit
from trainables.data.samples import PARTS, Samples
from trainables.data.shuffling import Units
from trainables.data.stratify import assign_units
from trainables.data.units import find_units
from trainables.settings import Settings

# With few groups, one shuffle can fail to put every class in every part where another succeeds, so several are tried.
MAX_SHUFFLES = 100
# This share is high because the tuning part is small, and its validation images must still tell candidates apart.
VALIDATION_SHARE_OF_TUNING_PART = 0.3


class SplitKeys(Settings):
    """The keys under `splits:` in a sweep file that decide which images go into which part."""

    test: float = Field(default=0.2, ge=0, lt=1)  # a share of all images outside the tuning part; unused with folds
    validation: float = Field(default=0.1, gt=0, lt=1)  # a share of the images that are not test images
    seed: int = Field(default=0, ge=0)
    grouped: bool = True  # whether each group, and each set of identical images, stays in one part
    official: bool = False  # whether to use the official split, so that repeats differ only in their training seed
    tuning_part: float | None = Field(default=None, gt=0, lt=1)  # a share kept for tuning and never tested on
    folds: int | None = Field(default=None, ge=2)  # the number of folds of cross-validation; None means holdouts


class Splitting(SplitKeys):
    """Everything that decides the splits of one dataset, and so belongs in a trial's id.

    Planning sets each of these two only for a dataset whose splits it improves. All other trials thus keep their ids,
    and the split of every stored trial can be made again.
    """

    drops_leaks: Literal[True] | None = None  # whether given parts or folds lose the images that leak; see leaks.py
    rounds_evenly: Literal[True] | None = None  # whether holdouts spread their rounding along the scale


@dataclass(frozen=True)
class Split:
    """The three parts of one split. Each is an array of the dataset's row numbers, in ascending order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Splitter:
    """Makes the splits of one dataset: `split(number)` returns the split with that number.

    `classes` gives the names of the classes, which are used only in error messages.
    """

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str] | None = None) -> None:
        classes = classes or [str(label) for label in range(samples.n_classes)]
        self.split: Callable[[int], Split]
        self._make_tuning_split: Callable[[], Split] | None = None
        if splitting.official and splitting.tuning_part:
            raise InputError(
                "an official split needs no `tuning_part`, since tuning uses its training and validation parts. "
                "Remove `tuning_part`."
            )
        if samples.folds and not splitting.folds:
            raise InputError(
                "it names its own folds, but the sweep does not use cross-validation. Set `folds` under `splits` to "
                "their number, or remove the dataset's `fold_column` or `own_folds`."
            )
        if splitting.tuning_part:
            tuning_split, self.split = _set_aside_tuning_part(samples, splitting, classes)
            self._make_tuning_split = lambda: tuning_split
        elif splitting.official and splitting.folds:
            self.split = _fold_official_training_part(samples, splitting, classes)
            self._make_tuning_split = partial(_official_split, samples, splitting, classes)  # Only tuning needs it.
        elif splitting.official:
            official = _official_split(samples, splitting, classes)
            self.split = lambda number: official
        else:
            self.split = _resample(samples, splitting, classes)

    def for_tuning(self, number: int) -> Split:
        """Return the split on which a search trains and compares its candidates. Its test part is empty.

        With a `tuning_part`, this is always that part's own split, and with `official` it is always the official one.
        Otherwise it is split `number` without its test images.
        """
        split = self._make_tuning_split() if self._make_tuning_split else self.split(number)
        return replace(split, test=split.test[:0])


def _resample(samples: Samples, splitting: Splitting, classes: list[str]) -> Callable[[int], Split]:
    """Return a function that makes the numbered splits, as holdouts or by cross-validation."""
    if not splitting.folds:
        return Holdouts(samples, splitting, classes).split
    folds = _make_folds(samples, splitting, classes)

    def split(number: int) -> Split:
        in_test, in_validation = folds.in_fold(number), folds.in_validation(number, splitting.validation)
        if not in_validation.any():
            raise InputError(
                "the images outside a fold are too few to spare a validation part, since training needs every class. "
                "Raise `folds`, or add images."
            )
        return Split(*map(np.flatnonzero, (folds.outside(number) & ~in_validation, in_validation, in_test)))

    return split


def _make_folds(samples: Samples, splitting: Splitting, classes: list[str]) -> OwnFolds | RandomFolds:
    assert splitting.folds is not None
    kind = partial(OwnFolds, drops_leaks=bool(splitting.drops_leaks)) if samples.folds else RandomFolds
    return kind(samples, classes, n_folds=splitting.folds, grouped=splitting.grouped, seed=splitting.seed)


def _set_aside_tuning_part(
    samples: Samples, splitting: Splitting, classes: list[str]
) -> tuple[Split, Callable[[int], Split]]:
    """Set some images aside for tuning. Return their own split, and a function that makes the numbered splits.

    The numbered splits are holdouts or folds of the other images, with the tuning part added to every training part.
    """

    def holdouts_within(rows: np.ndarray, **changes: float | None) -> Callable[[int], Split]:
        """Return a function that splits only these rows, with `changes` applied to the settings."""
        holdouts = Holdouts(samples.take(rows.tolist()), splitting.model_copy(update=changes), classes)
        return lambda number: _renumber(holdouts.split(number), rows)

    # This holdout has two parts. Its `validation` is the tuning part, and its `train` is all the other images.
    division = holdouts_within(np.arange(len(samples)), test=0, validation=splitting.tuning_part)(-1)
    try:
        tuning_split = holdouts_within(division.validation, test=0, validation=VALIDATION_SHARE_OF_TUNING_PART)(0)
    except InputError as error:
        raise InputError(f"in the tuning part, {error} Or raise `tuning_part`.") from None
    try:
        split_the_rest = _resample(samples.take(division.train.tolist()), splitting, classes)
    except InputError as error:
        raise InputError(f"outside the tuning part, {error} Or lower `tuning_part`.") from None

    def split(number: int) -> Split:
        parts = _renumber(split_the_rest(number), division.train)
        return replace(parts, train=np.union1d(parts.train, division.validation))

    return tuning_split, split


def _renumber(split: Split, rows: np.ndarray) -> Split:
    """Turn a split of only these rows into one that has the whole dataset's row numbers."""
    return Split(rows[split.train], rows[split.validation], rows[split.test])


def _fold_official_training_part(samples: Samples, splitting: Splitting, classes: list[str]) -> Callable[[int], Split]:
    """Return a function that makes the numbered splits of a dataset with official parts.

    Each fold in turn is the validation part. An official validation part is thus not needed, and joins the training
    part before that is divided. The test part is always the official one.
    """
    *_, test = _official_parts(samples, splitting)
    is_test = np.array(samples.parts) == "test"
    rows = np.flatnonzero(shares_no_unit(find_units(samples), is_test) if splitting.drops_leaks else ~is_test)
    try:
        folds = _make_folds(samples.take(rows.tolist()), splitting, classes)
    except InputError as error:
        raise InputError(f"outside the official test part, {error}") from None

    def split(number: int) -> Split:
        return Split(rows[folds.outside(number)], rows[folds.in_fold(number)], test)

    return split


def _official_parts(samples: Samples, splitting: Splitting) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if samples.parts is None:
        raise InputError(
            "`splits: {official: true}` needs a dataset that names its own parts, and this one does not. "
            "Set `official: false` to split it at random."
        )
    train, validation, test = (np.flatnonzero(np.array(samples.parts) == part) for part in PARTS)
    if splitting.test and not len(test):
        advice = (
            "Set `official: false` to test on each fold in turn."
            if splitting.folds
            else "Set `splits: {official: true, test: 0}` to score on validation."
        )
        raise InputError(f"the official split has no test part. {advice}")
    return train, validation, test


def _official_split(samples: Samples, splitting: Splitting, classes: list[str]) -> Split:
    """Return the source's own parts. If it has no validation part, one is drawn from its training part."""
    train, validation, test = _official_parts(samples, splitting)
    if absent_classes := [classes[label] for label in np.setdiff1d(samples.labels, samples.labels[train])]:
        raise InputError(
            f"the official training part has no image of class {abbreviate_list(map(repr, absent_classes))}"
        )
    if splitting.drops_leaks:
        unit_of = find_units(samples)
        if splitting.test:  # Otherwise the validation part is the one scored, and stays whole.
            validation = validation[shares_no_unit(unit_of, test)[validation]]
        train = train[shares_no_unit(unit_of, np.union1d(validation, test))[train]]
        require_every_class(samples.labels, train, classes, "its official split", "Set `official: false`")
    if not len(validation):
        holdout = Holdouts(samples.take(train.tolist()), splitting.model_copy(update={"test": 0}), classes).split(0)
        train, validation = train[holdout.train], train[holdout.validation]
    return Split(train, validation, test if splitting.test else test[:0])


class Holdouts:
    """Makes random stratified splits that are independent of each other."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        self._splitting = splitting
        self._classes = classes
        self._units = Units(samples, splitting.grouped)
        self._check_class_sizes()
        self._quotas = _compute_quotas(samples.counts, splitting)

    def split(self, number: int) -> Split:
        for attempt in range(MAX_SHUFFLES):
            order = np.argsort(self._units.lots(self._splitting.seed, number, attempt), kind="stable")
            assigned = assign_units(self._units.counts[order], self._quotas)
            if assigned is not None:
                part_of = assigned[np.argsort(order)][self._units.of_image]
                return Split(*(np.flatnonzero(part_of == part) for part in range(3)))
        raise InputError(
            "no split was found that has every class in every part and keeps each group in one part, because the rare "
            "classes occur in too few groups. Merge rare classes, or set `splits: {grouped: false}`."
        )

    def _check_class_sizes(self) -> None:
        """Refuse a class that occurs in fewer units than there are parts, unless it has no images at all."""
        n_parts = 3 if self._splitting.test else 2
        if too_small := self._units.describe_rare_classes(self._classes, n_parts):
            raise InputError(
                f"{abbreviate_list(too_small, EXAMPLES_SHOWN, '; ')}: too small to split, since each of the "
                f"{n_parts} parts needs at least one image or group of every class. {MERGING_ADVICE}"
            )


def _compute_quotas(counts: np.ndarray, splitting: Splitting) -> np.ndarray:
    """Return how many images of each class each part should get, as an array of parts x classes.

    The parts are training, validation and, if there is one, test.
    """
    # A sweep with folds draws a holdout only for tuning, and has always rounded it evenly.
    apportion = partial(_apportion, evenly=bool(splitting.folds or splitting.rounds_evenly))
    test = apportion(counts, splitting.test, min_left=2) if splitting.test else np.zeros_like(counts)
    validation = apportion(counts - test, splitting.validation, min_left=1)
    return np.stack([counts - test - validation, validation, test][: 3 if splitting.test else 2])


def _apportion(counts: np.ndarray, share: float, min_left: int, evenly: bool) -> np.ndarray:
    """Return how many images to take from each class, in order to take `share` of all images, rounded up.

    Each class's exact share is rounded down, and the classes with the largest remainders give one image more. Among
    equal remainders the lowest classes win, so with many small classes the part leans towards them. With `evenly`, the
    running total is rounded instead, which spreads the extra images along the scale. Each class that has images then
    gives at least one, and keeps at least `min_left`.
    """
    # Fractions are exact. With floats, a product that should be whole can come out slightly larger and be rounded up.
    exact = [Fraction(str(share)) * int(count) for count in counts]
    if evenly:
        quota = np.diff([0, *map(round, accumulate(exact))])
    else:
        quota = np.array([math.floor(value) for value in exact])
        by_remainder = sorted(range(len(counts)), key=lambda label: -(exact[label] % 1))
        quota[by_remainder[: math.ceil(sum(exact)) - quota.sum()]] += 1
    return np.where(counts > 0, np.clip(quota, 1, counts - min_left), 0)

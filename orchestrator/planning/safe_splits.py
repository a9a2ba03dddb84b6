"""Decide what a dataset's splits need so that they neither leak nor lean, and count the images that this costs."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from orchestrator.sweep.schema import Sweep
from orchestrator.sweep.split_settings import Splits
from trainables.data.patients import find_patients
from trainables.data.samples import Samples
from trainables.data.splits.split import Split, Splitting
from trainables.data.splits.splitter import Splitter

# Holdouts lean if their mean class is further than this from the dataset's, in standard deviations of the classes.
MAX_LEAN = 0.1
HARMLESS_LEAN = 0.25  # in ranks. A test part of a few images leans this far through any rounding.
# Always this many are judged, so that raising `count` leaves the earlier splits as they were.
HOLDOUTS_JUDGED = Splits().count
IS_A_COPY = "it is a copy of a test or validation image"
SHARES_A_PATIENT = "its patient also has a test or validation image"


def choose_splitting(samples: Samples, classes: list[str], sweep: Sweep) -> Splitting:
    """Return the settings with which this dataset is split, or raise InputError if it cannot be."""
    plain = sweep.splits.as_splitting()
    if plain.official or samples.folds:
        splits = map(Splitter(samples, plain, classes).split, range(plain.folds or 1))
        if plain.grouped and _leaks(samples, splits, sweep.splits):
            return plain.model_copy(update={"drops_leaks": True})
    elif not plain.folds and _leans_through_rounding(samples, classes, plain):
        return plain.model_copy(update={"rounds_evenly": True})
    return plain


def choose_for_tuning(samples: Samples, classes: list[str], sweep: Sweep, chosen: Splitting) -> Splitting:
    """Return the settings of the tuning runs. With official parts and folds, they alone use the validation part."""
    has_own_split = sweep.tune and chosen.official and chosen.folds and chosen.grouped
    if has_own_split and _leaks(samples, [Splitter(samples, chosen, classes).for_tuning(0)], sweep.splits):
        return chosen.model_copy(update={"drops_leaks": True})
    return chosen


def _leans_through_rounding(samples: Samples, classes: list[str], plain: Splitting) -> bool:
    def lean(n_holdouts: int, **changes: bool) -> float:
        holdouts = map(Splitter(samples, plain.model_copy(update=changes), classes).split, range(n_holdouts))
        return abs(mean_scored_rank(samples, holdouts) - samples.labels.mean())

    # All holdouts of single images have the same class counts, so one of them shows what the rounding alone does.
    limit, by_rounding = harmless_lean(samples), lean(1, grouped=False)
    if by_rounding <= limit / 2 or lean(1, grouped=False, rounds_evenly=True) >= by_rounding:
        return False
    has_units = plain.grouped and find_patients(samples).max() + 1 < len(samples)
    return (lean(HOLDOUTS_JUDGED) if has_units else by_rounding) > limit


def _leaks(samples: Samples, splits: Iterable[Split], settings: Splits) -> bool:
    """Check whether any of these splits has a unit in two of its parts."""
    unit_of, whole = find_patients(samples), _kept_whole(samples, settings)
    for split in splits:
        parts = split.train, np.setdiff1d(split.validation, whole), np.union1d(split.test, whole)
        if np.bincount(np.concatenate([np.unique(unit_of[rows]) for rows in parts])).max() > 1:
            return True
    return False


def _kept_whole(samples: Samples, settings: Splits) -> np.ndarray:
    """Return the rows of the official test part, scored or not, and of a validation part scored in its place."""
    parts = ["test"] if settings.test else ["test", "validation"]
    return np.flatnonzero([part in parts for part in samples.parts or ()] if settings.official else [])


def count_taken_out(samples: Samples, settings: Splits, splits: Iterable[Split]) -> dict[str, int]:
    """Count, for each reason, the images that at least one of these splits leaves out of all its parts."""
    keys = np.array(samples.copy_keys or samples.ids)
    reasons: dict[int, str] = {}
    for split in splits:
        scored = np.concatenate([split.validation, split.test, _kept_whole(samples, settings)])
        rows = np.setdiff1d(np.arange(len(samples)), np.concatenate([split.train, scored]))
        for row, is_copy in zip(rows.tolist(), np.isin(keys[rows], keys[scored]), strict=True):
            reasons[row] = IS_A_COPY if is_copy else reasons.get(row, SHARES_A_PATIENT)
    return dict(Counter(reasons.values()).most_common())


def mean_scored_rank(samples: Samples, holdouts: Iterable[Split]) -> float:
    return float(
        np.mean([samples.labels[each.test if len(each.test) else each.validation].mean() for each in holdouts])
    )


def harmless_lean(samples: Samples) -> float:
    return max(MAX_LEAN * samples.labels.std(), HARMLESS_LEAN)

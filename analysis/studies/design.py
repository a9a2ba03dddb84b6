"""Describe how a study's splits relate to each other, and say whether there are enough of them to support a claim."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from analysis.wording.findings import Finding

# folds: cross-validation, in which each repeat tests every image once.
# holdouts: test parts that were drawn independently of each other.
# fixed: one test set, on which several trainings of each method are scored.
# one_model: one test set and one model for each method. Conclusions are about those models, not about the methods.
Design = Literal["folds", "holdouts", "fixed", "one_model"]

# With fewer, the test claimed a false difference too often in simulations (docs/patients.md).
MIN_REPEATS, MIN_HOLDOUTS, MIN_TRAININGS = 2, 10, 5


def is_resampled(design: Design) -> bool:
    """Return whether the splits differ in their test images, and so also in their training images."""
    return design in ("folds", "holdouts")


def read_design(test_parts: Sequence[np.ndarray]) -> Design:
    """Recognise the design from each split's sorted image keys."""
    if len(test_parts) == 1:
        return "one_model"
    if len(distinct := _distinct(test_parts)) == 1:
        return "fixed"
    return "folds" if np.ptp(_times_tested(distinct)) == 0 else "holdouts"


def find_shortfall(design: Design, test_parts: Sequence[np.ndarray]) -> Finding | None:
    """Say why these splits cannot support a claim, or return None if they can."""
    distinct = _distinct(test_parts)
    if design == "fixed" and len(test_parts) < MIN_TRAININGS:
        return Finding("too_few_trainings", needed=MIN_TRAININGS, found=len(test_parts))
    if design == "holdouts" and len(distinct) < MIN_HOLDOUTS:
        return Finding("too_few_holdouts", needed=MIN_HOLDOUTS, found=len(distinct))
    if design == "folds" and _times_tested(distinct).min() < MIN_REPEATS:
        return Finding("too_few_repeats", needed=MIN_REPEATS, folds=len(distinct))
    return None


def _distinct(test_parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list({part.tobytes(): part for part in test_parts}.values())


def _times_tested(test_parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(test_parts), return_counts=True)[1]

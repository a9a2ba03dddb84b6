"""Draw holdouts: random stratified splits that are independent of each other.

A quota is the number of images of a class that a part should get. The shuffled patients are assigned in three steps:

1. Give every part at least one image of every class.
2. Fill the test and validation parts with patients in their shuffled order. The remaining ones go to training.
3. Exchange patients with the training part until the other parts are close to their quotas.
"""

import math
from fractions import Fraction
from functools import partial
from itertools import accumulate

import numpy as np

from analysis.errors import InputError
from trainables.data.samples import Samples
from trainables.data.splits.fold_assignment import find_profiles
from trainables.data.splits.shuffling import MERGING_ADVICE, Patients
from trainables.data.splits.split import Split, Splitting

TRAIN, UNASSIGNED = 0, -1
# With few patients, one shuffle can fail to put every class in every part where another succeeds.
MAX_SHUFFLES = 100
# Exchanges stop once every count is within this share of its class from its quota, or within the slack if that is more.
QUOTA_TOLERANCE = 0.005
MAX_EXCHANGES = 200
MAX_PATIENTS_CONSIDERED = 96  # from each of the two parts, in one exchange


class Holdouts:
    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        self._patients = Patients(samples, splitting)
        n_parts = 3 if splitting.test else 2
        if too_small := self._patients.describe_rare_classes(classes, n_parts, separator="; "):
            raise InputError(
                f"{too_small}: too small to split, since each of the {n_parts} parts needs at least one "
                f"{samples.unit} or group of every class. {MERGING_ADVICE}"
            )
        self._quotas = _compute_quotas(samples.counts, splitting)
        self._profile_of, _ = find_profiles(self._patients.counts)

    def split(self, number: int) -> Split:
        for attempt in range(MAX_SHUFFLES):
            order = np.argsort(self._patients.random_keys(number, attempt), kind="stable")
            assigned = _assign_patients(self._patients.counts[order], self._profile_of[order], self._quotas)
            if assigned is not None:
                part_of = assigned[np.argsort(order)][self._patients.of_image]
                return Split(*(np.flatnonzero(part_of == part) for part in range(3)))
        raise InputError(
            "no split was found that has every class in every part and keeps each group in one part, because the rare "
            "classes occur in too few groups. Merge rare classes, or set `splits: {grouped: false}`."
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


def _assign_patients(counts: np.ndarray, profile_of: np.ndarray, quotas: np.ndarray) -> np.ndarray | None:
    """Return the number of a part for each patient, or None if this order of them left a part without some class.

    `counts` is patients x classes, and `quotas` is parts x classes. Both count images. Part 0 is training. Patients
    with the same counts have the same number in `profile_of`.
    """
    part_of = np.full(len(counts), UNASSIGNED)
    # The slack is how far a part may miss its quota of a class. It is half the mean count among the patients who have
    # the class, rounded down, so it is zero for single images. Insisting on a closer fit than the patients allow would
    # pick the same few well-fitting patients in every split.
    slack = counts.sum(axis=0) // np.maximum(2 * np.count_nonzero(counts, axis=0), 1)
    if not _give_every_part_every_class(part_of, counts, quotas + slack):
        return None
    held_out = range(len(quotas) - 1, TRAIN, -1)
    for part in held_out:
        _fill_part(part_of, part, counts, quotas[part], slack)
    part_of[part_of == UNASSIGNED] = TRAIN
    for part in held_out:
        _exchange_with_training(part_of, part, counts, profile_of, quotas[part], slack)
    return part_of


def _give_every_part_every_class(part_of: np.ndarray, counts: np.ndarray, quotas: np.ndarray) -> bool:
    """Assign patients in `part_of` until every part has every class. Return False if some class runs out of them."""
    patients_with_class = np.count_nonzero(counts, axis=0)
    room = quotas.copy()
    # Rare classes and small parts choose first, since they have the fewest options.
    for label in np.argsort(patients_with_class, kind="stable"):
        for part in np.argsort(quotas.sum(axis=1), kind="stable"):
            if patients_with_class[label] == 0 or room[part, label] < quotas[part, label]:
                continue
            free = np.flatnonzero((counts[:, label] > 0) & (part_of == UNASSIGNED))
            if not len(free):
                return False
            # The first who fits is taken. If none fits, the first of all is, and exchanges reduce the excess.
            patient = free[(counts[free] <= room[part]).all(axis=1).argmax()]
            part_of[patient] = part
            room[part] -= counts[patient]
    return True


def _fill_part(part_of: np.ndarray, part: int, counts: np.ndarray, quota: np.ndarray, slack: np.ndarray) -> None:
    """Go through the unassigned patients in order, and give `part` each one who still fits its quota plus slack."""
    room = np.maximum(quota + slack - counts[part_of == part].sum(axis=0), 0)
    free = np.flatnonzero(part_of == UNASSIGNED)
    while len(free := free[(counts[free] <= room).all(axis=1)]):
        n_fitting = np.count_nonzero((counts[free].cumsum(axis=0) <= room).all(axis=1))
        part_of[free[:n_fitting]] = part
        room -= counts[free[:n_fitting]].sum(axis=0)
        free = free[n_fitting:]


def _exchange_with_training(
    part_of: np.ndarray, part: int, counts: np.ndarray, profile_of: np.ndarray, quota: np.ndarray, slack: np.ndarray
) -> None:
    """Move or swap patients between `part` and training for as long as that brings the part nearer to its quota."""
    totals = np.maximum(counts.sum(axis=0), 1)
    present, tolerance = counts.any(axis=0), np.maximum(QUOTA_TOLERANCE * totals, slack)
    for _ in range(MAX_EXCHANGES):
        in_part = counts[part_of == part].sum(axis=0)
        if (abs(in_part - quota) <= tolerance).all():
            return
        entering, entering_counts = _exchangeable(part_of == TRAIN, counts, profile_of)
        leaving, leaving_counts = _exchangeable(part_of == part, counts, profile_of)
        miss = (in_part - quota + entering_counts)[:, None] - leaving_counts.astype(float)
        # All exchanges that end within the tolerance count as equal, so the first of them is chosen, not the best.
        is_near = (abs(miss) <= tolerance).all(axis=2)
        distance = np.where(is_near, 0, np.square(miss / totals).sum(axis=2))
        # An exchange must not leave either part without a class.
        in_training = counts[part_of == TRAIN].sum(axis=0)
        at_risk = present & ((in_part <= leaving_counts.max(axis=0)) | (in_training <= entering_counts.max(axis=0)))
        change = entering_counts[:, None, at_risk] - leaving_counts[:, at_risk]
        distance[((change == -in_part[at_risk]) | (change == in_training[at_risk])).any(axis=2)] = np.inf
        best = np.unravel_index(distance.argmin(), distance.shape)
        if best == (0, 0):  # No exchange is better than moving nothing.
            return
        if best[0]:
            part_of[entering[best[0] - 1]] = part
        if best[1]:
            part_of[leaving[best[1] - 1]] = TRAIN


def _exchangeable(among: np.ndarray, counts: np.ndarray, profile_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first patients in the mask `among` that differ in their class counts, and those counts.

    The counts start with an extra row of zeros, which stands for moving no patient.
    """
    members = np.flatnonzero(among)
    first = np.sort(np.unique(profile_of[members], return_index=True)[1])
    chosen = members[first[:MAX_PATIENTS_CONSIDERED]]
    return chosen, np.vstack([np.zeros_like(counts[0]), counts[chosen]])

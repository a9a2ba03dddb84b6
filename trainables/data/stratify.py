"""Assign shuffled units to parts, so that each part gets close to its quota of each class.

A unit is a set of images that must stay together, such as a group or a single image. A quota is the number of images of
a class that a part should get. The assignment has three steps:

1. Give every part at least one image of every class.
2. Fill the test and validation parts with units in their shuffled order. The remaining units go to training.
3. Exchange units with the training part until the other parts are close to their quotas.
"""

import numpy as np

TRAIN, UNASSIGNED = 0, -1
# Exchanges stop once every count is within this share of its class from its quota, or within the slack if that is more.
QUOTA_TOLERANCE = 0.005
MAX_EXCHANGES = 200
MAX_UNITS_CONSIDERED = 96  # from each of the two parts, in one exchange


def assign_units(counts: np.ndarray, quotas: np.ndarray) -> np.ndarray | None:
    """Return the number of a part for each unit, or None if this order of the units left a part without some class.

    `counts` is units x classes, and holds each unit's number of images of each class. `quotas` is parts x classes, and
    part 0 is training.
    """
    part_of = np.full(len(counts), UNASSIGNED)
    # The slack is how far a part may miss its quota of a class. It is half the mean count in the units that have the
    # class, rounded down, so it is zero for single images. Insisting on a closer fit than the units allow would pick
    # the same few well-fitting units in every split.
    slack = counts.sum(axis=0) // np.maximum(2 * np.count_nonzero(counts, axis=0), 1)
    if not _give_every_part_every_class(part_of, counts, quotas + slack):
        return None
    held_out = range(len(quotas) - 1, TRAIN, -1)
    for part in held_out:
        _fill_part(part_of, part, counts, quotas[part], slack)
    part_of[part_of == UNASSIGNED] = TRAIN
    for part in held_out:
        _exchange_with_training(part_of, part, counts, quotas[part], slack)
    return part_of


def _give_every_part_every_class(part_of: np.ndarray, counts: np.ndarray, quotas: np.ndarray) -> bool:
    """Assign units in `part_of` until every part has every class. Return False if some class runs out of units."""
    units_with_class = np.count_nonzero(counts, axis=0)
    room = quotas.copy()
    # Rare classes and small parts choose first, since they have the fewest options.
    for label in np.argsort(units_with_class, kind="stable"):
        for part in np.argsort(quotas.sum(axis=1), kind="stable"):
            if units_with_class[label] == 0 or room[part, label] < quotas[part, label]:
                continue
            free = np.flatnonzero((counts[:, label] > 0) & (part_of == UNASSIGNED))
            if not len(free):
                return False
            # The first unit that fits is taken. If none fits, the first of all is, and exchanges reduce the excess.
            unit = free[(counts[free] <= room[part]).all(axis=1).argmax()]
            part_of[unit] = part
            room[part] -= counts[unit]
    return True


def _fill_part(part_of: np.ndarray, part: int, counts: np.ndarray, quota: np.ndarray, slack: np.ndarray) -> None:
    """Go through the unassigned units in order, and assign to `part` each one that still fits its quota plus slack."""
    room = np.maximum(quota + slack - counts[part_of == part].sum(axis=0), 0)
    free = np.flatnonzero(part_of == UNASSIGNED)
    while len(free := free[(counts[free] <= room).all(axis=1)]):
        n_fitting = np.count_nonzero((counts[free].cumsum(axis=0) <= room).all(axis=1))
        part_of[free[:n_fitting]] = part
        room -= counts[free[:n_fitting]].sum(axis=0)
        free = free[n_fitting:]


def _exchange_with_training(
    part_of: np.ndarray, part: int, counts: np.ndarray, quota: np.ndarray, slack: np.ndarray
) -> None:
    """Move or swap units between `part` and training for as long as that brings the part nearer to its quota."""
    totals = np.maximum(counts.sum(axis=0), 1)
    present, tolerance = counts.any(axis=0), np.maximum(QUOTA_TOLERANCE * totals, slack)
    for _ in range(MAX_EXCHANGES):
        in_part = counts[part_of == part].sum(axis=0)
        if (abs(in_part - quota) <= tolerance).all():
            return
        entering, entering_counts = _exchangeable_units(part_of == TRAIN, counts)
        leaving, leaving_counts = _exchangeable_units(part_of == part, counts)
        change = entering_counts[:, None] - leaving_counts[None, :]
        distance = (((in_part + change - quota) / totals) ** 2).sum(axis=2)
        # All exchanges that end within the tolerance count as equal, so the first of them is chosen, not the best.
        distance[(abs(in_part + change - quota) <= tolerance).all(axis=2)] = 0
        in_training = counts[part_of == TRAIN].sum(axis=0)
        # An exchange must not leave either part without a class.
        distance[(present & ((in_part + change == 0) | (in_training - change == 0))).any(axis=2)] = np.inf
        best = np.unravel_index(distance.argmin(), distance.shape)
        if best == (0, 0):  # No exchange is better than moving nothing.
            return
        if best[0]:
            part_of[entering[best[0] - 1]] = part
        if best[1]:
            part_of[leaving[best[1] - 1]] = TRAIN


def _exchangeable_units(among: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first units in the mask `among` that differ in their class counts, and those counts.

    The counts start with an extra row of zeros, which stands for moving no unit.
    """
    members = np.flatnonzero(among)
    first = np.sort(np.unique(counts[members], axis=0, return_index=True)[1])
    chosen = members[first[:MAX_UNITS_CONSIDERED]]
    return chosen, np.vstack([np.zeros_like(counts[0]), counts[chosen]])

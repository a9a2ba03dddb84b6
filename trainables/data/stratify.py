"""Deal shuffled units (groups or single images) into parts, so that each part gets its quota of each class."""

import numpy as np

TRAIN, UNASSIGNED = 0, -1
# Exchanges stop at this distance from the quotas, as a share of each class, if the slack is smaller.
CLOSE_ENOUGH = 0.005
MOST_EXCHANGES = 200
EXCHANGE_CANDIDATES = 96


def assign_units(counts: np.ndarray, quotas: np.ndarray) -> np.ndarray | None:
    """A part for each row of `counts` (units x classes), given `quotas` (parts x classes; part 0 is training).

    None if this order of the units did not give every part every class.
    """
    part_of = np.full(len(counts), UNASSIGNED)
    # Half a typical unit's images of each class: zero for single images. Insisting on a closer fit than the units
    # allow would pick the same few well-fitting ones in every split.
    slack = counts.sum(axis=0) // np.maximum(2 * np.count_nonzero(counts, axis=0), 1)
    if not _give_every_part_every_class(part_of, counts, quotas + slack):
        return None
    held_out = range(len(quotas) - 1, TRAIN, -1)
    for part in held_out:
        _fill(part_of, part, counts, quotas[part], slack)
    part_of[part_of == UNASSIGNED] = TRAIN
    for part in held_out:
        _exchange_with_training(part_of, part, counts, quotas[part], slack)
    return part_of


def _give_every_part_every_class(part_of: np.ndarray, counts: np.ndarray, quotas: np.ndarray) -> bool:
    holders = np.count_nonzero(counts, axis=0)
    room = quotas.copy()
    # Rare classes and small parts choose first, since they have the fewest options.
    for label in np.argsort(holders, kind="stable"):
        for part in np.argsort(quotas.sum(axis=1), kind="stable"):
            if holders[label] == 0 or room[part, label] < quotas[part, label]:
                continue
            free = np.flatnonzero((counts[:, label] > 0) & (part_of == UNASSIGNED))
            if not len(free):
                return False
            # The first that fits; if none does, the first of all, and the exchanges mend the excess.
            unit = free[(counts[free] <= room[part]).all(axis=1).argmax()]
            part_of[unit] = part
            room[part] -= counts[unit]
    return True


def _fill(part_of: np.ndarray, part: int, counts: np.ndarray, quota: np.ndarray, slack: np.ndarray) -> None:
    """Take, in order, every free unit that still fits."""
    room = np.maximum(quota + slack - counts[part_of == part].sum(axis=0), 0)
    free = np.flatnonzero(part_of == UNASSIGNED)
    while len(free := free[(counts[free] <= room).all(axis=1)]):
        fitting = np.count_nonzero((counts[free].cumsum(axis=0) <= room).all(axis=1))
        part_of[free[:fitting]] = part
        room -= counts[free[:fitting]].sum(axis=0)
        free = free[fitting:]


def _exchange_with_training(
    part_of: np.ndarray, part: int, counts: np.ndarray, quota: np.ndarray, slack: np.ndarray
) -> None:
    """Move or swap units between `part` and training for as long as that brings the part nearer to its quota."""
    totals = np.maximum(counts.sum(axis=0), 1)
    present, tolerance = counts.any(axis=0), np.maximum(CLOSE_ENOUGH * totals, slack)
    for _ in range(MOST_EXCHANGES):
        have = counts[part_of == part].sum(axis=0)
        if (abs(have - quota) <= tolerance).all():
            return
        entering, entering_counts = _candidates(part_of == TRAIN, counts)
        leaving, leaving_counts = _candidates(part_of == part, counts)
        change = entering_counts[:, None] - leaving_counts[None, :]
        distance = (((have + change - quota) / totals) ** 2).sum(axis=2)
        distance[(abs(have + change - quota) <= tolerance).all(axis=2)] = 0  # the first that will do, not the best
        in_training = counts[part_of == TRAIN].sum(axis=0)
        distance[(present & ((have + change == 0) | (in_training - change == 0))).any(axis=2)] = np.inf
        best = np.unravel_index(distance.argmin(), distance.shape)
        if best == (0, 0):
            return
        if best[0]:
            part_of[entering[best[0] - 1]] = part
        if best[1]:
            part_of[leaving[best[1] - 1]] = TRAIN


def _candidates(among: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first units with distinct class counts, and those counts after a row of zeros that stands for no unit."""
    members = np.flatnonzero(among)
    first = np.sort(np.unique(counts[members], axis=0, return_index=True)[1])
    chosen = members[first[:EXCHANGE_CANDIDATES]]
    return chosen, np.vstack([np.zeros_like(counts[0]), counts[chosen]])

"""Divide units into the folds of cross-validation, and draw a validation part from the units outside a fold.

A unit is a set of images that must stay together. Its *mix* is its number of images of each class. Units with the same
mix can stand in for each other, so both jobs start by lining the units up by mix, and at random within each mix.

All arithmetic is in whole numbers, because the rounding of a sum of floats can differ between libraries and machines.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainables.data.shuffling import Units

# With few groups, one shuffle can fail to put every class in every fold where another succeeds.
MAX_SHUFFLES = 20
# The number of draws of a validation part among which a fitting one is sought, and the number of possible starts.
MAX_DRAWS, N_STARTS = 16, 2**16
STRIDE = 40_503  # N_STARTS over the golden ratio, so that each start lies far from all the earlier ones
WEIGHT_OF_A_CLASS = 2**32


@dataclass(frozen=True)
class _Mix:
    counts: dict[int, int]  # the number of images of each class that occurs
    size: int
    lean: int  # how far the images' ranks add up above the dataset's mean rank, times the dataset's size


class _Fold:
    """A fold that is being filled. `counts` starts with the images that every fold has been dealt."""

    def __init__(self, counts: list[int]) -> None:
        self.counts, self.size, self.lean = counts, 0, 0

    def add(self, mix: _Mix) -> None:
        for label, count in mix.counts.items():
            self.counts[label] += count
        self.size += mix.size
        self.lean += mix.lean

    def reluctance(self, mix: _Mix, weights: list[int]) -> tuple[int, int, int, int]:
        """Return a key that is lowest for the fold that most needs a unit of this mix.

        That fold lacks the unit's classes altogether, or else has the least of them. Among equals it is the smallest,
        and then the one whose mean class the unit corrects most. No tie is thus left to the order of the classes.
        """
        lacking = crowding = 0
        for label, count in mix.counts.items():
            lacking += 0 if self.counts[label] else weights[label]
            crowding += count * self.counts[label] * weights[label]
        return -lacking, crowding, self.size, self.lean * mix.lean


class Dealer:
    """Deals one dataset's units into folds and validation parts. `seed` and the arguments decide every result."""

    def __init__(self, units: Units, seed: int) -> None:
        self._units, self._seed = units, seed
        self._sizes = units.counts.sum(axis=1)
        self._mix_of, self._mix_counts = _find_mixes(units.counts)
        totals, ranks = units.counts.sum(axis=0), np.arange(units.counts.shape[1])
        self._is_present = totals > 0
        # Every class weighs the same, so an image of a rare class weighs more.
        self._weights = (WEIGHT_OF_A_CLASS // np.maximum(totals, 1)).tolist()
        n_images, rank_sum = int(totals.sum()), int(totals @ ranks)
        self._mixes = []
        for row in self._mix_counts.tolist():
            counts = {label: count for label, count in enumerate(row) if count}
            lean = sum(count * (label * n_images - rank_sum) for label, count in counts.items())
            self._mixes.append(_Mix(counts, sum(row), lean))

    def folds(self, n_folds: int, repeat: int) -> np.ndarray:
        """Return each unit's fold. The folds' numbers of images differ by at most the size of the largest unit."""
        attempts = []
        for attempt in range(MAX_SHUFFLES):
            fold_of, n_gaps = self._deal(n_folds, self._units.lots(self._seed, "folds", repeat, attempt))
            if not n_gaps:
                return fold_of
            attempts.append((n_gaps, attempt, fold_of))
        return min(attempts)[-1]

    def _deal(self, n_folds: int, lots: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each unit's fold, and the number of cases in which a fold lacks a class.

        Each mix is dealt round the folds as often as it goes. What is left over of it is placed unit by unit.
        """
        line = np.lexsort((lots, self._mix_of))
        n_of_mix = np.bincount(self._mix_of)
        starts = np.cumsum(n_of_mix) - n_of_mix
        fold_of = np.empty(len(line), dtype=np.int32)
        fold_of[line] = np.arange(len(line)) % n_folds
        dealt = (n_of_mix // n_folds) @ self._mix_counts
        # The folds are listed from a random one on, since the first of them wins a complete tie.
        numbers = np.roll(np.arange(n_folds), int(lots.max()) % n_folds).tolist()
        folds = {number: _Fold(dealt.tolist()) for number in numbers}
        left_over = [
            (self._mixes[mix], line[start : start + n_left].tolist())
            for mix, (start, n_left) in enumerate(zip(starts.tolist(), (n_of_mix % n_folds).tolist(), strict=True))
            if n_left
        ]
        largest = max((mix.size for mix, _ in left_over), default=0)
        for mix, units in sorted(left_over, key=lambda item: self._turn(item[0], int(lots[item[1][0]]))):
            for unit in units:
                limit = min(fold.size for fold in folds.values()) + largest - mix.size
                with_room = (number for number in numbers if folds[number].size <= limit)
                fold_of[unit] = chosen = min(with_room, key=lambda number: folds[number].reluctance(mix, self._weights))
                folds[chosen].add(mix)
        return fold_of, sum(fold.counts.count(0) for fold in folds.values()) - n_folds * int((~self._is_present).sum())

    def _turn(self, mix: _Mix, lot: int) -> tuple[int, int]:
        """Return a key by which large units and those of rare classes are placed first, while others can offset them.

        The weight is stretched by a random factor from 1 to 5. In a strict order, units that all differ in their mix
        would fall into the same folds in every repeat.
        """
        weight = sum(count * count * self._weights[label] for label, count in mix.counts.items())
        return -weight * (64 + lot % 256), lot

    def validation(self, is_available: np.ndarray, share: float, number: int) -> np.ndarray:
        """Return a mask of units that hold about `share` of the available units' images, for the split with `number`.

        Units are taken at even steps along the line, from a random start. Every unit has the same chance, and a class
        that is too small for a whole unit is as likely to be rounded up at either end of the scale.
        """
        lots = self._units.lots(self._seed, "validation", number)
        line = np.lexsort((lots, self._mix_of))
        line = line[is_available[line]]
        exact_share = Fraction(str(share))
        n_taken = max(1, round(exact_share * len(line)))
        target = np.array([round(exact_share * count) for count in self._count_from_each_rank(line).tolist()])
        draws = []
        # Units differ in size and mix, so a draw can miss its share. The first that is within a twentieth is used.
        for draw in range(MAX_DRAWS):
            start = (int(lots.max()) + draw * STRIDE) % N_STARTS
            taken = line[(np.arange(n_taken) * N_STARTS + start) * len(line) // (n_taken * N_STARTS)]
            miss = int(abs(self._count_from_each_rank(taken) - target).max())
            draws.append((miss, draw, taken))
            if miss <= max(1, target[-1] // 20):
                break
        is_taken = np.zeros(len(lots), dtype=bool)
        is_taken[min(draws)[-1]] = True
        self._share_out_rare_classes(is_taken, line[np.argsort(lots[line], kind="stable")])
        return is_taken

    def _count_from_each_rank(self, units: np.ndarray) -> np.ndarray:
        """Return these units' number of images in the highest class, in the two highest, and so on up to all."""
        return self._units.counts[units].sum(axis=0)[::-1].cumsum()

    def _share_out_rare_classes(self, is_taken: np.ndarray, shuffled: np.ndarray) -> None:
        """Change the mask `is_taken` so that training has every class, and validation too if that costs few units."""
        counts = self._units.counts
        in_validation = counts[is_taken].sum(axis=0)
        in_training = counts[shuffled].sum(axis=0) - in_validation

        def move(unit: int, to_validation: bool) -> None:
            is_taken[unit] = to_validation
            change = counts[unit] if to_validation else -counts[unit]
            in_validation[:] += change
            in_training[:] -= change

        for label in np.flatnonzero((in_training == 0) & (in_validation > 0)):
            if not in_training[label]:
                move(shuffled[(counts[shuffled, label] > 0).argmax()], to_validation=False)
        absent = np.flatnonzero((in_validation == 0) & (in_training > 0))
        # With many small classes, one unit of each would swell the part far beyond its share.
        is_cheap = len(absent) <= max(2, is_taken.sum() // 20)
        for label in absent[np.argsort(in_training[absent], kind="stable")]:
            if in_validation[label] or (not is_cheap and is_taken.any()):
                continue
            holders = shuffled[(counts[shuffled, label] > 0) & ~is_taken[shuffled]]
            spare = holders[((counts[holders] < in_training) | (counts[holders] == 0)).all(axis=1)]
            if len(spare):
                move(spare[self._sizes[spare].argmin()], to_validation=True)


def _find_mixes(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of each unit's mix, and the counts of each mix.

    Mixes are numbered by their rarest class and then by their mean class, so that neighbours are alike.
    """
    units_with_class = np.count_nonzero(counts, axis=0)
    rarest = np.where(counts > 0, units_with_class, len(counts) + 1).argmin(axis=1)
    sizes = counts.sum(axis=1)
    mean_rank = 1000 * (counts @ np.arange(counts.shape[1])) // sizes
    order = np.lexsort((*counts.T, sizes, mean_rank, rarest))
    is_first = np.concatenate([[True], (counts[order[1:]] != counts[order[:-1]]).any(axis=1)])
    mix_of = np.empty(len(counts), dtype=np.int64)
    mix_of[order] = np.cumsum(is_first) - 1
    return mix_of, counts[order[is_first]]

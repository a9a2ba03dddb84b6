"""Assign patients to the folds of cross-validation, and draw a validation part from the patients outside a fold.

A patient's *profile* is their number of images of each class. Patients with the same profile can stand in for each
other, so both jobs start by sorting the patients by profile, and at random within each.

All arithmetic is in whole numbers, because the rounding of a sum of floats can differ between libraries and machines.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainables.data.splits.shuffling import Patients

# With few patients, one shuffle can fail to put every class in every fold where another succeeds.
MAX_SHUFFLES = 20
# The number of draws of a validation part among which a fitting one is sought, and the number of possible starts.
MAX_DRAWS, N_STARTS = 16, 2**16
STRIDE = 40_503  # N_STARTS over the golden ratio, so that each start lies far from all the earlier ones
WEIGHT_OF_A_CLASS = 2**32


@dataclass(frozen=True)
class _Profile:
    counts: dict[int, int]  # the number of images of each class that occurs
    size: int
    excess_rank: int  # how far the images' ranks add up above the dataset's mean rank, times the dataset's size


class _Fold:
    """A fold that is being filled. `counts` starts with the images that every fold has been given."""

    def __init__(self, counts: list[int]) -> None:
        self.counts, self.size, self.excess_rank = counts, 0, 0

    def add(self, profile: _Profile) -> None:
        for label, count in profile.counts.items():
            self.counts[label] += count
        self.size += profile.size
        self.excess_rank += profile.excess_rank

    def cost_of_adding(self, profile: _Profile, weights: list[int]) -> tuple[int, int, int, int]:
        """Return a key that is lowest for the fold that most needs such a patient.

        That fold lacks the patient's classes altogether, or else has the least of them. Among equals it is the
        smallest, and then the one whose mean class the patient corrects most. No tie is left to the order of classes.
        """
        lacking = crowding = 0
        for label, count in profile.counts.items():
            lacking += 0 if self.counts[label] else weights[label]
            crowding += count * self.counts[label] * weights[label]
        return -lacking, crowding, self.size, self.excess_rank * profile.excess_rank


class FoldAssignment:
    """Assigns one dataset's patients to folds and to validation parts."""

    def __init__(self, patients: Patients) -> None:
        self.patients = patients
        self._profile_of, self._profile_counts = find_profiles(patients.counts)
        totals = patients.counts.sum(axis=0)
        self._n_empty_classes = int((totals == 0).sum())
        # Every class weighs the same, so an image of a rare class weighs more.
        self._weights = (WEIGHT_OF_A_CLASS // np.maximum(totals, 1)).tolist()
        n_images, rank_sum = int(totals.sum()), int(totals @ np.arange(len(totals)))
        self._profiles = []
        for row in self._profile_counts.tolist():
            counts = {label: count for label, count in enumerate(row) if count}
            excess_rank = sum(count * (label * n_images - rank_sum) for label, count in counts.items())
            self._profiles.append(_Profile(counts, sum(row), excess_rank))

    def folds(self, n_folds: int, repeat: int) -> np.ndarray:
        """Return each patient's fold. The folds' numbers of images differ by at most those of one patient."""
        attempts = []
        for attempt in range(MAX_SHUFFLES):
            fold_of, n_gaps = self._fill_folds(n_folds, self.patients.random_keys("folds", repeat, attempt))
            if not n_gaps:
                return fold_of
            attempts.append((n_gaps, attempt, fold_of))
        return min(attempts)[-1]

    def _fill_folds(self, n_folds: int, keys: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each patient's fold, and the number of cases in which a fold lacks a class.

        Every fold gets an equal number of the patients of each profile. Those left over are placed one by one.
        """
        order = np.lexsort((keys, self._profile_of))
        n_alike = np.bincount(self._profile_of)
        starts = np.cumsum(n_alike) - n_alike
        fold_of = np.empty(len(order), dtype=np.int32)
        fold_of[order] = np.arange(len(order)) % n_folds
        in_every_fold = (n_alike // n_folds) @ self._profile_counts
        # The folds are listed from a random one on, since the first of them wins a complete tie.
        numbers = np.roll(np.arange(n_folds), int(keys.max()) % n_folds).tolist()
        folds = {number: _Fold(in_every_fold.tolist()) for number in numbers}
        left_over = [
            (profile, order[start : start + n_left].tolist())
            for profile, start, n_left in zip(self._profiles, starts, n_alike % n_folds, strict=True)
            if n_left
        ]
        largest = max((profile.size for profile, _ in left_over), default=0)
        for profile, patients in sorted(left_over, key=lambda item: self._priority(item[0], int(keys[item[1][0]]))):
            for patient in patients:
                limit = min(fold.size for fold in folds.values()) + largest - profile.size
                with_room = (number for number in numbers if folds[number].size <= limit)
                chosen = min(with_room, key=lambda number: folds[number].cost_of_adding(profile, self._weights))
                fold_of[patient] = chosen
                folds[chosen].add(profile)
        return fold_of, sum(fold.counts.count(0) - self._n_empty_classes for fold in folds.values())

    def _priority(self, profile: _Profile, random_key: int) -> tuple[int, int]:
        """Return a key that puts first the patients with many images or rare classes, while others can offset them.

        The weight is stretched by a random factor from 1 to 5. In a strict order, patients who all differ in their
        profile would fall into the same folds in every repeat.
        """
        weight = sum(count * count * self._weights[label] for label, count in profile.counts.items())
        return -weight * (64 + random_key % 256), random_key

    def validation(self, is_available: np.ndarray, share: float, number: int) -> np.ndarray:
        """Return a mask of the images of about `share` of the available patients, for the split with `number`.

        The sorted patients are taken at even steps, from a random start. Each has the same chance, and a class that is
        too small for a whole patient is as likely to be rounded up at either end of the scale.
        """
        keys = self.patients.random_keys("validation", number)
        order = np.lexsort((keys, self._profile_of))
        order = order[is_available[order]]
        exact_share = Fraction(str(share))
        n_taken = max(1, round(exact_share * len(order)))
        target = np.array([round(exact_share * count) for count in self._count_from_each_rank(order).tolist()])
        draws = []
        # Patients differ in their profiles, so a draw can miss its share. The first that is within a twentieth is used.
        for draw in range(MAX_DRAWS):
            start = (int(keys.max()) + draw * STRIDE) % N_STARTS
            taken = order[(np.arange(n_taken) * N_STARTS + start) * len(order) // (n_taken * N_STARTS)]
            miss = int(abs(self._count_from_each_rank(taken) - target).max())
            draws.append((miss, draw, taken))
            if miss <= max(1, target[-1] // 20):
                break
        is_taken = np.zeros(len(keys), dtype=bool)
        is_taken[min(draws)[-1]] = True
        self._share_out_rare_classes(is_taken, order[np.argsort(keys[order], kind="stable")])
        return is_taken[self.patients.of_image]

    def _count_from_each_rank(self, patients: np.ndarray) -> np.ndarray:
        """Return these patients' number of images in the highest class, in the two highest, and so on up to all."""
        return self.patients.counts[patients].sum(axis=0)[::-1].cumsum()

    def _share_out_rare_classes(self, is_taken: np.ndarray, shuffled: np.ndarray) -> None:
        """Change the mask `is_taken` so that training has every class, and validation too if few patients do that."""
        counts = self.patients.counts
        in_validation = counts[is_taken].sum(axis=0)
        in_training = counts[shuffled].sum(axis=0) - in_validation

        def move(patient: int, to_validation: bool) -> None:
            is_taken[patient] = to_validation
            change = counts[patient] if to_validation else -counts[patient]
            in_validation[:] += change
            in_training[:] -= change

        for label in np.flatnonzero((in_training == 0) & (in_validation > 0)):
            if not in_training[label]:
                move(shuffled[(counts[shuffled, label] > 0).argmax()], to_validation=False)
        absent = np.flatnonzero((in_validation == 0) & (in_training > 0))
        # With many small classes, one patient of each would swell the part far beyond its share.
        is_cheap = len(absent) <= max(2, is_taken.sum() // 20)
        for label in absent[np.argsort(in_training[absent], kind="stable")]:
            if in_validation[label] or (not is_cheap and is_taken.any()):
                continue
            holders = shuffled[(counts[shuffled, label] > 0) & ~is_taken[shuffled]]
            spare = holders[((counts[holders] < in_training) | (counts[holders] == 0)).all(axis=1)]
            if len(spare):
                move(spare[counts[spare].sum(axis=1).argmin()], to_validation=True)


def find_profiles(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of each patient's profile, and the counts of each profile.

    Profiles are numbered by their rarest class and then by their mean class, so that neighbours are alike.
    """
    patients_with_class = np.count_nonzero(counts, axis=0)
    rarest = np.where(counts > 0, patients_with_class, len(counts) + 1).argmin(axis=1)
    sizes = counts.sum(axis=1)
    mean_rank = 1000 * (counts @ np.arange(counts.shape[1])) // sizes
    order = np.lexsort((*counts.T, sizes, mean_rank, rarest))
    is_first = np.concatenate([[True], (counts[order[1:]] != counts[order[:-1]]).any(axis=1)])
    profile_of = np.empty(len(counts), dtype=np.int64)
    profile_of[order] = np.cumsum(is_first) - 1
    return profile_of, counts[order[is_first]]

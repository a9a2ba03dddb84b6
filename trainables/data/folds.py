"""Say which images are in each fold of cross-validation, and which of the others are used for validation.

Split number n uses fold n % folds of repeat n // folds. The folds are drawn at random, unless the dataset has its own.
"""

import numpy as np

from analysis.errors import EXAMPLES_SHOWN, InputError, abbreviate_list, pluralize
from trainables.data.dealing import Dealer
from trainables.data.leaks import require_every_class, shares_no_unit
from trainables.data.samples import Samples
from trainables.data.shuffling import Units
from trainables.data.units import find_units

MERGING_ADVICE = (
    "To merge neighbouring classes, cut numbers with `bins`, or list grades together, as in `classes: [0, [1, 2]]`."
)


class RandomFolds:
    """Stratified folds, drawn anew for each repeat. The methods return a mask of the images."""

    def __init__(self, samples: Samples, classes: list[str], *, n_folds: int, grouped: bool, seed: int) -> None:
        self._n_folds, self._units = n_folds, Units(samples, grouped)
        self._labels, self._classes = samples.labels, classes
        if too_small := self._units.describe_rare_classes(classes, n_folds):
            raise InputError(
                f"{abbreviate_list(too_small, EXAMPLES_SHOWN)}: too few for {n_folds} folds, since each fold "
                "needs at least one image or group of every class. Lower `folds` or add images. " + MERGING_ADVICE
            )
        self._dealer = Dealer(self._units, seed)
        self._folds_by_repeat: dict[int, np.ndarray] = {}

    def in_fold(self, number: int) -> np.ndarray:
        return self._has_unit(number)[self._units.of_image]

    def outside(self, number: int) -> np.ndarray:
        return ~self.in_fold(number)

    def in_validation(self, number: int, share: float) -> np.ndarray:
        return self._dealer.validation(~self._has_unit(number), share, number)[self._units.of_image]

    def _has_unit(self, number: int) -> np.ndarray:
        repeat, fold = divmod(number, self._n_folds)
        if repeat not in self._folds_by_repeat:
            fold_of = self._dealer.folds(self._n_folds, repeat)
            _refuse_classes_in_one_fold(self._labels, fold_of[self._units.of_image], self._classes, "Add patients")
            self._folds_by_repeat[repeat] = fold_of
        return self._folds_by_repeat[repeat] == fold


class OwnFolds:
    """The folds that the dataset names, which are the same in every repeat. The methods return a mask of the images.

    They may divide a unit. With `drops_leaks`, its images in the other folds are then not used with that fold.
    """

    def __init__(
        self, samples: Samples, classes: list[str], *, n_folds: int, grouped: bool, seed: int, drops_leaks: bool
    ) -> None:
        assert samples.folds is not None
        if unplaced := [image for image, fold in zip(samples.ids, samples.folds, strict=True) if not fold]:
            raise InputError(
                f"some images of the official test part have no fold ({abbreviate_list(unplaced)}). "
                "Give them one, or set `splits: {official: true}`."
            )
        names = sorted(set(samples.folds), key=lambda name: (len(name), name))  # This puts 9 before 10.
        if len(names) != n_folds:
            raise InputError(
                f"it names {pluralize(len(names), 'fold')} of its own ({abbreviate_list(names)}), but `splits` has "
                f"`folds: {n_folds}`. Make the two agree."
            )
        number_of = {name: number for number, name in enumerate(names)}
        self._fold_of = np.array([number_of[name] for name in samples.folds])
        _refuse_classes_in_one_fold(samples.labels, self._fold_of, classes, "Change its own folds")
        self._samples, self._n_folds, self._grouped, self._seed = samples, n_folds, grouped, seed
        self._classes, self._unit_of = classes, find_units(samples) if drops_leaks else np.arange(len(samples))
        self._dealers: dict[int, tuple[Units, Dealer]] = {}

    def in_fold(self, number: int) -> np.ndarray:
        return self._fold_of == number % self._n_folds

    def outside(self, number: int) -> np.ndarray:
        mask = shares_no_unit(self._unit_of, self.in_fold(number))
        remedy = "Remove `fold_column` or `own_folds`"
        require_every_class(self._samples.labels, mask, self._classes, "one of its own folds", remedy)
        return mask

    def in_validation(self, number: int, share: float) -> np.ndarray:
        fold, mask = number % self._n_folds, self.outside(number)
        # The units are found among the other folds only, because a group may also have images in this one.
        if fold not in self._dealers:
            units = Units(self._samples.take(np.flatnonzero(mask).tolist()), self._grouped)
            self._dealers[fold] = units, Dealer(units, self._seed)
        units, dealer = self._dealers[fold]
        mask[np.flatnonzero(mask)] = dealer.validation(np.full(len(units.counts), True), share, number)[units.of_image]
        return mask


def _refuse_classes_in_one_fold(labels: np.ndarray, fold_of: np.ndarray, classes: list[str], advice: str) -> None:
    is_in_fold = np.zeros((labels.max() + 1, fold_of.max() + 1), dtype=bool)
    is_in_fold[labels, fold_of] = True
    if confined := [repr(classes[label]) for label in np.flatnonzero(is_in_fold.sum(axis=1) == 1)]:
        raise InputError(
            f"all the images of class {abbreviate_list(confined)} fall into one fold, so the other folds could not "
            f"train a model for it. {advice}. {MERGING_ADVICE}"
        )

"""Cross-validation, with folds that are drawn at random or that the dataset names.

Split number n tests fold n % folds of repeat n // folds. `divide(n)` returns masks of the images that may be trained on
and of those in that fold, and `split(n)` also draws a validation part from the former.
"""

import numpy as np

from analysis.errors import InputError, abbreviate_list, pluralize
from trainables.data.patients import find_patients, require_every_class, shares_no_patient
from trainables.data.samples import Samples
from trainables.data.splits.fold_assignment import FoldAssignment
from trainables.data.splits.shuffling import MERGING_ADVICE, Patients
from trainables.data.splits.split import Split, Splitting


class Folds:
    """Stratified folds, drawn anew for each repeat."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        assert splitting.folds is not None
        self._n_folds, self._validation_share = splitting.folds, splitting.validation
        self._labels, self._classes, self._patients = samples.labels, classes, Patients(samples, splitting)
        if too_small := self._patients.describe_rare_classes(classes, self._n_folds):
            raise InputError(
                f"{too_small}: too few for {self._n_folds} folds, since each fold needs at least one {samples.unit} "
                f"or group of every class. Lower `folds` or add {samples.unit}s. {MERGING_ADVICE}"
            )
        self._assignment = FoldAssignment(self._patients)
        self._folds_by_repeat: dict[int, np.ndarray] = {}

    def divide(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        in_fold = self._patients_in_fold(number)[self._patients.of_image]
        return ~in_fold, in_fold

    def split(self, number: int) -> Split:
        in_validation = self._assignment.validation(~self._patients_in_fold(number), self._validation_share, number)
        return _split_of(*self.divide(number), in_validation)

    def _patients_in_fold(self, number: int) -> np.ndarray:
        repeat, fold = divmod(number, self._n_folds)
        if repeat not in self._folds_by_repeat:
            fold_of = self._assignment.folds(self._n_folds, repeat)
            _refuse_classes_in_one_fold(self._labels, fold_of[self._patients.of_image], self._classes, "Add patients")
            self._folds_by_repeat[repeat] = fold_of
        return self._folds_by_repeat[repeat] == fold


class OwnFolds:
    """The folds that the dataset names, which are the same in every repeat.

    They may divide a patient. With `drops_leaks`, that patient's images in the other folds are then not trained on.
    """

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        assert samples.folds is not None
        if unplaced := [image for image, fold in zip(samples.ids, samples.folds, strict=True) if not fold]:
            raise InputError(
                f"some {samples.unit}s of the official test part have no fold ({abbreviate_list(unplaced)}). "
                "Give them one, or set `splits: {official: true}`."
            )
        names = sorted(set(samples.folds), key=lambda name: (len(name), name))  # This puts 9 before 10.
        if len(names) != splitting.folds:
            raise InputError(
                f"it names {pluralize(len(names), 'fold')} of its own ({abbreviate_list(names)}), but `splits` has "
                f"`folds: {splitting.folds}`. Make the two agree."
            )
        number_of = {name: number for number, name in enumerate(names)}
        self._fold_of = np.array([number_of[name] for name in samples.folds])
        _refuse_classes_in_one_fold(samples.labels, self._fold_of, classes, "Change its own folds")
        self._samples, self._splitting, self._classes, self._n_folds = samples, splitting, classes, len(names)
        self._patient_of = find_patients(samples) if splitting.drops_leaks else np.arange(len(samples))
        self._assignments: dict[int, FoldAssignment] = {}

    def divide(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        in_fold = self._fold_of == number % self._n_folds
        outside = shares_no_patient(self._patient_of, in_fold)
        remedy = "Remove `fold_column` or `own_folds`"
        require_every_class(self._samples, outside, self._classes, "one of its own folds", remedy)
        return outside, in_fold

    def split(self, number: int) -> Split:
        outside, in_fold = self.divide(number)
        # The patients are found among the other folds only, because a group may also have images in this one.
        if (fold := number % self._n_folds) not in self._assignments:
            others = self._samples.take(np.flatnonzero(outside))
            self._assignments[fold] = FoldAssignment(Patients(others, self._splitting))
        everyone = np.full(len(self._assignments[fold].patients.counts), True)
        in_validation = np.zeros_like(outside)
        in_validation[outside] = self._assignments[fold].validation(everyone, self._splitting.validation, number)
        return _split_of(outside, in_fold, in_validation)


def folds_of(samples: Samples, splitting: Splitting, classes: list[str]) -> Folds | OwnFolds:
    return (OwnFolds if samples.folds else Folds)(samples, splitting, classes)


def _split_of(outside: np.ndarray, in_fold: np.ndarray, in_validation: np.ndarray) -> Split:
    if not in_validation.any():
        raise InputError(
            "the patients outside a fold are too few to spare a validation part, since training needs every class. "
            "Raise `folds`, or add patients."
        )
    return Split(*map(np.flatnonzero, (outside & ~in_validation, in_validation, in_fold)))


def _refuse_classes_in_one_fold(labels: np.ndarray, fold_of: np.ndarray, classes: list[str], advice: str) -> None:
    is_in_fold = np.zeros((labels.max() + 1, fold_of.max() + 1), dtype=bool)
    is_in_fold[labels, fold_of] = True
    if confined := [repr(classes[label]) for label in np.flatnonzero(is_in_fold.sum(axis=1) == 1)]:
        raise InputError(
            f"all of class {abbreviate_list(confined)} falls into one fold, so the other folds could not "
            f"train a model for it. {advice}. {MERGING_ADVICE}"
        )

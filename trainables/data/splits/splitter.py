"""Choose how a dataset is split. Each way is a class that takes the same arguments, and has `split(number)`."""

from dataclasses import replace

import numpy as np

from analysis.errors import InputError, abbreviate_list
from trainables.data.patients import find_patients, require_every_class, shares_no_patient
from trainables.data.samples import PARTS, Samples
from trainables.data.splits.folds import Folds, OwnFolds, folds_of
from trainables.data.splits.holdouts import Holdouts
from trainables.data.splits.split import Split, Splitting

# This share is high because the tuning part is small, and its validation images must still tell candidates apart.
VALIDATION_SHARE_OF_TUNING_PART = 0.3


class Splitter:
    """Makes the splits of one dataset. `classes` gives the names of the classes, for error messages."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str] | None = None) -> None:
        self._samples, self._splitting = samples, splitting
        self._classes = classes or [str(label) for label in range(samples.n_classes)]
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
        self._design: Holdouts | Folds | OwnFolds | Official | OfficialFolds | WithTuningPart
        if splitting.official:
            self._design = (OfficialFolds if splitting.folds else Official)(samples, splitting, self._classes)
        else:
            self._design = (WithTuningPart if splitting.tuning_part else _resampled)(samples, splitting, self._classes)

    def split(self, number: int) -> Split:
        return self._design.split(number)

    def for_tuning(self, number: int) -> Split:
        """Return the split on which a search trains and compares its candidates. Its test part is empty.

        With a `tuning_part`, this is always that part's own split, and with `official` it is always the official one.
        Otherwise it is split `number` without its test images.
        """
        if isinstance(self._design, WithTuningPart):
            split = self._design.tuning_split
        elif isinstance(self._design, OfficialFolds):
            split = Official(self._samples, self._splitting, self._classes).split(number)
        else:
            split = self.split(number)
        return replace(split, test=split.test[:0])


class Official:
    """The dataset's own parts, in every split. If it has no validation part, one is drawn from its training part."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        train, validation, test = _official_parts(samples, splitting)
        if absent := [repr(classes[label]) for label in np.setdiff1d(samples.labels, samples.labels[train])]:
            raise InputError(f"the official training part has no {samples.unit} of class {abbreviate_list(absent)}")
        if splitting.drops_leaks:  # The scored part stays whole, so that results can be compared with published ones.
            patient_of = find_patients(samples)
            if splitting.test:
                validation = validation[shares_no_patient(patient_of, test)[validation]]
            train = train[shares_no_patient(patient_of, np.union1d(validation, test))[train]]
            require_every_class(samples, train, classes, "its official split", "Set `official: false`")
        if not len(validation):
            holdout = _hold_out(splitting.validation, samples.take(train), splitting, classes).within(train)
            train, validation = holdout.train, holdout.validation
        self._split = Split(train, validation, test if splitting.test else test[:0])

    def split(self, number: int) -> Split:
        return self._split


class OfficialFolds:
    """The official test part in every split, and each fold of all the other images in turn as the validation part."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        train, validation, self._test = _official_parts(samples, splitting)
        if not len(train) + len(validation):
            raise InputError(f"all its {samples.unit}s are in the official test part, so none is left for training")
        self._rows = np.union1d(train, validation)
        if splitting.drops_leaks:
            is_kept = shares_no_patient(find_patients(samples), self._test)[self._rows]
            others = samples.take(self._rows)
            require_every_class(others, is_kept, classes, "its official split", "Set `official: false`")
            self._rows = self._rows[is_kept]
        try:
            self._folds = folds_of(samples.take(self._rows), splitting, classes)
        except InputError as error:
            raise InputError(f"outside the official test part, {error}") from None

    def split(self, number: int) -> Split:
        outside, in_fold = self._folds.divide(number)
        return Split(self._rows[outside], self._rows[in_fold], self._test)


class WithTuningPart:
    """Holdouts or folds of the images outside a part that is set aside for tuning, and that every split trains on."""

    def __init__(self, samples: Samples, splitting: Splitting, classes: list[str]) -> None:
        assert splitting.tuning_part is not None
        division = _hold_out(splitting.tuning_part, samples, splitting, classes, number=-1)
        self._others, self._tuning_part = division.train, division.validation
        try:
            holdout = _hold_out(VALIDATION_SHARE_OF_TUNING_PART, samples.take(self._tuning_part), splitting, classes)
        except InputError as error:
            raise InputError(f"in the tuning part, {error} Or raise `tuning_part`.") from None
        self.tuning_split = holdout.within(self._tuning_part)
        try:
            self._design = _resampled(samples.take(self._others), splitting, classes)
        except InputError as error:
            raise InputError(f"outside the tuning part, {error} Or lower `tuning_part`.") from None

    def split(self, number: int) -> Split:
        split = self._design.split(number).within(self._others)
        return replace(split, train=np.union1d(split.train, self._tuning_part))


def _resampled(samples: Samples, splitting: Splitting, classes: list[str]) -> Holdouts | Folds | OwnFolds:
    return folds_of(samples, splitting, classes) if splitting.folds else Holdouts(samples, splitting, classes)


def _hold_out(share: float, samples: Samples, splitting: Splitting, classes: list[str], number: int = 0) -> Split:
    """Return a split that has this share of the images as its validation part, and no test part."""
    return Holdouts(samples, splitting.model_copy(update={"test": 0, "validation": share}), classes).split(number)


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

"""Fit a network's temperature, ranges and cut-off, and apply them to images on which they were not fitted."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from analysis.clinical.temperature import fit_temperature, logits
from analysis.scoring.calibration import FORMAT_VERSION, Calibration, mass_before_each_grade, with_temperature
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import patients_of
from analysis.studies.options import Targets
from analysis.studies.parts import Part, is_external

CROSS_FITTING_FOLDS = 5
MIN_PATIENTS_FOR_CROSS_FITTING = 10
HIGHEST_CUT_OFF = 0.5  # However good the network, an image that more likely than not needs referral gets one.


def images_needed(share: float) -> int:
    """Return how many images a limit needs, if that share of new images is to fall within it."""
    return math.ceil(1 / (1 - Fraction(str(share))) - 1)


def conformal_limit(scores: np.ndarray, share: float, n_patients: int | None = None) -> float:
    """Return a limit that a new score stays within with at least this probability, or else the largest score.

    The limit allows for one more patient than there are. By default, each score is of another patient.
    """
    position = math.ceil(len(scores) * (1 + Fraction(1, n_patients or len(scores))) * Fraction(str(share)))
    return float(np.sort(scores)[min(position, len(scores)) - 1])


class Cases(NamedTuple):
    """A network's raw outputs for the images that need referral, and the keys of their patients."""

    logits: np.ndarray
    patients: np.ndarray

    @classmethod
    def among(cls, predictions: Predictions, patients: np.ndarray, refer_from: int) -> "Cases":
        return cls(logits(predictions)[rows := predictions.labels >= refer_from], patients[rows])

    def without(self, patients: np.ndarray) -> "Cases":
        return Cases(self.logits[rows := ~np.isin(self.patients, patients)], self.patients[rows])

    def followed_by(self, others: "Cases") -> "Cases":
        """Add the patients who are not among these yet, so that nobody counts twice."""
        return Cases(*(np.concatenate(pair) for pair in zip(self, others.without(self.patients), strict=True)))


def cases_of_cell(validation_parts: Iterable[Predictions], refer_from: int) -> Cases | None:
    """Pool the cases among the validation images of a cell's runs, if it is known which patient each is of.

    Only a sweep has that. A table's validation rows are not matched with its test rows.
    """
    pooled = None
    for images in validation_parts:
        if images.patients_span_parts and images.patients is not None:
            cases = Cases.among(images, patients_of(images), refer_from)
            pooled = cases if pooled is None else pooled.followed_by(cases)
    return pooled


def fit_calibration(
    predictions: Predictions,
    patients: np.ndarray,
    targets: Targets,
    refer_from: int | None,
    *,
    temperature: float | None = None,
    more_cases: Callable[[], Cases | None] = lambda: None,
) -> Calibration:
    """Fit on these images. If too few of their patients need referral, `more_cases` are added for the cut-off."""
    labels, kind = predictions.labels, predictions.kind
    temperature = temperature or fit_temperature(predictions, len(np.unique(patients)))
    scaled = with_temperature(logits(predictions), kind, temperature)
    masses, limits = mass_before_each_grade(scaled)[np.arange(len(labels)), labels], []
    for rank in range(predictions.n_classes):
        own = masses[labels == rank]
        if len(own) >= images_needed(targets.coverage):
            limits.append(conformal_limit(own, targets.coverage))
        else:
            # A guarantee would put this grade into every range. It takes the limit of all grades together instead,
            # widened to hold its own few images.
            limits.append(max(conformal_limit(masses, targets.coverage), float(own.max(initial=0))))
    counts = np.bincount(labels, minlength=len(limits)).tolist()
    fitted = Calibration(temperature, targets.coverage, limits, counts, format_version=FORMAT_VERSION)
    if refer_from is None:
        return fitted

    cases, needed = Cases.among(predictions, patients, refer_from), images_needed(targets.sensitivity)
    if (n_own := len(np.unique(cases.patients))) < needed and (more := more_cases()) is not None:
        cases = cases.followed_by(more)
    n_patients, cut_off = len(np.unique(cases.patients)), None
    if n_patients >= needed:
        risks = with_temperature(cases.logits, kind, temperature)[:, refer_from:].sum(axis=1)
        cut_off = min(-conformal_limit(-risks, targets.sensitivity, n_patients), HIGHEST_CUT_OFF)
    return replace(
        fitted,
        refer_from=refer_from,
        sensitivity=targets.sensitivity,
        cut_off=cut_off,
        cut_off_patients=n_patients,
        is_pooled=n_patients > n_own,
    )


def meets_targets(calibration: Calibration, targets: Targets, refer_from: int | None) -> bool:
    return _has_referral(calibration, targets, refer_from) and calibration.coverage == targets.coverage


def _has_referral(calibration: Calibration, targets: Targets, refer_from: int | None) -> bool:
    return calibration.refer_from == refer_from and calibration.sensitivity in (None, targets.sensitivity)


@dataclass(frozen=True)
class Advice:
    """What calibrations say about each of a part's images. Its arrays are those of `Answers`, and the cut-offs."""

    calibrations: list[Calibration]
    is_cross_fitted: bool
    probabilities: np.ndarray
    low: np.ndarray
    high: np.ndarray
    risk: np.ndarray
    refer: np.ndarray
    cut_off: np.ndarray  # NaN where there is none

    @classmethod
    def joined(cls, parts: Sequence["Advice"], order: np.ndarray | slice = slice(None)) -> "Advice":
        arrays = list(vars(parts[0]))[2:]
        return cls(
            [calibration for part in parts for calibration in part.calibrations],
            any(part.is_cross_fitted for part in parts),
            *(np.concatenate([getattr(part, name) for part in parts])[order] for name in arrays),
        )


def advise_cell(
    sources: Sequence[Part], parts: Sequence[Predictions], targets: Targets, refer_from: int | None
) -> list[Advice] | None:
    """Calibrate each of a cell's runs, or none of them if one has nothing to fit on."""

    @cache
    def cell_cases() -> Cases | None:
        validation_parts = (source.load_validation() for source in sources if source.load_validation)
        return None if refer_from is None else cases_of_cell(validation_parts, refer_from)

    pieces = []
    for source, predictions in zip(sources, parts, strict=True):
        if (advice := advise(source, predictions, targets, refer_from, cell_cases)) is None:
            return None
        pieces.append(advice)
    return pieces


def advise(
    part: Part,
    predictions: Predictions,
    targets: Targets,
    refer_from: int | None,
    cell_cases: Callable[[], Cases | None] = lambda: None,
) -> Advice | None:
    """Calibrate one run's answers. Return None if it gives no probabilities, or there is nothing to fit on.

    A registered model's own calibration comes first, and then the run's validation images. Without either, the patients
    are divided into folds, and each fold is calibrated on the others. `cell_cases` gives the result of `cases_of_cell`.
    """
    if not predictions.has_probabilities:
        return None
    if part.calibration is not None and meets_targets(part.calibration, targets, refer_from):
        return _apply(part.calibration, predictions)
    if part.load_validation is None:
        return _cross_fit(predictions, targets, refer_from, part.calibration)

    def other_patients_cases() -> Cases | None:
        """One split's validation images are another's test images, on which nothing may be fitted."""
        cases = cell_cases()
        return cases if cases is None or is_external(part.part) else cases.without(patients_of(predictions))

    validation = part.load_validation()
    fitted = fit_calibration(validation, patients_of(validation), targets, refer_from, more_cases=other_patients_cases)
    return _apply(fitted, predictions)


def _cross_fit(
    predictions: Predictions, targets: Targets, refer_from: int | None, own: Calibration | None
) -> Advice | None:
    """Calibrate each fold of the patients on the others. What a model's `own` calibration has for the targets stays."""
    distinct, patient_of = np.unique(patients_of(predictions), return_inverse=True)
    if len(distinct) < MIN_PATIENTS_FOR_CROSS_FITTING:
        return None
    if own is not None and own.format_version < FORMAT_VERSION:
        own = None  # It scales in another way, so nothing new can be fitted on top of it.
    fold_of, pieces = patient_of % CROSS_FITTING_FOLDS, []  # The patients are in the random order of their hashes.
    for held_out in (fold_of == fold for fold in range(CROSS_FITTING_FOLDS)):
        others = predictions.take(~held_out), patient_of[~held_out]
        fitted = fit_calibration(*others, targets, refer_from, temperature=own.temperature if own else None)
        if own is not None and own.coverage == targets.coverage:
            fitted = replace(fitted, limits=own.limits, counts=own.counts)
        if own is not None and _has_referral(own, targets, refer_from):
            fitted = replace(fitted, cut_off=own.cut_off, cut_off_patients=own.cut_off_patients)
        pieces.append(_apply(fitted, predictions.take(held_out)))
    return replace(Advice.joined(pieces, np.argsort(np.argsort(fold_of, kind="stable"))), is_cross_fitted=True)


def _apply(calibration: Calibration, predictions: Predictions) -> Advice:
    n_images = len(predictions.labels)
    is_unfamiliar = np.zeros(n_images, bool) if predictions.is_unfamiliar is None else predictions.is_unfamiliar
    answers = calibration.answers(logits(predictions), predictions.kind, predictions.predicted, is_unfamiliar)
    return Advice([calibration], False, *answers, np.full(n_images, calibration.cut_off, float))

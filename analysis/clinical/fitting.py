"""Fit a network's temperature, ranges and cut-offs, and apply them to images on which they were not fitted."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pandas as pd
from scipy import optimize

from analysis.clinical.targets import Targets
from analysis.patients.samples import keys_of
from analysis.patients.scored_parts import GradedImages, ScoredPart
from analysis.scoring.calibration import SMALLEST_PROBABILITY, Calibration, mass_before_each_grade, with_temperature

CROSS_FITTING_FOLDS = 5
MIN_PATIENTS_FOR_CROSS_FITTING = 10
MAX_IMAGES_FOR_A_TEMPERATURE = 20_000  # More would only make the fit slower.


def images_needed(share: float) -> int:
    """Return how many images a limit needs, if that share of new images is to fall within it."""
    return math.ceil(1 / (1 - Fraction(str(share))) - 1)


def conformal_limit(scores: np.ndarray, share: float) -> float:
    """Return a limit that a new score stays within with at least this probability, or else the largest score."""
    position = math.ceil((len(scores) + 1) * Fraction(str(share)))
    return float(np.sort(scores)[min(position, len(scores)) - 1])


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature with the lowest log loss.

    Its logarithm has a standard normal prior, without which a few images that are all right would drive it to zero.
    """
    step = math.ceil(len(labels) / MAX_IMAGES_FOR_A_TEMPERATURE)
    logarithms = np.log(np.maximum(probabilities[::step], SMALLEST_PROBABILITY))
    logarithms -= logarithms.max(axis=1, keepdims=True)
    of_true_classes = logarithms[np.arange(len(logarithms)), labels[::step]].sum()

    def loss(log_temperature: float) -> float:
        sharpness = math.exp(-log_temperature)
        normalisers = np.log(np.einsum("ij->i", np.exp(sharpness * logarithms)))
        return normalisers.sum() - sharpness * of_true_classes + log_temperature**2 / 2

    return math.exp(optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded", options={"xatol": 1e-4}).x)


def fit_calibration(
    probabilities: np.ndarray,
    labels: np.ndarray,
    patients: np.ndarray,
    targets: Targets,
    refer_from: int | None,
    kept: Calibration | None = None,
) -> Calibration:
    """Fit on these images. If a model's own calibration is `kept`, fit only what that does not have."""
    temperature = fit_temperature(probabilities, labels) if kept is None else kept.temperature
    scaled = with_temperature(probabilities, temperature)
    masses, limits = mass_before_each_grade(scaled)[np.arange(len(labels)), labels], []
    for rank in range(probabilities.shape[1]):
        own = masses[labels == rank]
        if len(own) >= images_needed(targets.coverage):
            limits.append(conformal_limit(own, targets.coverage))
        else:
            # A guarantee would put this grade into every range. It takes the limit of all grades together instead,
            # widened to hold its own few images.
            limits.append(max(conformal_limit(masses, targets.coverage), float(own.max(initial=0))))
    ranges = Calibration(temperature, targets.coverage, limits, np.bincount(labels, minlength=len(limits)).tolist())
    if kept is not None and kept.coverage == targets.coverage:
        ranges = Calibration(temperature, kept.coverage, kept.limits, kept.counts)
    if refer_from is None:
        return ranges
    fitted = replace(ranges, refer_from=refer_from, sensitivity=targets.sensitivity)
    if kept is not None and (kept.refer_from, kept.sensitivity) == (refer_from, targets.sensitivity):
        return replace(
            fitted, cut_off=kept.cut_off, patient_cut_off=kept.patient_cut_off, cut_off_patients=kept.cut_off_patients
        )
    images = pd.DataFrame({"risk": fitted.referral_probabilities(scaled), "label": labels})
    of_images, of_patients = (
        cases.risk[cases.label >= refer_from].to_numpy() for cases in (images, images.groupby(patients).max())
    )
    if not len(of_images):
        return fitted
    return replace(
        fitted,
        cut_off=-conformal_limit(-of_images, targets.sensitivity),
        patient_cut_off=-conformal_limit(-of_patients, targets.sensitivity),
        cut_off_patients=len(of_patients),
    )


def meets_targets(calibration: Calibration, targets: Targets, refer_from: int | None) -> bool:
    is_same_referral = calibration.refer_from == refer_from and calibration.sensitivity in (None, targets.sensitivity)
    return is_same_referral and calibration.coverage == targets.coverage


def fit_on(images: GradedImages, targets: Targets, refer_from: int | None) -> Calibration:
    return fit_calibration(images.graded.probabilities, images.graded.labels, patients_of(images), targets, refer_from)


def patients_of(images: GradedImages) -> np.ndarray:
    return keys_of(images.ids if images.groups is None else images.groups)


@dataclass(frozen=True)
class Advice:
    """What calibrations say about each of a part's images. Its arrays have a row for each image."""

    calibrations: list[Calibration]
    is_cross_fitted: bool
    probabilities: np.ndarray  # after temperature scaling
    low: np.ndarray
    high: np.ndarray
    risk: np.ndarray  # the probability of a grade that should be referred; NaN if no such grade was named
    cut_off: np.ndarray  # NaN where there is none
    patient_cut_off: np.ndarray

    @classmethod
    def joined(cls, parts: list["Advice"], order: np.ndarray | slice = slice(None)) -> "Advice":
        arrays = list(vars(parts[0]))[2:]
        return cls(
            [calibration for part in parts for calibration in part.calibrations],
            any(part.is_cross_fitted for part in parts),
            *(np.concatenate([getattr(part, name) for part in parts])[order] for name in arrays),
        )


def advise(part: ScoredPart, images: GradedImages, targets: Targets, refer_from: int | None) -> Advice | None:
    """Calibrate one run's answers. Return None if it gives no probabilities, or there is nothing to fit on.

    A registered model's own calibration comes first, and then the run's validation images. Without either, the patients
    are divided into folds, and each fold is calibrated on the others.
    """
    graded = images.graded
    if not graded.has_probabilities:
        return None
    if part.calibration is not None and meets_targets(part.calibration, targets, refer_from):
        return _apply(part.calibration, graded.probabilities, graded.predicted)
    if part.load_validation is not None:
        return _apply(fit_on(part.load_validation(), targets, refer_from), graded.probabilities, graded.predicted)
    distinct, patient_of = np.unique(patients_of(images), return_inverse=True)
    if len(distinct) < MIN_PATIENTS_FOR_CROSS_FITTING:
        return None
    fold_of, pieces = patient_of % CROSS_FITTING_FOLDS, []  # The patients are in the random order of their hashes.
    for held_out in (fold_of == fold for fold in range(CROSS_FITTING_FOLDS)):
        others = graded.probabilities[~held_out], graded.labels[~held_out], patient_of[~held_out]
        calibration = fit_calibration(*others, targets, refer_from, part.calibration)
        pieces.append(_apply(calibration, graded.probabilities[held_out], graded.predicted[held_out], True))
    return Advice.joined(pieces, np.argsort(np.argsort(fold_of, kind="stable")))


def _apply(
    calibration: Calibration, probabilities: np.ndarray, predicted: np.ndarray, is_cross_fitted: bool = False
) -> Advice:
    scaled, unknown = with_temperature(probabilities, calibration.temperature), np.full(len(predicted), np.nan)
    return Advice(
        [calibration],
        is_cross_fitted,
        scaled,
        *calibration.ranges(scaled, predicted),
        unknown if calibration.refer_from is None else calibration.referral_probabilities(scaled),
        *(np.full(len(predicted), each, dtype=float) for each in (calibration.cut_off, calibration.patient_cut_off)),
    )

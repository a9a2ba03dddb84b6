"""Measure how much each of a run's metrics depends on which patients happened to be tested. Nothing is retrained."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from analysis.patients.formulas import BOOTSTRAP_FORMULAS, formula_of
from analysis.patients.samples import BOOTSTRAP_DRAWS, Bootstrap, LeavingOneOut, keys_of
from analysis.patients.scored_parts import GradedImages, ScoredPart
from analysis.scoring.metrics import METRICS


@dataclass(frozen=True)
class MeasuredPart:
    """A run's metrics on one part, and their sensitivity to its patients.

    For most metrics, `influence` has one number for each of `patients`: the metric minus its value without that
    patient. For those in BOOTSTRAP_FORMULAS it has one for each bootstrap sample. In both cases the sum of the squares
    estimates the metric's variance over test parts, and the numbers of different runs can be added or subtracted.
    """

    source: ScoredPart
    images: np.ndarray  # the sorted keys of its images
    patients: np.ndarray  # the sorted keys of its patients
    knows_patients: bool  # If not, the patients were lost, and every influence is NaN.
    values: dict[str, float]  # by metric, without the metrics that are undefined for this run
    influence: dict[str, np.ndarray]


def measure(source: ScoredPart, metrics: Iterable[str], images: GradedImages | None = None) -> MeasuredPart:
    """Measure those of `metrics` that are built in, and also kappa, on which the variance of every metric depends.

    Pass `images` if the part has already been loaded.
    """
    images = images or source.load()
    graded, image_keys = images.graded, keys_of(images.ids)
    patients, patient_of = np.unique(
        image_keys if images.groups is None else keys_of(images.groups), return_inverse=True
    )
    leaving_one_out = LeavingOneOut(patient_of, len(patients))
    values, influence = {}, {}
    for metric in dict.fromkeys(["qwk", *metrics]):
        lacks_probabilities = metric in METRICS and METRICS[metric].needs_probabilities and not graded.has_probabilities
        if lacks_probabilities or (formula := formula_of(metric)) is None:
            continue
        with np.errstate(invalid="ignore", divide="ignore"):
            if metric in BOOTSTRAP_FORMULAS:
                drawn = formula(graded, Bootstrap(patient_of, patients))[1:]
                value, changes = graded.score(METRICS[metric]), _scaled_deviations(drawn)
            else:
                by_sample = formula(graded, leaving_one_out)
                value, changes = by_sample[0], by_sample[0] - by_sample[1:]
        if np.isfinite(value):
            values[metric] = float(value)
            influence[metric] = np.full(len(changes), np.nan) if images.groups is None else changes
    return MeasuredPart(source, np.sort(image_keys), patients, images.groups is not None, values, influence)


def _scaled_deviations(drawn: np.ndarray) -> np.ndarray:
    """Return the samples' deviations from their mean, scaled so that their squares add up to the variance.

    A sample of a very small part can hold no patient at all. It has no value, and is given no deviation.
    """
    defined = np.isfinite(drawn)
    if defined.sum() < BOOTSTRAP_DRAWS * 0.9:
        return np.full(len(drawn), np.nan)
    return np.where(defined, drawn - drawn[defined].mean(), 0) / np.sqrt(defined.sum() - 1)

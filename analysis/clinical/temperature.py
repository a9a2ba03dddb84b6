"""Fit the temperature by which a network's logits are divided (Guo et al. 2017), if that does any good."""

import math

import numpy as np
from scipy import optimize, special

from analysis.scoring.calibration import logits_of, with_temperature
from analysis.scoring.metrics import log_losses, ranked_probability_scores
from analysis.scoring.predictions import Predictions

MAX_IMAGES = 20_000  # More would only make the fit slower.
SMALLEST_GAIN = 1.92  # in log-likelihood: the limit of a likelihood-ratio test of one parameter, at the level of 5%


def logits(predictions: Predictions) -> np.ndarray:
    """Return a network's raw outputs, or the logarithms of the probabilities in a table."""
    return (
        logits_of(predictions.probabilities, predictions.kind) if predictions.are_probabilities else predictions.outputs
    )


def fit_temperature(predictions: Predictions, n_patients: int) -> float:
    """Return the temperature with the lowest log loss, or 1 if it is not clearly better than none.

    The logarithm of the temperature has a standard normal prior, without which a few images that are all right would
    drive it to zero. The images together weigh as much as their patients, because one patient's images are alike.
    """
    predictions = predictions.take(
        np.arange(0, len(predictions.labels), math.ceil(len(predictions.labels) / MAX_IMAGES))
    )
    values, kind, labels = logits(predictions).astype(np.float64), predictions.kind, predictions.labels
    weight = min(n_patients / len(labels), 1)

    def loss(log_temperature: float) -> float:
        losses = _losses(values * math.exp(-log_temperature), kind, labels)
        # A true class with a probability of exactly zero has it at every temperature, so it says nothing about them.
        return weight * losses[np.isfinite(losses)].sum() + log_temperature**2 / 2

    best = optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded", options={"xatol": 1e-4})
    if loss(0) - best.fun < SMALLEST_GAIN:
        return 1.0
    temperature = math.exp(best.x)
    # A few confident errors can lower the loss at the expense of every other image, which the bounded scores notice.
    scaled = Predictions.given(
        labels, predictions.predicted, predictions.n_classes, with_temperature(values, kind, temperature)
    )
    is_better = all(
        score(scaled).sum() <= score(predictions).sum() for score in (log_losses, ranked_probability_scores)
    )
    return temperature if is_better else 1.0


def _losses(values: np.ndarray, kind: str, labels: np.ndarray) -> np.ndarray:
    """Return each image's log loss. For exceedances it is the mean over the cuts, which are what such a head learns."""
    if kind == "exceedance":
        falling, is_above = np.minimum.accumulate(values, axis=1), labels[:, None] > np.arange(values.shape[1])
        return -special.log_expit(np.where(is_above, falling, -falling)).mean(axis=1)
    shifted = values - values.max(axis=1, keepdims=True)
    return np.log(np.einsum("ij->i", np.exp(shifted))) - shifted[np.arange(len(labels)), labels]

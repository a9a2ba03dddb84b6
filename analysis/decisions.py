"""From a network's raw outputs to class probabilities and predicted classes. Needs NumPy alone.

A head gives one of these kinds of output for N images and Q classes:

- `distribution`: N x Q log-probabilities.
- `exceedance`: N x (Q - 1) logits of "the class is above k". Nothing forces them to decrease with k.

Equation numbers are those of Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022).
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

OutputKind = Literal["distribution", "exceedance"]


def probabilities(kind: OutputKind, outputs: np.ndarray) -> np.ndarray:
    """N x Q class probabilities. Exceedances are first made monotone by a running minimum."""
    if kind == "distribution":
        return _softmax(outputs)
    above = np.minimum.accumulate(_sigmoid(outputs), axis=1)
    return np.pad(above, ((0, 0), (1, 0)), constant_values=1) - np.pad(above, ((0, 0), (0, 1)))


def ranking_scores(kind: OutputKind, outputs: np.ndarray) -> np.ndarray:
    """N x Q scores for the AUC. For exceedances they rank images but are not probabilities."""
    if kind == "distribution":
        return _softmax(outputs)
    return _softmax(-np.sqrt(squared_code_distances(_sigmoid(outputs))))


def squared_code_distances(above: np.ndarray) -> np.ndarray:
    """N x Q squared distances from N x (Q - 1) exceedance probabilities to each class's code (equation 9)."""
    n_classes = above.shape[1] + 1
    codes = np.tri(n_classes, n_classes - 1, k=-1)
    return np.stack([((above - code) ** 2).sum(axis=1) for code in codes], axis=1)


def mode(kind: OutputKind, outputs: np.ndarray) -> np.ndarray:
    """The most probable class (equation 1)."""
    return probabilities(kind, outputs).argmax(axis=1)


def nearest_code(kind: OutputKind, outputs: np.ndarray) -> np.ndarray:
    """The class whose error-correcting output code is nearest to the exceedances (equation 10)."""
    return squared_code_distances(_exceedances(kind, outputs)).argmin(axis=1)


RULES: dict[str, Callable[[OutputKind, np.ndarray], np.ndarray]] = {"mode": mode, "nearest_code": nearest_code}


def _exceedances(kind: OutputKind, outputs: np.ndarray) -> np.ndarray:
    if kind == "exceedance":
        return _sigmoid(outputs)
    return np.cumsum(_softmax(outputs)[:, :0:-1], axis=1)[:, ::-1]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)

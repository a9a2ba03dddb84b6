"""Losses. Each takes a whole batch (outputs, N labels, N image weights) and returns one number.

The image weights carry both the class weights and the reduction, so a loss over single images is their weighted sum.
Equation numbers are those of Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainables.trial import Recipe

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# A batch of one class, predicted perfectly, has neither observed nor expected disagreement.
KAPPA_EPSILON = 1e-9


def class_weights(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Q weights that sum to one, from the training part's class counts (equation 13)."""
    constant = recipe.class_weight_constant if recipe.class_weights == "exponential" else 0.0
    weights = np.exp(-constant * (counts - counts.min()))
    return weights / weights.sum()


def cross_entropy(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Equation 2."""
    return weights @ -log_probabilities.gather(1, labels[:, None])[:, 0]


def log_kappa(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """log(1 - kappa) on probabilities (equations 4 and 5), with the batch's own class counts.

    An image's weight counts it that many times, in the observed and the expected disagreement alike.
    """
    shares = weights / weights.sum()
    probabilities = log_probabilities.exp()
    ranks = torch.arange(probabilities.shape[1], device=labels.device)
    costs = ((labels[:, None] - ranks) ** 2).to(probabilities.dtype)
    observed = shares @ (costs * probabilities).sum(dim=1)
    expected = (shares @ costs) @ (shares @ probabilities)
    return torch.log(observed + KAPPA_EPSILON) - torch.log(expected + KAPPA_EPSILON)


def squared_code_distance(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The squared distance from the exceedance probabilities to the true class's code (equation 12)."""
    codes = labels[:, None] > torch.arange(logits.shape[1], device=labels.device)
    return weights @ (logits.sigmoid() - codes.to(logits.dtype)).square().sum(dim=1)

"""Losses. Each takes a whole batch (outputs, N labels, N image weights) and returns one number.

The image weights carry both the class weights and the reduction, so a loss over single images is their weighted sum.
A loss's keyword-only arguments are parameters of the methods that use it. docs/methods.md gives the sources.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from analysis.scoring.decisions import OutputKind
from trainables.methods import soft_labels
from trainables.methods.soft_labels import Positive

LossFunction = Callable[..., Tensor]

# A batch of one class, predicted perfectly, has neither observed nor expected disagreement.
KAPPA_EPSILON = 1e-9


def cross_entropy(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """First paper, equation 2."""
    return weights @ -log_probabilities.gather(1, labels[:, None])[:, 0]


def kappa_ratio(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """1 - kappa on probabilities (second paper, section 4.1), with the batch's own class counts.

    An image's weight counts it that many times, in the observed and the expected disagreement alike.
    """
    shares = weights / weights.sum()
    probabilities = log_probabilities.exp()
    costs = _steps_from(labels, probabilities).square()
    observed = shares @ (costs * probabilities).sum(dim=1)
    expected = (shares @ costs) @ (shares @ probabilities)
    return (observed + KAPPA_EPSILON) / (expected + KAPPA_EPSILON)


def log_kappa(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """First paper, equations 4 and 5."""
    return kappa_ratio(log_probabilities, labels, weights).log()


def squared_error_of_mean(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The second paper's `fix a`."""
    return weights @ (log_probabilities.exp() * _steps_from(labels, log_probabilities)).sum(dim=1).square()


def emd(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The squared earth mover's distance: between the predicted and the true cumulative distribution."""
    reached = (_steps_from(labels, log_probabilities) >= 0).to(log_probabilities.dtype)
    return weights @ (log_probabilities.exp().cumsum(dim=1) - reached).square().sum(dim=1)


def mce(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The squared error of each class's probability, averaged over the classes."""
    one_hot = (_steps_from(labels, log_probabilities) == 0).to(log_probabilities.dtype)
    return weights @ (log_probabilities.exp() - one_hot).square().mean(dim=1)


def cdw_ce(log_probabilities: Tensor, labels: Tensor, weights: Tensor, *, alpha: Positive = 2.0) -> Tensor:
    """-sum over k of |k - y|^alpha log(1 - p_k)."""
    # 1 - p loses its digits only for the most probable class. There it is the sum of the others.
    is_mode = _steps_from(log_probabilities.argmax(dim=1), log_probabilities) == 0
    others = log_probabilities.masked_fill(is_mode, -torch.inf)
    log_complements = torch.where(is_mode, others.logsumexp(dim=1, keepdim=True), torch.log1p(-others.exp()))
    return weights @ -(_steps_from(labels, log_probabilities).abs() ** alpha * log_complements).sum(dim=1)


def slace(log_probabilities: Tensor, labels: Tensor, weights: Tensor, *, alpha: Positive = 1.0) -> Tensor:
    """SORD's targets, against the probability of being at least as near to the true class as each class is."""
    distances = _steps_from(labels, log_probabilities).abs()
    in_order, nearest_first = distances.sort(dim=1, stable=True)
    accumulated = log_probabilities.gather(1, nearest_first).double().logcumsumexp(dim=1)
    as_near = accumulated.gather(1, torch.searchsorted(in_order, distances, right=True) - 1)
    return weights @ -((-alpha * distances).softmax(dim=1) * as_near.to(distances.dtype)).sum(dim=1)


def corn(log_probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The mean binary cross-entropy of the conditional tasks. An image's tasks add up to its log-likelihood."""
    tasks = (labels + 1).clamp(max=log_probabilities.shape[1] - 1)
    return cross_entropy(log_probabilities, labels, weights) * weights.sum() / (weights * tasks).sum()


def squared_code_distance(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """From the exceedance probabilities to the true class's code (first paper, equation 12)."""
    return weights @ (logits.sigmoid() - _codes(labels, logits)).square().sum(dim=1)


def binary_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Second paper, equation 3."""
    by_cut = functional.binary_cross_entropy_with_logits(logits, _codes(labels, logits), reduction="none")
    return weights @ by_cut.sum(dim=1)


def squared_error(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return weights @ (scores - labels).square()


def soft_cross_entropy(table: Callable[..., np.ndarray]) -> LossFunction:
    """Cross-entropy against a table of `soft_labels`, mixed with the hard label unless `eta` is 1."""

    @cache
    def targets(n_classes: int, device: torch.device, dtype: torch.dtype, eta: float, **settings: float) -> Tensor:
        return torch.tensor(
            eta * table(n_classes, **settings) + (1 - eta) * np.eye(n_classes), dtype=dtype, device=device
        )

    def loss(
        log_probabilities: Tensor,
        labels: Tensor,
        weights: Tensor,
        *,
        eta: Annotated[float, Field(ge=0, le=1)] = 1.0,
        **settings: float,
    ) -> Tensor:
        rows = targets(log_probabilities.shape[1], labels.device, log_probabilities.dtype, eta, **settings)[labels]
        return weights @ -(rows * log_probabilities).sum(dim=1)

    # The table's parameters are the loss's too.
    own, of_table = (list(inspect.signature(function).parameters.values()) for function in (loss, table))
    loss.__signature__ = inspect.Signature(own[:-1] + of_table[1:])  # type: ignore[attr-defined]
    return loss


class Loss(NamedTuple):
    function: LossFunction
    kind: OutputKind = "distribution"
    head: str | None = None  # where the kind alone does not make it fit


LOSSES = {
    "cross_entropy": Loss(cross_entropy),
    "log_kappa": Loss(log_kappa),
    "kappa_ratio": Loss(kappa_ratio),
    "squared_error_of_mean": Loss(squared_error_of_mean),
    "emd": Loss(emd),
    "mce": Loss(mce),
    "cdw_ce": Loss(cdw_ce),
    "slace": Loss(slace),
    "corn": Loss(corn, head="conditional"),
    "sord": Loss(soft_cross_entropy(soft_labels.sord)),
    "soft_beta": Loss(soft_cross_entropy(soft_labels.beta)),
    "soft_binomial": Loss(soft_cross_entropy(soft_labels.binomial)),
    "soft_exponential": Loss(soft_cross_entropy(soft_labels.exponential)),
    "soft_triangular": Loss(soft_cross_entropy(soft_labels.triangular)),
    "soft_geometric": Loss(soft_cross_entropy(soft_labels.geometric)),
    "soft_poisson": Loss(soft_cross_entropy(soft_labels.poisson)),
    "squared_code_distance": Loss(squared_code_distance, "exceedance"),
    "binary_cross_entropy": Loss(binary_cross_entropy, "exceedance"),
    "squared_error": Loss(squared_error, "score"),
}


def _steps_from(labels: Tensor, like: Tensor) -> Tensor:
    """k - y for each image and each column k of `like`."""
    return (torch.arange(like.shape[1], device=labels.device) - labels[:, None]).to(like.dtype)


def _codes(labels: Tensor, like: Tensor) -> Tensor:
    return (_steps_from(labels, like) < 0).to(like.dtype)

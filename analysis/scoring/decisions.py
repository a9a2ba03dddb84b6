"""From a network's raw outputs to class probabilities and predicted classes. Needs NumPy alone.

A head gives one of these kinds of output for N images and Q classes:

- `distribution`: N x Q log-probabilities.
- `exceedance`: N x (Q - 1) logits of "the class is above k". Nothing forces them to decrease with k.
- `score`: N numbers on the scale of the ranks 0 to Q - 1.

Equation numbers are those of Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

OutputKind = Literal["distribution", "exceedance", "score"]
MOST_CANDIDATE_CUTS = 400


@dataclass(frozen=True)
class Outputs:
    """Raw outputs, and the other forms that follow from them. A score gives only the expected rank."""

    kind: OutputKind
    values: np.ndarray
    n_classes: int
    cuts: np.ndarray | None = None  # for the rule `cut_points`, from `fit_cuts`

    @cached_property
    def probabilities(self) -> np.ndarray:
        """N x Q. Exceedances are first made monotone by a running minimum."""
        if self.kind == "distribution":
            return _softmax(self.values)
        above = np.minimum.accumulate(self.exceedances, axis=1)
        return np.pad(above, ((0, 0), (1, 0)), constant_values=1) - np.pad(above, ((0, 0), (0, 1)))

    @cached_property
    def exceedances(self) -> np.ndarray:
        """N x (Q - 1) probabilities that the class is above k."""
        if self.kind == "score":
            raise ValueError("a score gives no probabilities")
        if self.kind == "exceedance":
            return np.exp(-np.logaddexp(0, -self.values.astype(np.float64)))
        return np.cumsum(self.probabilities[:, :0:-1], axis=1)[:, ::-1]

    @cached_property
    def expected_ranks(self) -> np.ndarray:
        return (
            self.values.astype(np.float64) if self.kind == "score" else self.probabilities @ np.arange(self.n_classes)
        )

    @cached_property
    def ranking_scores(self) -> np.ndarray:
        """N x Q scores for the AUC. For exceedances they rank images but are not probabilities."""
        if self.kind == "distribution":
            return self.probabilities
        return _softmax(-np.sqrt(squared_code_distances(self.exceedances)))


def squared_code_distances(above: np.ndarray) -> np.ndarray:
    """N x Q squared distances from N x (Q - 1) exceedance probabilities to each class's code (equation 9)."""
    n_classes = above.shape[1] + 1
    codes = np.tri(n_classes, n_classes - 1, k=-1)
    return np.stack([((above - code) ** 2).sum(axis=1) for code in codes], axis=1)


def quadratic_costs(n_classes: int) -> np.ndarray:
    return np.subtract.outer(np.arange(n_classes), np.arange(n_classes)) ** 2


def fit_cuts(validation: Outputs, labels: np.ndarray) -> np.ndarray:
    """Q - 1 cuts on the expected rank. From the half-way points, each moves in turn to where kappa is highest."""
    ranks, n_classes = validation.expected_ranks, validation.n_classes
    distinct, halves = np.unique(ranks), np.arange(n_classes - 1) + 0.5
    between = (distinct[1:] + distinct[:-1]) / 2
    candidates = np.union1d(between[:: 1 + len(between) // MOST_CANDIDATE_CUTS], halves)

    # Predicting k + 1 instead of k for the images above cut k adds a known amount to each of kappa's two sums.
    costs = quadratic_costs(n_classes)
    chance = costs[labels].mean(axis=0)
    above = np.stack([(ranks[labels == label, None] > candidates).sum(axis=0) for label in range(n_classes)])
    observed_steps, chance_steps = np.diff(costs, axis=1).T @ above, np.outer(np.diff(chance), above.sum(axis=0))
    places, cuts = np.searchsorted(candidates, halves), np.arange(n_classes - 1)
    moved = True
    while moved:
        moved = False
        for cut in cuts:
            others = cuts != cut
            observed = costs[labels, 0].sum() + observed_steps[cuts, places][others].sum() + observed_steps[cut]
            expected = chance[0] * len(labels) + chance_steps[cuts, places][others].sum() + chance_steps[cut]
            disagreement = np.where(expected > 1e-9, observed / np.maximum(expected, 1e-9), 1)
            low, high = places[cut - 1] if cut else 0, places[cut + 1] if cut < cuts[-1] else len(candidates)
            best = low + disagreement[low : high + 1].argmin()
            if disagreement[best] < disagreement[places[cut]] - 1e-12:
                places[cut], moved = best, True
    return candidates[places]


class Rule(NamedTuple):
    description: str
    decide: Callable[[Outputs], np.ndarray]
    takes_scores: bool = False
    is_fitted: bool = False

    def fits(self, kind: str) -> bool:
        return kind != "score" or self.takes_scores


def _rounded_mean(outputs: Outputs) -> np.ndarray:
    return np.searchsorted(np.arange(outputs.n_classes - 1) + 0.5, outputs.expected_ranks)


def _cut_points(outputs: Outputs) -> np.ndarray:
    if outputs.cuts is None:
        raise ValueError("cut points must first be fitted on validation outputs")
    return np.searchsorted(outputs.cuts, outputs.expected_ranks)


RULES = {
    "mode": Rule("the most probable class", lambda outputs: outputs.probabilities.argmax(axis=1)),
    "rounded_mean": Rule("the expected rank, or the score, rounded", _rounded_mean, takes_scores=True),
    "median": Rule(
        "the first class at which the cumulative probability reaches one half",
        lambda outputs: (outputs.probabilities.cumsum(axis=1)[:, :-1] < 0.5).sum(axis=1),
    ),
    "least_cost": Rule(
        "the class with the least expected quadratic cost (Domingos)",
        lambda outputs: (outputs.probabilities @ quadratic_costs(outputs.n_classes)).argmin(axis=1),
    ),
    "nearest_code": Rule(
        "the class whose error-correcting output code is nearest to the exceedances",
        lambda outputs: squared_code_distances(outputs.exceedances).argmin(axis=1),
    ),
    "first_below_half": Rule(
        "the place of the first exceedance below one half (Cheng)",
        lambda outputs: (outputs.exceedances >= 0.5).cumprod(axis=1).sum(axis=1),
    ),
    "count_above_half": Rule(
        "the number of exceedances above one half", lambda outputs: (outputs.exceedances > 0.5).sum(axis=1)
    ),
    "cut_points": Rule(
        "cuts on the expected rank, or the score, fitted for kappa on the validation part",
        _cut_points,
        takes_scores=True,
        is_fitted=True,
    ),
}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)

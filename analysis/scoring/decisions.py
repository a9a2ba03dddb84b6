"""Turn a network's raw outputs into class probabilities and predicted classes.

This file is copied into every registered model, so it imports only NumPy and the standard library.

For N images and Q classes, whose ranks are 0 to Q - 1, a head gives one of three kinds of output:

- `distribution`: the log-probability of each class, with shape (N, Q).
- `exceedance`: for each rank k but the last, the logit of "the class is above k", with shape (N, Q - 1). The
  probability of that statement is called an exceedance. Nothing forces a head's exceedances to decrease as k rises.
- `score`: one number for each image on the scale of the ranks, with shape (N,).

Equation numbers refer to Barbero-Gómez et al. (2022).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

OutputKind = Literal["distribution", "exceedance", "score"]
MAX_CANDIDATE_CUTS = 400


@dataclass(frozen=True)
class Outputs:
    """A network's raw outputs, with the quantities derived from them. A score gives only `expected_ranks`."""

    kind: OutputKind
    values: np.ndarray
    n_classes: int
    cuts: np.ndarray | None = None  # the result of `fit_cuts`, which only the rule `cut_points` needs

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Return the probability of each class, with shape (N, Q).

        Exceedances are first replaced by their running minimum, so that no class gets a negative probability.
        """
        if self.kind == "distribution":
            return _softmax(self.values)
        above = np.minimum.accumulate(self.exceedances, axis=1)
        return np.pad(above, ((0, 0), (1, 0)), constant_values=1) - np.pad(above, ((0, 0), (0, 1)))

    @cached_property
    def exceedances(self) -> np.ndarray:
        """Return the probability that the class is above each rank but the last, with shape (N, Q - 1)."""
        if self.kind == "score":
            raise ValueError("a score gives no probabilities")
        if self.kind == "exceedance":
            return np.exp(-np.logaddexp(0, -self.values.astype(np.float64)))
        return np.cumsum(self.probabilities[:, :0:-1], axis=1)[:, ::-1]

    @cached_property
    def expected_ranks(self) -> np.ndarray:
        """Return each image's mean rank, weighted by the probabilities, with shape (N,). A score is used as it is."""
        return (
            self.values.astype(np.float64) if self.kind == "score" else self.probabilities @ np.arange(self.n_classes)
        )

    @cached_property
    def ranking_scores(self) -> np.ndarray:
        """Return the values by which `auc_codes` ranks the images for each class, with shape (N, Q).

        For a distribution these are the probabilities. For exceedances they measure how near an image is to each
        class's code, and should not be read as probabilities.
        """
        if self.kind == "distribution":
            return self.probabilities
        return _softmax(-np.sqrt(squared_code_distances(self.exceedances)))


def squared_code_distances(above: np.ndarray) -> np.ndarray:
    """Return the squared distance from each image's exceedances to each class's code (equation 9).

    A class's code is the exceedances of a perfect prediction: k ones followed by zeros, for the class of rank k.
    `above` has shape (N, Q - 1), and the result has shape (N, Q).
    """
    n_classes = above.shape[1] + 1
    codes = np.tri(n_classes, n_classes - 1, k=-1)
    return np.stack([((above - code) ** 2).sum(axis=1) for code in codes], axis=1)


def quadratic_costs(n_classes: int) -> np.ndarray:
    """Return the squared difference between every two ranks, with shape (Q, Q)."""
    return np.subtract.outer(np.arange(n_classes), np.arange(n_classes)) ** 2


def fit_cuts(validation: Outputs, labels: np.ndarray) -> np.ndarray:
    """Choose the Q - 1 thresholds that turn an expected rank into a class, so that kappa on `validation` is high.

    `labels` holds the true ranks, with shape (N,). The thresholds start halfway between the ranks. Each in turn moves
    to the position between its neighbours that gives the highest quadratic weighted kappa, until none can improve it.
    """
    ranks, n_classes = validation.expected_ranks, validation.n_classes
    distinct, halfway_points = np.unique(ranks), np.arange(n_classes - 1) + 0.5
    between = (distinct[1:] + distinct[:-1]) / 2
    candidates = np.union1d(between[:: 1 + len(between) // MAX_CANDIDATE_CUTS], halfway_points)

    # Kappa is 1 - observed cost / cost expected by chance. Predicting k + 1 instead of k for the images above cut k
    # changes both costs by amounts that do not depend on the other cuts, so they are computed once for each candidate.
    costs = quadratic_costs(n_classes)
    chance = costs[labels].mean(axis=0)
    above = np.stack([(ranks[labels == label, None] > candidates).sum(axis=0) for label in range(n_classes)])
    observed_steps, chance_steps = np.diff(costs, axis=1).T @ above, np.outer(np.diff(chance), above.sum(axis=0))
    positions, cuts = np.searchsorted(candidates, halfway_points), np.arange(n_classes - 1)
    moved = True
    while moved:
        moved = False
        for cut in cuts:
            others = cuts != cut
            observed = costs[labels, 0].sum() + observed_steps[cuts, positions][others].sum() + observed_steps[cut]
            expected = chance[0] * len(labels) + chance_steps[cuts, positions][others].sum() + chance_steps[cut]
            disagreement = np.where(expected > 1e-9, observed / np.maximum(expected, 1e-9), 1)
            low, high = positions[cut - 1] if cut else 0, positions[cut + 1] if cut < cuts[-1] else len(candidates)
            best = low + disagreement[low : high + 1].argmin()
            if disagreement[best] < disagreement[positions[cut]] - 1e-12:
                positions[cut], moved = best, True
    return candidates[positions]


class Rule(NamedTuple):
    """A decision rule, whose `decide` returns the predicted rank of each image, with shape (N,)."""

    description: str  # This is shown by `ordsweep list` and on model cards, so it must be plain to a clinician.
    decide: Callable[[Outputs], np.ndarray]
    takes_scores: bool = False  # whether it also works on outputs of the kind `score`
    is_fitted: bool = False  # whether it must first be fitted on validation outputs

    def fits(self, kind: str) -> bool:
        """Return whether this rule can be applied to outputs of the given kind."""
        return kind != "score" or self.takes_scores


def _rounded_mean(outputs: Outputs) -> np.ndarray:
    return np.searchsorted(np.arange(outputs.n_classes - 1) + 0.5, outputs.expected_ranks)


def _cut_points(outputs: Outputs) -> np.ndarray:
    if outputs.cuts is None:
        raise ValueError("cut points must first be fitted on validation outputs")
    return np.searchsorted(outputs.cuts, outputs.expected_ranks)


RULES = {
    "mode": Rule("the most probable class", lambda outputs: outputs.probabilities.argmax(axis=1)),
    "rounded_mean": Rule(
        "the class nearest to the network's estimate on the scale, which is the average of the classes weighted by "
        "their probabilities, or its score if it gives only a score",
        _rounded_mean,
        takes_scores=True,
    ),
    "median": Rule(
        "the lowest class at which the probabilities, added up from the bottom of the scale, reach 50%",
        lambda outputs: (outputs.probabilities.cumsum(axis=1)[:, :-1] < 0.5).sum(axis=1),
    ),
    "least_cost": Rule(
        "the class with the lowest expected penalty, where being one class off costs 1, two classes off costs 4, three "
        "cost 9 and so on (Domingos)",
        lambda outputs: (outputs.probabilities @ quadratic_costs(outputs.n_classes)).argmin(axis=1),
    ),
    "nearest_code": Rule(
        "for each boundary between two classes, the network gives the probability that the image lies above it; the "
        "class that agrees best with all of these probabilities is chosen",
        lambda outputs: squared_code_distances(outputs.exceedances).argmin(axis=1),
    ),
    "first_below_half": Rule(
        "start at the lowest class and move up one class at a time, stopping as soon as the image is less than 50% "
        "likely to belong to a higher class (Cheng)",
        lambda outputs: (outputs.exceedances >= 0.5).cumprod(axis=1).sum(axis=1),
    ),
    "count_above_half": Rule(
        "count the boundaries between classes that the image is more than 50% likely to lie above, and move up that "
        "many classes from the lowest",
        lambda outputs: (outputs.exceedances > 0.5).sum(axis=1),
    ),
    "cut_points": Rule(
        "the class whose range contains the network's estimate on the scale (its score, or the average of the classes "
        "weighted by their probabilities); the ranges are tuned on validation images for agreement with the true "
        "classes, measured by kappa",
        _cut_points,
        takes_scores=True,
        is_fitted=True,
    ),
}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)

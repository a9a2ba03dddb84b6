"""Define and store what a report needs from a run besides its metrics."""

import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from analysis.errors import require_known_format
from analysis.scoring.predictions import Predictions

FORMAT_VERSION = 1
PROBABILITY_BINS = 200


@dataclass(frozen=True)
class RunDetails:
    """A run's confusion matrix, training curves and histograms. They are small, so thousands fit in memory."""

    confusion: np.ndarray | None = None  # shape (true classes, predicted classes)
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # by name: one value for each epoch
    # The histograms count images in equal bins from 0 to 1. The first is of the probability given to the true class.
    # The second has a row for each class, and is of the probability given to that class.
    true_class_histogram: np.ndarray | None = None  # shape (PROBABILITY_BINS,)
    class_histograms: np.ndarray | None = None  # shape (classes, PROBABILITY_BINS)

    @classmethod
    def of(cls, graded: Predictions, curves: dict[str, np.ndarray]) -> Self:
        """Summarise a run's predictions. A method that gives only a score gets no histograms."""
        if not graded.has_probabilities:
            return cls(graded.confusion, curves)
        of_true_class = graded.probabilities[np.arange(len(graded.labels)), graded.labels]
        by_class = np.stack([_histogram(column) for column in graded.probabilities.T])
        return cls(graded.confusion, curves, _histogram(of_true_class), by_class)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        stored = json.loads(content)
        require_known_format(stored.pop("format_version"), FORMAT_VERSION, "A run's details")
        curves = {name: np.array(values) for name, values in stored.pop("curves").items()}
        return cls(curves=curves, **{key: np.array(value, np.int32) for key, value in stored.items() if value})


def _histogram(probabilities: np.ndarray) -> np.ndarray:
    return np.histogram(np.clip(probabilities, 0, 1), PROBABILITY_BINS, (0, 1))[0]

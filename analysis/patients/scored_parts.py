"""Define the input of all patient-level statistics: what one trained model answered for each image of one part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from analysis.scoring.calibration import Calibration
from analysis.scoring.metrics import Graded

TEST_PART, VALIDATION_PART = "test", "validation"
WHOLE_DATASET = "all"  # This stands in place of a part where a table counts all of a dataset's images.


def is_external(part: str) -> bool:
    return part not in (TEST_PART, VALIDATION_PART, WHOLE_DATASET)


def name_test_set(dataset: str, part: str) -> str:
    return f"{dataset}'s external set {part}" if is_external(part) else dataset


@dataclass(frozen=True)
class GradedImages:
    """A model's answers for N images. `ids` and `groups` have shape (N,), in the same order as `graded`."""

    ids: np.ndarray
    groups: np.ndarray | None  # Each image's patient, or its own id if there are no patients. None if they were lost.
    graded: Graded
    attributes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # further facts, such as each image's site
    rows: np.ndarray | None = None  # in a sweep's packed dataset. The page shows these in place of `ids`.
    groups_span_parts: bool = False  # whether a patient is called the same in every part of the dataset


@dataclass(frozen=True, eq=False)
class ScoredPart:
    """One run's answers on its test part or on an external set.

    The answers are loaded only when they are needed, because those of a large study do not all fit in memory.
    """

    dataset: str
    architecture: str
    method: str
    split: int | str
    part: str  # "test", the key of an external set, or "validation" in a sweep that has no test part
    load: Callable[[], GradedImages]
    load_validation: Callable[[], GradedImages] | None = None  # the same network's answers on other images, to fit on
    calibration: Calibration | None = None  # what a registered model has had fitted already

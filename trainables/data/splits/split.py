"""Define a split, and the settings that decide what it holds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from trainables.settings import Settings


class SplitKeys(Settings):
    """The keys under `splits:` in a sweep file that decide which images go into which part."""

    test: float = Field(default=0.2, ge=0, lt=1)  # a share of all images outside the tuning part; unused with folds
    validation: float = Field(default=0.1, gt=0, lt=1)  # a share of the images that are not test images
    seed: int = Field(default=0, ge=0)
    grouped: bool = True  # whether each group, and each set of identical images, stays in one part
    official: bool = False  # whether to use the official split, so that repeats differ only in their training seed
    tuning_part: float | None = Field(default=None, gt=0, lt=1)  # a share kept for tuning and never tested on
    folds: int | None = Field(default=None, ge=2)  # the number of folds of cross-validation; None means holdouts


class Splitting(SplitKeys):
    """Everything that decides the splits of one dataset, and so belongs in a trial's id.

    Planning sets each of these two only for a dataset whose splits it improves. All other trials thus keep their ids,
    and the split of every stored trial can be made again.
    """

    drops_leaks: Literal[True] | None = None  # whether given parts or folds lose the images that leak
    rounds_evenly: Literal[True] | None = None  # whether holdouts spread their rounding along the scale


@dataclass(frozen=True)
class Split:
    """The three parts of one split. Each is an array of the dataset's row numbers, in ascending order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def seen(self) -> np.ndarray:
        """Return the rows that shape the model. Validation chooses the epoch, so it counts unless it is scored."""
        return np.concatenate([self.train, self.validation]) if len(self.test) else self.train

    @property
    def scored(self) -> np.ndarray:
        """Return the test part, or the validation part if there is none."""
        return self.test if len(self.test) else self.validation

    def within(self, rows: np.ndarray) -> "Split":
        """Turn a split of only these rows into one that has the whole dataset's row numbers."""
        return Split(rows[self.train], rows[self.validation], rows[self.test])

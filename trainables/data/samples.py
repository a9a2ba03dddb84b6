"""Everything that is known about a dataset's images apart from their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Samples:
    """A table with one row for each image, held as columns of equal length.

    `to_json` is hashed into the fingerprint, so a new field would change the id of every trial unless it is left out
    while unset, as `folds` is.
    """

    ids: list[str]
    labels: np.ndarray  # int64: the rank of each image's class, counted from 0
    n_classes: int
    groups: list[str] | None = None  # the patient or person whom each image shows
    parts: list[str] | None = None  # each image's part in the official split, one of PARTS
    digests: list[str] | None = None  # a hash of each image's original bytes; None until the images have been read
    folds: list[str] | None = None  # each image's fold, if the dataset has its own; may be empty for a test image

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counts(self) -> np.ndarray:
        """Return the number of images in each class."""
        return np.bincount(self.labels, minlength=self.n_classes)

    def take(self, rows: Sequence[int]) -> Self:
        """Return a new table that has only these rows, in this order."""

        def pick(column: list[str] | None) -> list[str] | None:
            return None if column is None else [column[row] for row in rows]

        ids, labels = [self.ids[row] for row in rows], self.labels[list(rows)]
        return type(self)(ids, labels, self.n_classes, *map(pick, (self.groups, self.parts, self.digests, self.folds)))

    def to_json(self) -> dict[str, object]:
        columns = {**vars(self), "labels": self.labels.tolist()}
        if self.folds is None:
            del columns["folds"]
        return columns

    @classmethod
    def from_json(cls, stored: dict) -> Self:
        return cls(**{**stored, "labels": np.array(stored["labels"], dtype=np.int64)})

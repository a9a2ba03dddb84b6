"""What is known of a dataset's images apart from their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Samples:
    """Columns of equal length, one row per image."""

    ids: list[str]
    labels: np.ndarray  # int64, from 0
    n_classes: int
    groups: list[str] | None = None  # the patient or person
    parts: list[str] | None = None  # the source's own split, from PARTS
    digests: list[str] | None = None  # of each image's source bytes; known once the images have been read

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.n_classes)

    def take(self, rows: Sequence[int]) -> Self:
        def pick(column: list[str] | None) -> list[str] | None:
            return None if column is None else [column[row] for row in rows]

        ids, labels = [self.ids[row] for row in rows], self.labels[list(rows)]
        return type(self)(ids, labels, self.n_classes, pick(self.groups), pick(self.parts), pick(self.digests))

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "labels": self.labels.tolist()}

    @classmethod
    def from_json(cls, stored: dict) -> Self:
        return cls(**{**stored, "labels": np.array(stored["labels"], dtype=np.int64)})

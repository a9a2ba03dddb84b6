"""Everything that is known about a dataset's cases apart from their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

PARTS = ("train", "validation", "test")
LEFT_OUT_WHILE_UNSET = ("folds", "pictures", "sizes", "files")


@dataclass(frozen=True)
class Samples:
    """A table with one row for each case, held as columns of equal length.

    A case is what has a grade. It is one image, unless the dataset has `sizes`.

    `identity` is hashed into the fingerprint, so a new field would change the id of every trial unless it is left out
    while unset, as `folds` is.
    """

    ids: list[str]
    labels: np.ndarray  # int64: the rank of each image's class, counted from 0
    n_classes: int
    groups: list[str] | None = None  # the patient or person whom each image shows
    parts: list[str] | None = None  # each image's part in the official split, one of PARTS
    digests: list[str] | None = None  # a hash of each image's original bytes; None until the images have been read
    folds: list[str] | None = None  # each image's fold, if the dataset has its own; may be empty for a test image
    # A hash of each image's decoded pixels; None until the images have been read, and in releases before 0.3.0.
    pictures: list[str] | None = None
    sizes: list[int] | None = None  # how many packed images each case has: its pictures, slices or tiles
    files: list[list[str]] | None = None  # the ids of each case's files, in the order in which they are packed

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counts(self) -> np.ndarray:
        """Return the number of images in each class."""
        return np.bincount(self.labels, minlength=self.n_classes)

    @property
    def offsets(self) -> np.ndarray:
        """Return where each case starts among the packed images, and lastly their number."""
        return np.cumsum([0, *self.sizes]) if self.sizes else np.arange(len(self) + 1)

    @property
    def copy_keys(self) -> list[str] | None:
        """Return a key for each image. Images with equal keys are copies: they have the same pixels."""
        return self.pictures or self.digests

    def has_copy_in(self, other: Self) -> np.ndarray:
        """Return for each image whether another dataset has it too, with the same bytes or the same pixels."""
        found = np.zeros(len(self), dtype=bool)
        for own, others in ((self.digests, other.digests), (self.pictures, other.pictures)):
            if own and (known := set(others or ())):
                found |= [key in known for key in own]
        return found

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Return a new table that has only these rows, in this order."""
        positions = np.asarray(rows, dtype=np.int64).tolist()

        def pick(column: list | None) -> list | None:
            return None if column is None else [column[row] for row in positions]

        ids, labels = [self.ids[row] for row in positions], self.labels[positions]
        columns = self.groups, self.parts, self.digests, self.folds, self.pictures, self.sizes, self.files
        return type(self)(ids, labels, self.n_classes, *map(pick, columns))

    def to_json(self) -> dict[str, object]:
        columns = {**vars(self), "labels": self.labels.tolist()}
        return {name: column for name, column in columns.items() if column or name not in LEFT_OUT_WHILE_UNSET}

    def identity(self) -> dict[str, object]:
        """Return what decides a trial's result.

        Of the pictures, that is only which are copies with other bytes. Their hashes may differ between decoders.
        """
        columns = self.to_json()
        if columns.pop("pictures", None) and len(set(self.pictures or ())) < len(set(self.digests or ())):
            first_row: dict[str, int] = {}
            columns["copies"] = [first_row.setdefault(key, row) for row, key in enumerate(self.pictures or ())]
        return columns

    @classmethod
    def from_json(cls, stored: dict) -> Self:
        return cls(**{**stored, "labels": np.array(stored["labels"], dtype=np.int64)})

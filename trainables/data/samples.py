"""Everything that is known about a dataset's cases apart from their pixels."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

PARTS = ("train", "validation", "test")
LEFT_OUT_WHILE_UNSET = ("folds", "pictures", "sizes", "files", "file_hashes", "shares_cut")


class Hashes(NamedTuple):
    """What a file or a case is recognised by."""

    digest: str  # a hash of its original bytes
    picture: str  # a hash of its decoded pixels, voxels or features
    of_files: list[str]  # both hashes of each of its files that is not blank

    @classmethod
    def of_file(cls, digest: str, picture: str | None) -> Self:
        """`picture` is None for a file of a single value, such as a failed exposure or a tile of bare glass.

        Two of those need not have anything to do with each other. Alone, one is known by its digest. In a case of
        several files it is not recognised at all.
        """
        return cls(digest, digest, []) if picture is None else cls(digest, picture, [digest, picture])

    @classmethod
    def of_case(cls, files: Sequence["Hashes"]) -> Self:
        """A case of one file has that file's hashes. Two cases are copies if they have the same files, in any order."""
        if len(files) == 1:
            return cls(files[0].digest, files[0].picture, [])
        digest, picture = _hash_all(file.digest for file in files), _hash_all(sorted(file.picture for file in files))
        return cls(digest, picture, [each for file in files for each in file.of_files])


def _hash_all(hashes: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(hashes).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Samples:
    """A table with one row for each case, held as columns of equal length.

    A case is what has a grade. It is one image, unless the dataset has `sizes`.

    `identity` is hashed into the fingerprint, so a new field would change the id of every trial unless it is left out
    while unset, as `folds` is.
    """

    ids: list[str]
    labels: np.ndarray  # int64: the rank of each case's class, counted from 0
    n_classes: int
    groups: list[str] | None = None  # the patient or person whom each case shows
    parts: list[str] | None = None  # each case's part in the official split, one of PARTS
    digests: list[str] | None = None  # a hash of each case's original bytes; None until the images have been read
    folds: list[str] | None = None  # each case's fold, if the dataset has its own; may be empty for a test case
    # A hash of each case's decoded pixels; None until the images have been read, and in releases before 0.3.0.
    pictures: list[str] | None = None
    # How many packed images each case has: its pictures, slices or tiles. Until it is read, a file of features is one.
    sizes: list[int] | None = None
    files: list[list[str]] | None = None  # the ids of each case's files, in the order in which they are packed
    file_hashes: list[list[str]] | None = None  # `Hashes.of_files` of each case, if any has several files
    shares_cut: list[float] | None = None  # the most that `spacing` cut away from a volume of each case

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counts(self) -> np.ndarray:
        """Return the number of cases in each class."""
        return np.bincount(self.labels, minlength=self.n_classes)

    @property
    def unit(self) -> str:
        """What a message calls one row."""
        return "case" if self.files else "image"

    @property
    def n_files(self) -> int:
        return sum(map(len, self.files)) if self.files else len(self)

    @property
    def files_per_case(self) -> tuple[int, int] | None:
        """Return the fewest and the most files that a case has, or None for single images."""
        return (min(map(len, self.files)), max(map(len, self.files))) if self.files else None

    @property
    def named_cases(self) -> list[str]:
        """Return the ids that a column or a pattern gave. Unlike a file's name, such a name may stand for a patient."""
        return [case for case, files in zip(self.ids, self.files or (), strict=False) if files != [case]]

    @property
    def offsets(self) -> np.ndarray:
        """Return where each case starts among the packed images, and lastly their number."""
        return np.cumsum([0, *self.sizes]) if self.sizes else np.arange(len(self) + 1)

    @property
    def copy_keys(self) -> list[str] | None:
        """Return a key for each case. Cases with equal keys are copies: they have the same pixels."""
        return self.pictures or self.digests

    def with_hashes(self, cases: Sequence[Hashes]) -> Self:
        """Return the table with the hashes of each of its cases, from `Hashes.of_case`."""
        digests, pictures = [case.digest for case in cases], [case.picture for case in cases]
        file_hashes = [case.of_files for case in cases]
        return replace(self, digests=digests, pictures=pictures, file_hashes=file_hashes if any(file_hashes) else None)

    def keys_of(self, row: int) -> list[str]:
        """Return all the hashes of a case and of its files. Two cases that share one have an image in common."""
        own = [column[row] for column in (self.digests, self.pictures) if column]
        return own + self.file_hashes[row] if self.file_hashes else own

    def has_copy_in(self, other: Self) -> np.ndarray:
        """Return for each case whether another dataset has one of its files, with the same bytes or the same pixels."""
        known = {key for row in range(len(other)) for key in other.keys_of(row)}
        return np.array([not known.isdisjoint(self.keys_of(row)) for row in range(len(self))], dtype=bool)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Return a new table that has only these rows, in this order."""
        positions = np.asarray(rows, dtype=np.int64).tolist()
        lists = {name: column for name, column in vars(self).items() if isinstance(column, list)}
        taken: dict = {name: [column[row] for row in positions] for name, column in lists.items()}
        return replace(self, labels=self.labels[positions], **taken)

    def to_json(self) -> dict[str, object]:
        columns = {**vars(self), "labels": self.labels.tolist()}
        return {name: column for name, column in columns.items() if column or name not in LEFT_OUT_WHILE_UNSET}

    def identity(self) -> dict[str, object]:
        """Return what decides a trial's result.

        Of the pictures, that is only which are copies with other bytes. Their hashes may differ between decoders.
        """
        columns = {name: column for name, column in self.to_json().items() if name not in ("file_hashes", "shares_cut")}
        if columns.pop("pictures", None) and len(set(self.pictures or ())) < len(set(self.digests or ())):
            first_row: dict[str, int] = {}
            columns["copies"] = [first_row.setdefault(key, row) for row, key in enumerate(self.pictures or ())]
        return columns

    @classmethod
    def from_json(cls, stored: dict) -> Self:
        return cls(**{**stored, "labels": np.array(stored["labels"], dtype=np.int64)})

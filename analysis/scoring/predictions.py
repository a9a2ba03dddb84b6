"""Define, save and load a trained network's raw outputs on one part of a split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import require_known_format
from analysis.scoring.decisions import OutputKind

FORMAT_VERSION = 2  # Version 1 has no groups.


@dataclass(frozen=True)
class Predictions:
    """A network's raw outputs for N images, with the images' true classes.

    Every decision rule and every metric is computed from these fields, so adding one needs no new training.
    """

    kind: OutputKind
    outputs: np.ndarray  # float32, with one row for each image; decisions.py gives the shape for each kind
    labels: np.ndarray  # shape (N,): the true ranks, counted from 0
    ids: np.ndarray  # shape (N,): the images' ids, as text
    n_classes: int
    groups: np.ndarray | None = None  # shape (N,): the patient of each image, as text; see `name_units`

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        np.savez_compressed(path, format_version=FORMAT_VERSION, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as stored:
            require_known_format(stored["format_version"].item(), FORMAT_VERSION, str(path))
            kind, n_classes = stored["kind"].item(), stored["n_classes"].item()
            return cls(kind, stored["outputs"], stored["labels"], stored["ids"], n_classes, stored.get("groups"))

"""Define, save and load a trained network's raw outputs on one part of a split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from analysis.errors import require_known_format
from analysis.scoring.decisions import OutputKind

FORMAT_VERSION = 3  # In versions 1 and 2, `ids` and `groups` are names, as text. Version 1 has no groups.


def number_patients(names: np.ndarray) -> np.ndarray:
    """Number a dataset's patients in the order of their first images, which says nothing about their names."""
    return pd.factorize(names)[0]


@dataclass(frozen=True)
class Predictions:
    """A network's raw outputs for N images, with the images' true classes.

    Every decision rule and every metric is computed from these fields, so adding one needs no new training. They go
    to MLflow, so they hold no name of an image or a patient.
    """

    kind: OutputKind
    outputs: np.ndarray  # float32, with one row for each image; decisions.py gives the shape for each kind
    labels: np.ndarray  # shape (N,): the true ranks, counted from 0
    ids: np.ndarray  # shape (N,): each image's row in its packed dataset
    n_classes: int
    groups: np.ndarray | None = None  # shape (N,): each image's patient, as `number_patients` numbers them

    @property
    def has_names(self) -> bool:
        return self.ids.dtype.kind == "U"

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        np.savez_compressed(path, format_version=2 if self.has_names else FORMAT_VERSION, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as stored:
            require_known_format(stored["format_version"].item(), FORMAT_VERSION, str(path))
            kind, n_classes = stored["kind"].item(), stored["n_classes"].item()
            return cls(kind, stored["outputs"], stored["labels"], stored["ids"], n_classes, stored.get("groups"))

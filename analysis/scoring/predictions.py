"""A trained network's raw outputs on one part of a split, and the file that stores them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import require_known_format
from analysis.scoring.decisions import OutputKind

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Predictions:
    """Every decision rule and metric is a function of this, so a new one needs no training."""

    kind: OutputKind
    outputs: np.ndarray  # float32, one row per image
    labels: np.ndarray  # true classes, from 0
    ids: np.ndarray  # sample ids, as text
    n_classes: int

    def save(self, path: Path) -> None:
        np.savez_compressed(path, allow_pickle=False, format_version=FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as stored:
            require_known_format(stored["format_version"].item(), FORMAT_VERSION, str(path))
            return cls(
                stored["kind"].item(), stored["outputs"], stored["labels"], stored["ids"], stored["n_classes"].item()
            )

"""Find the images of a case on which a model's grade rests, and the parts of the one that counts most.

An image's share comes from the model's own pooling. Its parts are blurred in turn (Captum's occlusion). That needs no
gradients and no choice of a layer, so it means the same for convolutional networks, transformers, ensembles and a
plugin's network. A 3D network sees a volume at once, so its slices are blurred in turn too.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from captum.attr import Occlusion
from PIL import Image, ImageFilter

from orchestrator.models.grader import Cells, Grader

IMAGES_AT_ONCE = 8


@dataclass(frozen=True)
class Explanation:
    """Why a case got its grade. The arrays have an entry for each of its pictures, slices or tiles."""

    images: np.ndarray  # as the model takes them
    shares: np.ndarray  # They add up to 1.
    ranks_alone: np.ndarray  # the expected rank of each image, if it were the whole case; of its volume, in 3D
    order: np.ndarray  # the images' positions, from the one that counts most
    # For each pixel of that image, by how many grades its surroundings raise the case's expected grade.
    changes: np.ndarray | None  # Features have no pixels.


def explain_case(grader: Grader, contents: list[Any], windows: int, cells: Cells = ()) -> Explanation:
    """Explain a case that the model can grade, given its files' contents. Each side of an image holds `windows`.

    Its variables, which `cells` holds, stay as they are throughout.
    """
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        case = _Case(grader, grader.prepare(contents), grader.encode(cells)[0], windows)
    shares = np.repeat(grader.pool(case.features, case.encoded)[1], case.per_row).astype(float)
    ranks_alone = np.repeat([case.expected_rank(row[None]) for row in case.features], case.per_row)
    if case.per_row > 1:
        shares *= np.concatenate([case.shares_of_slices(row) for row in range(len(case.features))])
    # The mean gives all images the same share. The one that pulls the grade up the most then comes first.
    order = np.lexsort((-ranks_alone, -shares))
    changes = case.changes_in(int(order[0])) if case.images.ndim > 2 else None
    return Explanation(case.images, shares, ranks_alone, order, changes)


def peak_of(changes: np.ndarray) -> tuple[int, int]:
    """Return the row and column in the middle of the patch that changes the grade the most."""
    rows, columns = np.nonzero(np.abs(changes) == np.abs(changes).max())
    return int(rows[len(rows) // 2]), int(np.median(columns[rows == rows[len(rows) // 2]]))


class _Case:
    """A case's images and features. A row of features comes from one image, or from a whole volume in a 3D network."""

    def __init__(self, grader: Grader, images: np.ndarray, encoded: np.ndarray, windows: int) -> None:
        self.grader, self.images, self.encoded, self.windows = grader, images, encoded, windows
        self.features = self._run(images)
        self.per_row = len(images) // len(self.features)
        self.thickness = max(self.per_row // windows, 1)  # of a window, in slices

    def expected_rank(self, features: np.ndarray) -> float:
        return float(self.grader.interpret(self.grader.pool(features, self.encoded)[0]).expected_ranks[0])

    def _run(self, images: np.ndarray) -> np.ndarray:
        return self.grader.run(images, np.repeat(self.encoded, len(images), axis=0))

    def shares_of_slices(self, row: int) -> np.ndarray:
        """Divide 1 among a volume's slices, by how much blurring each and its neighbours changes the grade."""
        changes = self._occlude(row, slice(0, self.per_row), self.images.shape[1:3])
        sizes = np.abs(changes[:, 0, 0]) + 1e-12
        return sizes / sizes.sum()

    def changes_in(self, position: int) -> np.ndarray:
        row, within = divmod(position, self.per_row)
        start = min(max(within - self.thickness // 2, 0), self.per_row - self.thickness)
        return self._occlude(row, slice(start, start + self.thickness), (self._side, self._side))[0]

    @property
    def _side(self) -> int:
        return max(min(self.images.shape[1:3]) // self.windows, 1)

    def _occlude(self, row: int, part: slice, window: tuple[int, ...]) -> np.ndarray:
        """Blur a window of these images of one row, moving it by half of its size. The rest of the case stays."""
        own, features = self.images[row * self.per_row : (row + 1) * self.per_row], self.features.copy()

        def expected_ranks(versions: torch.Tensor) -> torch.Tensor:
            changed = np.repeat(own[None], len(versions), axis=0)
            changed[:, part] = versions.numpy()
            ranks = []
            for new_row in self._run(changed.reshape(-1, *own.shape[1:])):
                features[row] = new_row
                ranks.append(self.expected_rank(features))
            return torch.tensor(ranks, dtype=torch.float64)

        blur = ImageFilter.GaussianBlur(self._side)
        blurred = np.stack([np.asarray(Image.fromarray(each).filter(blur)) for each in own[part]])
        images, baseline = (torch.tensor(each[None], dtype=torch.float32) for each in (own[part], blurred))
        shape = (self.thickness, *window)
        changes = Occlusion(expected_ranks).attribute(
            images,
            (*shape, 3),
            strides=(*(max(side // 2, 1) for side in shape), 3),
            baselines=baseline,
            perturbations_per_eval=max(IMAGES_AT_ONCE // self.per_row, 1),
        )
        return changes[0, ..., 0].numpy()

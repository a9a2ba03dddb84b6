"""Deliver stored features to a head: those of a frozen trunk, or those that another program computed."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trainables.data.dataset import Dataset
from trainables.features.extraction import feature_sets
from trainables.features.feature_set import open_features
from trainables.features.oversampling import MadeUp
from trainables.heartbeat import count_progress
from trainables.networks.pipeline import Pipeline
from trainables.recipe import Recipe
from trainables.training.batches import Batch, Thinning, variables_in_batches
from trainables.trial import NO_TRUNK, Trial
from trainables.world import ALONE, World


def open_views(trial: Trial, dataset: Dataset, is_external: bool = False) -> list[np.ndarray]:
    """Map a frozen trial's features into memory: those of the plain images, and then those of each view."""
    if trial.only_variables:
        return [np.empty((len(dataset.samples), 0), np.float32)]
    if trial.architecture == NO_TRUNK:
        return [dataset.images]
    needed = feature_sets(trial, dataset.fingerprint if is_external else None)
    return [open_features(dataset.find(features.file)) for features in needed]


def split_into_cases(features: np.ndarray, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Return a tensor for each case, given its number of images. Nothing is read or copied."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only, but nothing writes to it.
        rows = torch.from_numpy(features)
    images_per_row = sum(sizes) // len(rows)  # A trunk that takes volumes gives one row for all their slices.
    return rows.split([size // images_per_row for size in sizes])


class FeatureRows:
    """A frozen trial's stored views and made-up points, as one array that is read only where it is indexed.

    The first rows are the dataset's cases, and the made-up points follow them. Each further view repeats that
    numbering, `rows_per_view` later.
    """

    def __init__(self, views: list[np.ndarray], labels: np.ndarray, made_up: MadeUp | None = None) -> None:
        self._views, self._made_up = views, made_up
        own_labels = labels if made_up is None else np.concatenate([labels, labels[made_up.start]])
        self.rows_per_view, self.labels = len(own_labels), np.tile(own_labels, len(views))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if len(self._views) == 1:
            return self._read(self._views[0], rows)
        view_of_row, rows = np.divmod(rows, self.rows_per_view)
        features = np.empty((len(rows), self._views[0].shape[1]), dtype=np.float32)
        for view in np.unique(view_of_row):
            features[view_of_row == view] = self._read(self._views[view], rows[view_of_row == view])
        return features

    def _read(self, view: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self._made_up is None:
            return view.take(rows, axis=0)
        is_made_up = rows >= len(view)
        start, end, share = (column[rows[is_made_up] - len(view)] for column in self._made_up)
        features = view[np.where(is_made_up, 0, rows)]
        features[is_made_up] = view[start] + share[:, None] * (view[end] - view[start])
        return features


class FeatureCases:
    """Takes the place of a `BatchSource` for a pooling that learns, which needs the features of every image.

    Its batches point into the mapped files. So they cost no memory and no time to make, and no case has to be thinned.
    Each further view repeats the numbering of the cases.
    """

    def __init__(self, views: list[np.ndarray], labels: np.ndarray, sizes: Sequence[int], device: torch.device) -> None:
        self._cases = [case for view in views for case in split_into_cases(view, sizes)]
        self._labels, self._device = np.tile(labels.astype(np.int64), len(views)), device
        self.variables: Tensor | None = None

    def labels(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self._labels[rows]).to(self._device)

    def batches(
        self, rows: np.ndarray, size: int, world: World = ALONE, thinning: Thinning | None = None
    ) -> Iterator[Batch]:
        variables = variables_in_batches(self.variables, rows, size)
        for batch, own_variables in zip(np.split(rows, range(size, len(rows), size)), variables, strict=False):
            cases = [self._cases[row].to(self._device) for row in batch]
            yield Batch(cases, self.labels(batch), [len(case) for case in cases], own_variables)

    def outputs(
        self, network: Pipeline, rows: np.ndarray, recipe: Recipe, world: World = ALONE, *, before_head: bool = False
    ) -> Tensor:
        finish = network.case_features if before_head else network.grade
        batches = count_progress(self.batches(rows, recipe.batch_size))
        return torch.cat([finish(batch.images, None, batch.variables) for batch in batches])

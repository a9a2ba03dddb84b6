"""Set up a trial's network together with what it learns from: packed images, or a frozen trunk's stored features."""

from dataclasses import dataclass

import numpy as np
import torch

from trainables.data.dataset import Dataset
from trainables.features.extraction import feature_sets
from trainables.features.feature_set import open_features
from trainables.features.oversampling import MadeUp, oversample
from trainables.networks import cpu_rewrites
from trainables.networks.placement import move_to_device
from trainables.training.batches import BatchSource, LaneDevice
from trainables.training.network import FeatureScaler, Network
from trainables.trial import Trial
from trainables.weights.stored import StartingWeights, weights_file


class FeatureRows:
    """A frozen trial's stored views and made-up points, as one array that is read only where it is indexed.

    The first rows are the dataset's images, and the made-up points follow them. Each further view repeats that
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
            return view[rows]
        is_made_up = rows >= len(view)
        start, end, share = (column[rows[is_made_up] - len(view)] for column in self._made_up)
        features = view[np.where(is_made_up, 0, rows)]
        features[is_made_up] = view[start] + share[:, None] * (view[end] - view[start])
        return features


@dataclass(frozen=True)
class Examples:
    """A network on its device, and the source of its batches. The source's first rows are the dataset's."""

    network: Network
    n_parameters: int  # This is counted before any rewrite for the CPU, and includes blocks that are not trained.
    source: BatchSource
    labels: np.ndarray  # of each row of the source
    training_rows: np.ndarray
    n_views: int = 1  # The source repeats its rows this many times, with other features of the same images.

    def with_random_views(self, rows: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """Replace each row by the same image's row in one of the views."""
        if self.n_views == 1:
            return rows
        views = torch.randint(self.n_views, (len(rows),), generator=generator).numpy()
        return rows + views * (len(self.labels) // self.n_views)


def set_up(
    trial: Trial,
    dataset: Dataset,
    training_rows: np.ndarray,
    lane_device: LaneDevice,
    views: list[np.ndarray] | None = None,
) -> Examples:
    """Build the trial's network. For a frozen trial, `views` can take the place of its stored features."""
    if trial.frozen:
        views = views or [open_features(dataset.find(features.file)) for features in feature_sets(trial)]
        return _set_up_head(trial, dataset, training_rows, lane_device.device, views)
    samples, device = dataset.samples, lane_device.device
    weights = StartingWeights.load(dataset.find(weights_file(trial.weights))) if trial.weights else None
    network = Network(trial, samples.n_classes, dataset.size, weights)
    move_to_device(network, device, is_plugin=network.has_plugin_backbone)
    n_parameters = _count_parameters(network)
    # A plugin's backbone is not rewritten, because it may use its layers in ways that a rewrite cannot foresee.
    if device.type == "cpu" and not network.has_plugin_backbone:
        cpu_rewrites.rewrite_for_cpu(network, dataset.size)
    network.freeze_early_blocks()  # This follows the rewrite, which replaces some parameters.
    source = lane_device.batch_source(dataset.fingerprint, dataset.images, samples.labels)
    return Examples(network, n_parameters, source, samples.labels, training_rows)


def _set_up_head(
    trial: Trial, dataset: Dataset, training_rows: np.ndarray, device: torch.device, views: list[np.ndarray]
) -> Examples:
    """Set up a frozen trial. Its standardisation and any made-up points come from the training rows alone."""
    recipe, labels, plain, made_up = trial.recipe, dataset.samples.labels, views[0], None
    network = Network(trial, dataset.samples.n_classes, dataset.size, n_features=plain.shape[1], has_trunk=False)
    assert isinstance(network.neck, FeatureScaler)
    network.neck.fit(plain, training_rows)
    if recipe.sampling == "ogo_sp":
        assert recipe.ogo_neighbours and recipe.ogo_reach
        scaled = network.neck(torch.from_numpy(plain[training_rows])).numpy()
        random = np.random.default_rng(trial.seed("oversampling"))
        start, end, share = oversample(scaled, labels[training_rows], recipe.ogo_neighbours, recipe.ogo_reach, random)
        made_up = MadeUp(training_rows[start], training_rows[end], share)
        training_rows = np.concatenate([training_rows, len(labels) + np.arange(len(share))])
    rows = FeatureRows(views, labels, made_up)
    source = BatchSource(rows, rows.labels, device)
    move_to_device(network, device, is_plugin=network.has_plugin_backbone)
    return Examples(network, _count_parameters(network), source, rows.labels, training_rows, len(views))


def _count_parameters(network: Network) -> int:
    return sum(parameter.numel() for parameter in network.parameters())

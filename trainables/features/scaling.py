"""Standardise a frozen trunk's features before they reach a head."""

import math

import numpy as np
import torch
from torch import Tensor, nn

ROWS_PER_CHUNK = 4096
# A feature that hardly varies in the training part would become huge on an image where it does. Its standard deviation
# is therefore taken to be at least this share of the features' mean standard deviation.
SMALLEST_RELATIVE_DEVIATION = 0.05


class FeatureScaler(nn.Module):
    """Gives each feature a mean of 0 and a variance of 1 / features, so that a typical image's vector has length 1.

    At that length a step of Adam changes the outputs through the weights about as much as it changes a bias, threshold
    or temperature. One learning rate therefore suits every head, and every number of features.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, features: np.ndarray, training_rows: np.ndarray) -> None:
        """Measure the means and variances on the training rows alone, a chunk at a time."""
        chunks = np.array_split(training_rows, math.ceil(len(training_rows) / ROWS_PER_CHUNK))
        mean = sum(features[rows].sum(axis=0, dtype=np.float64) for rows in chunks) / len(training_rows)
        deviation = np.sqrt(sum(np.square(features[rows] - mean).sum(axis=0) for rows in chunks) / len(training_rows))
        deviation = np.maximum(deviation, SMALLEST_RELATIVE_DEVIATION * deviation.mean() or 1)
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(1 / (deviation * math.sqrt(len(deviation)))))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

"""Apply a trained network to an external test set.

The network is rebuilt from its file of weights, even straight after training. A set therefore gets the same outputs
whether it was there from the start or was added later, and cannot affect the training.
"""

import numpy as np
import torch

from analysis.scoring.predictions import Predictions, number_patients
from trainables.data.dataset import Dataset
from trainables.features.extraction import feature_sets
from trainables.features.feature_set import open_features
from trainables.heartbeat import count_progress
from trainables.networks.placement import move_to_device, strict_float32
from trainables.training.batches import BatchSource
from trainables.training.network import Network


@torch.no_grad()
@strict_float32()
def predict_external(weights: bytes, dataset: Dataset, device: torch.device) -> Predictions:
    """Return the raw outputs for all of the dataset's images. They may include values that are not finite."""
    samples = dataset.samples
    network = Network.from_safetensors(weights)
    move_to_device(network, device, is_plugin=network.has_plugin_backbone, only_predicts=True)
    features = feature_sets(network.trial, dataset.fingerprint)
    inputs = open_features(dataset.find(features[0].file)) if features else dataset.images
    # Each image is needed only once, so the set does not take the place of a dataset that is cached on the device.
    source = BatchSource(inputs, samples.labels, device)
    rows = np.arange(len(samples))
    batches = count_progress(source.batches(rows, network.trial.recipe.batch_size))
    outputs = torch.cat([network(images) for images, _ in batches]).float().cpu().numpy()
    patients = number_patients(dataset.unit_names)
    return Predictions(network.head.kind, outputs, samples.labels, rows, samples.n_classes, patients)

"""Say which features a trial needs, and compute them by running its frozen trunk over packed images."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainables.data.dataset import IMAGES_FILE, FindFile
from trainables.data.preprocessing import Preprocessing
from trainables.features.feature_set import FeatureSet, Shard, hash_each, in_whole_volumes
from trainables.heartbeat import count_progress
from trainables.networks.pipeline import MIRRORED_AXES, Pipeline
from trainables.networks.placement import move_to_device, strict_float32
from trainables.plugins.library import Library, load_backbone
from trainables.recipe import Augmentation, input_size
from trainables.settings import content_hash
from trainables.trial import NO_TRUNK, Trial
from trainables.weights.stored import StartingWeights, build_trunk, weights_file

# A CPU is fastest while a batch's activations fit in its cache. A GPU needs a large batch to be kept busy.
PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**22}


def trunk_size(trial: Trial, preprocessing: Preprocessing) -> tuple[int, ...]:
    """Return the size of what gives one row of features: a packed image, or a whole volume if the trunk takes those."""
    size = preprocessing.height, preprocessing.width
    return (preprocessing.depth, *size) if preprocessing.depth and load_backbone(trial).takes_volumes else size


def feature_sets(trial: Trial, fingerprint: str | None = None) -> list[FeatureSet]:
    """List the features on which a trial trains: those of the plain images, and then those of each view.

    With the fingerprint of an external set, list what is needed to score that set. A trial that is not frozen needs
    none, and nor does one without a trunk, whose dataset already holds features.
    """
    if not trial.frozen or trial.architecture == NO_TRUNK:
        return []
    recipe = trial.recipe
    assert trial.weights is not None
    plain = FeatureSet(
        fingerprint=fingerprint or trial.fingerprint,
        architecture=trial.architecture,
        plugin=Library(trial.plugins).plugin_that_added("BACKBONES", trial.architecture),
        weights=trial.weights,
        precision=recipe.precision,
        standardize=recipe.standardize,
        augment=Augmentation(crop=recipe.augment.crop) if recipe.augment and recipe.augment.crop else None,
        average_flips=recipe.average_flips,
        view=0,
    )
    views = range(1, (trial.views or 0) + 1) if fingerprint is None else ()
    changes = {"augment": recipe.augment, "average_flips": None}
    return [plain, *(plain.model_copy(update=changes | {"view": view}) for view in views)]


class Extractor:
    """Computes shards on one device.

    It keeps the last trunk that it built, since the next shard usually needs it too.
    """

    def __init__(self, find: FindFile, device: torch.device) -> None:
        self._find, self._device = find, device
        self._last_built: tuple[tuple[str, tuple[int, ...]], Pipeline] | None = None

    def compute(self, shard: Shard) -> np.ndarray:
        """Return the shard's features, with one row of float32 for each image, or for each volume of a 3D trunk."""
        features, pipeline = shard.features, self._pipeline(shard)
        images = _map_images(self._find(f"{features.fingerprint}/{IMAGES_FILE}"), shard)
        n_versions = 1 + len(MIRRORED_AXES.get(features.average_flips or "", []))
        fitting = PIXELS_PER_BATCH[self._device.type] // (n_versions * math.prod(shard.size))
        step = in_whole_volumes(fitting, shard.size, shard.depth)
        batches = (
            images[list(shard.rows[start : start + step])].reshape(-1, *images.shape[-3:])
            for start in count_progress(range(0, len(shard.rows), step))
        )
        with torch.inference_mode(), strict_float32():
            computed = torch.cat(
                [
                    pipeline.frozen_features(torch.from_numpy(batch).to(self._device), _generators(batch, shard))
                    for batch in batches
                ]
            )
        if not computed.isfinite().all():
            raise ValueError(f"{features.architecture} gives features that are not finite in {features.precision}")
        return computed.cpu().numpy()

    def _pipeline(self, shard: Shard) -> Pipeline:
        features = shard.features
        if self._last_built is None or self._last_built[0] != (features.key, shard.size):
            self._last_built = None  # This frees the earlier trunk before the next is built.
            backbone = Library(filter(None, [features.plugin])).backbone(features.architecture)
            weights = StartingWeights.load(self._find(weights_file(features.weights)))
            trunk = build_trunk(backbone, input_size(shard.size, features.augment), weights, frozen=True)
            pipeline = Pipeline(
                trunk.module,
                nn.Identity(),
                precision=features.precision,
                augmentation=features.augment,
                standardize=features.standardize,
                normalisation=trunk.normalisation,
                average_flips=features.average_flips,
                depth=shard.depth,
                takes_volumes=len(shard.size) == 3,
            )
            move_to_device(pipeline, self._device, is_plugin=features.plugin is not None, only_predicts=True)
            self._last_built = (features.key, shard.size), pipeline.eval()
        return self._last_built[1]


def _generators(images: np.ndarray, shard: Shard) -> list[torch.Generator] | None:
    """Seed each picture's or volume's view with its own pixels, so that it is the same in any dataset."""
    if not shard.features.view:
        return None
    seeds = (content_hash([shard.features.view, each.hex()]) for each in hash_each(images, shard.depth))
    return [torch.Generator().manual_seed(int(seed, 16) >> 1) for seed in seeds]


def _map_images(path: Path, shard: Shard) -> np.ndarray:
    """The pixels are mapped anew for each shard, so that a worker's memory does not grow with the dataset."""
    return np.memmap(path, np.uint8, "r", shape=(shard.rows[-1] + 1, *shard.size, 3))

"""A backbone's trunk joined to a method's head, and the file that stores its weights."""

from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from analysis.errors import require_format
from trainables.augmentation import augment, central_crop
from trainables.backbones import Block
from trainables.checkpoint import metadata_of, storable
from trainables.library import backbone_of, method_of
from trainables.trial import Trial

WEIGHTS_FORMAT_VERSION = 1
SMALLEST_DEVIATION = 1 / 255  # so that a channel of one colour is not divided by zero


class Network(nn.Module):
    """N x H x W x 3 uint8 images to raw outputs."""

    normalisation: Tensor | None

    def __init__(self, trial: Trial, n_classes: int) -> None:
        super().__init__()
        self._trial = trial
        self._n_classes = n_classes
        self._backbone = backbone_of(trial)
        torch.manual_seed(trial.seed("trunk"))
        self.trunk = self._backbone.trunk()
        torch.manual_seed(trial.seed("head"))
        self.head = method_of(trial).build_head(self._backbone, n_classes, trial.parameters)
        normalisation = self._backbone.normalisation
        self.register_buffer("normalisation", torch.tensor(normalisation)[..., None, None] if normalisation else None)

    def forward(self, images: Tensor, augmenting: torch.Generator | None = None) -> Tensor:
        recipe, pixels = self._trial.recipe, images.permute(0, 3, 1, 2).float() / 255
        if recipe.augment and augmenting:
            pixels = augment(pixels, recipe.augment, augmenting)
        elif recipe.augment and recipe.augment.crop:
            pixels = central_crop(pixels, recipe.augment.crop)
        if recipe.standardize:
            deviation, mean = torch.std_mean(pixels, dim=(2, 3), correction=0, keepdim=True)
            pixels = (pixels - mean) / deviation.clamp(min=SMALLEST_DEVIATION)
        elif self.normalisation is not None:
            pixels = (pixels - self.normalisation[0]) / self.normalisation[1]
        features = self.trunk(pixels)
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features.float())  # thresholds and logarithms need float32

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The parameters with and without L2. A head's own, such as thresholds, never have it."""
        blocks = [module for module in self.head.modules() if isinstance(module, Block)]
        with_l2 = [b.hidden for b in blocks] if self._backbone.decays_hidden_layers_only else [self.trunk, *blocks]
        decayed = {id(parameter) for module in with_l2 for parameter in module.parameters()}
        return [
            {
                "params": [parameter for parameter in self.parameters() if id(parameter) in decayed],
                "weight_decay": self._trial.recipe.weight_decay,
            },
            {"params": [parameter for parameter in self.parameters() if id(parameter) not in decayed]},
        ]

    @classmethod
    def from_safetensors(cls, content: bytes) -> Self:
        """On the CPU, and ready to predict."""
        with torch.random.fork_rng(devices=[]):  # building one seeds torch
            network = cls(trial_of(content), int(metadata_of(content)["n_classes"]))
        network.load_state_dict(safetensors.torch.load(content))
        return network.eval()

    def to_safetensors(self) -> bytes:
        """Plain tensors, with what is needed to build the network again in the file's metadata."""
        metadata = {
            "format_version": str(WEIGHTS_FORMAT_VERSION),
            "trial": self._trial.model_dump_json(),
            "n_classes": str(self._n_classes),
        }
        return safetensors.torch.save(storable(self.state_dict()), metadata)


def trial_of(weights: bytes) -> Trial:
    metadata = metadata_of(weights)
    require_format(int(metadata["format_version"]), WEIGHTS_FORMAT_VERSION, "This file of weights")
    return Trial.model_validate_json(metadata["trial"])

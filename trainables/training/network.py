"""A backbone's trunk joined to a method's head, and the file that stores its weights."""

from typing import Any, Self

import safetensors.torch
import torch

from analysis.errors import require_known_format
from trainables.methods.heads import Head
from trainables.networks.backbones import Block
from trainables.networks.pipeline import Pipeline
from trainables.plugins.library import backbone_of, method_of
from trainables.training.checkpoint import metadata_of, storable
from trainables.trial import Trial

WEIGHTS_FORMAT_VERSION = 1


class Network(Pipeline):
    head: Head

    def __init__(self, trial: Trial, n_classes: int) -> None:
        backbone, recipe = backbone_of(trial), trial.recipe
        torch.manual_seed(trial.seed("trunk"))
        trunk = backbone.trunk()
        torch.manual_seed(trial.seed("head"))
        super().__init__(
            trunk,
            method_of(trial).build_head(backbone, n_classes, trial.parameters),
            precision=recipe.precision,
            augmentation=recipe.augment,
            standardize=recipe.standardize,
            normalisation=backbone.normalisation,
        )
        self._trial, self._n_classes, self._backbone = trial, n_classes, backbone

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
        trial = trial_of(content).model_copy(update={"pretrained": False})  # so that nothing is downloaded
        with torch.random.fork_rng(devices=[]):  # building one seeds torch
            network = cls(trial, int(metadata_of(content)["n_classes"]))
        tensors = safetensors.torch.load(content)
        network.normalisation = tensors.get("normalisation")
        network.load_state_dict(tensors)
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
    require_known_format(int(metadata["format_version"]), WEIGHTS_FORMAT_VERSION, "This file of weights")
    return Trial.model_validate_json(metadata["trial"])

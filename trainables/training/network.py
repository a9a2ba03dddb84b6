"""A backbone's trunk joined to a method's head, and the file that stores its weights."""

from typing import Any, Self

import safetensors.torch
import torch

from analysis.errors import require_known_format
from trainables.methods.heads import Head
from trainables.networks.backbones import Block
from trainables.networks.pipeline import Pipeline
from trainables.plugins.library import load_backbone, load_method
from trainables.training.checkpoint import Tensors, copy_for_saving, metadata_of
from trainables.trial import Trial

WEIGHTS_FORMAT_VERSION = 1


class Network(Pipeline):
    """The network of one trial. Building it seeds torch's global generator, once for the trunk and once for the head.

    On a given split, every method therefore starts from the same trunk.
    """

    head: Head

    def __init__(self, trial: Trial, n_classes: int) -> None:
        backbone, recipe = load_backbone(trial), trial.recipe
        torch.manual_seed(trial.seed("trunk"))
        trunk = backbone.trunk()
        torch.manual_seed(trial.seed("head"))
        super().__init__(
            trunk,
            load_method(trial).build_head(backbone, n_classes, trial.parameters),
            precision=recipe.precision,
            augmentation=recipe.augment,
            standardize=recipe.standardize,
            normalisation=backbone.normalisation,
        )
        self._trial, self._n_classes, self._backbone = trial, n_classes, backbone

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's two parameter groups: the one with weight decay, and the one without.

        Parameters that a head adds outside its blocks, such as thresholds, never have weight decay.
        """
        blocks = [module for module in self.head.modules() if isinstance(module, Block)]
        decayed_modules = (
            [block.hidden for block in blocks] if self._backbone.decays_hidden_layers_only else [self.trunk, *blocks]
        )
        decayed = {id(parameter) for module in decayed_modules for parameter in module.parameters()}
        return [
            {
                "params": [parameter for parameter in self.parameters() if id(parameter) in decayed],
                "weight_decay": self._trial.recipe.weight_decay,
            },
            {"params": [parameter for parameter in self.parameters() if id(parameter) not in decayed]},
        ]

    def copy_weights(self) -> Tensors:
        """Return a copy of the state dict that further training will not change. It stays on the same device."""
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    @classmethod
    def from_safetensors(cls, content: bytes) -> Self:
        """Rebuild a network from the bytes that `to_safetensors` gave. It is on the CPU and in evaluation mode."""
        # The file holds all the weights, so pretrained ones need not be downloaded.
        trial = read_trial(content).model_copy(update={"pretrained": False})
        with torch.random.fork_rng(devices=[]):  # Building a network would otherwise reseed the caller's generator.
            network = cls(trial, int(metadata_of(content)["n_classes"]))
        tensors = safetensors.torch.load(content)
        network.normalisation = tensors.get("normalisation")
        network.load_state_dict(tensors)
        return network.eval()

    def to_safetensors(self) -> bytes:
        """Return the weights as a safetensors file. Its metadata holds what is needed to build the network again."""
        metadata = {
            "format_version": str(WEIGHTS_FORMAT_VERSION),
            "trial": self._trial.model_dump_json(),
            "n_classes": str(self._n_classes),
        }
        return safetensors.torch.save(copy_for_saving(self.state_dict()), metadata)


def read_trial(weights: bytes) -> Trial:
    """Return the trial that is recorded in a file of weights."""
    metadata = metadata_of(weights)
    require_known_format(int(metadata["format_version"]), WEIGHTS_FORMAT_VERSION, "This file of weights")
    return Trial.model_validate_json(metadata["trial"])

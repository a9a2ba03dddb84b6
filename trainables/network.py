"""A backbone's trunk joined to a method's head, and the file that stores its weights."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainables.backbones import BACKBONES, Block
from trainables.methods import METHODS
from trainables.trial import Trial

WEIGHTS_FORMAT_VERSION = 1


class Network(nn.Module):
    """N x H x W x 3 uint8 images to raw outputs."""

    def __init__(self, trial: Trial, n_classes: int) -> None:
        super().__init__()
        self._trial = trial
        self._n_classes = n_classes
        self._backbone = BACKBONES[trial.architecture]
        torch.manual_seed(trial.seed("trunk"))
        self.trunk = self._backbone.trunk()
        torch.manual_seed(trial.seed("head"))
        self.head = METHODS[trial.method].head(self._backbone, n_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(images.permute(0, 3, 1, 2).float() / 255))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The parameters with and without L2. A head's own, such as thresholds, never have it."""
        blocks = [module for module in self.head.modules() if isinstance(module, Block)]
        with_l2 = [b.hidden for b in blocks] if self._backbone.decays_hidden_layers_only else [self.trunk, *blocks]
        decayed = {id(parameter) for module in with_l2 for parameter in module.parameters()}
        strength = self._trial.recipe.weight_decay
        return [
            {
                "params": [parameter for parameter in self.parameters() if id(parameter) in decayed],
                "weight_decay": self._backbone.weight_decay if strength is None else strength,
            },
            {"params": [parameter for parameter in self.parameters() if id(parameter) not in decayed]},
        ]

    def to_safetensors(self) -> bytes:
        """Plain tensors, with what is needed to build the network again in the file's metadata."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        metadata = {
            "format_version": str(WEIGHTS_FORMAT_VERSION),
            "trial": self._trial.model_dump_json(),
            "n_classes": str(self._n_classes),
        }
        return safetensors.torch.save(tensors, metadata)

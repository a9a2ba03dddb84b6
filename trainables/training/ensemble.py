"""Several trained networks of one architecture and method, whose answers are averaged."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from analysis.scoring.decisions import OutputKind
from trainables.training.checkpoint import copy_for_saving, select_prefix
from trainables.training.network import Network
from trainables.training.weights_header import MEMBERS_KEY, metadata_of, read_trial


def average_outputs(kind: OutputKind, outputs: Tensor) -> Tensor:
    """Average the members' raw outputs, which are stacked on the first axis, into raw outputs of the same kind.

    It is the probabilities that are averaged, so one member that is very sure cannot outvote the others.
    """
    if kind == "distribution":
        return outputs.logsumexp(dim=0) - math.log(len(outputs))
    if kind == "exceedance":
        return functional.logsigmoid(outputs).logsumexp(dim=0) - functional.logsigmoid(-outputs).logsumexp(dim=0)
    return outputs.mean(dim=0)


class Ensemble(nn.Module):
    """Takes and gives what its members do. Of frozen members only the first has the trunk, whose features all use."""

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.images_per_row = members[0].images_per_row
        # Each member has its own scaling and categories, so it takes its own inputs for the same variables.
        self.variables = tuple(variable for member in members for variable in member.variables)

    def forward(self, images: Tensor, variables: Tensor | None = None) -> Tensor:
        return self.grade(self.features(images), variables)

    def features(self, images: Tensor) -> Tensor:
        """Return the features of each trunk, side by side."""
        if self.members[0].trial.frozen:
            return self.members[0].features(images)
        return torch.cat([member.features(images) for member in self.members], dim=1)

    def grade(self, features: Tensor, variables: Tensor | None = None) -> Tensor:
        widths = [sum(variable.width for variable in member.variables) for member in self.members]
        inputs = [None] * len(widths) if variables is None else variables.split(widths, dim=1)
        outputs = [
            member.grade(own, variables=own_inputs)
            for (member, own), own_inputs in zip(self._with_own(features), inputs, strict=True)
        ]
        return average_outputs(self.members[0].head.kind, torch.stack(outputs))

    def shares(self, features: Tensor) -> Tensor:
        return torch.stack([member.shares(own) for member, own in self._with_own(features)]).mean(dim=0)

    def _with_own(self, features: Tensor) -> Iterator[tuple[Network, Tensor]]:
        """Pair each member with its part of the features."""
        count = len(self.members)
        parts = [features] * count if self.members[0].trial.frozen else features.chunk(count, dim=1)
        return zip(self.members, parts, strict=True)

    def to_safetensors(self) -> bytes:
        members = json.dumps([member.metadata for member in self.members])
        metadata = self.members[0].metadata | {MEMBERS_KEY: members}
        return safetensors.torch.save(copy_for_saving(self.members.state_dict()), metadata)


def load_model(weights: bytes) -> Network | Ensemble:
    """Rebuild whichever a model's file of weights holds. It is on the CPU and in evaluation mode."""
    read_trial(weights)  # This refuses a later format.
    if (members := metadata_of(weights).get(MEMBERS_KEY)) is None:
        return Network.from_safetensors(weights)
    tensors = safetensors.torch.load(weights)
    return Ensemble(
        [Network.restore(each, select_prefix(f"{index}.", tensors)) for index, each in enumerate(json.loads(members))]
    ).eval()

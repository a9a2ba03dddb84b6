"""Several trained networks of one architecture and method, whose answers are averaged."""

import json
import math
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from analysis.scoring.decisions import OutputKind
from trainables.training.checkpoint import copy_for_saving, metadata_of, select_prefix
from trainables.training.network import Network, read_trial
from trainables.trial import Trial

MEMBERS_KEY = "members"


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

    def forward(self, images: Tensor) -> Tensor:
        first, *others = self.members
        if first.trial.frozen:
            features = first.features(images)
            outputs = [first.head(first.neck(features)), *(member(features) for member in others)]
        else:
            outputs = [member(images) for member in self.members]
        return average_outputs(first.head.kind, torch.stack(outputs))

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


def read_trials(weights: bytes) -> list[Trial]:
    """Return the trial of a model's network, or of each member of its ensemble."""
    first, members = read_trial(weights), json.loads(metadata_of(weights).get(MEMBERS_KEY, "[]"))
    return [first, *(Trial.model_validate_json(member["trial"]) for member in members[1:])]

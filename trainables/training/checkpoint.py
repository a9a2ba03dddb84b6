"""How far a trial has come, and the file that lets another machine go on from there.

Every epoch seeds its own random streams from its number, so the epochs done are also the random state.
"""

import json
import struct
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from analysis.errors import require_known_format
from trainables.outcome import Epoch

FORMAT_VERSION = 1
Tensors = dict[str, Tensor]


class DamagedCheckpoint(ValueError):
    pass


@dataclass(frozen=True)
class Best:
    epoch: int
    cost: float  # the monitored value, turned so that less is better
    weights: Tensors


@dataclass(frozen=True)
class Checkpoint:
    trial_id: str
    best: Best
    epochs: list[Epoch] = field(default_factory=list)
    seconds: float = 0.0
    state: Tensors = field(default_factory=dict)  # of the network and its optimiser

    def to_bytes(self) -> bytes:
        progress = {
            "format_version": FORMAT_VERSION,
            "trial_id": self.trial_id,
            "epochs": [vars(epoch) for epoch in self.epochs],
            "seconds": self.seconds,
            "best_epoch": self.best.epoch,
            "best_cost": self.best.cost,
        }
        tensors = prefixed("best.", self.best.weights) | prefixed("state.", self.state)
        return safetensors.torch.save(storable(tensors), {"progress": json.dumps(progress)})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Checkpoint":
        try:
            progress = json.loads(metadata_of(content)["progress"])
            require_known_format(progress["format_version"], FORMAT_VERSION, "This trial's checkpoint")
            tensors = safetensors.torch.load(content)
        except (ValueError, KeyError, struct.error, safetensors.SafetensorError) as error:
            raise DamagedCheckpoint(str(error)) from error
        return cls(
            progress["trial_id"],
            Best(progress["best_epoch"], progress["best_cost"], under("best.", tensors)),
            [Epoch(**epoch) for epoch in progress["epochs"]],
            progress["seconds"],
            under("state.", tensors),
        )


def metadata_of(content: bytes) -> dict[str, str]:
    """A safetensors file starts with its header's length and its header."""
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length])["__metadata__"]


def storable(tensors: Tensors) -> Tensors:
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

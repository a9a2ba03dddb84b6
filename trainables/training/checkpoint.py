"""Files of named tensors, and checkpoints, which let any machine resume a trial from the end of an epoch.

A checkpoint needs no random state, because every epoch seeds its random generators afresh from its own number.
"""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from analysis.errors import require_known_format
from trainables.outcome import Epoch
from trainables.training.weights_header import metadata_of

Tensors = dict[str, Tensor]
FORMAT_VERSION = 1


def copy_for_saving(tensors: Tensors) -> Tensors:
    """Return contiguous copies on the CPU. safetensors refuses tensors that share memory or are not contiguous."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with the prefix, with the prefix removed from their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class DamagedCheckpoint(ValueError):
    """Raised when bytes cannot be read as a checkpoint, for example because the file was cut short."""


@dataclass(frozen=True)
class BestEpoch:
    """The best epoch so far, with the network's weights at its end."""

    epoch: int
    cost: float  # the monitored value, negated if necessary so that lower is better
    weights: Tensors


@dataclass(frozen=True)
class Checkpoint:
    """Everything that is needed to resume a trial. It is stored as one safetensors file."""

    trial_id: str
    best: BestEpoch
    epochs: list[Epoch] = field(default_factory=list)
    seconds: float = 0.0  # the time spent on the trial so far
    state: Tensors = field(default_factory=dict)  # the current state of the network, optimiser and loss scaler

    def write(self, path: Path) -> None:
        """Write the file. This holds one copy of the tensors in the host's memory, where bytes would take three."""
        progress = {
            "format_version": FORMAT_VERSION,
            "trial_id": self.trial_id,
            "epochs": [epoch.as_row() for epoch in self.epochs],
            "seconds": self.seconds,
            "best_epoch": self.best.epoch,
            "best_cost": self.best.cost,
        }
        tensors = add_prefix("best.", self.best.weights) | add_prefix("state.", self.state)
        safetensors.torch.save_file(copy_for_saving(tensors), path, {"progress": json.dumps(progress)})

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
            BestEpoch(progress["best_epoch"], progress["best_cost"], select_prefix("best.", tensors)),
            [Epoch.from_row(epoch) for epoch in progress["epochs"]],
            progress["seconds"],
            select_prefix("state.", tensors),
        )

"""Optimiser steps. Nothing here reads a value back from the device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainables.networks.pipeline import Pipeline
from trainables.training.batches import Batch


class Stepper:
    """`momentum` is None for Adam, and otherwise SGD's."""

    def __init__(self, network: Pipeline, groups: list[dict[str, Any]], lr: float, momentum: float | None) -> None:
        self.network = network
        self.optimizer: torch.optim.Optimizer
        if momentum is None:
            self.optimizer = torch.optim.Adam(groups, lr, fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, lr, momentum, nesterov=momentum > 0, fused=True)
            # Left to itself it starts from uninitialised memory, if the scaler skips the first step.
            for parameter in self.parameters if momentum else []:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=network.precision == "float16")

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def run(
        self, batches: Iterable[Batch], loss: Callable[[Tensor, Tensor], Tensor], augmenting: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """A step for each batch. Returns all the outputs, and each batch's loss."""
        self.network.train()
        seen, losses = [], []
        for images, labels in batches:
            self.optimizer.zero_grad()
            outputs = self.network(images, augmenting)
            value = loss(outputs, labels)
            self.scaler.scale(value).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            seen.append(outputs.detach())
            losses.append(value.detach())
        return torch.cat(seen), torch.stack(losses)

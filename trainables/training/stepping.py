"""Take optimiser steps. Nothing here reads a value back from the device, so the host never waits for a GPU."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainables.networks.pipeline import Pipeline
from trainables.training.batches import Batch


class Stepper:
    """A network's optimiser and loss scaler. It uses Adam if `momentum` is None, and otherwise SGD."""

    def __init__(self, network: Pipeline, groups: list[dict[str, Any]], lr: float, momentum: float | None) -> None:
        self.network = network
        self.optimizer: torch.optim.Optimizer
        if momentum is None:
            self.optimizer = torch.optim.Adam(groups, lr, fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, lr, momentum, nesterov=momentum > 0, fused=True)
            # The momentum is set to zero here. If the loss scaler skipped the first step, fused SGD would otherwise
            # start from uninitialised memory.
            for parameter in self.parameters if momentum else []:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=network.precision == "float16")

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def run(
        self,
        batches: Iterable[Batch],
        loss: Callable[[Tensor, Tensor], Tensor],
        augment_generator: torch.Generator | None,
    ) -> tuple[Tensor, Tensor]:
        """Take one step for each batch. Return the outputs for all the images, and the loss of each batch."""
        self.network.train()
        batch_outputs, batch_losses = [], []
        for images, labels in batches:
            self.optimizer.zero_grad()
            outputs = self.network(images, augment_generator)
            value = loss(outputs, labels)
            self.scaler.scale(value).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            batch_outputs.append(outputs.detach())
            batch_losses.append(value.detach())
        return torch.cat(batch_outputs), torch.stack(batch_losses)

"""Take optimiser steps. Nothing here reads a value back from the device, so the host never waits for a GPU."""

import copy
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainables.methods.objective import Forward
from trainables.networks.pipeline import Pipeline
from trainables.training.batches import Batch
from trainables.training.replica import Replica

if TYPE_CHECKING:
    from trainables.recipe import Recipe


class WeightAverage:
    """A copy of a network that holds an exponential moving average of its weights and of its running statistics."""

    def __init__(self, network: Pipeline, decay: float) -> None:
        self.network, self.steps, self._decay = copy.deepcopy(network), 0, decay
        self._averages, self._values = (_changing_tensors(each) for each in (self.network, network))

    @torch.no_grad()
    def update(self) -> None:
        self.steps += 1
        # The average forgets faster at first, so that a short training is not held back by its starting weights.
        decay = min(self._decay, self.steps / (self.steps + 9))
        torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(self._averages, self._values, None)


def _changing_tensors(network: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in network.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return [*(parameter for parameter in network.parameters() if parameter.requires_grad), *statistics]


class Stepper:
    """A network's optimiser and loss scaler, and the average of its weights if it keeps one.

    The recipe must be resolved. Each of the optimiser's `groups` may have an `lr_factor`. A worker that does not train
    alone needs the network's `replica`.
    """

    def __init__(
        self, network: Pipeline, groups: list[dict[str, Any]], recipe: "Recipe", replica: Replica | None = None
    ) -> None:
        self.network, self._recipe, self._replica = network, recipe, replica or Replica(network)
        self.optimizer: torch.optim.Optimizer
        if (momentum := recipe.momentum) is None:
            adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
            self.optimizer = adam(groups, recipe.lr, weight_decay=0, fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, recipe.lr, momentum, nesterov=momentum > 0, fused=True)
            # The momentum is set to zero here. If the loss scaler skipped the first step, fused SGD would otherwise
            # start from uninitialised memory.
            for parameter in self.parameters if momentum else []:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=network.precision == "float16")
        self.average = WeightAverage(network, recipe.weight_averaging) if recipe.weight_averaging else None
        self._set_lr(recipe.lr)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def run(
        self,
        batches: Iterable[Batch],
        loss: Callable[[Forward], Tensor],
        augment_generator: torch.Generator | None,
        lr_after: Callable[[int], Any] | None = None,
        after_batch: Callable[[Forward], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Train on the batches. Return the outputs for all the cases, and the loss of each batch.

        `lr_after` gives a step's learning rate from the number of cases so far, including the step's own.
        """
        self.network.train()
        batch_outputs, batch_losses, n_cases, remaining = [], [], 0, iter(batches)
        while in_step := list(islice(remaining, self._recipe.accumulate or 1)):
            cases_in_step = sum(len(batch.labels) for batch in in_step)
            n_cases += cases_in_step
            if lr_after is not None:
                self._set_lr(lr_after(n_cases))
            self.optimizer.zero_grad()
            for number, batch in enumerate(in_step, 1):
                with self._replica.batch(ends_step=number == len(in_step)):
                    forward, value = self._forward(batch, loss, augment_generator)
                    is_whole = self._recipe.reduction == "sum" or len(in_step) == 1
                    weighted = value if is_whole else value * (len(batch.labels) / cases_in_step)
                    self.scaler.scale(weighted.sum()).backward()  # A stack has a loss for each of its heads.
                if after_batch is not None:
                    after_batch(forward)
                batch_outputs.append(forward.outputs.detach())
                batch_losses.append(value.detach())
            self._step()
        return torch.cat(batch_outputs), torch.stack(batch_losses)

    def _forward(
        self, batch: Batch, loss: Callable[[Forward], Tensor], augment_generator: torch.Generator | None
    ) -> tuple[Forward, Tensor]:
        forward = self._replica(batch, augment_generator)
        return forward, loss(forward)

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_factor", 1)

    def _step(self) -> None:
        if self._recipe.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self._recipe.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average is not None:
            self.average.update()

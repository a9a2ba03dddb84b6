"""Train the heads of several frozen trials at once.

Alone, a head's step is nearly all overhead. A stack holds each parameter of all its heads in one tensor, and
`torch.vmap` applies the head and the loss, as they are written for one, to all of them. Each member keeps its own
batches, class weights, learning rate and weight decay.
"""

import copy
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainables.heartbeat import count_progress
from trainables.methods.heads import HEADS, Gaussian, LearntAnchors, Reweighted
from trainables.methods.objective import Forward
from trainables.networks.pipeline import Pipeline
from trainables.outcome import Epoch
from trainables.training.batches import Batch, BatchSource
from trainables.training.stepping import Stepper
from trainables.training.trainer import Trainer

SMALLEST_STACK = 3  # Fewer heads are faster alone.
BYTES_PER_READ = 2**26  # The features of several steps are read at once.
# Training these heads magnifies rounding until it acts like another seed. A stack's rounding depends on its members.
UNSTABLE_HEADS = (LearntAnchors, Gaussian)


def can_stack(trainer: Trainer) -> bool:
    """Return whether a frozen trial learns only a built-in head, from nothing but its outputs and the labels.

    A plugin's head may keep state or draw random numbers in ways that a stack would get wrong without any error.
    """
    head = trainer.network.head
    return (
        type(head) in HEADS.values()
        and not isinstance(head, (Reweighted, *UNSTABLE_HEADS))
        and isinstance(trainer.examples.source, BatchSource)
        and all(trainer.is_plain)
    )


class Stack:
    """Trains the heads of trainers that have begun the same stage, and take as many steps in an epoch.

    Each trainer's own parameters become views of the stack's, so it validates and saves them as if it were alone.
    """

    def __init__(self, trainers: list[Trainer]) -> None:
        self._trainers, self._stepper = trainers, _StackedStepper(trainers)

    def keep(self, trainers: list[Trainer]) -> None:
        """Go on with only these members. The others' weights then stay as they are."""
        if trainers and trainers != self._trainers:
            rows, state = [self._trainers.index(each) for each in trainers], self._stepper.optimizer.state_dict()
            for moments in state["state"].values():
                moments |= {name: value[rows] for name, value in moments.items() if name != "step"}
            self._trainers, self._stepper = trainers, _StackedStepper(trainers)
            self._stepper.optimizer.load_state_dict(state)

    def run_epoch(self, numbers: list[int]) -> list[tuple[Epoch, float] | None]:
        """Return what each member's `run_epoch` would, for the epoch with its number."""
        members = [
            (each, number, each.epoch_rows(number)) for each, number in zip(self._trainers, numbers, strict=True)
        ]

        def lr_after(done: int) -> list[float]:
            return [each.trial.recipe.lr_at(number, min(1, done / len(rows))) for each, number, rows in members]

        batches, random_state = count_progress(self._batches([rows for *_, rows in members])), _random_state()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*performance")  # vmap has slower forms of a few operations.
            outputs, losses = self._stepper.run(batches, self._trainers[0].batch_loss, None, lr_after)
        if _random_state() != random_state:  # vmap itself refuses torch's random numbers.
            raise ValueError("a loss that draws random numbers cannot be stacked")
        if self._trainers[0].trial.plugins:
            _require_same_loss(self._trainers[0], members[0][2], outputs[:, 0], losses[0, 0])
        results = []
        for index, (trainer, number, rows) in enumerate(members):
            trainer.seed_epoch(number)  # for a plugin's metric
            terms = trainer.training_terms(outputs[: len(rows), index], losses[:, index], rows)
            results.append(trainer.end_epoch(number, terms))
        return results

    def _batches(self, orders: list[np.ndarray]) -> Iterator[Batch]:
        """Yield what the heads get in each step, as cases x members. `sizes` counts each member's cases.

        A member's last batch may be shorter than another's, and is then filled up with rows that are never used.
        """
        size, longest = self._trainers[0].trial.recipe.batch_size, max(map(len, orders))
        sizes = ([min(size, len(order) - start) for order in orders] for start in range(0, longest, size))
        one_row, _ = next(self._trainers[0].head_inputs(orders[0][:1], 1))
        step_bytes = one_row.nbytes * size * len(orders)
        rows_per_read = size * max(1, BYTES_PER_READ // step_bytes)
        # The candidates of one split get the same inputs, so those are read once.
        keys = [
            (trainer.trial.split, trainer.network.variable_scale, order.tobytes())
            for trainer, order in zip(self._trainers, orders, strict=True)
        ]
        reads = {
            key: trainer.head_inputs(np.resize(order, longest), rows_per_read)
            for key, trainer, order in zip(keys, self._trainers, orders, strict=True)
        }
        for pieces in zip(*reads.values(), strict=True):
            by_key = dict(zip(reads, pieces, strict=True))
            of_members = [by_key[key] for key in keys]
            inputs, labels = (torch.stack(each).transpose(0, 1).split(size) for each in zip(*of_members, strict=True))
            yield from map(Batch, inputs, labels, sizes)


class _StackedStepper(Stepper):
    """Takes steps with the stacked parameters of the trainers' heads.

    An optimiser has one learning rate and one weight decay for a whole tensor, and each member needs its own. So it
    works at a rate of 1 on tensors of changes, and each member then moves by its own rate times its change.
    """

    def __init__(self, trainers: list[Trainer]) -> None:
        heads, self._device = [trainer.network.head for trainer in trainers], trainers[0].device
        self._weights, _ = torch.func.stack_module_state(heads)
        for index, head in enumerate(heads):
            for name, own in head.named_parameters():
                own.data = self._weights[name].data[index]
        self._head = copy.deepcopy(heads[0])
        for layer in self._head.modules():
            if isinstance(layer, nn.Linear):
                layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        self._class_weights = torch.stack([trainer.class_weights for trainer in trainers])
        self._decays = torch.tensor([_weight_decays(trainer) for trainer in trainers], device=self._device).T
        self._changes = [torch.zeros_like(weights) for weights in self._weights.values()]
        groups = [{"params": self._changes, "lr": 1}]
        super().__init__(Pipeline(nn.Identity(), self._head), groups, trainers[0].trial.recipe)

    def _forward(self, batch: Batch, loss: Callable[..., Tensor], _: torch.Generator | None) -> tuple[Forward, Tensor]:
        """Return all the outputs, and each member's loss."""

        @partial(torch.vmap, in_dims=(1, 1, 0, *[0] * len(self._weights)), out_dims=(1, 0))
        def apply(inputs: Tensor, labels: Tensor, class_weights: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
            named = dict(zip(self._weights, weights, strict=True))
            outputs = torch.func.functional_call(self._head, named, inputs, tie_weights=False)
            return outputs, loss(Forward(outputs, labels, inputs, self._head), class_weights)

        of_members = [self._class_weights, *self._weights.values()]
        if len(set(batch.sizes)) == 1:
            outputs, losses = apply(batch.images, batch.labels, *of_members)
        else:  # A loss need not be a sum over cases, so padding is no way to join batches of different sizes.
            results = []
            for size in set(batch.sizes):
                own = torch.tensor(np.flatnonzero(np.equal(batch.sizes, size)), device=self._device)
                cases = batch.images[:size, own], batch.labels[:size, own]
                results.append((size, own, *apply(*cases, *(each[own] for each in of_members))))
            outputs = batch.images.new_zeros(*batch.labels.shape, *results[0][2].shape[2:])
            losses = batch.images.new_zeros(len(batch.sizes))
            for size, own, own_outputs, own_losses in results:
                outputs[:size, own], losses[own] = own_outputs, own_losses
        return Forward(outputs, batch.labels, batch.images, self._head), losses

    def _set_lr(self, lr: Any) -> None:
        self._rates = torch.tensor(lr, device=self._device)

    @torch.no_grad()
    def _step(self) -> None:
        for weights, change, decay in zip(self._weights.values(), self._changes, self._decays, strict=True):
            decayed, change.grad, weights.grad = weights * _for_each_member(decay, weights), weights.grad, None
            if self._recipe.optimizer == "adamw":
                torch.neg(decayed, out=change)
            else:
                change.zero_()
                change.grad += decayed
        self.optimizer.step()
        for weights, change in zip(self._weights.values(), self._changes, strict=True):
            weights.addcmul_(change, _for_each_member(self._rates, weights))


def _require_same_loss(trainer: Trainer, rows: np.ndarray, outputs: Tensor, stacked: Tensor) -> None:
    """Work out the loss of an epoch's first batch again, alone. Under vmap, `requires_grad` is false, for example."""
    labels = trainer.examples.source.labels(rows[: trainer.trial.recipe.batch_size])
    outputs = outputs[: len(labels)].clone().requires_grad_()
    alone = trainer.batch_loss(Forward(outputs, labels, torch.empty(0), trainer.network.head))
    if not torch.allclose(alone, stacked, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise ValueError("a loss that gives another value under vmap cannot be stacked")


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply a linear layer, with its factors in the order whose gradient is five times as fast under vmap on a CPU."""
    outputs = (layer.weight @ inputs.T).T
    return outputs if layer.bias is None else outputs + layer.bias


def _weight_decays(trainer: Trainer) -> list[float]:
    """Return the weight decay of each of the head's parameters."""
    groups = trainer.stepper.optimizer.param_groups
    by_id = {id(parameter): float(group["weight_decay"]) for group in groups for parameter in group["params"]}
    return [by_id[id(parameter)] for parameter in trainer.network.head.parameters()]


def _for_each_member(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002

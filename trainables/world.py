"""The processes that train one trial together, and what they send each other.

All of them must broadcast, join and add up in the same order, because each such call waits for the others.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


class Portion(NamedTuple):
    """The images of a batch that one worker handles: those from `start` up to `stop`, out of `total`."""

    start: int
    stop: int
    total: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total


@dataclass(frozen=True)
class World:
    """This process's place among the workers of a trial. The default is a process that trains alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls) -> Self:
        """Return this process's place in the default group of `torch.distributed`, which must have been set up."""
        return cls(distributed.get_rank(), distributed.get_world_size())

    def broadcast(self, value: Value) -> Value:
        """Return the value that the worker of rank 0 passed, which must be picklable."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    def portion_of(self, total: int, unit: int = 1) -> Portion:
        """Return this worker's portion of `total` items, which are dealt out in runs of `unit`.

        No portion is ever empty: if there are not enough to go round, every worker takes the whole.
        """
        if (n_units := math.ceil(total / unit)) < self.size:
            return Portion(0, total, total)
        start, stop = (unit * (rank * n_units // self.size) for rank in (self.rank, self.rank + 1))
        return Portion(start, min(stop, total), total)


ALONE = World()


def join(rows: Tensor, portion: Portion) -> Tensor:
    """Return the rows of all workers in order, given this worker's. Each row gets the sum of all their gradients."""
    if portion.is_whole:
        return rows
    before, after = (rows.new_zeros(count, *rows.shape[1:]) for count in (portion.start, portion.total - portion.stop))
    return _SumWithGradient.apply(torch.cat([before, rows, after]))


def sum_over_workers(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _SumWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return sum_over_workers(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return sum_over_workers(gradients[0])

"""The processes that train one trial together."""

from dataclasses import dataclass
from typing import Self, TypeVar

from torch import distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """This process's place among the workers of a trial. The default is a process that trains alone.

    Every worker must make the same calls in the same order, because each call waits for all of them.
    """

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


ALONE = World()

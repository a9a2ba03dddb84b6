"""One worker's share in training a network, arranged so that any number of workers computes what one would.

Each worker runs the trunk on its portion of a batch. The features are then joined, and every worker runs the pooling,
the head and the loss on the whole batch, with the same random numbers. So no method has to know that there are several
workers, and the images of one case may be with several of them.

The trunks get the sum of the workers' equal gradients, and DistributedDataParallel averages, which cancels out.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainables.networks.pipeline import Pipeline
from trainables.training.batch_norm import WholeBatchNorms
from trainables.world import ALONE, Portion, World, join


class Replica:
    """Runs the forward passes of training. Make it once the network has its device and its final parameters."""

    def __init__(self, network: Pipeline, world: World = ALONE) -> None:
        self._world, self._forward = world, _WholeBatchForward(network, world)
        self._parallel: DistributedDataParallel | None = None
        if world.size > 1:
            self._forward.norms.adopt(network.trunk)
            # Looking for unused parameters also keeps DDP from regrouping the gradients after its first step, which
            # would make a resumed trial add them up in another order.
            self._parallel = DistributedDataParallel(self._forward, find_unused_parameters=True)

    def __call__(self, images: Tensor, sizes: list[int], augment_generator: torch.Generator | None) -> Tensor:
        """Return the outputs for a whole batch of cases of these sizes, given this worker's portion of its images."""
        return (self._parallel or self._forward)(images, sizes, augment_generator)

    def seed(self, seed: int) -> None:
        """Seed what the network and the loss draw, such as dropout."""
        torch.manual_seed(seed)
        self._forward.trunk_seeds.seed(seed + self._world.rank)

    @contextmanager
    def batch(self, *, ends_step: bool) -> Iterator[None]:
        """Enclose a batch's forward and backward pass. Only a step's last batch exchanges the gradients."""
        with nullcontext() if ends_step or self._parallel is None else self._parallel.no_sync():
            yield
        self._forward.norms.is_on = False  # Not earlier, because a backward pass may run layers again to save memory.

    def share_buffers(self, network: nn.Module) -> None:
        """Give every worker the buffers of rank 0, since a plugin's trunk may fill some from its own images alone."""
        if self._parallel is not None:
            values = self._world.broadcast([buffer.cpu() for buffer in network.buffers()])
            for buffer, value in zip(network.buffers(), values, strict=True):
                buffer.copy_(value)


class _WholeBatchForward(nn.Module):
    def __init__(self, network: Pipeline, world: World) -> None:
        super().__init__()
        self.network, self.world, self.norms, self.trunk_seeds = network, world, WholeBatchNorms(), random.Random(0)

    def forward(self, images: Tensor, sizes: list[int], augment_generator: torch.Generator | None) -> Tensor:
        network = self.network
        portion = self.world.portion_of(sum(sizes), unit=network.depth or 1)
        self.norms.is_on = not portion.is_whole
        if portion.is_whole:
            return network(images, augment_generator, sizes)
        # The trunk draws from a stream of this worker's own. Otherwise all portions would get the same dropout, and
        # portions of different sizes would leave the head with different random numbers.
        with torch.random.fork_rng(devices=[images.device] if images.is_cuda else []):
            torch.manual_seed(self.trunk_seeds.getrandbits(63))
            features = network.features(images, augment_generator, portion)
        return network.grade(join(features, Portion(*network.rows_of(portion))), network.rows_of(sizes))

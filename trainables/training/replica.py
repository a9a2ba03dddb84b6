"""One worker's share in training a network, arranged so that any number of workers computes what one would.

Each worker runs the trunk on its portion of a batch. The features are then joined, and every worker runs the pooling,
the head and the loss on the whole batch, with the same random numbers. So no method has to know that there are several
workers, and the images of one case may be with several of them. A transform of pixels gets the whole batch too.

The trunks get the sum of the workers' equal gradients, and DistributedDataParallel averages, which cancels out.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainables.methods.objective import Forward
from trainables.networks.pipeline import Pipeline
from trainables.networks.pooling import learnt_features
from trainables.training.batch_norm import WholeBatchNorms
from trainables.training.batches import Batch
from trainables.world import ALONE, Portion, World, join

Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from inputs and labels to inputs and soft targets


class Replica:
    """Runs the forward passes of training. Make it once the network has its device and its final parameters.

    The method's batch transform is given as `of_pixels`, which needs one row of pixels for each case, or `of_features`.
    """

    def __init__(
        self,
        network: Pipeline,
        world: World = ALONE,
        of_pixels: Change | None = None,
        of_features: Change | None = None,
    ) -> None:
        self._world, self._forward = world, _WholeBatchForward(network, world, of_pixels, of_features)
        self._parallel: DistributedDataParallel | None = None
        if world.size > 1:
            self._forward.norms.adopt(network.trunk)
            # Looking for unused parameters also keeps DDP from regrouping the gradients after its first step, which
            # would make a resumed trial add them up in another order.
            self._parallel = DistributedDataParallel(self._forward, find_unused_parameters=True)

    def __call__(self, batch: Batch, augment_generator: torch.Generator | None) -> Forward:
        outputs, targets, features, *_ = (self._parallel or self._forward)(*batch, augment_generator)
        return Forward(outputs, targets, features, self._forward.network.head)

    def seed(self, seed: int, device: torch.device) -> None:
        """Seed what the network and the loss draw, such as dropout. A plugin may use any of the global generators."""
        # `torch.manual_seed` also seeds every other kind of device, which takes longer than a small epoch.
        (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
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
    def __init__(self, network: Pipeline, world: World, of_pixels: Change | None, of_features: Change | None) -> None:
        super().__init__()
        self.network, self.world, self.norms, self.trunk_seeds = network, world, WholeBatchNorms(), random.Random(0)
        self.of_pixels, self.of_features = of_pixels, of_features

    def forward(
        self,
        images: Tensor,
        targets: Tensor,
        sizes: list[int],
        variables: Tensor | None,
        augment_generator: torch.Generator | None,
    ) -> tuple[Tensor, ...]:
        network = self.network
        portion = self.world.portion_of(sum(sizes), unit=network.depth or 1)
        own = Portion(*network.rows_of(portion))
        self.norms.is_on = not portion.is_whole
        with nullcontext() if portion.is_whole else self._own_random_numbers(images.device):
            if self.of_pixels is None:
                features = network.features(images, augment_generator, portion)
            else:
                pixels, targets = self.of_pixels(join(network.pixels(images, augment_generator, portion), own), targets)
                features = network.features_of_pixels(pixels[own.rows])
        features = network.case_features(join(features, own), network.rows_of(sizes), variables)
        if self.of_features is not None:
            features, targets = self.of_features(features, targets)
        features = learnt_features(network.head, features)
        # The loss may use any parameter of the head, and DDP expects no gradient for one that leads to no result.
        for_ddp = [each.view_as(each) for each in network.head.parameters()] if self.world.size > 1 else []
        return network.head(features), targets, features, *for_ddp

    @contextmanager
    def _own_random_numbers(self, device: torch.device) -> Iterator[None]:
        """Let the trunk draw from a stream of this worker's own.

        Otherwise all portions would get the same dropout, and portions of different sizes would leave the head with
        different random numbers.
        """
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(self.trunk_seeds.getrandbits(63))
            yield

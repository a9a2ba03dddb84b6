"""Deliver batches of a packed dataset to the device that trains on them."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainables.heartbeat import count_progress
from trainables.networks.pipeline import Pipeline
from trainables.networks.placement import TrunkMemory
from trainables.world import ALONE, World, join

if TYPE_CHECKING:
    from trainables.recipe import Recipe

# Datasets may fill this much of a lane's share of a GPU's memory. The rest is left for training.
SHARE_FOR_DATASETS = 0.25
COPY_BYTES = 256 * 2**20  # A dataset is copied to the device in pieces of this size.
FEATURE_ROWS_AT_ONCE = 1024  # for predicting from stored features


class Batch(NamedTuple):
    """The cases of one forward pass."""

    # This worker's portion of the images, case after case. Stored features may be a list with a tensor for each case.
    images: Any
    labels: Tensor  # of all the cases, or else their shares of votes
    sizes: list[int]  # how many images each of them has in the whole batch
    variables: Tensor | None = None  # of all the cases, encoded


class Thinning(NamedTuple):
    """A case with more images than `most` gives only that many to a batch, drawn at random from this seed."""

    most: int
    seed: int


class BatchSource:
    """Makes batches from one dataset. A row is a case, which has `sizes[row]` images, or else one.

    If `resident` is true, all the images are copied to the device once. Otherwise each batch is read when it is needed,
    and `images` may be anything that an array of row numbers can index, such as a frozen trial's features.

    With a `depth`, the images are the slices of volumes, and no volume is ever split up.
    """

    def __init__(
        self,
        images: Any,
        labels: np.ndarray,
        device: torch.device,
        resident: bool = False,
        sizes: Sequence[int] | None = None,
        depth: int | None = None,
    ) -> None:
        self._images, self._device, self._unit = images, device, depth or 1
        self._holds_images = getattr(images, "ndim", 2) > 2
        self._labels = torch.from_numpy(np.array(labels, dtype=np.int64)).to(device)
        self._sizes = np.ones(len(labels), np.int64) if sizes is None else np.array(sizes)
        self._starts = self._sizes.cumsum() - self._sizes
        self.variables: Tensor | None = None  # If the trial has any, this has a row for each case, on the device.
        self._resident = _copy_to_device(images, device) if resident else None
        self.resident_bytes = images.nbytes if resident else 0

    def with_labels(self, labels: np.ndarray) -> Self:
        """Return a source that shares this one's images, and has these labels."""
        source = copy.copy(self)
        source._labels = torch.tensor(labels, dtype=torch.int64, device=self._device)
        return source

    def labels(self, rows: np.ndarray) -> Tensor:
        return self._labels[torch.from_numpy(rows).to(self._device)]

    def largest_batch(self, recipe: "Recipe") -> int:
        """Return the most images that a training batch can have."""
        return recipe.batch_size * int(thinned_sizes(self._sizes, recipe.most_images_per_case, self._unit).max())

    def batches(
        self, rows: np.ndarray, size: int, world: World = ALONE, thinning: Thinning | None = None
    ) -> Iterator[Batch]:
        """Return the cases at these rows, in order, in batches of `size`.

        The row numbers are copied to the device once. After that, making a batch never waits for the device.
        """
        image_rows, sizes = self._images_of(rows, thinning)
        of_batches = np.split(image_rows, sizes.cumsum()[size - 1 : -1 : size])
        own = [each[world.portion_of(len(each), self._unit).rows] for each in of_batches]
        labels, variables = self.labels(rows).split(size), variables_in_batches(self.variables, rows, size)
        return map(Batch, self._deliver(own), labels, _in_runs(sizes.tolist(), size), variables)

    def outputs(
        self, network: Pipeline, rows: np.ndarray, recipe: "Recipe", world: World = ALONE, *, before_head: bool = False
    ) -> Tensor:
        """Return the network's outputs for these cases, from all their images, or else their features `before_head`.

        The trunk gets no more images at once than in training. Workers share the cases out in whole batches, which
        are those of one worker.
        """
        n_images = self.largest_batch(recipe) if self._holds_images else FEATURE_ROWS_AT_ONCE
        n_cases = max(1, n_images // int(self._sizes.max()))
        portion = world.portion_of(len(rows), unit=n_cases)
        finish = network.case_features if before_head else network.grade
        batches = _in_runs(rows[portion.rows], n_cases)
        chunks = [_in_runs(self._images_of(batch)[0], n_images) for batch in batches]
        images, outputs = count_progress(self._deliver(list(chain.from_iterable(chunks)))), []
        variables = variables_in_batches(self.variables, rows[portion.rows], n_cases)
        for batch, own_chunks, own_variables in zip(batches, chunks, variables, strict=False):
            features = torch.cat([network.features(each) for each in islice(images, len(own_chunks))])
            outputs.append(finish(features, network.rows_of(self._sizes[batch].tolist()), own_variables))
        return join(torch.cat(outputs), portion)

    def _images_of(self, rows: np.ndarray, thinning: Thinning | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of these cases' images, case after case, and how many each case has."""
        whole, starts = self._sizes[rows], self._starts[rows]
        sizes = whole if thinning is None else thinned_sizes(whole, thinning.most, self._unit)
        ends = sizes.cumsum()
        image_rows = np.arange(ends[-1]) + np.repeat(starts - (ends - sizes), sizes)
        if thinning is not None:
            random, unit = np.random.default_rng(thinning.seed), self._unit
            for case in np.flatnonzero(sizes < whole):
                kept = np.sort(random.choice(whole[case] // unit, sizes[case] // unit, replace=False))
                within_case = (unit * kept[:, None] + np.arange(unit)).ravel()
                image_rows[ends[case] - sizes[case] : ends[case]] = starts[case] + within_case
        return image_rows, sizes

    def _deliver(self, host_rows: list[np.ndarray]) -> Iterator[Tensor]:
        """Return the images at each array of rows, on the device."""
        if (resident := self._resident) is not None:
            device_rows = torch.from_numpy(np.concatenate(host_rows)).to(self._device)
            return (resident[each] for each in device_rows.split([len(each) for each in host_rows]))
        return map(self._read, host_rows) if self._device.type == "cpu" else self._read_ahead(host_rows)

    def _read(self, rows: np.ndarray) -> Tensor:
        images = torch.from_numpy(self._images[rows])
        return images.pin_memory() if self._device.type == "cuda" else images

    def _read_ahead(self, host_rows: list[np.ndarray]) -> Iterator[Tensor]:
        """Yield each batch on the device, while a thread already reads the next one."""
        with ThreadPoolExecutor(1) as reader:
            pending_read = reader.submit(self._read, host_rows[0])
            for next_rows in [*host_rows[1:], None]:
                images = pending_read.result()
                if next_rows is not None:
                    pending_read = reader.submit(self._read, next_rows)
                yield images.to(self._device, non_blocking=True)


def variables_in_batches(variables: Tensor | None, rows: np.ndarray, size: int) -> Iterable[Tensor | None]:
    return repeat(None) if variables is None else variables[torch.from_numpy(rows).to(variables.device)].split(size)


def thinned_sizes(sizes: np.ndarray, most: int, depth: int | None) -> np.ndarray:
    """Return how many images each case gives to a training batch. Volumes stay whole, and a case keeps at least one."""
    unit = depth or 1
    return np.minimum(sizes, max(1, most // unit) * unit)


def _in_runs(items: Any, length: int) -> list:
    return [items[start : start + length] for start in range(0, len(items), length)]


class LaneDevice:
    """A lane's device, and what stays in its memory from one trial to the next: datasets, and compiled trunks.

    With a `gpu_share` below one, torch holds this process to that share of the GPU's memory. A trial that needs more
    then fails itself, instead of causing a neighbour's to fail.
    """

    def __init__(self, device: str = "cpu", gpu_share: float = 1.0) -> None:
        self.device = torch.device(device)
        self.budget_bytes = 0.0  # On a CPU nothing is copied, because all lanes share the memory-mapped file.
        if self.device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            self.budget_bytes = SHARE_FOR_DATASETS * gpu_share * total_bytes
        self._shares_a_gpu = self.device.type == "cuda" and gpu_share < 1
        if self._shares_a_gpu:
            torch.cuda.set_per_process_memory_fraction(float(gpu_share), self.device.index)
        self._sources: OrderedDict[str, BatchSource] = OrderedDict()
        self.trunk_memory = TrunkMemory()

    def release_unused_memory(self) -> None:
        """Give a shared GPU back the memory that torch has kept from earlier trials."""
        if self._shares_a_gpu:
            torch.cuda.empty_cache()

    def batch_source(
        self,
        fingerprint: str,
        images: np.ndarray,
        labels: np.ndarray,
        sizes: Sequence[int] | None = None,
        depth: int | None = None,
    ) -> BatchSource:
        """Return the batch source for a dataset, and make it if it is not cached.

        A dataset that fits in the budget is kept on the device. The least recently used ones are dropped to make room.
        """
        if fingerprint not in self._sources:
            bytes_for_others = self.budget_bytes - images.nbytes
            fits = bytes_for_others >= 0
            while fits and sum(source.resident_bytes for source in self._sources.values()) > bytes_for_others:
                self._sources.popitem(last=False)
            self._sources[fingerprint] = BatchSource(images, labels, self.device, fits, sizes, depth)
        self._sources.move_to_end(fingerprint)
        return self._sources[fingerprint]


def _copy_to_device(images: np.ndarray, device: torch.device) -> Tensor:
    """Copy the images a piece at a time, so that the host's memory never has to hold them all."""
    on_device = torch.empty(images.shape, dtype=torch.uint8, device=device)
    step = max(1, COPY_BYTES // images[0].nbytes)
    for start in count_progress(range(0, len(images), step)):
        on_device[start : start + step] = torch.from_numpy(np.array(images[start : start + step])).to(device)
    return on_device

"""Deliver batches of a packed dataset to the device that trains on them."""

from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables.heartbeat import count_progress
from trainables.networks.placement import TrunkMemory
from trainables.world import ALONE, World

# Datasets may fill this much of a lane's share of a GPU's memory. The rest is left for training.
SHARE_FOR_DATASETS = 0.25
COPY_BYTES = 256 * 2**20  # A dataset is copied to the device in pieces of this size.
Batch = tuple[Tensor, Tensor]  # one worker's portion of a batch's N x H x W x 3 uint8 images, and all N labels


class BatchSource:
    """Makes batches from one dataset.

    If `resident` is true, all the images are copied to the device once. Otherwise each batch is read when it is needed,
    and `images` may be anything that an array of row numbers can index, such as a frozen trial's features.
    """

    def __init__(self, images: Any, labels: np.ndarray, device: torch.device, resident: bool = False) -> None:
        self._images, self._device = images, device
        self._labels = torch.from_numpy(np.array(labels, dtype=np.int64)).to(device)
        self._resident = _copy_to_device(images, device) if resident else None
        self.resident_bytes = images.nbytes if resident else 0

    def labels(self, rows: np.ndarray) -> Tensor:
        return self._labels[torch.from_numpy(rows).to(self._device)]

    def batches(self, rows: np.ndarray, size: int, world: World = ALONE) -> Iterator[Batch]:
        """Return this worker's images and all the labels at these rows, in order, in batches of `size`.

        The row numbers are copied to the device once. After that, making a batch never waits for the device.
        """
        device_rows = torch.from_numpy(rows).to(self._device).split(size)
        own = [world.portion_of(len(batch)).rows for batch in device_rows]
        images: Iterator[Tensor]
        if self._resident is not None:
            images = (self._resident[batch[portion]] for batch, portion in zip(device_rows, own, strict=True))
        else:
            host_rows = [rows[index * size :][portion] for index, portion in enumerate(own)]
            images = map(self._read, host_rows) if self._device.type == "cpu" else self._read_ahead(host_rows)
        return zip(images, (self._labels[batch] for batch in device_rows), strict=True)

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

    def batch_source(self, fingerprint: str, images: np.ndarray, labels: np.ndarray) -> BatchSource:
        """Return the batch source for a dataset, and make it if it is not cached.

        A dataset that fits in the budget is kept on the device. The least recently used ones are dropped to make room.
        """
        if fingerprint not in self._sources:
            bytes_for_others = self.budget_bytes - images.nbytes
            fits = bytes_for_others >= 0
            while fits and sum(source.resident_bytes for source in self._sources.values()) > bytes_for_others:
                self._sources.popitem(last=False)
            self._sources[fingerprint] = BatchSource(images, labels, self.device, resident=fits)
        self._sources.move_to_end(fingerprint)
        return self._sources[fingerprint]


def _copy_to_device(images: np.ndarray, device: torch.device) -> Tensor:
    """Copy the images a piece at a time, so that the host's memory never has to hold them all."""
    on_device = torch.empty(images.shape, dtype=torch.uint8, device=device)
    step = max(1, COPY_BYTES // images[0].nbytes)
    for start in count_progress(range(0, len(images), step)):
        on_device[start : start + step] = torch.from_numpy(np.array(images[start : start + step])).to(device)
    return on_device

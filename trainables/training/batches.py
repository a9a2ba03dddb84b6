"""Batches of a packed dataset, on the device."""

from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

# Of the lane's share of a GPU's memory. The rest is for training.
SHARE_FOR_DATASETS = 0.25
COPY_BYTES = 256 * 2**20
Batch = tuple[Tensor, Tensor]  # N x H x W x 3 uint8, and N labels


class BatchSource:
    def __init__(self, images: np.ndarray, labels: np.ndarray, device: torch.device, resident: bool = False) -> None:
        self._images, self._device = images, device
        self._labels = torch.from_numpy(np.array(labels, dtype=np.int64)).to(device)
        self._resident = _copied(images, device) if resident else None
        self.resident_bytes = images.nbytes * resident

    def labels(self, rows: np.ndarray) -> Tensor:
        return self._labels[torch.from_numpy(rows).to(self._device)]

    def batches(self, rows: np.ndarray, size: int) -> Iterator[Batch]:
        """After one copy of `rows`, nothing here waits for the device."""
        on_device = torch.from_numpy(rows).to(self._device).split(size)
        images: Iterator[Tensor]
        if self._resident is not None:
            images = (self._resident[batch] for batch in on_device)
        else:
            parts = [rows[start : start + size] for start in range(0, len(rows), size)]
            images = map(self._read, parts) if self._device.type == "cpu" else self._prefetched(parts)
        return zip(images, (self._labels[batch] for batch in on_device), strict=True)

    def _read(self, rows: np.ndarray) -> Tensor:
        images = torch.from_numpy(self._images[rows])
        return images.pin_memory() if self._device.type == "cuda" else images

    def _prefetched(self, parts: list[np.ndarray]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._read, parts[0])
            for following in [*parts[1:], None]:
                images = coming.result()
                if following is not None:
                    coming = reader.submit(self._read, following)
                yield images.to(self._device, non_blocking=True)


class DeviceDatasets:
    """A lane's device, and the datasets that stay on it from one trial to the next."""

    def __init__(self, device: str = "cpu", gpu_share: float = 1.0) -> None:
        self.device = torch.device(device)
        self.room = 0.0  # on a CPU, the memory-mapped file is shared by all lanes
        if self.device.type == "cuda":
            self.room = SHARE_FOR_DATASETS * gpu_share * torch.cuda.get_device_properties(self.device).total_memory
        self._sources: OrderedDict[str, BatchSource] = OrderedDict()

    def of(self, fingerprint: str, images: np.ndarray, labels: np.ndarray) -> BatchSource:
        if fingerprint not in self._sources:
            fits = images.nbytes <= self.room
            while fits and images.nbytes + sum(source.resident_bytes for source in self._sources.values()) > self.room:
                self._sources.popitem(last=False)
            self._sources[fingerprint] = BatchSource(images, labels, self.device, resident=fits)
        self._sources.move_to_end(fingerprint)
        return self._sources[fingerprint]


def _copied(images: np.ndarray, device: torch.device) -> Tensor:
    """A piece at a time, so that the host never holds it all."""
    whole, step = torch.empty(images.shape, dtype=torch.uint8, device=device), max(1, COPY_BYTES // images[0].nbytes)
    for start in range(0, len(images), step):
        whole[start : start + step] = torch.from_numpy(np.array(images[start : start + step])).to(device)
    return whole

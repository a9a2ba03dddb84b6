"""A process that does jobs. It keeps its device and its datasets loaded from one job to the next."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

import trainables.training.fit  # noqa: F401  The seconds that this takes are then not held against a job.
from analysis.outages import waiting_out_outages
from orchestrator.lanes.file_transfer import fetch_cached
from orchestrator.lanes.messages import Event, LaneResources, LaneSettings, Notice
from orchestrator.lanes.stall_watch import Pulses
from orchestrator.source_files import code_digest
from orchestrator.store.storage import Storage
from trainables.data.dataset import DESCRIPTION_FILE, Dataset
from trainables.features.extraction import Extractor
from trainables.training.batches import LaneDevice
from trainables.world import ALONE, World


def uses_cuda(resources: LaneResources) -> bool:
    """If there is an NVIDIA driver but CUDA does not work, jobs must fail. On the CPU they would waste a paid GPU."""
    return bool(resources.gpus) and (torch.cuda.is_available() or Path("/proc/driver/nvidia").exists())


class Worker:
    """Gives jobs what they need of a node. `report` sends an event to the queue."""

    def __init__(
        self,
        settings: LaneSettings,
        resources: LaneResources,
        report: Callable[[Event], object],
        storage: Storage,
        node: str,
        world: World = ALONE,
    ) -> None:
        if code_digest() != settings.code_digest:
            raise RuntimeError("this node's ordsweep differs from the driver's. Install the same version on all nodes.")
        self.settings, self.report, self.storage, self.node, self.world = settings, report, storage, node, world
        self._resources, self.pulses = resources, Pulses(world.rank, report)
        self._datasets: dict[str, Dataset] = {}
        torch.optim.SGD([torch.zeros(1)])  # The first optimiser of a process imports torch's compiler.
        torch.set_num_threads(max(1, int(resources.cpus)))

    @cached_property
    def lane_device(self) -> LaneDevice:
        if uses_cuda(self._resources):
            return LaneDevice(f"cuda:{torch.cuda.current_device()}", self._resources.gpus)
        if self._resources.gpus:
            self.notify("Warning: Ray counts a GPU on a node that has no NVIDIA driver, so its trials run on the CPU.")
        return LaneDevice("cpu")

    @property
    def device(self) -> torch.device:
        return self.lane_device.device

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self._find, self.device)

    def dataset(self, fingerprint: str) -> Dataset:
        if fingerprint not in self._datasets:
            folder = self._find(f"{fingerprint}/{DESCRIPTION_FILE}").parent
            self._datasets[fingerprint] = Dataset.open(folder, self._find)
        return self._datasets[fingerprint]

    def upload(self, key: str, content: bytes) -> None:
        with self.transferring():
            self.storage.put(key, io.BytesIO(content))

    def download(self, key: str) -> bytes:
        with self.transferring():
            if not self.storage.get(key, content := io.BytesIO()):
                raise FileNotFoundError(f"{key} has been deleted from the storage")
        return content.getvalue()

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Let the block use the storage. It waits out an outage, and however long it takes, that is no stall."""
        with self.pulses.excused(), waiting_out_outages(self.notify):
            yield

    def notify(self, text: str) -> None:
        self.report(Notice(text))

    def _find(self, path: str) -> Path:
        with self.transferring():
            return fetch_cached(self.settings.packed_datasets, self.storage, path)

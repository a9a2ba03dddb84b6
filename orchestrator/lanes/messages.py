"""What passes between the driver and the lanes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.storage import LocalStorage, S3Storage
from trainables.outcome import Epoch, Outcome
from trainables.trial import Trial

DIED = "its worker died; the node was lost or ran out of memory"


class ResourceRequest(NamedTuple):
    """What the sweep asks for one trial. None leaves a value to follow from the hardware."""

    cpus: float | None = None
    gpus: float | None = None


class LaneResources(NamedTuple):
    """What a lane has."""

    cpus: float
    gpus: float


class Node(NamedTuple):
    cpus: float
    gpus: float


class Task(NamedTuple):
    trial: Trial
    request: ResourceRequest


@dataclass(frozen=True)
class LaneConfig:
    """What every lane of a sweep needs to know."""

    checkpoints: str  # the name of their folder
    storage: LocalStorage | S3Storage
    packed_datasets: Path  # on the driver's machine
    keep_weights: bool
    checkpoint_seconds: float | None
    compile_trunk: bool


@dataclass(frozen=True)
class Job:
    tasks: list[Task]
    lane_config: LaneConfig
    is_tuning: bool
    max_concurrent: int | None
    attempts: int
    address: str | None  # None for an embedded Ray
    local_gpus: int
    user_home: str


@dataclass(frozen=True)
class Layout:
    """Sent first, once Ray is up."""

    shapes: dict[ResourceRequest, LaneResources]
    room: dict[LaneResources, int]  # how many lanes of each shape would run if there were no others
    most_lanes: int
    nodes: list[Node] | None  # those that an autoscaler can add included; None if there is no telling


@dataclass(frozen=True)
class Refused:
    """The job cannot run where it was sent."""

    reason: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Started:
    trial_id: str


@dataclass(frozen=True)
class EpochEnded:
    trial_id: str
    epoch: Epoch


@dataclass(frozen=True)
class Requeued:
    trial_id: str
    reason: str


@dataclass(frozen=True)
class Finished:
    trial_id: str
    outcome: Outcome


@dataclass(frozen=True)
class Failed:
    trial_id: str
    error: str
    traceback: str


@dataclass(frozen=True)
class Ended:
    """Sent last. `error` says why, if trials were left untrained."""

    error: str | None = None


TrialEvent = Started | EpochEnded | Requeued | Finished | Failed
Event = TrialEvent | Notice

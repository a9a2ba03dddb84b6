"""The messages that pass between the driver, the host and the lanes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.storage import LocalStorage, S3Storage
from trainables.features.feature_set import Shard
from trainables.outcome import Epoch, ExternalOutputs, Outcome
from trainables.trial import Trial

WORKER_DIED = "its worker died; the node was lost or ran out of memory"
TRAINING, SCORING, COMPUTING, REUSING = (
    "Training up to",
    "Scoring external sets, up to",
    "Computing shards of features, up to",
    "Reusing from other sweeps:",
)
POLL_SECONDS = 0.1  # how often the host collects new events for the driver


class ResourceRequest(NamedTuple):
    """The CPUs and GPUs that the sweep asks for one trial. A value that is None is chosen to suit the hardware."""

    cpus: float | None = None
    gpus: float | None = None


class LaneResources(NamedTuple):
    """The CPUs and GPUs that one lane reserves. A fraction of a GPU means that the lane shares it with others."""

    cpus: float
    gpus: float


class Node(NamedTuple):
    """The CPUs and GPUs that one machine offers to Ray."""

    cpus: float
    gpus: float


class Machine(NamedTuple):
    """What ordsweep may use of the machine that it runs on."""

    cores: int
    gpus: int
    memory_bytes: int


class OtherNodes(NamedTuple):
    """The further machines that a batch system has allocated, on which an embedded Ray also starts."""

    n_nodes: int
    launcher: tuple[str, ...]  # A command that follows these words is run once on each of those machines.


class Task(NamedTuple):
    """A trial to train, with the resources that it asks for.

    A shard of features goes through the queue like a trial.
    """

    trial: Trial | Shard
    request: ResourceRequest


class ExternalWork(NamedTuple):
    """The external sets that one trial scores."""

    fingerprints: tuple[str, ...] = ()
    weights_key: str | None = None  # If the trial's weights are in the storage under this key, it is not trained.


@dataclass(frozen=True)
class LaneConfig:
    """The settings that all lanes of a sweep share."""

    checkpoint_folder: str  # the name of the sweep's folder of checkpoints in the storage
    storage: LocalStorage | S3Storage
    packed_datasets: Path  # the folder that holds them on the driver's machine
    keep_weights: bool
    checkpoint_seconds: float | None
    compile_trunk: bool
    external: dict[str, ExternalWork]  # by trial id, for the trials that have external sets to score


@dataclass(frozen=True)
class RayLocation:
    """The driver's first message to the host. It says which Ray to use."""

    address: str | None  # None for an embedded Ray
    machine: Machine  # the driver's
    user_home: str  # the user's own HOME folder, which is not ordsweep's home
    other_nodes: OtherNodes | None = None

    @property
    def is_embedded(self) -> bool:
        return self.address is None


@dataclass(frozen=True)
class Job:
    """A list of trials to train, and how. The driver sends the next job only when this one has ended."""

    tasks: list[Task]
    lane_config: LaneConfig
    is_tuning: bool
    max_concurrent: int | None
    max_attempts: int
    stall_seconds: float | None
    worker_wait_seconds: float | None


@dataclass(frozen=True)
class Layout:
    """Describes the lanes that fit on the hardware. It is the host's first answer to a job."""

    resources: dict[ResourceRequest, LaneResources]  # what a lane gets for each request
    capacity: dict[LaneResources, int]  # how many lanes with these resources can run at once, if no others run
    max_lanes: int  # the limit on all lanes together
    nodes: list[Node] | None  # This includes nodes that an autoscaler can add. It is None if those are unknown.


@dataclass(frozen=True)
class Notice:
    """A line of text to show to the user."""

    text: str


@dataclass(frozen=True)
class WaitingForNodes:
    """Says what a cluster's autoscaler is waiting for. The text is None once it waits for nothing."""

    text: str | None


class Tick:
    """Reaches the driver every second, so that it can act while nothing happens."""


@dataclass(frozen=True)
class TrialEvent:
    """Something that happened to one trial."""

    trial_id: str


class Started(TrialEvent):
    """Says that a worker has taken the trial."""


@dataclass(frozen=True)
class EpochsEnded(TrialEvent):
    """Brings the epochs since the last such event. Quick epochs are sent together, since each message costs time."""

    epochs: list[Epoch]


@dataclass(frozen=True)
class Pulse(TrialEvent):
    """Tells the host every few seconds where a trial's worker is. It is not passed on to the driver."""

    node: str
    pid: int
    progress: int  # It changes whenever the work has moved on.
    stack: str


@dataclass(frozen=True)
class Stalled(TrialEvent):
    """Warns that a trial makes no progress. The text is worded to follow the trial's title."""

    text: str


@dataclass(frozen=True)
class Requeued(TrialEvent):
    """Says that a trial lost its worker and will be tried again."""

    reason: str


@dataclass(frozen=True)
class Finished(TrialEvent):
    outcome: Outcome
    weights_key: str | None = None  # If the worker has put the weights in the storage, the outcome lacks them.


@dataclass(frozen=True)
class Scored(TrialEvent):
    """Says that a trial's kept weights have been applied to its external sets, with no training."""

    external: ExternalOutputs
    seconds: float


class Computed(TrialEvent):
    """Says that a shard of features is in the storage."""


@dataclass(frozen=True)
class Failed(TrialEvent):
    error: str
    traceback: str


@dataclass(frozen=True)
class Ended:
    """The host's last answer to a job. If the job ended before all trials were attempted, `error` says why."""

    error: str | None = None


Event = TrialEvent | Notice | WaitingForNodes | Tick
Succeeded = Finished | Scored | Computed

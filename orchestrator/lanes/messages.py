"""What passes between the driver and the lanes."""

from dataclasses import dataclass

from trainables.outcome import Epoch, Outcome
from trainables.trial import Trial


@dataclass(frozen=True)
class Request:
    """The sweep's `resources:`. None leaves a value to follow from the hardware."""

    cpus: float | None = None
    gpus: float | None = None
    max_concurrent: int | None = None


@dataclass(frozen=True)
class Job:
    trials: list[Trial]
    dataset_folders: dict[str, str]  # on the driver's machine, by fingerprint
    keep_weights: bool
    request: Request
    address: str | None  # None for an embedded Ray
    local_gpus: int
    user_home: str


@dataclass(frozen=True)
class Layout:
    """Sent first, once Ray is up: how many lanes there are, and what each has."""

    lanes: int
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Refused:
    """The job cannot run where it was sent."""

    reason: str


@dataclass(frozen=True)
class Started:
    trial_id: str


@dataclass(frozen=True)
class EpochEnded:
    trial_id: str
    epoch: Epoch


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


TrialEvent = Started | EpochEnded | Finished | Failed

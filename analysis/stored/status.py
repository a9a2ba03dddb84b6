"""Define the progress of a sweep, as `ordsweep status` gives it."""

from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Status:
    """The progress of a sweep, counted in trials.

    `failures` maps the title of each failed trial or tuning run to its error. A trial also counts as failed when one of
    the tuning runs that should choose its settings has failed. A trial that could not score an external test set still
    counts as finished. Its error is in `external_failures`, under its title followed by the set's key.
    """

    name: str
    planned: int
    finished: int
    failed: int
    running: int
    failures: dict[str, str]
    tuning: int = field(default=0, kw_only=True)  # the number of tuning runs in progress
    unscored: int = field(default=0, kw_only=True)  # the finished trials that lack a score on some external set
    external_failures: dict[str, str] = field(default_factory=dict, kw_only=True)
    phase: str | None = field(default=None, kw_only=True)  # what the driver is doing, or None if there is no driver
    epochs: dict[str, int] = field(default_factory=dict, kw_only=True)  # those completed, by each running trial's title
    interrupted: int = field(default=0, kw_only=True)  # the trials and tuning runs whose driver died during them

    def without_driver(self) -> Self:
        """Return the status given that no driver is alive. A driver that is killed leaves its runs marked RUNNING."""
        return replace(self, running=0, tuning=0, epochs={}, interrupted=self.running + self.tuning)

"""What the commands need from a target, the place where a sweep runs. The simplest is this machine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from analysis.errors import InputError
from orchestrator.lanes.messages import Node
from orchestrator.store.home import Home
from orchestrator.store.lease import find_driver, interrupt_holder, leased_names
from orchestrator.store.ui import serve_ui

if TYPE_CHECKING:  # Planning imports torch, which takes seconds that `status` and `stop` need not spend.
    from orchestrator.planning.plan import Plan

LOG_LINES_SHOWN = 5  # of a job's log, by `status`


class Target(Protocol):
    """The place where a sweep runs and where its runs are stored."""

    @property
    def home(self) -> Home:
        """The home through which this machine reaches the target's MLflow store and its files."""

    def report_job(self, name: str) -> None:
        """Tell the user the state of the scheduler's job for this sweep, if the target has a scheduler."""

    def phase(self, name: str) -> str | None:
        """Return what the sweep's driver is doing, or None if the sweep is not running."""

    def active_sweeps(self) -> list[str]:
        """Return the names of the sweeps that are running or waiting to, including any that have stored nothing yet."""

    def stop(self, name: str) -> bool:
        """Interrupt the sweep, and wait until it has stopped. Return False if it was not running."""

    def save_store(self) -> None:
        """Make sure that what has been written to the store will survive when the target is shut down."""

    def show_ui(self, port: int) -> None:
        """Serve the target's MLflow UI on this port of this machine, until the user interrupts it."""


class Cluster(Target, Protocol):
    """A target to which a sweep is submitted, so that the sweep goes on after the command has returned."""

    def require_not_running(self, name: str) -> None:
        """Raise an InputError if the cluster is already running this sweep."""

    def most_nodes(self) -> list[Node] | None:
        """Return the most that a sweep can have at once, or None if that is not known before it starts."""

    def submit(self, plan: "Plan", retrain: str | None) -> str:
        """Start the plan on the cluster. Return the id of its job once the cluster has accepted it."""


@dataclass(frozen=True)
class LocalTarget:
    """The target of a sweep that `ordsweep run` drives from this machine."""

    home: Home

    def report_job(self, name: str) -> None:
        """There is nothing to report, since no scheduler stands between the user and the driver."""

    def phase(self, name: str) -> str | None:
        return driver.phase if (driver := find_driver(self.home, name)) else None

    def active_sweeps(self) -> list[str]:
        return leased_names(self.home)

    def stop(self, name: str) -> bool:
        if interrupt_holder(self.home, name):
            return True
        if driver := find_driver(self.home, name):
            raise InputError(
                f"the sweep {name!r} is running as process {driver.pid} on {driver.host}, and cannot be interrupted "
                "from here. Stop it on that machine, with the home from which it was started."
            )
        return False

    def save_store(self) -> None:
        """There is nothing to do, since this store is not lost when the sweep or the machine stops."""

    def show_ui(self, port: int) -> None:
        serve_ui(self.home, port)

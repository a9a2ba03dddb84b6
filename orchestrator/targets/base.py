"""What the commands need from a target, the place where a sweep runs. Only `choosing` knows which kinds exist."""

from typing import TYPE_CHECKING, Protocol

from orchestrator.store.home import Home

if TYPE_CHECKING:  # Planning imports torch, which takes seconds that `status` and `stop` need not spend.
    from orchestrator.lanes.messages import Node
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

    def most_nodes(self) -> "list[Node] | None":
        """Return the most that a sweep can have at once, or None if that is not known before it starts."""

    def submit(self, plan: "Plan", retrain: str | None) -> str:
        """Start the plan on the cluster. Return the id of its job once the cluster has accepted it."""

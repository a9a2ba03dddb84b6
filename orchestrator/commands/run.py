"""`ordsweep run`: train what is missing, write the report, and register models if the sweep asks for them."""

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from orchestrator.console import begin_phase, logging_to, warn
from orchestrator.driver.requests import resource_requests
from orchestrator.lanes.client import RayHost, check_before_starting, locate_ray
from orchestrator.lanes.messages import RayLocation
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import home_lease
from orchestrator.sweep.sweep_file import SweepLike, load_sweep

if TYPE_CHECKING:
    from orchestrator.commands.run_summary import RunSummary


def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> "RunSummary":
    """Train the trials that have not finished, and write the report.

    Ray is started on this machine, unless `address` names a running Ray cluster. With `retrain`, only the finished
    trial with that id is trained again, to recover its weights.
    """
    sweep, resolved_home = load_sweep(sweep), Home(home)
    location = locate_ray(address)
    check_before_starting(list(resource_requests(sweep).values()), sweep.resources.max_concurrent, location)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    with driving(sweep.name, resolved_home, location) as host:
        begin_phase("Reading and checking the datasets")
        planned, warnings, _, _ = prepare(sweep, resolved_home.datasets)
        warn(*warnings)
        if address is not None:
            resolved_home.upload_inputs(planned.input_files)
        resolved_home.remember_cluster(sweep.name, None)
        if not resolved_home.has_store:  # Every trial has to be trained then, so Ray need not wait for the store.
            host.start()
        # MLflow and the report take seconds to import, which Ray uses to start.
        from orchestrator.commands.run_plan import run_plan

        return run_plan(planned, resolved_home, host, command, retrain, check_name=True)


@contextmanager
def driving(name: str, home: Home, location: RayLocation) -> Iterator[RayHost]:
    """Make this process the sweep's only driver in this home, and keep its log. The host is not started yet."""
    with (
        home.keeping_files(),
        home_lease(home, name),
        logging_to(home.log_file(name)),
        closing(RayHost(location, home.log_file(name))) as host,
    ):
        yield host

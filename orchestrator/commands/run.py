"""`ordsweep run`: train what is missing, write the report, and register models if the sweep asks for them."""

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from typing import overload

from analysis.errors import InputError, pluralize
from analysis.outages import waiting_out_outages
from orchestrator.commands.run_summary import RunSummary, recall
from orchestrator.console import begin_phase, logging_to, say, showing_activity, warn
from orchestrator.driver.requests import resource_requests
from orchestrator.lanes.client import RayExecutor, check_before_starting, locate_ray
from orchestrator.lanes.jobs import Job
from orchestrator.lanes.messages import LaneSettings, RayLocation
from orchestrator.planning.plan import prepare
from orchestrator.source_files import code_digest
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import home_lease
from orchestrator.sweep.schema import Sweep
from orchestrator.sweep.sweep_file import SweepLike, load_sweep
from orchestrator.targets.aws.autoscaler import describe_autoscaler


@overload
def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> RunSummary: ...
@overload
def run(
    sweep: SweepLike,
    *,
    debug: str,
    address: str | None = None,
    retrain: str | None = None,
    home: PathLike | None = None,
) -> dict[str, float]: ...
def run(
    sweep: SweepLike,
    *,
    address: str | None = None,
    retrain: str | None = None,
    debug: str | None = None,
    home: PathLike | None = None,
) -> RunSummary | dict[str, float]:
    """Train the trials that have not finished, and write the report.

    Ray is started on this machine, unless `address` names a running Ray cluster. With `retrain`, only the finished
    trial with that id is trained again, to recover its weights. With `debug`, one trial of that method is trained in
    this process, no run is stored, and its validation scores are returned.
    """
    if debug is not None:
        if address is not None or retrain is not None:
            raise InputError("--debug trains one new trial in this process. Leave out --address and --retrain.")
        from orchestrator.commands.debug import debug_method

        return debug_method(sweep, debug, Home(home))
    sweep, resolved_home = load_sweep(sweep), Home(home)
    location = locate_ray(address)
    requests = resource_requests(sweep)
    check_before_starting(list(requests.values()), sweep.resources.max_concurrent, location)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    with driving(sweep, resolved_home, location) as executor:
        # A new sweep nearly always has trials to train, so this machine's Ray starts while it is planned.
        starts_early = location.is_embedded and resolved_home.surely_lacks(sweep.name)
        begin_phase("Reading and checking the datasets")
        planned, warnings, _, _ = prepare(
            sweep, resolved_home.datasets, on_settings_checked=lambda: starts_early and executor.start()
        )
        warn(*warnings)
        if address is not None:
            resolved_home.upload_inputs(planned.input_files)
        resolved_home.remember_cluster(sweep.name, None)
        if retrain is None and (unchanged := recall(planned, resolved_home, command)):
            n_trials = unchanged.status.planned
            say(f"{sweep.name}: {pluralize(n_trials, 'trial')}, {n_trials:,} finished, 0 to train")
            return unchanged
        with showing_activity():
            if starts_early:
                jobs = [Job(each.id, each.title, requests[each.row.architecture], 0) for each in planned.trials]
                executor.expect(jobs)
            # MLflow and the report take seconds to import, which the lanes use to start.
            from orchestrator.commands.run_plan import run_plan

            return run_plan(planned, resolved_home, executor, command, retrain, check_name=True)


@contextmanager
def driving(sweep: Sweep, home: Home, location: RayLocation) -> Iterator[RayExecutor]:
    """Make this process the sweep's only driver in this home, and keep its log. Ray is not started yet."""
    with (
        home.keeping_files(),
        home_lease(home, sweep.name),
        waiting_out_outages(say),
        logging_to(log_file := home.log_file(sweep.name)),
        closing(RayExecutor(lane_settings(sweep, home, location), log_file)) as executor,
    ):
        yield executor


def lane_settings(sweep: Sweep, home: Home, location: RayLocation) -> LaneSettings:
    from_sweep = sweep.resources.model_dump(include={field.name for field in fields(LaneSettings)})
    return LaneSettings(location, home.storage, home.datasets, code_digest(), describe_autoscaler, **from_sweep)

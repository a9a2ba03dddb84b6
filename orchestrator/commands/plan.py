"""`ordsweep plan`: say what running a sweep would do, without training anything."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from analysis.errors import InputError
from analysis.results import runs
from orchestrator.console import warn
from orchestrator.driver.estimates import Estimate, estimate_cost
from orchestrator.driver.requests import resource_requests
from orchestrator.lanes.client import local_layout
from orchestrator.lanes.machine import this_machine
from orchestrator.planning.plan import Prepared, prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.home import Home, PathLike
from orchestrator.store.late_scoring import find_late_trials
from orchestrator.store.lease import find_driver
from orchestrator.store.reuse import OtherSweeps
from orchestrator.sweep.sweep_file import SweepLike, load_sweep


@dataclass(frozen=True)
class PlanSummary(runs.Status):
    """A sweep's status, together with the work that remains."""

    to_download: dict[str, str]  # download instructions for each public dataset that is missing
    to_tune: int  # the number of tuning runs that remain, over all rounds
    estimate: Estimate  # time and disk space for the remaining trials and tuning runs, except on missing datasets
    # These count the finished trials that lack an external set, by whether their weights were kept.
    to_score: int = field(default=0, kw_only=True)
    to_retrain: int = field(default=0, kw_only=True)
    reusable: int = field(default=0, kw_only=True)  # the unfinished trials that another sweep has finished


def plan(sweep: SweepLike, *, home: PathLike | None = None) -> PlanSummary:
    """Check a sweep, pack its datasets, and count how many of its trials have finished. Nothing is trained."""
    sweep, resolved_home = load_sweep(sweep), Home(home)
    with resolved_home.keeping_files():
        return _summarize(prepare(sweep, resolved_home.datasets, allow_missing_downloads=True), resolved_home)


def _summarize(prepared: Prepared, home: Home) -> PlanSummary:
    base_plan, warnings, n_trials, to_download = prepared
    warn(*warnings)
    sweep, client = base_plan.sweep, home.client() if home.has_store else None
    others = OtherSweeps(client, base_plan) if client else None
    current = resolve_plan(base_plan, client, others.finished(runs.TUNING_TAG) if others and sweep.tune else None)
    status, tuning_left = (
        runs.count_trial_states(sweep.name, current.plan.rows, {}),
        current.to_tune + current.to_tune_later,
    )
    stored_runs, late = {}, []
    if client and runs.find_experiment(client, sweep.name):
        stored = runs.StoredSweep(client, sweep.name, current.plan.stored())
        status, stored_runs, late = stored.status(), stored.runs, find_late_trials(stored, current.plan)
        status = (
            replace(status, phase=driver.phase)
            if (driver := find_driver(home, sweep.name))
            else status.without_driver()
        )
    missing = [planned for planned in current.plan.trials if not runs.is_finished(stored_runs.get(planned.id))]
    reusable = others.find_reusable(missing) if others else {}
    layout, requests = None, list(resource_requests(sweep).values())
    with suppress(InputError):  # A sweep that is meant for a cluster may ask for more than this machine has.
        layout = local_layout(requests, sweep.resources.max_concurrent, this_machine())
    return PlanSummary(
        **vars(replace(status, planned=n_trials) if to_download.keys() & sweep.datasets.keys() else status),
        to_download=to_download,
        to_tune=len(tuning_left),
        estimate=estimate_cost(current.plan, tuning_left, stored_runs | reusable, layout, home, late),
        to_score=sum(trial.run_with_weights is not None for trial in late),
        to_retrain=sum(trial.run_with_weights is None for trial in late),
        reusable=len(reusable),
    )

"""`ordsweep plan`: what running a sweep would do."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from analysis.errors import InputError
from analysis.results import runs
from orchestrator.console import warn
from orchestrator.driver.dispatch import resource_requests
from orchestrator.driver.estimates import Estimate, estimate
from orchestrator.lanes.client import local_layout
from orchestrator.planning.plan import prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.home import Home, PathLike
from orchestrator.sweep.sweep_file import SweepLike, load_sweep


@dataclass(frozen=True)
class PlanSummary(runs.Status):
    to_download: dict[str, str]  # what to fetch for each public dataset that is not here yet
    to_tune: int  # tuning runs that are left, in all rounds
    estimate: Estimate  # of the trials and tuning runs that are left, on the datasets that are here


def plan(sweep: SweepLike, *, home: PathLike | None = None) -> PlanSummary:
    """Check a sweep, pack its datasets, and count how many of its trials are done. Trains nothing."""
    sweep, place = load_sweep(sweep), Home(home)
    base_plan, warnings, n_trials, to_download = prepare(sweep, place.datasets, allow_missing_downloads=True)
    warn(*warnings)
    client = place.client() if place.has_store else None
    now = resolve_plan(base_plan, client)
    status, tuning = runs.status_of(sweep.name, now.plan.rows, {}), now.to_tune + now.to_tune_later
    found = {}
    if client and runs.find_experiment(client, sweep.name):
        stored = runs.StoredSweep(client, sweep.name, now.plan.stored())
        status, found = stored.status(), stored.runs
    layout, requests = None, list(resource_requests(sweep).values())
    with suppress(InputError):  # a sweep for a cluster may ask for more than this machine has
        layout = local_layout(requests, sweep.resources.max_concurrent, torch.cuda.device_count())
    return PlanSummary(
        **vars(replace(status, planned=n_trials) if to_download else status),
        to_download=to_download,
        to_tune=len(tuning),
        estimate=estimate(now.plan, tuning, found, layout, place.datasets),
    )

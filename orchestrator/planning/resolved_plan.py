"""A plan as the runs so far shape it: with the values that tuning chose, and without splits that settling spared.

Both follow from the store alone, so a rerun comes to the same plan without training anything.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run

from analysis.results import runs
from analysis.results.settling import is_settled
from analysis.results.stored_plan import StoredSearch
from analysis.results.sweep_results import FACTORS
from analysis.scoring.metrics import METRICS
from orchestrator.planning.cells import Candidate
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.sweep.search_space import rounds
from trainables.settings import content_hash


class ResolvedPlan(NamedTuple):
    plan: Plan
    to_tune: list[PlannedTrial]  # the unfinished runs of each search's current round
    to_tune_later: list[PlannedTrial]  # stand-ins for those of its later rounds, whose candidates are not known yet


class _Search(NamedTuple):
    winner: Candidate | None
    due: list[PlannedTrial]
    later: list[PlannedTrial]
    record: StoredSearch | None = None  # once it has a winner


def resolve_plan(base_plan: Plan, client: MlflowClient | None) -> ResolvedPlan:
    """`client` is None where there is no store yet."""
    experiment = runs.find_experiment(client, base_plan.sweep.name) if client else None
    plan = base_plan
    searches: list[_Search] = []
    if base_plan.sweep.tune:
        found = runs.runs_by_trial(client, experiment, runs.TUNING_TAG) if client and experiment else {}
        plan, searches = _tuned(base_plan, found)
    if plan.settling and client and experiment:
        plan = _settled(plan, runs.StoredSweep(client, plan.sweep.name, plan.stored()))
    unfinished = [search for search in searches if search.due and search.due[0].row.split < plan.n_splits]
    due = {each.id: each for search in unfinished for each in search.due}
    return ResolvedPlan(plan, list(due.values()), [each for search in unfinished for each in search.later])


def _tuned(base_plan: Plan, found: dict[str, Run]) -> tuple[Plan, list[_Search]]:
    # With one fixed split or a tuning part, every repeat would search the very same images.
    searches_once = base_plan.tuning and base_plan.tuning.is_done_once
    entries = []
    searches: dict[tuple[str, int], _Search] = {}
    for planned in base_plan.entries:
        if not (options := base_plan.candidates[planned.row.architecture, planned.row.method]):
            entries.append(planned)
            continue
        cell = content_hash([planned.trial.cell_id, planned.row.rule, [option.trial.cell_id for option in options]])
        split = 0 if searches_once else planned.row.split
        if (cell, split) not in searches:
            searches[cell, split] = _search(planned, options, split, base_plan, found)
        if winner := searches[cell, split].winner:
            entries.append(replace(_with(planned, winner), cell_id=cell))
        else:
            waiting = planned.row.model_copy(update={"trial_id": f"untuned-{content_hash([cell, planned.id])}"})
            entries.append(
                PlannedTrial(planned.trial, waiting, cell, tuple(each.id for each in searches[cell, split].due))
            )
    records = tuple(search.record for search in searches.values() if search.record)
    return replace(base_plan, entries=entries, searches=records), list(searches.values())


def _search(planned: PlannedTrial, options: list[Candidate], split: int, plan: Plan, found: dict[str, Run]) -> _Search:
    """The winner, or else what has to be run first. Rounds are whole, so the order of finishing decides nothing."""
    tune, alive = plan.sweep.tune, list(range(len(options)))
    assert tune is not None
    sign = 1 if METRICS[tune.metric].lower_is_better else -1

    def tuning_run(place: int, epochs: int) -> PlannedTrial:
        shortened = replace(options[place], trial=options[place].trial.for_tuning(epochs))
        return _with(planned, shortened, split=split, rule=planned.row.rule)

    schedule = rounds(len(options), planned.trial.recipe.max_epochs, tune.halving) if len(options) > 1 else []
    collapsed: list[bool] = []
    for number, (epochs, n_survivors) in enumerate(schedule):
        tried = {place: tuning_run(place, epochs) for place in alive}
        if due := [each for each in tried.values() if not runs.is_finished(found.get(each.id))]:
            later = []
            for (_, entrants), (longer, _) in pairwise(schedule[number:]):
                later += [tuning_run(0, longer)] * entrants
            return _Search(None, due, later)
        collapsed += [runs.has_collapsed(found[each.id]) for each in tried.values()]
        scores = {n: found[each.id].data.metrics[runs.VALIDATION_PREFIX + tune.metric] for n, each in tried.items()}
        alive = [n for _, n in sorted((math.inf if math.isnan(s) else sign * s, n) for n, s in scores.items())]
        alive = alive[:n_survivors]
    names = planned.row.model_dump(include=set(FACTORS))
    record = StoredSearch(**names, split=split, runs=len(collapsed), collapsed=sum(collapsed))
    return _Search(options[alive[0]], [], [], record)


def _with(planned: PlannedTrial, option: Candidate, **changes: object) -> PlannedTrial:
    trial = option.trial.model_copy(update=planned.trial.model_dump(include={"fingerprint", "split"}) | changes)
    row = planned.row.model_copy(update={"trial_id": trial.id, "split": trial.split, "tuned": option.values})
    return PlannedTrial(trial, row, trial.cell_id)


def _settled(plan: Plan, stored: runs.StoredSweep) -> Plan:
    """A look is taken only when all trials up to it have finished, since those that failed may be the worst."""
    settling, finished = plan.settling, {row.title for row in stored.finished()}
    assert settling is not None
    scored: list[dict[str, object]] = []
    for look in settling.looks:
        entries = [each for each in plan.entries if each.row.split < look]
        if any(each.row.title not in finished for each in entries):
            break
        for row in (each.row for each in entries[len(scored) :]):
            scored.append(row.model_dump(include=set(FACTORS)) | {settling.metric: stored.scores(row)[settling.metric]})
        if is_settled(pd.DataFrame(scored), FACTORS, settling):
            return replace(plan, entries=entries, settling=settling.model_copy(update={"splits": look}))
    return plan

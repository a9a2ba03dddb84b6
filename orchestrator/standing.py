"""A plan as the runs so far shape it: with the values that tuning chose, and without splits that settling spared.

Both follow from the store alone, so a rerun comes to the same plan without training anything.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run

from analysis import runs
from analysis.metrics import METRICS
from analysis.settling import is_settled
from analysis.stored_plan import UNTUNED
from analysis.sweep_results import FACTORS
from orchestrator.cells import Candidate
from orchestrator.plan import Plan, PlannedTrial
from orchestrator.search_space import rounds
from trainables.settings import content_hash


class Standing(NamedTuple):
    plan: Plan
    to_tune: list[PlannedTrial]  # the unfinished runs of each search's current round


def standing(untuned: Plan, client: MlflowClient | None) -> Standing:
    """`client` is None where there is no store yet."""
    experiment = runs.find_experiment(client, untuned.sweep.name) if client else None
    plan = untuned
    to_tune: list[PlannedTrial] = []
    if untuned.sweep.tune:
        found = runs.runs_by_trial(client, experiment, runs.TUNING_TAG) if client and experiment else {}
        plan, to_tune = _tuned(untuned, found)
    if plan.settling and client and experiment:
        plan = _settled(plan, runs.StoredSweep(client, plan.sweep.name, plan.stored()))
    return Standing(plan, [each for each in to_tune if each.row.split < plan.n_splits])


def _tuned(untuned: Plan, found: dict[str, Run]) -> tuple[Plan, list[PlannedTrial]]:
    sweep, to_tune = untuned.sweep, {}
    assert sweep.tune is not None
    # With one fixed split or a tuning part, every repeat would search the very same images.
    searches_once = sweep.splits.official or sweep.splits.tuning_part is not None

    def rows() -> Iterator[PlannedTrial]:
        for planned in untuned.entries:
            if not (options := untuned.candidates[planned.row.architecture, planned.row.method]):
                yield planned
                continue
            chosen, due = _search(planned, options, 0 if searches_once else planned.row.split, untuned, found)
            to_tune.update({each.id: each for each in due})
            cell = content_hash([planned.trial.cell_id, planned.row.rule, [option.trial.cell_id for option in options]])
            if chosen is None:
                waiting = planned.row.model_copy(update={"trial_id": f"{UNTUNED}{content_hash([cell, planned.id])}"})
                yield PlannedTrial(planned.trial, waiting, cell, waits_for_tuning=True)
            else:
                yield replace(_with(planned, chosen), cell_id=cell)

    return replace(untuned, entries=list(rows())), list(to_tune.values())


def _search(
    planned: PlannedTrial, options: list[Candidate], split: int, plan: Plan, found: dict[str, Run]
) -> tuple[Candidate | None, list[PlannedTrial]]:
    """The winner, or else what has to be run first. Rounds are whole, so the order of finishing decides nothing."""
    tune, alive = plan.sweep.tune, list(range(len(options)))
    assert tune is not None
    sign = 1 if METRICS[tune.metric].lower_is_better else -1
    for epochs, n_survivors in rounds(len(options), planned.trial.recipe.max_epochs, tune.halving) if alive[1:] else []:
        tried = {
            n: _with(
                planned,
                replace(options[n], trial=options[n].trial.for_tuning(epochs)),
                split=split,
                rule=planned.row.rule,
            )
            for n in alive
        }
        if due := [each for each in tried.values() if not runs.is_finished(found.get(each.id))]:
            return None, due
        scores = {n: found[each.id].data.metrics[runs.VALIDATION_PREFIX + tune.metric] for n, each in tried.items()}
        alive = [n for _, n in sorted((math.inf if math.isnan(s) else sign * s, n) for n, s in scores.items())]
        alive = alive[:n_survivors]
    return options[alive[0]], []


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

"""Update a plan with the results so far: fill in the values that tuning chose, and drop the splits that `settle` skips.

Both are worked out from the runs in the store, so running the sweep again gives the same plan without any training.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import pandas as pd
from mlflow.entities import Run

from analysis.scoring.metrics import METRICS, all_scores
from analysis.stats.evidence import MeasuredPart, measure
from analysis.stats.settling import is_precise_enough, is_settled
from analysis.stored import runs
from analysis.stored.outputs import VALIDATION_PREFIX, FindNames
from analysis.stored.plan import Settling, StoredSearch, StoredTrial
from analysis.stored.run_store import RunStore
from analysis.stored.upgrade import corrected_aucs
from analysis.studies.study import FACTORS
from analysis.studies.sweep_parts import designs_of, scored_parts
from orchestrator.planning.cells import Candidate
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.sweep.search_space import plan_rounds
from trainables.settings import content_hash

_TuningRun = Callable[[int, int], PlannedTrial]  # from the number of a candidate, and its epochs


class ResolvedPlan(NamedTuple):
    """The updated plan, and the tuning runs that it still needs."""

    plan: Plan
    to_tune: list[PlannedTrial]  # the unfinished runs of each search's current round
    # The candidates of later rounds are not known yet. These placeholders only serve to count and estimate their runs.
    to_tune_later: list[PlannedTrial]


class _Search(NamedTuple):
    """The state of one search. It has either a winner or tuning runs that are still needed."""

    winner: Candidate | None
    due: list[PlannedTrial]  # the unfinished runs of the current round
    later: list[PlannedTrial]  # placeholders for the runs of later rounds
    used: list[str]  # the ids of its runs so far, including those that are due
    record: StoredSearch | None = None  # a summary for the report, once there is a winner


def resolve_plan(
    base_plan: Plan,
    client: RunStore | None,
    find_names: FindNames = lambda _: None,
    reusable_tuning: dict[str, Run] | None = None,
) -> ResolvedPlan:
    """Apply the results in the store to a plan made by `make_plan`. `client` is None if there is no store yet.

    `reusable_tuning` holds other sweeps' finished tuning runs, which then count as if they were this sweep's own.
    """
    experiment = runs.find_experiment(client, base_plan.sweep.name) if client else None
    plan = base_plan
    searches: list[_Search] = []
    if base_plan.sweep.tune:
        tuning_runs = runs.runs_by_trial(client, experiment, runs.TUNING_TAG) if client and experiment else {}
        finished = {trial_id: run for trial_id, run in tuning_runs.items() if runs.is_finished(run)}
        finished = (reusable_tuning or {}) | finished
        if client and base_plan.sweep.tune.metric == "auc":
            for run in finished.values():
                run.data.metrics.update(corrected_aucs(client, run))
        plan, searches = _apply_tuning(base_plan, finished)
    if plan.settling and client and experiment:
        plan = _apply_settling(plan, runs.StoredSweep(client, plan.sweep.name, plan.stored(), find_names))
    unfinished = [search for search in searches if search.due and search.due[0].row.split < plan.n_splits]
    due = {planned.id: planned for search in unfinished for planned in search.due}
    return ResolvedPlan(plan, list(due.values()), [planned for search in unfinished for planned in search.later])


def _apply_tuning(base_plan: Plan, tuning_runs: dict[str, Run]) -> tuple[Plan, list[_Search]]:
    """Give each tuned trial the settings that its search chose. Return the new plan and the state of every search.

    A trial whose search has not chosen yet gets a placeholder id, and lists the tuning runs that it awaits.
    """
    # With an official split or a tuning part, every split would search on the same images, so one search serves all.
    is_searched_once = base_plan.tuning and base_plan.tuning.is_done_once
    entries = []
    searches: dict[tuple[str, int], _Search] = {}
    # What the splits of a cell share is made once, since hashing settings is most of the work.
    cells: dict[tuple[str, ...], tuple[str, _TuningRun]] = {}
    for planned in base_plan.entries:
        if not (candidates := base_plan.candidates[planned.row.cell]):
            entries.append(planned)
            continue
        if planned.row.cell not in cells:
            settings = [planned.cell_id, planned.row.rule, [candidate.trial.cell_id for candidate in candidates]]
            cells[planned.row.cell] = content_hash(settings), cache(partial(_tuning_run, planned, base_plan))
        cell_id, tuning_run = cells[planned.row.cell]
        split = 0 if is_searched_once else planned.row.split
        if (cell_id, split) not in searches:
            searches[cell_id, split] = _replay_search(planned, tuning_run, split, base_plan, tuning_runs)
        if winner := searches[cell_id, split].winner:
            entries.append(replace(_with_candidate(planned, winner), cell_id=cell_id))
        else:
            row = planned.row.model_copy(update={"trial_id": f"untuned-{content_hash([cell_id, planned.id])}"})
            entries.append(
                PlannedTrial(planned.trial, row, cell_id, tuple(run.id for run in searches[cell_id, split].due))
            )
    records = tuple(search.record for search in searches.values() if search.record)
    used = tuple(dict.fromkeys(trial_id for search in searches.values() for trial_id in search.used))
    return replace(base_plan, entries=entries, searches=records, tuning_runs=used), list(searches.values())


def _replay_search(
    planned: PlannedTrial, tuning_run: _TuningRun, split: int, plan: Plan, tuning_runs: dict[str, Run]
) -> _Search:
    """Follow one search through the finished tuning runs, to its winner or to the first round that is incomplete.

    A round is judged only when all of its runs have finished, so their order of finishing cannot affect the choice.
    """
    tune, candidates = plan.sweep.tune, plan.candidates[planned.row.cell]
    survivors = list(range(len(candidates)))
    assert tune is not None
    sign = 1 if METRICS[tune.metric].lower_is_better else -1

    def sort_key(run: Run) -> float:
        """Return a number that is lower for a better run. A run whose score is NaN comes last."""
        score = run.data.metrics[VALIDATION_PREFIX + tune.metric]
        return math.inf if math.isnan(score) else sign * score

    schedule = (
        plan_rounds(len(candidates), planned.trial.recipe.max_epochs, tune.halving) if len(candidates) > 1 else []
    )
    collapsed: list[bool] = []
    used: list[str] = []
    for round_index, (epochs, n_survivors) in enumerate(schedule):
        this_round = {index: tuning_run(index, epochs).in_split(split) for index in survivors}
        used += [trial.id for trial in this_round.values()]
        if due := [trial for trial in this_round.values() if not runs.is_finished(tuning_runs.get(trial.id))]:
            later = []
            for (_, n_entrants), (later_epochs, _) in pairwise(schedule[round_index:]):
                later += [tuning_run(0, later_epochs).in_split(split)] * n_entrants
            return _Search(None, due, later, used)
        collapsed += [runs.has_collapsed(tuning_runs[trial.id]) for trial in this_round.values()]
        # The earlier candidate wins a tie.
        ranking = sorted((sort_key(tuning_runs[trial.id]), index) for index, trial in this_round.items())
        survivors = [index for _, index in ranking[:n_survivors]]
    names = planned.row.model_dump(include={*FACTORS, "levels"})
    record = StoredSearch(**names, split=split, runs=len(collapsed), collapsed=sum(collapsed))
    return _Search(candidates[survivors[0]], [], [], used, record)


def _tuning_run(planned: PlannedTrial, plan: Plan, index: int, epochs: int) -> PlannedTrial:
    candidate = plan.candidates[planned.row.cell][index]
    mends = dict.fromkeys(plan.datasets[planned.row.dataset].tuning_mends, True)
    splitting = planned.trial.splitting.model_copy(update=mends)
    shortened = replace(candidate, trial=candidate.trial.for_tuning(epochs))
    return _with_candidate(planned, shortened, rule=planned.row.rule, splitting=splitting)


def _with_candidate(planned: PlannedTrial, candidate: Candidate, **changes: object) -> PlannedTrial:
    """Return a trial with the candidate's settings on the dataset and split of `planned`. `changes` override fields."""
    place = {key: getattr(planned.trial, key) for key in ("fingerprint", "columns", "pool", "splitting", "split")}
    trial = candidate.trial.model_copy(update=place | changes)
    row = planned.row.model_copy(update={"trial_id": trial.id, "split": trial.split, "tuned": candidate.values})
    return PlannedTrial(trial, row, trial.cell_id)


def _apply_settling(plan: Plan, stored: runs.StoredSweep) -> Plan:
    """Cut the plan short at the first look at which the comparison is settled, or return it unchanged if there is none.

    A look counts only when all trials before it have finished. The trials that failed may be the worst ones, so leaving
    them out would bias the comparison. Only the main condition is judged, so that adding a factor leaves it its splits.
    """
    settling, finished = plan.settling, {row.title for row in stored.finished()}
    assert settling is not None
    has_settled = (_check_precision if settling.rule == "precision" else _check_tukey)(stored, settling)
    for previous_look, look in pairwise([0, *settling.looks]):
        added = [row for row in plan.rows if previous_look <= row.split < look]
        if any(row.title not in finished for row in added):
            break
        if has_settled([row for row in added if stored.plan.condition_of(row) == stored.plan.main_condition]):
            entries = [planned for planned in plan.entries if planned.row.split < look]
            return replace(plan, entries=entries, settling=settling.model_copy(update={"splits": look}))
    return plan


# A check is called once for each look, with the trials since the last one. It keeps what it has read of earlier trials,
# and returns whether the sweep has settled.
_Check = Callable[[list[StoredTrial]], bool]


def _check_tukey(stored: runs.StoredSweep, settling: Settling) -> _Check:
    scored: list[dict[str, object]] = []

    def has_settled(added: list[StoredTrial]) -> bool:
        scored.extend(
            row.model_dump(include=set(FACTORS)) | all_scores(stored.decided(row, stored.scored_file)) for row in added
        )
        return is_settled(pd.DataFrame(scored), FACTORS, settling)

    return has_settled


def _check_precision(stored: runs.StoredSweep, settling: Settling) -> _Check:
    measured: list[MeasuredPart] = []
    # External sets are left out, because nothing about the training may depend on them.
    own_part, n_folds = stored.main_part, stored.plan.folds
    assert n_folds is not None

    def has_settled(added: list[StoredTrial]) -> bool:
        measured.extend(
            measure(part, [settling.metric]) for part in scored_parts(stored, added) if part.part == own_part
        )
        return is_precise_enough(measured, designs_of(stored.plan)[own_part], n_folds, settling)

    return has_settled

"""Which run of a sweep becomes the model. Nothing here reads a test label."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from analysis.errors import InputError, describe_unknown, pluralize
from analysis.results.runs import VALIDATION_PREFIX, StoredSweep, has_collapsed
from analysis.results.stored_plan import StoredTrial
from analysis.scoring.metrics import METRICS


@dataclass(frozen=True)
class RunFilter:
    """What the user has narrowed the choice to."""

    dataset: str | None = None
    architecture: str | None = None
    method: str | None = None
    metric: str = "qwk"
    run: str | None = None  # a run's id, or its trial's


@dataclass(frozen=True)
class Choice:
    trial: StoredTrial
    cell: list[StoredTrial]  # the finished trials with its dataset, architecture and method
    reason: str


def candidates_by_dataset(stored: StoredSweep, wanted: RunFilter) -> dict[str, list[StoredTrial]]:
    if wanted.metric not in METRICS:
        raise InputError(describe_unknown("metric", wanted.metric, METRICS))
    trials = stored.finished()
    for factor in ("dataset", "architecture", "method"):
        known = dict.fromkeys(getattr(trial, factor) for trial in stored.plan.trials)
        if (name := getattr(wanted, factor)) is not None and name not in known:
            raise InputError(describe_unknown(factor, name, known))
        trials = [trial for trial in trials if name in (None, getattr(trial, factor))]
    if wanted.run is not None:
        if not (named := [t for t in trials if wanted.run in (t.trial_id, stored.runs[t.trial_id].info.run_id)]):
            raise InputError(f"{wanted.run} is no finished run of this sweep's current plan. runs.csv lists their ids.")
        return {named[0].dataset: [trial for trial in trials if _cell(trial) == _cell(named[0])]}
    datasets = [wanted.dataset] if wanted.dataset else stored.plan.datasets
    return {dataset: [trial for trial in trials if trial.dataset == dataset] for dataset in datasets}


def choose(stored: StoredSweep, candidates: list[StoredTrial], wanted: RunFilter) -> Choice:
    """The cell with the best mean, then its best run. A collapsed run counts in the mean, and is never the one."""
    if not candidates:
        raise InputError("no such trial has finished")
    sign = -1 if METRICS[wanted.metric].lower_is_better else 1
    cells: defaultdict[tuple[str, str, str], list[StoredTrial]] = defaultdict(list)
    values, usable = {}, []
    for trial in candidates:
        cells[_cell(trial)].append(trial)
        values[trial.title], collapsed = _on_validation(stored, trial, wanted.metric)
        usable += [] if collapsed else [trial]

    if wanted.run is not None:
        if not (named := [t for t in usable if wanted.run in (t.trial_id, stored.runs[t.trial_id].info.run_id)]):
            raise InputError(f"the run {wanted.run} has collapsed: it gives every image the same class")
        return Choice(named[0], candidates, "It was named by its id.")
    if not usable:
        raise InputError("every such run has collapsed: each gives every image the same class")
    if not (usable := [trial for trial in usable if np.isfinite(values[trial.title])]):
        raise InputError(f"{wanted.metric} is undefined for every such run. Choose another with --metric.")

    defined = {key: [values[t.title] for t in cell if np.isfinite(values[t.title])] for key, cell in cells.items()}
    means = {key: fmean(found) for key, found in defined.items() if found}
    # Of equals, max takes the first: the sweep's own order, and the earlier split.
    eligible = set(map(_cell, usable))
    winner = max((key for key in cells if key in eligible), key=lambda key: sign * means[key])
    best = max((trial for trial in usable if _cell(trial) == winner), key=lambda trial: sign * values[trial.title])
    reason = (
        f"This architecture and method had a mean validation {wanted.metric} of {means[winner]:.4f} over "
        f"{pluralize(len(defined[winner]), 'split')}{f', the best of {len(eligible)}' * (len(eligible) > 1)}. "
        f"Of their runs that did not collapse, this is the best on validation ({values[best.title]:.4f})."
    )
    return Choice(best, cells[winner], reason)


def _cell(trial: StoredTrial) -> tuple[str, str, str]:
    return trial.dataset, trial.architecture, trial.method


def _on_validation(stored: StoredSweep, trial: StoredTrial, metric: str) -> tuple[float, bool]:
    """The metric, and whether the run gives one class to all validation images or to all test images."""
    run = stored.runs[trial.trial_id]
    if trial.rule == run.data.tags["rule"] and VALIDATION_PREFIX + metric in run.data.metrics:
        return run.data.metrics[VALIDATION_PREFIX + metric], has_collapsed(run)
    validation, scored = stored.graded(trial, trial.rule)
    return validation.score(METRICS[metric]), validation.has_collapsed or scored.has_collapsed

"""Choose which run of a sweep becomes the model. Nothing here reads a test label."""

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
    """The user's limits on which runs may be chosen, and the metric that chooses among them."""

    dataset: str | None = None
    architecture: str | None = None
    method: str | None = None
    metric: str = "qwk"
    run: str | None = None  # a run's id, or its trial's


@dataclass(frozen=True)
class Choice:
    """The trial that was chosen to become a model."""

    trial: StoredTrial
    cell: list[StoredTrial]  # the finished trials with its dataset, architecture and method
    reason: str  # sentences for the model card that say why it was chosen


def candidates_by_dataset(stored: StoredSweep, run_filter: RunFilter) -> dict[str, list[StoredTrial]]:
    """Return each dataset's finished trials that pass the filter. If it names a run, return that run's whole cell."""
    if run_filter.metric not in METRICS:
        raise InputError(describe_unknown("metric", run_filter.metric, METRICS))
    trials = stored.finished()
    for factor in ("dataset", "architecture", "method"):
        known = dict.fromkeys(getattr(trial, factor) for trial in stored.plan.trials)
        if (name := getattr(run_filter, factor)) is not None and name not in known:
            raise InputError(describe_unknown(factor, name, known))
        trials = [trial for trial in trials if name in (None, getattr(trial, factor))]
    if run_filter.run is not None:
        if not (named := [t for t in trials if run_filter.run in (t.trial_id, stored.runs[t.trial_id].info.run_id)]):
            raise InputError(
                f"this sweep's current plan has no finished run with the id {run_filter.run}. "
                "The report's runs.csv lists the ids."
            )
        return {named[0].dataset: [trial for trial in trials if _cell_of(trial) == _cell_of(named[0])]}
    datasets = [run_filter.dataset] if run_filter.dataset else stored.plan.datasets
    return {dataset: [trial for trial in trials if trial.dataset == dataset] for dataset in datasets}


def choose_run(stored: StoredSweep, candidates: list[StoredTrial], run_filter: RunFilter) -> Choice:
    """Choose the cell with the best mean on validation images, and then that cell's best run.

    A collapsed run, which predicts one class for every image, counts in its cell's mean but is never chosen.
    """
    if not candidates:
        raise InputError("no matching trial has finished")
    sign = -1 if METRICS[run_filter.metric].lower_is_better else 1
    cells: defaultdict[tuple[str, str, str], list[StoredTrial]] = defaultdict(list)
    values, usable = {}, []
    for trial in candidates:
        cells[_cell_of(trial)].append(trial)
        values[trial.title], collapsed = _validation_result(stored, trial, run_filter.metric)
        usable += [] if collapsed else [trial]

    if run_filter.run is not None:
        if not (named := [t for t in usable if run_filter.run in (t.trial_id, stored.runs[t.trial_id].info.run_id)]):
            raise InputError(f"the run {run_filter.run} has collapsed: it gives every image the same class")
        return Choice(named[0], candidates, "The person who registered the model picked this run by its id.")
    if not usable:
        raise InputError("every matching run has collapsed: each gives every image the same class")
    if not (usable := [trial for trial in usable if np.isfinite(values[trial.title])]):
        raise InputError(f"{run_filter.metric} is undefined for every matching run. Choose another with --metric.")

    defined = {key: [values[t.title] for t in cell if np.isfinite(values[t.title])] for key, cell in cells.items()}
    means = {key: fmean(scores) for key, scores in defined.items() if scores}
    # In a tie, `max` returns the first item. That is the cell listed first in the sweep, and the earlier split.
    eligible = set(map(_cell_of, usable))
    best_cell = max((key for key in cells if key in eligible), key=lambda key: sign * means[key])
    best = max(
        (trial for trial in usable if _cell_of(trial) == best_cell), key=lambda trial: sign * values[trial.title]
    )
    reason = (
        "On validation images, this architecture (network design) and method (way of training) averaged "
        f"{means[best_cell]:.4f} for {METRICS[run_filter.metric].title} "
        f"over {pluralize(len(defined[best_cell]), 'split')}"
        f"{f', the best of {len(eligible)} combinations' if len(eligible) > 1 else ''}. This run was their best "
        f"({values[best.title]:.4f}), leaving out any that gave every image the same class."
    )
    return Choice(best, cells[best_cell], reason)


def _cell_of(trial: StoredTrial) -> tuple[str, str, str]:
    return trial.dataset, trial.architecture, trial.method


def _validation_result(stored: StoredSweep, trial: StoredTrial, metric: str) -> tuple[float, bool]:
    """Return the trial's score on the validation part, and whether the run has collapsed.

    Here a run has collapsed if it gives one class to all validation images or to all test images.
    """
    run = stored.runs[trial.trial_id]
    if trial.rule == run.data.tags["rule"] and VALIDATION_PREFIX + metric in run.data.metrics:
        return run.data.metrics[VALIDATION_PREFIX + metric], has_collapsed(run)
    validation, scored = stored.graded(trial, trial.rule)
    return validation.score(METRICS[metric]), validation.has_collapsed or scored.has_collapsed

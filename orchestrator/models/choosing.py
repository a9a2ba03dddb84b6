"""Choose which run of a sweep becomes the model. Nothing here looks at a test image."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from analysis.errors import InputError, describe_unknown, pluralize
from analysis.scoring.metrics import METRICS
from analysis.stored.plan import StoredPlan, StoredTrial
from analysis.stored.runs import VALIDATION_FILE, VALIDATION_PREFIX, StoredSweep
from analysis.studies.options import Targets
from analysis.tables.cells import normalize_name
from orchestrator.store.weights import WEIGHTS_TAG


@dataclass(frozen=True)
class RunFilter:
    """The user's limits on which runs may be chosen, and the metric that chooses among them."""

    dataset: str | None = None
    architecture: str | None = None
    method: str | None = None
    metric: str | None = None  # By default it is the metric with which the sweep's report leads.
    run: str | None = None  # a run's id, or its trial's
    ensemble: bool = False  # whether the model averages all the runs of the chosen run's cell
    refer_from: str | None = None  # By default it is the grade in the sweep's `report:` section.


@dataclass(frozen=True)
class Choice:
    """The trial that was chosen to become a model."""

    trial: StoredTrial
    reason: str  # sentences for the model card that say why it was chosen
    run_filter: RunFilter
    metric: str
    cannot_refer: bool  # whether referral was asked for, and no candidate gives the probabilities that it needs
    candidates: list[StoredTrial]
    winners: list[StoredTrial]  # the best candidate of each split, judged on that split's validation images alone
    usable: list[StoredTrial]  # the candidates that have not collapsed

    @property
    def cell(self) -> list[StoredTrial]:
        """The finished trials of the chosen architecture and method."""
        return [trial for trial in self.candidates if _cell_of(trial) == _cell_of(self.trial)]

    @property
    def members(self) -> list[StoredTrial]:
        """The trials that make up the model, starting with the chosen one."""
        others = [trial for trial in self.usable if trial is not self.trial and _cell_of(trial) == _cell_of(self.trial)]
        return [self.trial, *others] if self.run_filter.ensemble else [self.trial]

    @property
    def n_collapsed_in_cell(self) -> int:
        return sum(trial not in self.usable for trial in self.cell)


def default_choices(stored: StoredSweep) -> dict[str, Choice | str]:
    """Return for each dataset what `ordsweep register` chooses without options, or else why it chooses nothing."""
    choices: dict[str, Choice | str] = {}
    for dataset, candidates in candidates_by_dataset(stored, RunFilter()).items():
        try:
            choice = choose_run(stored, candidates, RunFilter())
            choices[dataset] = describe_lack_of_referral(choice) if choice.cannot_refer else choice
        except InputError as error:
            choices[dataset] = str(error)
    return choices


def describe_lack_of_referral(choice: Choice) -> str:
    return f"referral was asked for, but {choice.trial.method} gives no probabilities, so its model could refer nobody"


def lead_metric(plan: StoredPlan) -> str:
    """Return the metric with which the sweep's report leads, or kappa if runs do not score that one on validation."""
    section = plan.report_section
    lead = normalize_name(section.get("metric") or (section.get("metrics") or ["qwk"])[0])
    return next((name for name in METRICS if normalize_name(name) == lead), "qwk")


def candidates_by_dataset(stored: StoredSweep, run_filter: RunFilter) -> dict[str, list[StoredTrial]]:
    """Return each dataset's finished trials that pass the filter. If it names a run, return that run's whole cell."""
    if run_filter.metric is not None and run_filter.metric not in METRICS:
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

    A run that gives all validation images the same class has collapsed. It counts in its cell's mean, but is never
    chosen. If referral is asked for, the methods that can refer come first.
    """
    if not candidates:
        raise InputError("no matching trial has finished")
    metric, grade = run_filter.metric or lead_metric(stored.plan), run_filter.refer_from
    run_filter, cannot_refer, only_those = replace(run_filter, metric=metric), False, ""
    targets = Targets.given(grade or stored.plan.report_section.get("refer_from"))
    if targets.referral_rank(stored.plan.datasets[candidates[0].dataset].classes) is not None:
        can_refer = [trial for trial in candidates if stored.runs[trial.trial_id].data.tags["output_kind"] != "score"]
        only_those = " that can refer" if 0 < len(can_refer) < len(candidates) else ""
        candidates, cannot_refer = can_refer or candidates, not can_refer
    sign = -1 if METRICS[metric].lower_is_better else 1
    cells: defaultdict[tuple[str, str, str], list[StoredTrial]] = defaultdict(list)
    values, usable = {}, []
    for trial in candidates:
        cells[_cell_of(trial)].append(trial)
        values[trial.title], collapsed = _validation_result(stored, trial, metric)
        usable += [] if collapsed else [trial]
    winners = _best_of_each_split(candidates, usable, {title: sign * value for title, value in values.items()})

    if run_filter.run is not None:
        if not (named := [t for t in usable if run_filter.run in (t.trial_id, stored.runs[t.trial_id].info.run_id)]):
            raise InputError(f"the run {run_filter.run} has collapsed: it gives all validation images the same class")
        picked = "one of these runs" if run_filter.ensemble else "this run"
        reason = f"The person who registered the model picked {picked} by its id."
        return Choice(named[0], reason, run_filter, metric, cannot_refer, candidates, winners, usable)
    if not usable:
        raise InputError("every matching run has collapsed: each gives all validation images the same class")
    if not (scored := [trial for trial in usable if np.isfinite(values[trial.title])]):
        raise InputError(f"{metric} is undefined for every matching run. Choose another with --metric.")

    defined = {key: [values[t.title] for t in cell if np.isfinite(values[t.title])] for key, cell in cells.items()}
    means = {key: fmean(scores) for key, scores in defined.items() if scores}
    # In a tie, `max` returns the first item. That is the cell listed first in the sweep, and the earlier split.
    eligible = set(map(_cell_of, scored))
    best_cell = max((key for key in cells if key in eligible), key=lambda key: sign * means[key])
    of_cell = [trial for trial in scored if _cell_of(trial) == best_cell]
    # `keep_models: best` keeps the weights of each cell's best run by kappa, which another metric may rank lower.
    kept = [trial for trial in of_cell if stored.runs[trial.trial_id].data.tags.get(WEIGHTS_TAG) != "not kept"]
    rivals = kept if kept and metric != "qwk" else of_cell
    best = max(rivals, key=lambda trial: sign * values[trial.title])
    reason = (
        "On validation images, this architecture (network design) and method (way of training) averaged "
        f"{means[best_cell]:.4f} for {METRICS[metric].title} "
        f"over {pluralize(len(defined[best_cell]), 'split')}"
        f"{f', the best of {len(eligible)} combinations{only_those}' if len(eligible) > 1 else ''}."
    )
    if not run_filter.ensemble:
        reason += f" This run was their best ({values[best.title]:.4f}), "
        reason += "leaving out any that gave every image the same class"
        reason += "." if rivals == of_cell else ", or whose weights were not kept."
    return Choice(best, reason, run_filter, metric, cannot_refer, candidates, winners, usable)


def _best_of_each_split(
    candidates: list[StoredTrial], usable: list[StoredTrial], merits: dict[str, float]
) -> list[StoredTrial]:
    """Return the usable candidate with the highest merit in each split. `merits` is keyed by the trials' titles.

    A split in which nothing is usable still has a winner, because leaving out the bad splits would flatter the mean.
    """
    usable_titles = {trial.title for trial in usable if np.isfinite(merits[trial.title])}
    by_split = defaultdict(list)
    for trial in candidates:
        by_split[trial.split].append(trial)
    return [
        max(rivals, key=lambda trial: (trial.title in usable_titles, np.fmax(merits[trial.title], -np.inf)))
        for rivals in by_split.values()
    ]


def _cell_of(trial: StoredTrial) -> tuple[str, str, str]:
    return trial.dataset, trial.architecture, trial.method


def _validation_result(stored: StoredSweep, trial: StoredTrial, metric: str) -> tuple[float, bool]:
    """Return the trial's score on the validation part, and whether it gave all of those images the same class."""
    logged = stored.runs[trial.trial_id].data
    if trial.rule == logged.tags["rule"] and VALIDATION_PREFIX + metric in logged.metrics:
        return logged.metrics[VALIDATION_PREFIX + metric], logged.tags.get("collapsed_on_validation") == "true"
    outputs = stored.outputs(trial, VALIDATION_FILE)
    validation = outputs.under(trial.rule, outputs)
    return METRICS[metric].score(validation), validation.has_collapsed

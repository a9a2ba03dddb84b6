"""Build a report's `Results` from a sweep that is stored in MLflow.

Metrics come from what each run logged. They are computed again from the run's saved outputs if another decision rule is
asked for, or if one of the metrics was not logged.
"""

from collections import defaultdict

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.outages import read_in_threads
from analysis.patients.scored_parts import WHOLE_DATASET
from analysis.results import settling, tuning
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import FACTORS, FROZEN_DECAY, Results
from analysis.results.runs import VALIDATION_PREFIX, VERSION_PREFIX, StoredSweep
from analysis.results.stored_plan import StoredDataset, StoredExternal, StoredMetric, StoredPlan, StoredTrial
from analysis.results.sweep_parts import datasets_without_names, designs_of, external_notes, scored_parts
from analysis.scoring.decisions import RULES
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import DEFAULT_METRICS, METRICS, Metric, parse_cut_metric, scores_at_each_cut
from analysis.stats.tukey import ALPHA

RESULTS_FILE_OPTIONS = [
    "factors",
    "dataset",
    "split",
    "lower_is_better",
    "higher_is_better",
    "sheet",
    "test_share",
    "repeats",
    "wide",
]
PARALLEL_DOWNLOADS = 8
RECORDED_SOFTWARE = ("ordsweep", "python", "torch", "torchvision", "timm", "numpy", "ray", "mlflow", "device")


def sweep_results(stored: StoredSweep, options: ReportOptions) -> Results:
    plan = stored.plan
    if misplaced := [name for name in RESULTS_FILE_OPTIONS if getattr(options, name)]:
        raise InputError(
            f"--{misplaced[0].replace('_', '-')} is for a results file, and does not apply to a sweep. Leave it out."
        )
    (compare,) = match_names([options.compare or "method"], FACTORS, "factor")
    trials, notes = _finished_trials_under_rule(stored, options.rule)
    read = read_in_threads(lambda trial: _read_run(stored, trial), trials, PARALLEL_DOWNLOADS)
    rows, details = zip(*read, strict=True)
    table = pd.DataFrame(rows)

    known = [*METRICS, *plan.own_metrics, *filter(parse_cut_metric, table)]
    metrics = options.choose_metrics([*DEFAULT_METRICS, *plan.own_metrics], known)
    definitions: dict[str, Metric | StoredMetric] = {**METRICS, **plan.own_metrics}
    lower_is_better = {name for name, metric in definitions.items() if metric.lower_is_better}
    unit_scale = [name for name in metrics if name not in definitions or definitions[name].on_unit_scale]
    score_only_methods = list(
        dict.fromkeys(t.method for t in trials if stored.runs[t.trial_id].data.tags["output_kind"] == "score")
    )
    if n_without_curves := sum(not each.curves for each in details):
        notes.append(f"The training curves of {pluralize(n_without_curves, 'run')} cannot be read, and are not drawn.")
    if dropped := [f"{dataset.dropped:,} of {name}" for name, dataset in plan.datasets.items() if dataset.dropped]:
        notes.append(
            f"Some rows of the datasets were dropped before splitting: {abbreviate_list(dropped)}. "
            "Run `ordsweep data` to see why."
        )
    if len(methods_sharing_trials := table.method[table.duplicated("trial_id", keep=False)].unique()):
        notes.append(
            f"{abbreviate_list(methods_sharing_trials)} share some of their trained networks, because their settings "
            "are the same apart from any decision rule. Extra results from the same network are not "
            "independent, but the ANOVA counts them as if they were. The conclusions about new patients do not rest "
            "on the ANOVA, and are not affected."
        )
    finished_ids = {trial.trial_id for trial in stored.finished()}
    attributes = options.attributes
    if lost := datasets_without_names(stored):
        attributes = []
        notes.append(
            f"This home lacks the packed dataset of {abbreviate_list(lost)}, which alone has the names and attributes "
            "of its images. The CSV files therefore give numbers, and there are no subgroups. To bring it back, run "
            "`ordsweep data` on the sweep file. Nothing has to be trained again."
        )
    notes += external_notes(stored, trials)
    notes += [tuning.describe_tuning(plan.tuning, trials)] if plan.tuning else []
    notes += [settling.describe_settling(plan.settling, "method")] if plan.settling else []
    return Results(
        name=plan.name,
        runs=table,
        compare=compare,
        factors=[factor for factor in FACTORS if factor != compare],
        split="split",
        metrics=metrics,
        lower_is_better=lower_is_better,
        margins=options.margins(table, metrics, unit_scale),
        dataset_column="dataset",
        titles={name: metric.title for name, metric in plan.own_metrics.items()},
        ss_type=options.ss_type,
        alpha=settling.alpha_per_look(plan.settling) if plan.settling else ALPHA,
        settlings=[plan.settling] if plan.settling else [],
        tuned=tuning.chosen_values(trials),
        searches=plan.tuning.searches if plan.tuning else [],
        tuned_once=bool(plan.tuning and plan.tuning.is_done_once),
        test_share=None if plan.repeats_are_seeds else plan.scored_share,
        repeats_are_seeds=plan.repeats_are_seeds,
        notes=notes,
        scored_parts=scored_parts(stored, trials),
        designs=designs_of(plan),
        classes={name: dataset.classes for name, dataset in plan.datasets.items()},
        targets=options.targets,
        attributes=attributes,
        exclusions=_exclusions(plan),
        folds=plan.folds,
        settings=_settings(stored, trials),
        versions=_versions(stored, trials),
        details=dict(enumerate(details)),
        mixes_rules=table.rule.nunique() > 1,
        cautions=plan.cautions,
        datasets=plan.datasets,
        unfinished=stored.unfinished(),
        unfinished_methods=list(dict.fromkeys(t.method for t in plan.trials if t.trial_id not in finished_ids)),
        scored_on_validation=plan.scored_on_validation,
        not_applicable={
            m: score_only_methods
            for m in metrics
            if score_only_methods and m in definitions and definitions[m].needs_probabilities
        },
    )


def _finished_trials_under_rule(stored: StoredSweep, rule: str | None) -> tuple[list[StoredTrial], list[str]]:
    """Return the finished trials, each with the decision rule that will score it, and notes about any changes.

    `rule` replaces a trial's own rule wherever the trial's kind of output allows it. None keeps every trial's own rule.
    """
    finished = stored.finished()
    if not finished:
        raise InputError(f"no trial of the sweep {stored.plan.name!r} has finished, so there is nothing to report")
    if rule is None:
        return finished, []
    if RULES[rule].is_fitted and stored.plan.scored_on_validation:
        raise InputError(
            f"this sweep has no test part, so the rule {rule} would be fitted on the very images that are scored. "
            "Choose another rule."
        )
    fits = {t.trial_id: RULES[rule].fits(stored.runs[t.trial_id].data.tags["output_kind"]) for t in finished}
    rescored = [trial.model_copy(update={"rule": rule}) if fits[trial.trial_id] else trial for trial in finished]
    # Methods that differed only in their rule are now duplicates. A method is left out only if all of its trials are
    # duplicates, because tuning can make two methods share just some of their trials.
    first: dict[tuple[str, str], StoredTrial] = {}
    distinct = {row.method for row in rescored if first.setdefault((row.trial_id, row.rule), row) is row}
    rows = [row for row in rescored if row.method in distinct]
    notes = [
        f"The saved outputs are scored by the decision rule {rule}. If you choose a rule by comparing its test results "
        "with those of other rules, the test images take part in the choice, and its results will look too good."
    ]
    if unchanged := dict.fromkeys(row.method for row in rows if row.rule != rule):
        notes.append(
            f"The rule {rule} needs probabilities. These methods give only a score, so they keep their own rule: "
            f"{abbreviate_list(unchanged)}."
        )
    if merged := {trial.method for trial in finished} - distinct:
        notes.append(
            "These methods are left out, because they differed from another method only in their decision rule: "
            f"{abbreviate_list(sorted(merged))}."
        )
    if stored.plan.own_metrics:
        notes.append(
            "A plugin's metrics are computed only for the rules that the sweep file names. To get them for another "
            "rule, set `rule:` in that file and run the sweep again."
        )
    return rows, notes


def _exclusions(plan: StoredPlan) -> dict[tuple[str, str], dict[str, int]]:
    sets: dict[tuple[str, str], StoredDataset | StoredExternal] = {}
    for name, dataset in plan.datasets.items():
        sets |= {(name, WHOLE_DATASET): dataset} | {(name, key): each for key, each in dataset.external.items()}
    unrecorded = "not recorded; `ordsweep data` gives the reasons"
    return {key: each.exclusions or {unrecorded: each.dropped} for key, each in sets.items() if each.dropped}


def _settings(stored: StoredSweep, trials: list[StoredTrial]) -> dict[tuple[str, str], dict[str, str]]:
    """Return each cell's training settings, as its first run logged them."""
    entries = stored.plan.settings.get("architectures", [])
    network_of = {entry["name"]: entry["architecture"] for entry in entries if isinstance(entry, dict)}
    settings: dict[tuple[str, str], dict[str, str]] = {}
    for trial in trials:
        if (cell := (trial.architecture, trial.method)) not in settings:
            logged = stored.runs[trial.trial_id].data.params | dict.fromkeys(trial.tuned, "tuned")
            own = {
                key: value
                for key, value in sorted(logged.items())
                if key not in (*FACTORS, "split") and value != "None"
            }
            if own.get("frozen") and "weight_decay" not in own:  # Release 0.2.0 logged None for this default.
                own["weight_decay"] = FROZEN_DECAY
            settings[cell] = {
                "network": network_of.get(trial.architecture, trial.architecture),
                **own,
                "rule": trial.rule,
            }
    return settings


def _versions(stored: StoredSweep, trials: list[StoredTrial]) -> dict[str, list[str]]:
    versions: defaultdict[str, set[str]] = defaultdict(set)
    for trial in trials:
        for tag, value in stored.runs[trial.trial_id].data.tags.items():
            if (name := tag.removeprefix(VERSION_PREFIX)) in RECORDED_SOFTWARE:
                versions[name].add(value)
    return {name: sorted(versions[name]) for name in RECORDED_SOFTWARE if name in versions}


def _read_run(stored: StoredSweep, trial: StoredTrial) -> tuple[dict[str, object], RunDetails]:
    """Return a trial's row of the table of runs, and its details."""
    run, details = stored.runs[trial.trial_id], stored.details(trial)
    logged, tags = run.data.metrics, run.data.tags
    if details and (scores := stored.logged_scores(trial)):
        collapsed, val_qwk = tags["collapsed"] == "true", logged[VALIDATION_PREFIX + "qwk"]
        if np.isnan(scores["spearman"]):  # The part has one grade, for which earlier releases logged a kappa of 0.
            scores["qwk"] = np.nan
    else:
        validation, scored = stored.graded(trial, trial.rule)
        scores, collapsed, val_qwk = scored.scores(), scored.has_collapsed, validation.score(METRICS["qwk"])
        details = RunDetails.of(scored, details.curves if details else {})
    for name, metric in stored.plan.own_metrics.items():
        key = stored.plugin_metric_key(name, trial.rule, run)
        # A value that another version of the plugin computed may mean something else, so it counts as missing.
        scores[name] = logged[key] if tags.get(VERSION_PREFIX + key) == metric.version else np.nan
    row = {
        **trial.model_dump(exclude={"tuned"}),
        "epochs": int(logged["epochs"]),
        "seconds": logged["seconds"],
        "collapsed": collapsed,
        "diverged": tags["diverged"] == "true",
        **scores,
        "val_qwk": val_qwk,
        **{name: int(logged[name]) for name in ("best_epoch", "parameters", "model_bytes")},
        "run_id": run.info.run_id,
        **(scores_at_each_cut(details.confusion) if details.confusion is not None else {}),
    }
    return row, details

"""From a stored sweep to the results of its report, scoring saved outputs anew where the logged metrics will not do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.results import settling, tuning
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import Results
from analysis.results.runs import VALIDATION_PREFIX, VERSION_PREFIX, StoredSweep
from analysis.results.stored_plan import StoredMetric, StoredTrial
from analysis.scoring.decisions import RULES
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS, Metric, scores_at_each_cut
from analysis.stats.tukey import ALPHA

FACTORS = ["dataset", "architecture", "method"]
FOR_FILES_ONLY = [
    "factors",
    "dataset",
    "split",
    "lower_is_better",
    "higher_is_better",
    "sheet",
    "test_share",
    "repeats",
]
DOWNLOADS_AT_A_TIME = 8


def sweep_results(stored: StoredSweep, options: ReportOptions) -> Results:
    plan = stored.plan
    if given := [name for name in FOR_FILES_ONLY if getattr(options, name)]:
        raise InputError(f"--{given[0].replace('_', '-')} is for a results file; a sweep knows its own design")
    (compare,) = match_names([options.compare or "method"], FACTORS, "factor")
    trials, notes = _under_rule(stored, options.rule)
    with ThreadPoolExecutor(DOWNLOADS_AT_A_TIME) as pool:
        rows, found = zip(*pool.map(lambda trial: _read_run(stored, trial), trials), strict=True)
    table, details = pd.DataFrame(rows), {row: each for row, each in enumerate(found) if each is not None}

    usual = [*METRICS, *plan.own_metrics]
    known = usual + [column for column in table if column.startswith(("sensitivity_from_", "specificity_from_"))]
    metrics = list(dict.fromkeys(match_names(options.metrics or usual, known, "metric")))
    described: dict[str, Metric | StoredMetric] = {**METRICS, **plan.own_metrics}
    lower_is_better = {name for name, each in described.items() if each.lower_is_better}
    unit_scale = [name for name in metrics if name not in described or described[name].on_unit_scale]
    only_scores = list(
        dict.fromkeys(t.method for t in trials if stored.runs[t.trial_id].data.tags["output_kind"] == "score")
    )
    if len(details) < len(trials):
        notes.append(
            f"The artifacts of {pluralize(len(trials) - len(details), 'run')} could not be read; figures lack them."
        )
    if dropped := [f"{each.dropped:,} of {name}" for name, each in plan.datasets.items() if each.dropped]:
        notes.append(
            f"Rows of the sources were dropped before splitting: {abbreviate_list(dropped)}. `ordsweep data` says why."
        )
    if len(sharing := table.method[table.duplicated("trial_id", keep=False)].unique()):
        notes.append(
            f"{abbreviate_list(sharing)} score some of the same networks, having the same settings apart from any decision rule. "
            "They are no further samples: compare them by the paired tests, not by the ANOVA."
        )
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
        titles={name: each.title for name, each in plan.own_metrics.items()},
        ss_type=options.ss_type,
        alpha=settling.level_of(plan.settling) if plan.settling else ALPHA,
        settlings=[plan.settling] if plan.settling else [],
        tuned=tuning.chosen_values(trials),
        searches=plan.tuning.searches if plan.tuning else [],
        tuned_once=bool(plan.tuning and plan.tuning.is_done_once),
        test_share=None if plan.repeats_are_seeds else plan.scored_share,
        repeats_are_seeds=plan.repeats_are_seeds,
        notes=notes,
        details=details,
        datasets=plan.datasets,
        unfinished=stored.unfinished(),
        scored_on_validation=plan.scored_on_validation,
        not_applicable={
            m: only_scores for m in metrics if only_scores and m in described and described[m].needs_probabilities
        },
    )


def _under_rule(stored: StoredSweep, rule: str | None) -> tuple[list[StoredTrial], list[str]]:
    """The finished rows of the plan, each with the rule that it will be scored by."""
    finished = stored.finished()
    if not finished:
        raise InputError(f"no trial of the sweep {stored.plan.name!r} has finished, so there is nothing to report")
    if rule is None:
        return finished, []
    if RULES[rule].is_fitted and stored.plan.scored_on_validation:
        raise InputError(f"this sweep has no test part, so {rule} would be fitted on the very images that are scored")
    fits = {t.trial_id: RULES[rule].fits(stored.runs[t.trial_id].data.tags["output_kind"]) for t in finished}
    rescored = [trial.model_copy(update={"rule": rule}) if fits[trial.trial_id] else trial for trial in finished]
    # A method goes whole or not at all. Under tuning, two can share some of their trials only.
    first: dict[tuple[str, str], StoredTrial] = {}
    distinct = {row.method for row in rescored if first.setdefault((row.trial_id, row.rule), row) is row}
    rows = [row for row in rescored if row.method in distinct]
    notes = [
        f"The saved outputs are scored by the rule {rule}. A rule chosen by its test results is chosen on test data."
    ]
    if misfits := dict.fromkeys(row.method for row in rows if row.rule != rule):
        notes.append(f"{rule} needs probabilities, so {abbreviate_list(misfits)} keep their own rule.")
    if merged := {trial.method for trial in finished} - distinct:
        notes.append(
            f"Left out, since only their rule set them apart from another method: {abbreviate_list(sorted(merged))}."
        )
    if stored.plan.own_metrics:
        notes.append(
            "A plugin's metrics exist only for the rules in the sweep file. Set `rule:` there and run it again."
        )
    return rows, notes


def _read_run(stored: StoredSweep, trial: StoredTrial) -> tuple[dict[str, object], RunDetails | None]:
    run, details = stored.runs[trial.trial_id], stored.details(trial)
    logged, tags = run.data.metrics, run.data.tags
    if scores := stored.logged_scores(trial):
        collapsed, val_qwk = tags["collapsed"] == "true", logged[VALIDATION_PREFIX + "qwk"]
    else:
        validation, scored = stored.graded(trial, trial.rule)
        scores, collapsed, val_qwk = scored.scores(), scored.has_collapsed, validation.score(METRICS["qwk"])
        details = RunDetails.of(scored, details.curves if details else {})
    for name, metric in stored.plan.own_metrics.items():
        key = stored.plugin_metric_key(name, trial.rule, run)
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
        **(scores_at_each_cut(details.confusion) if details and details.confusion is not None else {}),
    }
    return row, details

"""Make the `Study` of a sweep that is stored in MLflow. Every built-in metric is computed from the saved outputs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from analysis.errors import InputError
from analysis.outages import read_in_threads
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS, parse_cut_metric
from analysis.stored.external_scores import ExternalState
from analysis.stored.plan import StoredDataset, StoredExternal, StoredPlan, StoredTrial
from analysis.stored.planned_focus import planned_focus
from analysis.stored.runs import LEVELS_TAG, VERSION_PREFIX, StoredSweep
from analysis.studies.focus import Focus
from analysis.studies.from_parts import main_parts, score_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import TEST_PART, VALIDATION_PART, WHOLE_DATASET, Part
from analysis.studies.study import FACTORS, Study, Training
from analysis.studies.sweep_parts import PARALLEL_DOWNLOADS, designs_of, scored_parts
from analysis.wording.findings import Finding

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
NEXT_COLUMNS = ["split", "rule", "epochs", "seconds", "collapsed", "diverged", *METRICS]  # after the factors
RECORDED_SOFTWARE = ("ordsweep", "python", "torch", "torchvision", "timm", "numpy", "ray", "mlflow", "device")


def study_of_sweep(
    stored: StoredSweep, options: ReportOptions, to_register: dict[str, StoredTrial | str] | None = None
) -> Study:
    plan = stored.plan
    if misplaced := [name for name in RESULTS_FILE_OPTIONS if getattr(options, name)]:
        raise InputError(
            f"--{misplaced[0].replace('_', '-')} is for a results file, and does not apply to a sweep. Leave it out."
        )
    trials, notes = _finished_trials_under_rule(stored, options.rule)
    parts = scored_parts(stored, trials)
    records = pd.DataFrame(map(partial(_record_of, stored), trials, main_parts(parts)))
    # A plugin's metric is tested on patients for every run or for none.
    if lacking := [name for name in plan.own_metrics if any(name not in part.plugin_scores for part in parts)]:
        for part in parts:
            for name in lacking:
                part.plugin_scores.pop(name, None)
        if logged := [name for name in lacking if records[name].notna().any()]:
            notes.append(Finding("plugin_without_intervals", metrics=logged))
    # Plans before version 3 hold the names and attributes themselves.
    nameless = [name for name, dataset in plan.datasets.items() if not all(map(stored.find_names, dataset.sets))]
    if nameless and plan.format_version >= 3:
        options = options.with_changes(subgroups=None)
        notes.append(Finding("names_not_at_hand", datasets=nameless))
    if options.pictures and (unseen := [name for name, d in plan.datasets.items() if "features" in d.preprocessing]):
        notes.append(Finding("features_without_pictures", datasets=unseen))
    curves = list(read_in_threads(stored.curves, trials, PARALLEL_DOWNLOADS))
    if n_without_curves := sum(not each for each in curves):
        notes.append(Finding("curves_unreadable", runs=n_without_curves))
    if options.focus in {row.method for row in plan.trials} - {row.method for row in trials}:
        notes.append(Finding("focus_without_runs", name=options.focus))
        options = options.with_changes(focus=None)
    elif (
        options.focus
        and options.focus == plan.report_section.get("focus")
        and not options.focus_afterwards
        and not planned_focus(stored)
    ):
        notes.append(Finding("focus_not_planned", name=options.focus))
    if plan.variables and not options.compare and len({trial.architecture for trial in trials}) > 1:
        # Such a sweep asks what the image adds, which is a question about its architectures.
        if len({row.method for row in plan.trials}) == 1 and not options.focus:
            options = options.with_changes(compare="architecture")
        else:
            notes.append(Finding("variables_not_compared"))

    study = score_parts(plan.name, parts, options, records, plan.own_metrics, plan.varied)
    factors, cuts = study.runs.columns[: study.runs.columns.get_loc("split")], filter(parse_cut_metric, study.runs)
    return replace(
        study,
        runs=study.runs[list(dict.fromkeys(["trial_id", *factors, *NEXT_COLUMNS, *records, *cuts]))],
        details={row: replace(details, curves=curves[row]) for row, details in study.details.items()},
        unit=plan.unit,
        test_share=None if plan.repeats_are_seeds else plan.scored_share,
        repeats_are_seeds=plan.repeats_are_seeds,
        notes=[*notes, *_notes(stored, trials, study.runs)],
        settlings=[plan.settling] if plan.settling else [],
        focus=_as_trained(study.focus, stored, options) if study.focus and study.compare == "method" else study.focus,
        designs=designs_of(plan),
        classes={name: dataset.classes for name, dataset in plan.datasets.items()},
        exclusions=_exclusions(plan),
        rated={key: each.rated for key, each in _sets_of(plan).items() if each.rated},
        leaks=leaks_of(plan),
        mixes_rules=records.rule.nunique() > 1,
        has_shared_times=any("stacked" in stored.runs[trial.trial_id].data.tags for trial in trials),
        training=Training(
            plan, trials, stored.unfinished(), _settings(stored, trials), _versions(stored, trials), to_register or {}
        ),
    )


def _as_trained(focus: Focus, stored: StoredSweep, options: ReportOptions) -> Focus:
    """Add whether the focus was planned, and its variants. If it has no other rivals, they count as methods."""
    own_factors = {name for name, factor in stored.plan.varied.items() if factor.method == focus.name}
    others = {
        row.method: bool(own_factors & row.levels.keys()) for row in stored.plan.trials if row.method != focus.name
    }
    variants = () if all(others.values()) else tuple(method for method, is_variant in others.items() if is_variant)
    return Focus(focus.name, not options.focus_afterwards and planned_focus(stored) == focus.name, variants)


def _record_of(stored: StoredSweep, trial: StoredTrial, part: Part) -> dict[str, object]:
    """Return what the table of runs says about a trial, besides its built-in metrics."""
    run = stored.runs[trial.trial_id]
    logged, tags, plugin_values = run.data.metrics, run.data.tags, {}
    for name, metric in stored.plan.own_metrics.items():
        key = stored.plugin_metric_key(name, trial.rule, run)
        # A value that another version of the plugin computed may mean something else, so it counts as missing.
        plugin_values[name] = logged[key] if tags.get(VERSION_PREFIX + key) == metric.version else np.nan
    return {
        "trial_id": trial.trial_id,
        "rule": trial.rule,
        "epochs": int(logged["epochs"]),
        "seconds": logged["seconds"],
        "diverged": tags["diverged"] == "true",
        **plugin_values,
        "val_qwk": METRICS["qwk"].score((part.load_validation or part.load)()),
        **{name: int(logged[name]) for name in ("best_epoch", "parameters", "model_bytes")},
        "run_id": run.info.run_id,
    }


def _finished_trials_under_rule(stored: StoredSweep, rule: str | None) -> tuple[list[StoredTrial], list[Finding]]:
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
            f"this sweep has no test part, so the rule {rule} would be fitted on the very {stored.plan.unit}s that "
            "are scored. Choose another rule."
        )
    fits = {t.trial_id: RULES[rule].fits(stored.runs[t.trial_id].data.tags["output_kind"]) for t in finished}
    rescored = [trial.model_copy(update={"rule": rule}) if fits[trial.trial_id] else trial for trial in finished]
    # Methods that differed only in their rule are now duplicates. A method is left out only if all of its trials are
    # duplicates, because tuning can make two methods share just some of their trials.
    first: dict[tuple[str, str], StoredTrial] = {}
    distinct = {row.method for row in rescored if first.setdefault((row.trial_id, row.rule), row) is row}
    rows = [row for row in rescored if row.method in distinct]
    notes = [Finding("other_rule", rule=rule)]
    if unchanged := list(dict.fromkeys(row.method for row in rows if row.rule != rule)):
        notes.append(Finding("other_rule_unfit", rule=rule, methods=unchanged))
    if merged := {trial.method for trial in finished} - distinct:
        notes.append(Finding("other_rule_merges", methods=sorted(merged)))
    if stored.plan.own_metrics:
        notes.append(Finding("other_rule_lacks_plugins"))
    return rows, notes


def _notes(stored: StoredSweep, trials: list[StoredTrial], runs: pd.DataFrame) -> Iterator[Finding]:
    plan = stored.plan
    if dropped := {name: dataset.dropped for name, dataset in plan.datasets.items() if dataset.dropped}:
        yield Finding("rows_dropped", rows_by_dataset=dropped)
    if sharing := list(runs.method[runs.duplicated("trial_id", keep=False)].unique()):
        yield Finding("shared_networks", methods=sharing)
    titles: defaultdict[tuple[str, str, ExternalState], dict[str, str]] = defaultdict(dict)  # by trial id
    for trial in trials:
        for part, state in stored.external_states(trial).items():
            if state not in (ExternalState.SCORED, ExternalState.REPRODUCED):
                titles[trial.dataset, part, state].setdefault(trial.trial_id, trial.title)
    for (dataset, part, state), of_trial in titles.items():
        yield Finding("external_incomplete", dataset=dataset, part=part, state=state, trials=list(of_trial.values()))
    for dataset, own in plan.datasets.items():
        for part, external in own.external.items():
            if external.dropped:
                yield Finding("external_rows_dropped", dataset=dataset, part=part, rows=external.dropped)
    if plan.tuning:
        untuned = dict.fromkeys(f"({trial.architecture}, {trial.method})" for trial in trials if not trial.tuned)
        yield Finding("tuning", tuning=plan.tuning, untuned=list(untuned))
    if plan.settling and plan.settling.rule == "tukey":
        yield Finding("settling_by_tukey", settling=plan.settling)
        yield Finding("what_settling_means", settling=plan.settling, compared="method")
    elif plan.settling:
        yield Finding("settling_by_precision", settling=plan.settling, folds=plan.folds)


def leaks_of(plan: StoredPlan) -> dict[tuple[str, str], list[Finding]]:
    """Say how the scored images of each dataset and external set overlap with training, where they do."""
    leaks = {}
    for name, dataset in plan.datasets.items():
        leaks[name, VALIDATION_PART if plan.scored_on_validation else TEST_PART] = [
            Finding("leak_of_patients", share=dataset.group_leak),
            Finding("leak_of_copies", share=dataset.duplicate_leak),
        ]
        for part, external in dataset.external.items():
            leaks[name, part] = [
                Finding("leak_of_external_patients", share=external.shared_groups / sum(external.counts)),
                Finding("leak_of_external_copies", share=external.shared_images / sum(external.counts)),
            ]
    return {key: found for key, each in leaks.items() if (found := [leak for leak in each if leak.values["share"]])}


def _sets_of(plan: StoredPlan) -> dict[tuple[str, str], StoredDataset | StoredExternal]:
    sets: dict[tuple[str, str], StoredDataset | StoredExternal] = {}
    for name, dataset in plan.datasets.items():
        sets |= {(name, WHOLE_DATASET): dataset} | {(name, key): each for key, each in dataset.external.items()}
    return sets


def _exclusions(plan: StoredPlan) -> dict[tuple[str, str], dict[str, int]]:
    sets, unrecorded = _sets_of(plan), "not recorded; `ordsweep data` gives the reasons"
    return {key: each.exclusions or {unrecorded: each.dropped} for key, each in sets.items() if each.dropped}


def _settings(stored: StoredSweep, trials: list[StoredTrial]) -> dict[tuple[str, str], dict[str, str]]:
    """Return each cell's training settings, as its first run logged them. Runs of the main condition come first."""
    entries = stored.plan.settings.get("architectures", [])
    network_of = {entry["name"]: entry["architecture"] for entry in entries if isinstance(entry, dict)}
    settings: dict[tuple[str, str], dict[str, str]] = {}
    plan = stored.plan
    # A run on single images logs nothing about pooling, so it describes its cell only if there is no other.
    for trial in sorted(
        trials, key=lambda t: (plan.condition_of(t) != plan.main_condition, plan.datasets[t.dataset].unit == "image")
    ):
        if (cell := (trial.architecture, trial.method)) not in settings:
            data = stored.runs[trial.trial_id].data
            logged = data.params | dict.fromkeys(trial.tuned, "tuned")
            names = {*FACTORS, "split", *data.tags.get(LEVELS_TAG, "").splitlines()}
            own = {key: value for key, value in sorted(logged.items()) if key not in names and value != "None"}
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

"""Build the tables that describe a study: its data, methods and metrics, and how its networks were trained."""

from collections import Counter, defaultdict
from collections.abc import Callable

import pandas as pd

from analysis.report.tables.table import NO_TABLE, Table, counts, if_varied, means, numbers, texts
from analysis.studies.parts import WHOLE_DATASET, is_external
from analysis.studies.study import FACTORS, Study
from analysis.wording.findings import Finding
from analysis.wording.numbers import join_with_and

MAX_GRADES_LISTED = 10
PART_TITLES = {WHOLE_DATASET: "whole dataset", "train": "training"}
COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("parameters", "{:,.0f}".format),
    "model_bytes": ("size (MB)", lambda size: f"{size / 1e6:,.2f}"),
    "epochs": ("epochs", "{:.1f}".format),
    "seconds": ("seconds", "{:,.1f}".format),
}


def data_table(study: Study, data: pd.DataFrame) -> Table:
    """Tabulate the cases and patients in each part of each dataset. `data` is the table of data.csv."""
    totals, with_splits = data[data.grade == ""], set(data.dataset[data.split.notna()])
    parts = [part for _, part in data[data.grade != ""].groupby(["dataset", "part", "split"], sort=False, dropna=False)]
    lists_grades = all(len(part) <= MAX_GRADES_LISTED for part in parts)

    def title(dataset: str, part: str, split: int) -> str:
        if dataset in with_splits and (pd.notna(split) or part in ("validation", "test")):
            return f"{PART_TITLES.get(part, part)}, {'all splits' if pd.isna(split) else 'first split'}"
        return PART_TITLES.get(part, part)

    by_grade = ("; ".join(f"{row.grade}: {row.images:,}" for row in part.itertuples()) for part in parts)
    return Table(
        "data",
        Finding("data_table", lists_grades=lists_grades),
        blocks=[texts("dataset", totals.dataset)],
        names=[texts("part", map(title, totals.dataset, totals.part, totals.split))],
        values=[
            *counts(totals, study.unit),
            *([texts(f"{study.unit}s of each grade", by_grade)] if lists_grades else []),
        ],
        shows_results=False,
        of_all_conditions=True,
    )


def exclusions_table(study: Study, exclusions: pd.DataFrame) -> Table:
    sets = (f"{row.dataset}, {row.part}" if is_external(row.part) else row.dataset for row in exclusions.itertuples())
    # The reasons are stored with a sweep, and mark the keys of its file with backticks.
    reasons = (reason.replace("`", '"') for reason in exclusions.reason)
    names = [texts("dataset", sets), texts("reason", reasons)]
    values = [numbers("number", exclusions.rows)]
    caption = Finding("exclusions_table", are_files=study.excludes_files)
    return Table("exclusions", caption, names, values, shows_results=False, of_all_conditions=True)


def methods_table(study: Study) -> Table:
    """Tabulate what each method is. Only a sweep knows that, and not one that release 0.2.0 or earlier last ran."""
    if study.training is None or not study.training.plan.methods:
        return NO_TABLE
    rules = dict(zip(study.runs.method, study.runs.rule, strict=True))
    methods = {name: method for name, method in study.training.plan.methods.items() if name in rules}
    values = [
        texts("description", (method.description for method in methods.values())),
        texts("source", (method.source for method in methods.values())),
        texts("decision rule", (rules[name] for name in methods)),
    ]
    return Table(
        "methods",
        Finding("methods_table"),
        [texts("method", methods)],
        values,
        shows_results=False,
        of_all_conditions=True,
    )


def meaning(study: Study, metric: str) -> Finding:
    return Finding("metric_meaning", metric=metric, title=study.title(metric))


def metrics_table(study: Study) -> Table:
    metrics = study.metrics
    values = [
        texts("in the CSV files", metrics),
        texts("meaning", (study.in_words(meaning(study, metric)) for metric in metrics)),
        texts("better", ("lower" if metric.lower_is_better else "higher" for metric in metrics.values())),
    ]
    return Table("metrics", None, [texts("metric", map(study.short_title, metrics))], values, shows_results=False)


def settings_table(study: Study) -> Table:
    """Tabulate each training setting's values, and say which architectures or methods have each if they differ."""
    settings = study.training.settings if study.training else {}
    cells_with: defaultdict[str, defaultdict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for cell, own in settings.items():
        for name, value in own.items():
            cells_with[name][value].append(cell)
    rows = [
        (name, value, _name_cells(cells, list(settings)))
        for name, by_value in cells_with.items()
        for value, cells in by_value.items()
    ]
    frame = pd.DataFrame(rows, columns=["setting", "value", "cells"])
    values = [texts("value", frame.value), *if_varied(texts("used for", frame.cells))]
    return Table("settings", Finding("settings_table"), [texts("setting", frame.setting)], values, shows_results=False)


def _name_cells(cells: list[tuple[str, str]], all_cells: list[tuple[str, str]]) -> str:
    """Name some pairs of architecture and method as briefly as possible."""
    if len(cells) == len(all_cells):
        return "all"
    for factor in (0, 1):
        names = list(dict.fromkeys(cell[factor] for cell in cells))
        if sum(cell[factor] in names for cell in all_cells) == len(cells):
            return join_with_and(names)
    return join_with_and([f"{method} on {architecture}" for architecture, method in cells])


def versions_table(study: Study) -> Table:
    versions = study.training.versions if study.training else {}
    values = [texts("version", map(", ".join, versions.values()))]
    return Table(
        "versions",
        Finding("versions_table"),
        [texts("what", versions)],
        values,
        shows_results=False,
        of_all_conditions=True,
    )


def tuning_table(study: Study) -> Table:
    if study.training is None or (tuning := study.training.plan.tuning) is None:
        return NO_TABLE

    def describe(values: pd.Series) -> str:
        chosen = Counter(map(str, values)).most_common()
        return ", ".join(value if tuning.is_done_once else f"{value} ({count})" for value, count in chosen)

    tuned = study.by_model(study.training.tuned)
    rows = tuned.groupby([*FACTORS, "setting"], sort=False).value.agg(describe).reset_index()
    return Table(
        "tuning",
        Finding("tuning_table", is_done_once=tuning.is_done_once),
        blocks=if_varied(*(texts(factor, rows[factor]) for factor in FACTORS)),
        names=[texts("setting", rows.setting)],
        values=[texts("value", rows.value)],
        shows_results=False,
    )


def costs_table(study: Study) -> Table:
    """Tabulate each cell's size and training time, as in Table 1 and Figures 8 and 9 of Barbero-Gómez et al. (2022)."""
    left_out = [*study.all_factors, *(["seconds"] if study.has_shared_times else [])]
    if not (known := [name for name in COSTS if name in study.runs and name not in left_out]):
        return NO_TABLE
    rows = study.runs.groupby(study.all_factors, sort=False)[known].mean().reset_index()
    return Table(
        "costs",
        Finding("costs_table", has_shared_times=study.has_shared_times),
        blocks=if_varied(*(texts(factor, rows[factor]) for factor in study.factors)),
        names=[texts(study.compare, rows[study.compare])],
        values=[numbers(COSTS[name][0], rows[name], COSTS[name][1]) for name in known],
        shows_results=False,
    )


def cuts_table(study: Study, cuts: pd.DataFrame) -> Table:
    """Tabulate sensitivity and specificity at each cut of the scale. `cuts` is the table of cuts.csv."""
    return Table(
        "cuts",
        Finding("cuts_table"),
        blocks=[*if_varied(texts("dataset", cuts.dataset)), texts("from grade", cuts.from_class)],
        names=[texts(study.compare, cuts.level)],
        values=[
            means(measure, cuts.assign(mean=cuts[measure], sd=cuts[f"{measure}_sd"]).astype({"sd": float, "n": float}))
            for measure in ("sensitivity", "specificity")
        ],
    )

"""Describe the study itself: its images and patients, what was left out, and how the networks were trained."""

from collections import defaultdict

import numpy as np
import pandas as pd

from analysis.report.display_tables import Table, make_table
from analysis.scoring.samples import keys_of, patients_of
from analysis.stats.evidence import Evidence
from analysis.stored.plan import PartCounts
from analysis.studies.parts import WHOLE_DATASET
from analysis.studies.study import Study
from analysis.wording.numbers import MISSING, join_with_and

DATA_COLUMNS = ["dataset", "architecture", "part", "split", "grade", "images", "groups"]
EXCLUSION_COLUMNS = ["dataset", "architecture", "part", "reason", "rows"]
MAX_GRADES_AS_COLUMNS = 10


def data_frame(results: Study, evidence: list[Evidence]) -> pd.DataFrame:
    """Count each part's images of each grade, and then all its images and patients in a row with no grade.

    A sweep's parts differ from split to split, so those of its first split are given. The rows without a `split` count
    the distinct images of all splits together.
    """
    rows: list[tuple[object, ...]] = []

    def add(dataset: str, part: str, split: int | None, counted: PartCounts) -> None:
        names = results.class_names(dataset, len(counted.counts))
        rows.extend((dataset, "", part, split, *each, None) for each in zip(names, counted.counts, strict=True))
        rows.append((dataset, "", part, split, "", sum(counted.counts), counted.groups))

    for name in dict.fromkeys(each.dataset for each in evidence):
        if (stored := results.datasets.get(name)) is not None:
            add(name, WHOLE_DATASET, None, PartCounts(counts=stored.counts, groups=stored.groups))
            for part, counted in stored.first_split.items():
                add(name, part, 0, counted)
        for each in evidence:
            if each.dataset == name:
                add(name, each.part, None, _count_scored(each))
    return pd.DataFrame(rows, columns=DATA_COLUMNS).astype({"split": "Int64", "groups": "Int64"})


def _count_scored(evidence: Evidence) -> PartCounts:
    parts = [run.source.load() for run in {run.source.split: run for run in evidence.runs}.values()]
    first = np.unique(np.concatenate([keys_of(part.ids) for part in parts]), return_index=True)[1]
    labels = np.concatenate([part.labels for part in parts])[first]
    n_patients = len(np.unique(np.concatenate(list(map(patients_of, parts)))))
    counts = np.bincount(labels, minlength=parts[0].n_classes).tolist()
    return PartCounts(counts=counts, groups=n_patients if evidence.knows_patients else None)


def exclusions_frame(results: Study) -> pd.DataFrame:
    rows = [(dataset, "", part, *each) for (dataset, part), by in results.exclusions.items() for each in by.items()]
    return pd.DataFrame(rows, columns=EXCLUSION_COLUMNS)


def data_tables(data: pd.DataFrame) -> list[Table]:
    """Tabulate each dataset's parts. With many grades, the counts by grade are left to data.csv."""
    tables = []
    for dataset, own in data.groupby("dataset", sort=False):
        grades = [grade for grade in own.grade.unique() if grade]
        shown, rows = grades if len(grades) <= MAX_GRADES_AS_COLUMNS else [], []
        for (part, split), counted in own.groupby(["part", "split"], sort=False, dropna=False):
            images, total = dict(zip(counted.grade, counted.images, strict=True)), counted.iloc[-1]
            title = {WHOLE_DATASET: "whole dataset", "train": "training"}.get(part, part)
            if own.split.notna().any() and part in ("train", "validation", "test"):
                title += ", all splits" if pd.isna(split) else ", first split"
            patients = MISSING if pd.isna(total.groups) else f"{total.groups:,}"
            rows.append([title, f"{total.images:,}", patients, *(f"{images[grade]:,}" for grade in shown)])
        caption = (
            f"{dataset}: the distinct images and patients in each part"
            f"{', and its images of each grade' if shown else '. data.csv counts each grade'}. Where the patients are "
            f"not known, each image counts as one, together with its exact copies."
        )
        tables.append(make_table(caption, ["part", "images", "patients", *shown], rows, label_columns=1))
    return tables


def exclusions_table(exclusions: pd.DataFrame) -> Table:
    rows = [
        [
            row.dataset if row.part in (WHOLE_DATASET, "test") else f"{row.dataset}, {row.part}",
            row.reason,
            f"{row.rows:,}",
        ]
        for row in exclusions.itertuples()
    ]
    return make_table("The rows and images that were left out.", ["dataset", "reason", "number"], rows, label_columns=2)


def settings_table(results: Study) -> Table:
    """Tabulate each training setting's values, and say which architectures or methods have each if they differ."""
    cells_by_value: defaultdict[str, defaultdict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for cell, settings in (results.training.settings if results.training else {}).items():
        for name, value in settings.items():
            cells_by_value[name][value].append(cell)
    rows = [
        [name, value, _name_cells(cells, list(results.training.settings if results.training else {}))]
        for name, by_value in cells_by_value.items()
        for value, cells in by_value.items()
    ]
    caption = "The training settings, by their keys in the sweep file. The starting weights are given by their hash."
    return make_table(caption, ["setting", "value", "used for"], rows, label_columns=3)


def _name_cells(cells: list[tuple[str, str]], all_cells: list[tuple[str, str]]) -> str:
    if len(cells) == len(all_cells):
        return "all"
    for factor in (0, 1):
        names = list(dict.fromkeys(cell[factor] for cell in cells))
        if sum(cell[factor] in names for cell in all_cells) == len(cells):
            return join_with_and(names)
    return join_with_and([f"{method} on {architecture}" for architecture, method in cells])


def versions_table(results: Study) -> Table:
    rows = [
        [name, ", ".join(versions)]
        for name, versions in (results.training.versions if results.training else {}).items()
    ]
    return make_table("The software and devices with which the networks were trained.", ["what", "version"], rows, 2)

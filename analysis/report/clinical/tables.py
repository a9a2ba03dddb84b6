"""Builds the page's tables of clinical findings. Each function takes rows that `Overview` has titled."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from analysis.clinical.referral import RULE
from analysis.clinical.results import Cell
from analysis.clinical.subgroups import SMALL_BELOW_PATIENTS
from analysis.report.display_tables import Entry, Table, estimate_entry, make_table
from analysis.report.overview import Overview, TestSet
from analysis.wording.numbers import MISSING

REFERRAL_HEADINGS = {
    "auc": "AUC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "net_benefit": "net benefit",
    "net_benefit_of_referring_all": "net benefit of referring all",
}
COUNT_HEADINGS = ["images", "patients"]
Cells = list[Entry | str]


def titled_table(caption: str, rows: list[tuple[Any, Cells]], header: Sequence[str], n_labels: int) -> Table:
    """Put the test set and the model before each row's entries. Whichever is the same in all goes into the caption."""
    values = {name: [source[name] for source, _ in rows] for name in ("test set", "model") if name in rows[0][0]}
    varying = [name for name in values if len(set(values[name])) > 1]
    shared = ", ".join(values[name][0] for name in values if name not in varying and values[name][0])
    entries = [[*(source[name] for name in varying), *cells] for source, cells in rows]
    caption = f"{shared}: {caption}" if shared else caption[0].upper() + caption[1:]
    return make_table(caption, [*varying, *header], entries, len(varying) + n_labels, len(varying))


def _groups(frame: pd.DataFrame, *columns: str) -> list[pd.DataFrame]:
    return [rows for _, rows in frame.groupby(["test set", "model", *columns], sort=False)]


def _entry(row: Any, note: str = "") -> Entry:
    return estimate_entry(row["value"], row["low"], row["high"], note)


def _counts(row: Any) -> Cells:
    return [MISSING if pd.isna(count) else f"{count:,}" for count in (row["images"], row["groups"])]


def referral_table(frame: pd.DataFrame, overview: Overview) -> Table:
    rows = []
    for block in _groups(frame):
        # Without patients, each image is its own, and the rows for patients would repeat those for images.
        has_patients = overview.names_patients(Cell(*block[list(Cell._fields)].iloc[0]))
        for (unit, threshold), own in block.groupby(["unit", "threshold"], sort=False):
            if unit == "group" and not has_patients:
                continue
            by_measure = {row["measure"]: row for row in own.to_dict("records")}
            rule = "own rule" if threshold == RULE else f"target {100 * float(threshold):g}%"
            figures = [
                _entry(row, "" if pd.isna(row["hits"]) else f"{row['hits']:,} of {row['out_of']:,}") if row else ""
                for row in map(by_measure.get, REFERRAL_HEADINGS)
            ]
            rows.append((own.iloc[0], ["patients" if unit == "group" else "images", rule, *figures]))
    targets = overview.study.options.targets
    caption = (
        f"referral of grade {targets.refer_from} or higher, with {overview.study.confidence} confidence intervals. "
        f"The counts are of answers, so an image counts once for each run that tested it. The net benefit counts a "
        f"needless referral as {targets.referral_risk:g} / {1 - targets.referral_risk:g} of a case found."
    )
    return titled_table(caption, rows, ["unit", "threshold", *REFERRAL_HEADINGS.values()], 2)


def calibration_scores_table(frame: pd.DataFrame, overview: Overview) -> Table:
    rows = []
    for own in _groups(frame[frame.from_class == ""]):
        figures = {(row["measure"], row["scaling"]): _entry(row) for row in own.to_dict("records")}
        entries = [
            figures.get((measure, scaling), "") for measure in ("log_loss", "rps") for scaling in ("before", "after")
        ]
        temperature = f"{own.temperature.iloc[-1]:.2f}" if "after" in set(own.scaling) else MISSING
        rows.append((own.iloc[0], [temperature, *entries, *_counts(own.iloc[0])]))
    caption = (
        f"the probabilities before and after temperature scaling, with {overview.study.confidence} confidence "
        "intervals. Lower scores are better. A temperature above 1 softens probabilities that were too confident, and "
        "is the geometric mean of the fits."
    )
    headings = ["log loss before", "after", "ranked probability score before", "after"]
    return titled_table(caption, rows, ["temperature", *headings, *COUNT_HEADINGS], 0)


def calibration_cuts_table(frame: pd.DataFrame, overview: Overview) -> Table:
    rows = []
    for own in _groups(frame[frame.from_class != ""], "from_class"):
        figures = {(row["measure"], row["scaling"]): _entry(row) for row in own.to_dict("records")}
        entries = [
            figures.get((measure, scaling), "") for measure in ("slope", "intercept") for scaling in ("before", "after")
        ]
        rows.append((own.iloc[0], [own.from_class.iloc[0], *entries]))
    caption = (
        f"calibration of the probability of each grade or a higher one, with {overview.study.confidence} confidence "
        "intervals. Ideally the slope is 1 and the intercept 0. A slope below 1 means too much confidence, and an "
        "intercept above 0 means too little risk. There is no value if the probabilities separate the grades "
        "completely."
    )
    return titled_table(caption, rows, ["from grade", "slope before", "after", "intercept before", "after"], 1)


def ranges_table(frame: pd.DataFrame, overview: Overview) -> Table:
    rows = [
        (
            row,
            [
                row["grade"] + (" †" if row["too_few"] else ""),
                estimate_entry(row["coverage"], row["low"], row["high"]),
                estimate_entry(row["mean_width"], row["width_low"], row["width_high"]),
                *_counts(row),
            ],
        )
        for row in frame.to_dict("records")
    ]
    caption = (
        f"how often an image's range holds its true grade, and how many grades it spans, with "
        f"{overview.study.confidence} confidence intervals. The target is {frame.target.iloc[0]:g}."
        + (" † marks a grade with too few images for a calibration of its own." if frame.too_few.any() else "")
    )
    return titled_table(caption, rows, ["true grade", "coverage", "mean width", *COUNT_HEADINGS], 1)


def deferral_table(frame: pd.DataFrame, overview: Overview) -> Table:
    rows = [(row, [f"{row['share_passed_on']:.0%}", _entry(row), *_counts(row)]) for row in frame.to_dict("records")]
    caption = (
        "kappa on the images that are left after the least certain are passed to a person, pooled over the splits, "
        f"with {overview.study.confidence} confidence intervals."
    )
    return titled_table(caption, rows, ["passed on", "kappa", *COUNT_HEADINGS], 1)


def subgroups_table(frame: pd.DataFrame, overview: Overview, metrics: list[str]) -> Table:
    """Tabulate these metrics, and the sensitivity and specificity of referral if there are any."""
    frame = frame.assign(metric=frame.metric.str.replace(r"_from_\d+", "", regex=True))
    metrics = [metric for metric in (*metrics, "sensitivity", "specificity") if (frame.metric == metric).any()]
    rows = []
    for own in _groups(frame, "attribute", "subgroup"):
        first, figures = own.iloc[0], {row["metric"]: _entry(row) for row in own.to_dict("records")}
        name = first.subgroup + (" †" if first.small else "")
        rows.append((first, [first.attribute, name, *_counts(first), *(figures.get(metric, "") for metric in metrics)]))
    caption = f"scores in each subgroup, with {overview.study.confidence} confidence intervals." + (
        f" † marks a subgroup of fewer than {SMALL_BELOW_PATIENTS} patients." if frame.small.any() else ""
    )
    headings = [overview.study.short_title(metric) for metric in metrics]
    return titled_table(caption, rows, ["attribute", "subgroup", *COUNT_HEADINGS, *headings], 2)


def images_table(frame: pd.DataFrame, caption: str) -> Table:
    rows = [
        (row, [str(row["number"]), row["label"], row["prediction"], str(row["grades_off"])])
        for row in frame.to_dict("records")
    ]
    caption += " That file gives the name of each image that is numbered here."
    return titled_table(caption, rows, ["image", "label", "prediction", "grades off"], 3)


def confusion_table(test_set: TestSet, overview: Overview) -> Table:
    curves, classes = overview.clinical.cells[test_set.best], overview.classes(test_set.dataset)
    titles = {"test set": test_set.title, "model": overview.name_of(test_set.best)}
    rows: list[tuple[Any, Cells]] = [
        (
            titles,
            [name, *(Entry(f"{n:,}", "best" if j == i else "") for j, n in enumerate(counts)), f"{counts.sum():,}"],
        )
        for i, (name, counts) in enumerate(zip(classes, curves.confusion, strict=True))
    ]
    added_up = f", added up over {curves.n_runs} runs" if curves.n_runs > 1 else ""
    caption = f"the number of answers for each true grade (rows) and predicted grade (columns){added_up}."
    return titled_table(caption, rows, ["true grade", *classes, "all"], 1)

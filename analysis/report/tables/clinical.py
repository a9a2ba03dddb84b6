"""Build the tables of clinical results. Each has the best model on each test set, or with `every_model` all of them."""

from collections.abc import Iterable

import pandas as pd

from analysis.clinical.mistakes import smallest_suspicious_error
from analysis.clinical.referral import RULE
from analysis.clinical.results import Cell
from analysis.clinical.subgroups import SMALL_BELOW_PATIENTS
from analysis.report.analyse import Analysis
from analysis.report.overview import TestSet
from analysis.report.tables.table import (
    NO_TABLE,
    Column,
    Entry,
    Table,
    counts,
    estimates,
    if_varied,
    marked,
    numbers,
    texts,
)
from analysis.scoring.predictions import is_collapsed
from analysis.studies.parts import name_test_set
from analysis.wording.findings import Finding

TITLES = ["test set", "model"]
MAX_GRADES_IN_A_MATRIX = 12
ERRORS_SHOWN, SUSPECTS_SHOWN = 8, 50
REFERRAL_HEADINGS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auc": "AUC",
    "ppv": "PPV",
    "npv": "NPV",
    "net_benefit": "net benefit",
    "net_benefit_of_referring_all": "net benefit of referring all",
}


def referral_table(analysis: Analysis, every_model: bool = False) -> Table:
    figures, targets = _rows(analysis, "referral", every_model), analysis.study.options.targets
    if figures.empty:
        return NO_TABLE
    # Without patients, each image is its own, and the rows for patients would repeat those for images.
    names_patients = [analysis.overview.names_patients(Cell(*key)) for key in figures[list(Cell._fields)].to_numpy()]
    figures = figures[(figures.unit == "image") | pd.Series(names_patients, figures.index)]
    shares = figures[figures.hits.notna()]
    figures = figures.assign(count=shares.hits.map("{:,.0f}".format) + " of " + shares.out_of.map("{:,.0f}".format))
    rows = figures[[*TITLES, "unit", "threshold"]].drop_duplicates()
    thresholds = ("own rule" if each == RULE else f"target {100 * float(each):g}%" for each in rows.threshold)
    of_images = shares[shares.unit == "image"]
    caption = Finding(
        "referral_table",
        **_about(analysis, rows),
        grade=targets.refer_from,
        risk=targets.referral_risk,
        has_target=(rows.threshold != RULE).any(),
        has_patients=(rows.unit == "group").any(),
        repeats_images=(of_images.out_of > of_images.images).any(),
    )
    units = {"image": f"{analysis.study.unit}s", "group": "patients"}
    names = [texts("unit", rows.unit.map(units)), texts("threshold", thresholds)]
    return Table("referral", caption, names, _side_by_side(rows, figures, "measure", REFERRAL_HEADINGS), _blocks(rows))


def calibration_scores_table(analysis: Analysis, every_model: bool = False) -> Table:
    figures = _rows(analysis, "calibration", every_model).query("from_class == ''")
    rows = figures.drop_duplicates(TITLES, keep="last")
    values = [
        numbers("temperature", rows.temperature.where(rows.scaling == "after"), "{:.2f}".format),
        *_before_and_after(rows[TITLES], figures, {"log_loss": "log loss", "rps": "ranked probability score"}),
        *counts(rows, analysis.study.unit),
    ]
    caption = Finding("calibration_scores_table", **_about(analysis, rows))
    return Table("calibration-scores", caption, [], values, _blocks(rows))


def calibration_cuts_table(analysis: Analysis, every_model: bool = False) -> Table:
    figures = _rows(analysis, "calibration", every_model).query("from_class != ''")
    rows = figures[[*TITLES, "from_class"]].drop_duplicates()
    values = _before_and_after(rows, figures, {"slope": "slope", "intercept": "intercept"})
    caption = Finding("calibration_cuts_table", **_about(analysis, rows))
    return Table("calibration", caption, [texts("from grade", rows.from_class)], values, _blocks(rows))


def ranges_table(analysis: Analysis, every_model: bool = False) -> Table:
    rows = _rows(analysis, "ranges", every_model)
    widths = rows.assign(low=rows.width_low, high=rows.width_high)
    return Table(
        "ranges",
        Finding("ranges_table", **_about(analysis, rows), target=rows.target.max(), has_marks=rows.too_few.any()),
        blocks=_blocks(rows),
        names=[marked("true grade", rows.grade, rows.too_few)],
        values=[
            estimates("coverage", rows, "coverage"),
            estimates("mean width", widths, "mean_width"),
            *counts(rows, analysis.study.unit),
        ],
    )


def deferral_table(analysis: Analysis) -> Table:
    rows = analysis.overview.leading("deferral")
    caption = Finding("deferral_table", **_about(analysis, rows))
    names = [numbers("passed on", rows.share_passed_on, "{:.0%}".format)]
    return Table(
        "deferral", caption, names, [estimates("kappa", rows), *counts(rows, analysis.study.unit)], _blocks(rows)
    )


def subgroups_table(analysis: Analysis, every_model: bool = False) -> Table:
    """Tabulate a few metrics, and the sensitivity and specificity of referral if there are any."""
    figures = _rows(analysis, "subgroups", every_model)
    figures = figures.assign(metric=figures.metric.replace(r"_from_\d+$", "", regex=True))
    keys = [*TITLES, "attribute", "subgroup"]
    rows = figures.drop_duplicates(keys)
    metrics = [analysis.overview.subgroup_metric, "mae", "ccr", "sensitivity", "specificity"]
    headings = {metric: analysis.study.short_title(metric) for metric in metrics}
    caption = Finding(
        "subgroups_table",
        **_about(analysis, rows),
        grade=analysis.study.options.targets.refer_from if (figures.metric == "sensitivity").any() else None,
        small_below=SMALL_BELOW_PATIENTS if rows.small.any() else None,
    )
    return Table(
        "subgroups",
        caption,
        blocks=_blocks(rows),
        names=[texts("attribute", rows.attribute), marked("subgroup", rows.subgroup, rows.small)],
        values=[*_side_by_side(rows[keys], figures, "metric", headings), *counts(rows, analysis.study.unit)],
    )


def confusion_table(analysis: Analysis, test_set: TestSet) -> Table:
    details, grades = analysis.clinical.cells[test_set.best], analysis.study.classes[test_set.dataset]
    if len(grades) > MAX_GRADES_IN_A_MATRIX:
        return NO_TABLE
    columns = [
        numbers(grade, answers).bold_where(true == grade for true in grades).under("predicted grade")
        for grade, answers in zip(grades, details.confusion.T, strict=True)
    ]
    caption = Finding(
        "confusion_table",
        subject=_subject(analysis, test_set.title, analysis.overview.name_of(test_set.best)),
        runs=details.n_runs,
        answers=int(details.confusion.sum()),
        images=details.n_images,
    )
    totals = numbers("all", details.confusion.sum(axis=1))
    return Table("confusion", caption, [texts("true grade", grades)], [*columns, totals])


def worst_errors(analysis: Analysis) -> pd.DataFrame:
    return analysis.overview.rows("worst_errors", [test_set.best for test_set in analysis.overview.test_sets])


def suspect_labels(analysis: Analysis) -> pd.DataFrame:
    rows = analysis.clinical.tables["suspect_labels"]
    return rows.assign(**{"test set": list(map(name_test_set, rows.dataset, rows.part)), "model": ""})


def about_suspect_labels(analysis: Analysis) -> Finding:
    scales = (analysis.study.classes[test_set.dataset] for test_set in analysis.overview.test_sets)
    return Finding(
        "about_suspect_labels",
        images=len(analysis.clinical.tables["suspect_labels"]),
        gaps=sorted({smallest_suspicious_error(len(grades)) for grades in scales}),
        several=analysis.overview.has_several_cells,
        any_collapsed=any(is_collapsed(details.confusion) for details in analysis.clinical.cells.values()),
    )


def worst_errors_table(analysis: Analysis) -> Table:
    rows = worst_errors(analysis).groupby("test set").head(ERRORS_SHOWN)
    return _cases_table(analysis, "worst-errors", Finding("worst_errors_table", **_about(analysis, rows)), rows)


def suspect_labels_table(analysis: Analysis) -> Table:
    rows = suspect_labels(analysis).head(SUSPECTS_SHOWN)
    return _cases_table(analysis, "suspect-labels", Finding("suspect_labels_table", **_about(analysis, rows)), rows)


def _cases_table(analysis: Analysis, label: str, caption: Finding, rows: pd.DataFrame) -> Table:
    values = [texts("label", rows.label), texts("prediction", rows.prediction), numbers("grades off", rows.grades_off)]
    return Table(label, caption, [texts(analysis.study.unit, rows.number)], values, _blocks(rows))


def _rows(analysis: Analysis, name: str, every_model: bool) -> pd.DataFrame:
    return analysis.overview.everything(name) if every_model else analysis.overview.leading(name)


def _blocks(rows: pd.DataFrame) -> list[Column]:
    """Return the columns of the test set and the model. Whichever is the same in all rows is named by `_about`."""
    return if_varied(*(texts(title, rows[title]) for title in TITLES))


def _about(analysis: Analysis, rows: pd.DataFrame) -> dict[str, object]:
    """Return the values that most captions need."""
    test_set, model = (rows[title].iloc[0] if rows[title].nunique() == 1 else "" for title in TITLES)
    return {"subject": _subject(analysis, test_set, model), "confidence": analysis.study.confidence}


def _subject(analysis: Analysis, test_set: str, model: str) -> Finding | None:
    model = model if analysis.overview.has_several_cells else ""
    return Finding("table_subject", test_set=test_set, model=model) if test_set or model else None


def _side_by_side(rows: pd.DataFrame, figures: pd.DataFrame, key: str, headings: dict[str, str]) -> list[Column]:
    """Return a column for each value of `key` that has a heading, with the figure that matches each of `rows`."""
    columns = []
    for value, heading in headings.items():
        if len(own := figures[figures[key] == value]):
            matched = rows.merge(own, how="left", indicator="is_there")
            columns.append(_blank_unless(matched.is_there == "both", estimates(heading, matched)))
    return columns


def _blank_unless(conditions: Iterable[bool], column: Column) -> Column:
    pairs = zip(conditions, column.entries, strict=True)
    return Column(column.heading, [entry if holds else Entry("") for holds, entry in pairs])


def _before_and_after(rows: pd.DataFrame, figures: pd.DataFrame, headings: dict[str, str]) -> list[Column]:
    scalings = {"before": "before", "after": "after"}
    return [
        column.under(heading)
        for measure, heading in headings.items()
        for column in _side_by_side(rows, figures[figures.measure == measure], "scaling", scalings)
    ]

"""Print the summary of a report to standard output."""

import pandas as pd
from rich import box
from rich.table import Table

from analysis.errors import abbreviate_list
from analysis.report.folder import Report
from analysis.wording.numbers import MISSING, format_number
from orchestrator.cli.output import console, print_line

MAX_METRICS_PRINTED = 7
MAX_ESTIMATES_PRINTED = 40


def print_report(report: Report) -> None:
    """Print the report's main tables, its notes, its conclusions and the path of its page."""
    has_estimates = len(report.tables["estimates"]) > 0
    if not has_estimates or report.tables["tukey"].p.notna().any():
        _print_tukeys_ranking(report)
    if has_estimates:
        _print_estimates(report)
    for note in report.notes:
        print_line(f"Note: {note}")
    for paragraph in report.answer:
        print_line(f"\n{paragraph}")
    print_line(f"\nReport: {report.page}")


def _print_estimates(report: Report) -> None:
    """Print each cell's score on the first metric, or the score on every metric if there is only one cell."""
    estimates = report.tables["estimates"]
    if estimates.duplicated("metric").any():
        estimates = estimates[estimates.metric == estimates.metric.iloc[0]]
    labels = [name for name in ("dataset", "part", "architecture") if estimates[name].nunique() > 1]
    labels = ["metric", *labels, "method"]
    table = Table(*labels, "mean", "interval", "images", "groups", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow, column.justify = "fold", "left" if column.header in labels else "right"
    for row in estimates.head(MAX_ESTIMATES_PRINTED).itertuples():
        counts = ("" if pd.isna(count) else f"{count:,}" for count in (row.images, row.groups))
        names = (str(getattr(row, name)) for name in labels)
        interval = MISSING if pd.isna(row.low) else f"{format_number(row.low)} to {format_number(row.high)}"
        table.add_row(*names, format_number(row.value), interval, *counts)
    print_line(f"Scores, with {100 * (1 - report.alpha):.4g}% confidence intervals.")
    for warning in report.tables["health"].query("check in ['Leakage', 'External sets'] and status == 'warning'").text:
        print_line(warning)
    console.print(table)
    if len(estimates) > MAX_ESTIMATES_PRINTED:
        print_line(f"The other {len(estimates) - MAX_ESTIMATES_PRINTED:,} scores are in estimates.csv.")


def _print_tukeys_ranking(report: Report) -> None:
    table = Table("metric", "level", "mean", "subsets", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[2].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    by_metric = list(report.tables["groups"].groupby("metric", sort=False))
    for metric, rows in by_metric[:MAX_METRICS_PRINTED]:
        is_fit = metric not in report.metrics_unfit_for_tukey
        for index, row in enumerate(rows.itertuples()):
            subsets = _align_subsets(row.subsets) + ("" if is_fit or index else "  (cannot be trusted; see the notes)")
            table.add_row(metric if index == 0 else "", str(row.level), format_number(row.mean), subsets)
        table.add_section()
    print_line(
        f"Ranking by Tukey's HSD at {report.alpha:.3g} significance, from worst to best for each metric.\n"
        "The levels are the things being compared. Those that share a subset number do not differ significantly.\n"
        "This test is about the images in this study only, and says nothing about new ones."
    )
    console.print(table)
    if other_metrics := [metric for metric, _ in by_metric[MAX_METRICS_PRINTED:]]:
        print_line(f"The report also covers these metrics: {abbreviate_list(other_metrics, 30)}.")


def _align_subsets(subsets: str) -> str:
    """Pad subset numbers such as "2 3" so that each has its own column, which makes overlaps easy to see."""
    if not subsets:
        return "not tested"
    members = subsets.split()
    numbers = map(str, range(1, int(members[-1]) + 1))
    return " ".join(number if number in members else " " * len(number) for number in numbers)

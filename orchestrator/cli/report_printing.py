"""Print the summary of a report to standard output."""

from rich import box
from rich.table import Table

from analysis.errors import abbreviate_list
from analysis.report.folder import Report
from analysis.report.numbers import format_number
from orchestrator.cli.output import console, print_line

MAX_METRICS_PRINTED = 7


def print_report(report: Report) -> None:
    """Print the report's ranking by Tukey's test, its notes, its conclusions and the path of its page."""
    table = Table("metric", "level", "mean", "subsets", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[2].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    by_metric = list(report.tables["groups"].groupby("metric", sort=False))
    for metric, rows in by_metric[:MAX_METRICS_PRINTED]:
        for index, row in enumerate(rows.itertuples()):
            table.add_row(
                metric if index == 0 else "", str(row.level), format_number(row.mean), _align_subsets(row.subsets)
            )
        table.add_section()
    print_line(
        f"Ranking by Tukey's HSD at {report.alpha:.3g} significance, from worst to best for each metric.\n"
        "The levels are the things being compared. Those that share a subset number do not differ significantly."
    )
    console.print(table)
    if other_metrics := [metric for metric, _ in by_metric[MAX_METRICS_PRINTED:]]:
        print_line(f"The report also covers these metrics: {abbreviate_list(other_metrics, 30)}.")
    for note in report.notes:
        print_line(f"Note: {note}")
    for paragraph in report.answer:
        print_line(f"\n{paragraph}")
    print_line(f"\nReport: {report.page}")


def _align_subsets(subsets: str) -> str:
    """Pad subset numbers such as "2 3" so that each has its own column, which makes overlaps easy to see."""
    if not subsets:
        return "not tested"
    members = subsets.split()
    numbers = map(str, range(1, int(members[-1]) + 1))
    return " ".join(number if number in members else " " * len(number) for number in numbers)

"""Results on standard output."""

from collections.abc import Mapping

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from analysis.report import Report
from analysis.runs import Status

console = Console(markup=False, highlight=False, emoji=False)


def line(text: str = "") -> None:
    console.print(text, soft_wrap=True)


def print_status(status: Status) -> None:
    waiting = status.planned - status.finished - status.failed - status.running
    line(
        f"{status.name}: {status.planned:,} planned, {status.finished:,} finished, {status.failed:,} failed, "
        f"{status.running:,} running, {waiting:,} waiting"
    )
    for title, error in status.failures.items():
        line(f"  failed: {title}: {error}")
    if status.failures:
        line("Each traceback is in its run's traceback.txt. Running the sweep again retries them.")


def print_report(report: Report) -> None:
    table = Table("metric", "level", "mean", "subsets", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[2].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    for metric, rows in report.tables["groups"].groupby("metric", sort=False):
        for place, row in enumerate(rows.itertuples()):
            mean = "n/a" if pd.isna(row.mean) else f"{row.mean:.4f}"
            table.add_row("" if place else metric, str(row.level), mean, _aligned(row.subsets))
        table.add_section()
    line("Tukey's HSD at 0.05, worst first. Levels that share a subset do not differ significantly.")
    console.print(table)
    for note in report.notes:
        line(f"Note: {note}")
    line(f"Report: {report.folder}")


def print_catalogue(sections: Mapping[str, Mapping[str, str]]) -> None:
    width = max(len(name) for entries in sections.values() for name in entries)
    for heading, entries in sections.items():
        line(heading)
        for name, description in entries.items():
            line(f"  {name:<{width}}  {description}")
        line()


def _aligned(subsets: str) -> str:
    """Each subset in its own column, so that overlaps can be seen."""
    if not subsets:
        return "not tested"
    members = subsets.split()
    numbers = map(str, range(1, int(members[-1]) + 1))
    return " ".join(number if number in members else " " * len(number) for number in numbers)

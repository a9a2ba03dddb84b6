"""Print the summary of a report to standard output."""

from analysis.report.folder import Report
from orchestrator.cli.output import console, print_line


def print_report(report: Report) -> None:
    # Only a terminal gets its lines broken between words, so that a sentence in a file can be searched for.
    console.print(report.summary, soft_wrap=not console.is_terminal)
    print_line(f"Report: {report.page}")

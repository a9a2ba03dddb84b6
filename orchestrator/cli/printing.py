"""Results on standard output."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from analysis.errors import abbreviate_list, pluralize
from analysis.report.folder import Report
from analysis.report.numbers import format_number
from orchestrator.console import format_duration

if TYPE_CHECKING:  # these import MLflow and torch, which the report of a results file must not
    from analysis.results.runs import Status
    from orchestrator.commands.data import DataDescription
    from orchestrator.commands.plan import PlanSummary
    from orchestrator.commands.run import RunSummary
    from orchestrator.registry.registering import RegisteredModel

MOST_LINES_OF_A_LIST = 20
MOST_METRICS_PRINTED = 7

console = Console(markup=False, highlight=False, emoji=False)


def line(text: str = "") -> None:
    console.print(text, soft_wrap=True)


def print_status(status: "Status") -> None:
    waiting = status.planned - status.finished - status.failed - status.running
    line(
        f"{status.name}: {status.planned:,} planned, {status.finished:,} finished, {status.failed:,} failed, "
        f"{status.running:,} running, {waiting:,} waiting" + f"; {status.tuning:,} tuning" * bool(status.tuning)
    )
    for title, error in status.failures.items():
        line(f"  failed: {title}: {error}")
    if status.failures:
        line("Each traceback is in its run's traceback.txt. Running the sweep again retries them.")


def print_run(summary: "RunSummary") -> None:
    if summary.report is not None:
        print_report(summary.report)
    print_models(summary.models)
    print_status(summary.status)


def print_models(models: list["RegisteredModel"]) -> None:
    for model in models:
        aliases = "".join(f", models:/{model.name}@{alias}" for alias in model.aliases)
        line(f"{'Registered' if model.is_new else 'Already registered'}: {model.uri}{aliases}  ({model.trial})")


def print_plan(plan: "PlanSummary") -> None:
    print_status(plan)
    if plan.to_tune:
        line(f"Tuning comes first, with {pluralize(plan.to_tune, 'run')} to go.")
    if plan.estimate.disk_bytes:
        if plan.estimate.seconds is None:
            line("Time: not estimated, since this machine lacks the resources that a trial asks for.")
        else:
            least, most = map(format_duration, plan.estimate.seconds)
            span = f"about {least}" if least == most else f"from {least} to {most}, as early stopping decides"
            line(f"Training time here: {span} (from {plan.estimate.basis}).")
        line(f"More disk: about {decimal(plan.estimate.disk_bytes)}.")
    for name, instructions in plan.to_download.items():
        line(f"\nThe dataset {name} is not here yet: {instructions}")


def print_data(datasets: Mapping[str, "DataDescription"]) -> None:
    for name, found in datasets.items():
        groups = "no groups known" if found.groups is None else pluralize(found.groups, "group")
        line(f"{name}: {pluralize(found.images, 'image')} at {found.size[0]} x {found.size[1]} pixels, {groups}")
        width = max(map(len, found.classes))
        for label, count in zip(found.classes, found.counts, strict=True):
            line(f"  {label:<{width}}  {count:>9,}  {count / found.images:6.1%}")
        _print_list(
            f"Dropped: {found.dropped:,}",
            [
                f"{len(rows):,} x {reason}: {abbreviate_list(rows, 3, '; ')}"
                for reason, rows in found.dropped_rows.items()
            ],
        )
        if found.duplicates is not None:
            _print_list(
                f"Sets of identical images: {len(found.duplicates):,}",
                [
                    abbreviate_list((f"{sample} (class {label})" for sample, label in same.items()), 5)
                    for same in found.duplicates
                ],
            )
        if found.group_leak is not None:
            line(f"  Test images whose group is also in training: {found.group_leak:.1%}")
        if found.duplicates and found.duplicate_leak is not None:
            line(f"  Test images with an identical image in training: {found.duplicate_leak:.1%}")
        if found.class_share_gap is not None:
            line(f"  Class shares in test parts: within {100 * found.class_share_gap:.1f} points of those above")
        if found.contact_sheet:
            line(f"  As the network will see them: {found.contact_sheet}")
        for warning in found.warnings:
            line(f"  Warning: {warning}")
        line()


def _print_list(heading: str, items: list[str]) -> None:
    line(f"  {heading}")
    for item in items[:MOST_LINES_OF_A_LIST]:
        line(f"    {item}")
    if len(items) > MOST_LINES_OF_A_LIST:
        line(f"    ... and {len(items) - MOST_LINES_OF_A_LIST:,} more; --json lists all")


def print_report(report: Report) -> None:
    table = Table("metric", "level", "mean", "subsets", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[2].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    by_metric = list(report.tables["groups"].groupby("metric", sort=False))
    for metric, rows in by_metric[:MOST_METRICS_PRINTED]:
        for place, row in enumerate(rows.itertuples()):
            table.add_row("" if place else metric, str(row.level), format_number(row.mean), _aligned(row.subsets))
        table.add_section()
    line(f"Tukey's HSD at {report.alpha:.3g}, worst first. Levels that share a subset do not differ significantly.")
    console.print(table)
    if others := [metric for metric, _ in by_metric[MOST_METRICS_PRINTED:]]:
        line(f"The report also has {abbreviate_list(others, 30)}.")
    for note in report.notes:
        line(f"Note: {note}")
    for paragraph in report.answer:
        line(f"\n{paragraph}")
    line(f"\nReport: {report.page}")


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

"""Print the commands' results to standard output."""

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

if TYPE_CHECKING:  # These modules import MLflow and torch, which a report on a results file must not load.
    from analysis.results.runs import Status
    from orchestrator.commands.data import DataDescription
    from orchestrator.commands.plan import PlanSummary
    from orchestrator.commands.run import RunSummary
    from orchestrator.registry.registering import RegisteredModel

MAX_LIST_ITEMS_PRINTED = 20
MAX_METRICS_PRINTED = 7

console = Console(markup=False, highlight=False, emoji=False)


def print_line(text: str = "") -> None:
    console.print(text, soft_wrap=True)


def print_status(status: "Status") -> None:
    """Print the counts of trials, and then any errors. Scripts read the first line, so its form must not change."""
    waiting = status.planned - status.finished - status.failed - status.running
    print_line(
        f"{status.name}: {status.planned:,} planned, {status.finished:,} finished, {status.failed:,} failed, "
        f"{status.running:,} running, {waiting:,} waiting" + (f"; {status.tuning:,} tuning" if status.tuning else "")
    )
    for title, error in status.failures.items():
        print_line(f"  failed: {title}: {error}")
    if status.failures:
        print_line(
            "Each failed run has its full error in its artifact traceback.txt, which `ordsweep ui` shows. "
            "Run the sweep again to retry the failed trials."
        )


def print_run(summary: "RunSummary") -> None:
    if summary.report is not None:
        print_report(summary.report)
    print_models(summary.models)
    print_status(summary.status)


def print_models(models: list["RegisteredModel"]) -> None:
    for model in models:
        aliases = "".join(f", models:/{model.name}@{alias}" for alias in model.aliases)
        print_line(f"{'Registered' if model.is_new else 'Already registered'}: {model.uri}{aliases}  ({model.trial})")


def print_plan(plan: "PlanSummary") -> None:
    print_status(plan)
    if plan.to_tune:
        print_line(f"Tuning comes before the trials, and has {pluralize(plan.to_tune, 'run')} left to train.")
    if plan.estimate.disk_bytes:
        if plan.estimate.seconds is None:
            print_line("Time: not estimated, since this machine lacks the resources that a trial asks for.")
        else:
            shortest, longest = map(format_duration, plan.estimate.seconds)
            span = (
                f"about {shortest}"
                if shortest == longest
                else f"from {shortest} to {longest}, depending on early stopping"
            )
            print_line(f"Training time on this machine: {span} (estimated from {plan.estimate.basis}).")
        print_line(f"Further disk space needed: about {decimal(plan.estimate.disk_bytes)}.")
    for name, instructions in plan.to_download.items():
        print_line(f"\nThe dataset {name} has to be downloaded first: {instructions}")


def print_data(datasets: Mapping[str, "DataDescription"]) -> None:
    for name, dataset in datasets.items():
        groups = "no groups (such as patients) known" if dataset.groups is None else pluralize(dataset.groups, "group")
        print_line(
            f"{name}: {pluralize(dataset.images, 'image')} at {dataset.size[0]} x {dataset.size[1]} pixels, {groups}"
        )
        width = max(map(len, dataset.classes))
        for label, count in zip(dataset.classes, dataset.counts, strict=True):
            print_line(f"  {label:<{width}}  {count:>9,}  {count / dataset.images:6.1%}")
        _print_list(
            f"Dropped: {dataset.dropped:,}",
            [
                f"{len(rows):,} x {reason}: {abbreviate_list(rows, 3, '; ')}"
                for reason, rows in dataset.dropped_rows.items()
            ],
        )
        if dataset.duplicates is not None:
            _print_list(
                f"Sets of identical images: {len(dataset.duplicates):,}",
                [
                    abbreviate_list((f"{sample} (class {label})" for sample, label in copies.items()), 5)
                    for copies in dataset.duplicates
                ],
            )
        if dataset.group_leak is not None:
            print_line(
                f"  Test images whose group (such as a patient) also has training images: {dataset.group_leak:.1%}"
            )
        if dataset.duplicates and dataset.duplicate_leak is not None:
            print_line(f"  Test images that are identical to a training image: {dataset.duplicate_leak:.1%}")
        if dataset.class_share_gap is not None:
            print_line(
                "  Each class's share of each test part is within "
                f"{100 * dataset.class_share_gap:.1f} percentage points of its share above"
            )
        if dataset.contact_sheet:
            print_line(f"  Sample images, as the network will see them: {dataset.contact_sheet}")
        for warning in dataset.warnings:
            print_line(f"  Warning: {warning}")
        print_line()


def _print_list(heading: str, items: list[str]) -> None:
    print_line(f"  {heading}")
    for item in items[:MAX_LIST_ITEMS_PRINTED]:
        print_line(f"    {item}")
    if len(items) > MAX_LIST_ITEMS_PRINTED:
        print_line(f"    ... and {len(items) - MAX_LIST_ITEMS_PRINTED:,} more; --json lists them all")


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


def print_catalogue(sections: Mapping[str, Mapping[str, str]]) -> None:
    width = max(len(name) for entries in sections.values() for name in entries)
    for heading, entries in sections.items():
        print_line(heading)
        for name, description in entries.items():
            print_line(f"  {name:<{width}}  {description}")
        print_line()


def _align_subsets(subsets: str) -> str:
    """Pad subset numbers such as "2 3" so that each has its own column, which makes overlaps easy to see."""
    if not subsets:
        return "not tested"
    members = subsets.split()
    numbers = map(str, range(1, int(members[-1]) + 1))
    return " ".join(number if number in members else " " * len(number) for number in numbers)

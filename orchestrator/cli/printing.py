"""Print the commands' results to standard output."""

import json
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal

from analysis.errors import abbreviate_list, pluralize
from analysis.stored.external_scores import describe_late_scoring
from analysis.wording.numbers import format_number
from orchestrator.console import format_duration

if TYPE_CHECKING:  # Each command loads only the libraries that it needs.
    from analysis.report.manifest import Report
    from analysis.stored.status import Status
    from orchestrator.commands.data import DataDescription
    from orchestrator.commands.plan import PlanSummary
    from orchestrator.commands.run_summary import RunSummary
    from orchestrator.commands.status import SweepSummary
    from orchestrator.models.registering import RegisteredModel
    from orchestrator.tidying.items import Deletion

MAX_LIST_ITEMS_PRINTED = 20
ENSEMBLE_METRICS_PRINTED = ["qwk", "auc", "ccr", "mae"]


def print_json(result: object) -> None:
    print(json.dumps(result, default=asdict))


def print_status(status: "Status") -> None:
    """Print the counts of trials, and then any errors. Scripts read the first line, so its form must not change."""
    waiting = status.planned - status.finished - status.failed - status.running
    print(
        f"{status.name}: {status.planned:,} planned, {status.finished:,} finished, {status.failed:,} failed, "
        f"{status.running:,} running, {waiting:,} waiting" + (f"; {status.tuning:,} tuning" if status.tuning else "")
    )
    if status.phase:
        print(f"Now: {status.phase}")
    for title, epochs in status.epochs.items():
        print(f"  running: {title}: epoch {epochs + 1}")
    if status.interrupted:
        print(
            f"The sweep is not running: its driver died during {pluralize(status.interrupted, 'trial')}. "
            "Run it again to resume."
        )
    for title, error in status.failures.items():
        print(f"  failed: {title}: {error}")
    if status.failures:
        print(
            "The full errors are in the sweep's log, and in each run's traceback.txt, which `ordsweep ui` shows. "
            "Run the sweep again to retry the failed trials, or with `--debug METHOD` to step through one."
        )
    if status.unscored:
        print(f"An external set has not been scored by {pluralize(status.unscored, 'finished trial')}.")
    for title, error in status.external_failures.items():
        print(f"  not scored: {title}: {error}")


def print_report(report: "Report") -> None:
    # Only a terminal gets its lines broken between words, so that a sentence in a file can be searched for.
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(report.summary, soft_wrap=not console.is_terminal)
    print(f"Report: {report.page}")


def print_run(summary: "RunSummary") -> None:
    if summary.report is not None:
        print_report(summary.report)
    print_models(summary.models)
    # Each failure was shown when it happened. Hundreds with one cause would now push the answer off the screen.
    titles_by_error = defaultdict(list)
    for title, error in summary.status.failures.items():
        titles_by_error[error].append(title)
    failures = {abbreviate_list(titles, 1): error for error, titles in titles_by_error.items()}
    print_status(replace(summary.status, failures=failures))


def print_models(models: list["RegisteredModel"], cluster: Path | None = None) -> None:
    for model in models:
        aliases = "".join(f", models:/{model.name}@{alias}" for alias in model.aliases)
        print(f"{'Registered' if model.is_new else 'Already registered'}: {model.uri}{aliases}  ({model.trial})")
        if model.test_scores:
            print("  The ensemble's own scores on the official test set, with 95% intervals:")
        for metric in ENSEMBLE_METRICS_PRINTED:
            if score := model.test_scores.get(metric):
                value, low, high = (format_number(score[key]) for key in ("value", "low", "high"))
                print(f"    {metric}  {value} ({low} to {high})")
        _print_report_and_way_back(model, cluster)


def print_promotion(model: "RegisteredModel", cluster: Path | None) -> None:
    print(f"Champion: {model.uri}  ({model.trial})")
    _print_report_and_way_back(model, cluster)


def _print_report_and_way_back(model: "RegisteredModel", cluster: Path | None) -> None:
    from orchestrator.models.registering import promote_command

    if model.report:
        print(f"  Its report: {model.report}")
    if model.replaced is not None:
        on_cluster = f" --cluster {shlex.quote(str(cluster))}" if cluster else ""
        print(f"  It replaces version {model.replaced} as the champion. A running server needs a restart to use it.")
        print(f"  To go back: {promote_command(model.name, model.replaced)}{on_cluster}")


def print_plan(plan: "PlanSummary") -> None:
    from analysis.stored.plan import level_in_words

    print_status(plan)
    for key, factor in plan.varied.items():
        levels = (level_in_words(level) + (" (main)" if level == factor["main"] else "") for level in factor["levels"])
        print(f"Levels of {key}: {', '.join(levels)}")
    if plan.reusable:
        print(f"{pluralize(plan.reusable, 'waiting trial')} will be copied from other sweeps, and not trained.")
    if plan.to_score or plan.to_retrain:
        print(describe_late_scoring(plan.to_score, plan.to_retrain))
    if plan.to_tune:
        print(f"Tuning comes before the trials, and has {pluralize(plan.to_tune, 'run')} left to train.")
    if plan.estimate.disk_bytes:
        if plan.estimate.seconds is None:
            print("Time: not estimated, since this machine lacks the resources that a trial asks for.")
        else:
            machine = "this machine" if plan.gpu_hours is None else "one worker"
            shortest, longest = map(format_duration, plan.estimate.seconds)
            span = _describe_span(shortest, longest, ", depending on early stopping")
            print(f"Training time on {machine}: {span} (estimated from {plan.estimate.basis}).")
        if plan.gpu_hours is not None:
            print(f"GPU-hours: {_describe_span(*(f'{hours:,.2f}' for hours in plan.gpu_hours))}.")
            print(
                f"Cost: {_describe_span(*(f'{cost:,.2f}' for cost in plan.cost))}. The head node, the workers' set-up "
                "and idle minutes, and storage come on top."
                if plan.cost
                else "For a cost, set `price_per_hour` in the cluster file."
            )
        print(f"Further disk space needed: about {decimal(plan.estimate.disk_bytes)}.")
    if plan.gpu_hours_used:
        print(f"The sweep's trials have used {plan.gpu_hours_used:,.2f} GPU-hours so far.")
    for name, instructions in plan.to_download.items():
        print(f"\nThe dataset {name} has to be downloaded first: {instructions}")


def _describe_span(low: str, high: str, reason: str = "") -> str:
    return f"about {low}" if low == high else f"from {low} to {high}{reason}"


def print_sweeps(sweeps: list["SweepSummary"]) -> None:
    if not sweeps:
        print("There are no sweeps here. Start with: ordsweep run demo")
        return
    rows = [("sweep", "state", "finished", "failed", "disk", "registered models")]
    for each in sweeps:
        counts = f"{each.finished:,} of {each.planned:,}", f"{each.failed:,}"
        rows.append((each.name, each.state, *counts, decimal(each.disk_bytes), ", ".join(each.models)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_deletions(deletions: list["Deletion"]) -> None:
    print(f"{'number':>8}  {'disk':>9}  to delete")
    for each in deletions:
        print(f"{each.count:>8,}  {decimal(each.disk_bytes):>9}  {each.what}")


def print_data(datasets: Mapping[str, "DataDescription"]) -> None:
    for name, dataset in datasets.items():
        groups = "no groups (such as patients) known" if dataset.groups is None else pluralize(dataset.groups, "group")
        noun = "case" if dataset.images_per_case or dataset.features else "image"
        print(f"{name}: {pluralize(dataset.images, noun)} {_describe_size(dataset)}, {groups}")
        if dataset.images_per_case:
            print(f"  {_describe_cases(dataset, **dataset.images_per_case)}")
        width = max(map(len, dataset.classes))
        for label, count in zip(dataset.classes, dataset.counts, strict=True):
            print(f"  {label:<{width}}  {count:>9,}  {count / dataset.images:6.1%}")
        if dataset.ratings_by_rater:
            _print_raters(dataset, dataset.ratings_by_rater, noun)
        if dataset.parts:
            print(f"  Official parts: {', '.join(f'{count:,} {part}' for part, count in dataset.parts.items())}")
        _print_list(
            f"Dropped: {dataset.dropped:,}",
            [
                f"{len(rows):,} x {reason}: {abbreviate_list(rows, 3, '; ')}"
                for reason, rows in dataset.dropped_rows.items()
            ],
        )
        if dataset.duplicates is not None:
            _print_list(
                f"Sets of identical {noun}s: {len(dataset.duplicates):,}{_describe_copies(dataset)}",
                [
                    abbreviate_list((f"{sample} (class {label})" for sample, label in copies.items()), 5)
                    for copies in dataset.duplicates
                ],
            )
        if dataset.group_leak is not None:
            print(f"  Test {noun}s whose group (such as a patient) also has training {noun}s: {dataset.group_leak:.1%}")
        if dataset.duplicate_leak or (dataset.duplicates and dataset.duplicate_leak is not None):
            print(f"  Test {noun}s that have a copy in their split's training part: {dataset.duplicate_leak:.1%}")
        if dataset.class_share_gap is not None:
            print(
                "  Each class's share of each test part is within "
                f"{100 * dataset.class_share_gap:.1f} percentage points of its share above"
            )
        if dataset.contact_sheet:
            print(f"  Sample {noun}s, as the network will see them: {dataset.contact_sheet}")
        for warning in dataset.warnings:
            print(f"  Warning: {warning}")
        print()


def _print_raters(dataset: "DataDescription", counts: dict[str, int], noun: str) -> None:
    if dataset.labels_are_median:
        tied = pluralize(dataset.ties or 0, noun)
        print(f"  The grade is the median of the ratings, and the higher one in a tie ({tied})")
    else:
        print("  The grade is a reference of its own, which the ratings do not change")
    names = {shown: f"{shown} ({name})" for shown, name in (dataset.rater_names or {}).items()}
    _print_list(
        f"Raters: {len(counts)}",
        [f"{names.get(rater, rater)}: {pluralize(count, 'rating')}" for rater, count in counts.items()],
    )


def _describe_size(dataset: "DataDescription") -> str:
    if dataset.features:
        return f"with {pluralize(dataset.features, 'feature')} for each tile"
    return f"at {' x '.join(map(str, dataset.size))} {'voxels' if len(dataset.size) == 3 else 'pixels'}"


def _describe_cases(dataset: "DataDescription", fewest: int, median: int, most: int, total: int) -> str:
    noun = "tile" if dataset.features else "slice" if len(dataset.size) == 3 else "image"
    if fewest == most:
        return f"{pluralize(total, noun)}: {most:,} in each case"
    return f"{pluralize(total, noun)}: {fewest:,} to {most:,} in a case, with a median of {median:,}"


def _describe_copies(dataset: "DataDescription") -> str:
    if not dataset.duplicates:
        return ""
    across = f", {dataset.duplicates_across_parts:,} across the official split" if dataset.parts else ""
    return f" ({dataset.duplicates_with_different_grades:,} with different grades{across})"


def _print_list(heading: str, items: list[str]) -> None:
    print(f"  {heading}")
    for item in items[:MAX_LIST_ITEMS_PRINTED]:
        print(f"    {item}")
    if len(items) > MAX_LIST_ITEMS_PRINTED:
        print(f"    ... and {len(items) - MAX_LIST_ITEMS_PRINTED:,} more; --json lists them all")


def print_catalogue(sections: Mapping[str, Mapping[str, str]]) -> None:
    width = max(len(name) for entries in sections.values() for name in entries)
    for heading, entries in sections.items():
        print(heading)
        for name, description in entries.items():
            print(f"  {name:<{width}}  {description}")
        print()

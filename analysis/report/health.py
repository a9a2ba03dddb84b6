"""What is wrong with the runs themselves. A reader should see this before any table of means."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.errors import abbreviate_list, pluralize
from analysis.report.comparison import Comparison
from analysis.results.results import Results
from analysis.stats.anova import FactorialModel
from analysis.stats.tukey import ALPHA


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # ok, warning or unknown
    text: str
    table: pd.DataFrame | None = None


def check_health(results: Results, comparisons: list[Comparison]) -> list[Finding]:
    return [
        _completeness(results),
        _collapsed(results, comparisons),
        *_diverged(results),
        *_searches(results),
        _ignored_classes(results),
        _undefined(results),
        _variances(comparisons),
        *_leakage(results),
        _baseline(results),
    ]


def _finding(check: str, problem: str | None, all_is_well: str, table: pd.DataFrame | None = None) -> Finding:
    return Finding(check, "warning", problem, table) if problem else Finding(check, "ok", all_is_well)


def _per_cell(results: Results, flagged: pd.Series, name: str) -> pd.DataFrame:
    cells = flagged.groupby([results.runs[factor] for factor in results.all_factors], sort=False).agg(["sum", "size"])
    return cells[cells["sum"] > 0].set_axis([name, "of runs"], axis=1).reset_index(allow_duplicates=True)


def _completeness(results: Results) -> Finding:
    runs, unfinished = results.runs, results.unfinished
    if unfinished is not None:
        done = runs.trial_id.nunique()
        planned, failed = done + len(unfinished), int((unfinished.state == "failed").sum())
        problem = f"Only {done:,} of {planned:,} planned trials finished; {failed:,} failed."
        return _finding(
            "Trials", problem if len(unfinished) else None, f"All {planned:,} planned trials finished.", unfinished
        )
    sizes = runs.groupby(results.all_factors).size()
    n_cells = results.n_cells
    smallest = sizes.min() if len(sizes) == n_cells else 0
    problem = (
        f"The {n_cells:,} cells have from {smallest} to {sizes.max()} runs. Failed runs may be missing from the file."
    )
    even = f"{pluralize(len(runs), 'run')}: {smallest} in each of {pluralize(n_cells, 'cell')}."
    return _finding("Trials", problem if smallest < sizes.max() else None, even)


def _collapsed(results: Results, comparisons: list[Comparison]) -> Finding:
    check, runs = "Collapsed runs", results.runs
    if "collapsed" not in runs or "collapsed" in results.metrics:
        return Finding(check, "unknown", "The results have neither confusion matrices nor a column `collapsed`.")
    if not runs.collapsed.any():
        return Finding(check, "ok", "No run predicts a single class for every image.")
    table = _per_cell(results, runs.collapsed, "collapsed")
    text = f"{runs.collapsed.sum():,} of {len(runs):,} runs collapsed: they predict one class for every image. "
    text += f"They stay in every table. {_effect_of_leaving_out(results, comparisons, len(table))}"
    return Finding(check, "warning", text, table)


def _effect_of_leaving_out(results: Results, comparisons: list[Comparison], n_cells: int) -> str:
    cells = f"the {pluralize(n_cells, 'cell')} concerned"
    remaining = results.runs[~results.runs.groupby(results.all_factors).collapsed.transform("any")]
    changed: list[str] = []
    same = []
    for comparison in comparisons:
        metric, sign = comparison.metric, results.sign(comparison.metric)
        before, after = (
            (sign * model.marginal_means(results.compare)["mean"].dropna()).sort_values(ascending=False, kind="stable")
            for model in (comparison.model, FactorialModel(remaining, metric, results.all_factors))
        )
        if len(before) < 2 or len(after) != len(before):
            continue
        if list(before.index) == list(after.index):
            same.append(metric)
        elif changed:  # one example is enough: the rankings of a dozen metrics would bury the point
            changed.append(metric)
        else:
            changed.append(f"{metric} ({' > '.join(before.index)} becomes {' > '.join(after.index)})")
    if not changed and not same:
        return f"Without {cells} there would be no ranking of every {results.compare} to compare with."
    # Marginal means leave the same combinations out for every level, or the comparison would not be fair.
    without = f"Leaving out {cells}, and their counterparts under each other {results.compare},"
    if not changed:
        return f"{without} would not change the ranking on any metric."
    return f"{without} would change the ranking on {abbreviate_list(changed, 30)}" + (
        f"; but not on {abbreviate_list(same, 30)}." if same else "."
    )


def _diverged(results: Results) -> Iterator[Finding]:
    if "diverged" in results.runs and "diverged" not in results.metrics:
        flagged = results.runs.diverged
        problem = (
            f"{pluralize(flagged.sum(), 'run')} diverged. Each is scored with its best weights until then, and kept."
        )
        table = _per_cell(results, flagged, "diverged")
        yield _finding("Diverged runs", problem if flagged.any() else None, "Every loss stayed finite.", table)


def _searches(results: Results) -> Iterator[Finding]:
    """A search may well try a value that cannot learn. When most of its runs do not, it has compared little."""
    if not results.searches:
        return
    searches = pd.DataFrame(search.model_dump() for search in results.searches)
    weak = searches[searches.collapsed > searches.runs / 2]
    tally = f"{searches.collapsed.sum():,} of {searches.runs.sum():,} tuning runs predict one class for every image."
    problem = (
        f"{tally} Most runs did so in {len(weak):,} of the {len(searches):,} searches, whose choices therefore say "
        "little, so some methods may be worse tuned than others. On few images a run can stop before it has learnt: "
        "raise `patience`, lower `batch_size`, or tune on more images."
    )
    table = weak[["dataset", "architecture", "method", "split", "collapsed", "runs"]].rename(
        columns={"runs": "of runs"}
    )
    yield _finding("Tuning", problem if len(weak) else None, tally, table)


def _confusions(results: Results, runs: pd.DataFrame) -> list[np.ndarray]:
    found = (results.details[row].confusion for row in runs.index if row in results.details)
    return [confusion for confusion in found if confusion is not None]


def _ignored_classes(results: Results) -> Finding:
    check = "Ignored classes"
    if not (n_known := len(_confusions(results, results.runs))):
        return Finding(check, "unknown", "The results have no confusion matrices.")
    rows, n_ignoring = [], 0
    for cell, runs in results.runs.groupby(results.all_factors, sort=False):
        ignored = [np.flatnonzero((m.sum(axis=0) == 0) & (m.sum(axis=1) > 0)) for m in _confusions(results, runs)]
        if n_runs := sum(len(labels) > 0 for labels in ignored):
            n_ignoring += n_runs
            known = results.datasets.get(runs[results.dataset_column].iloc[0]) if results.dataset_column else None
            labels, times = np.unique(np.concatenate(ignored), return_counts=True)
            names = [
                f"{known.classes[label] if known else label} ({n})" for label, n in zip(labels, times, strict=True)
            ]
            rows.append([*cell, n_runs, len(ignored), ", ".join(names)])
    table = pd.DataFrame(
        rows, columns=[*results.all_factors, "ignoring", "of runs", "class (runs that never predict it)"]
    )
    problem = (
        f"{n_ignoring:,} of {n_known:,} runs never predict at least one class, so their minimum sensitivity is zero."
    )
    return _finding(check, problem if rows else None, "Every run predicts every class.", table)


def _undefined(results: Results) -> Finding:
    gaps = results.runs[results.metrics].isna()
    for metric, methods in results.not_applicable.items():
        gaps[metric] &= ~results.runs["method"].isin(methods)
    remark = ""
    if results.not_applicable:
        methods = next(iter(results.not_applicable.values()))
        remark = f" Not applicable to {abbreviate_list(methods)}, which give no probabilities: {abbreviate_list(results.not_applicable)}."
    listed = [f"{metric} in {pluralize(count, 'run')}" for metric, count in gaps.sum().items() if count]
    problem = f"No value for {abbreviate_list(listed, 30)}. Each metric's tables leave those runs out.{remark}"
    return _finding("Undefined metrics", problem if listed else None, f"No value is missing.{remark}")


def _variances(comparisons: list[Comparison]) -> Finding:
    check = "Equal variances"
    tested = [each for each in comparisons if np.isfinite(each.assumptions.equal_variances_p)]
    if not tested:
        return Finding(check, "unknown", "Too few cells have three or more runs that differ.")
    unequal = [each for each in tested if each.assumptions.equal_variances_p < ALPHA]
    if not unequal:
        return Finding(check, "ok", "The Brown-Forsythe test finds no difference between the cells' variances.")
    smallest, largest = unequal[0].assumptions.sd_range
    text = (
        f"Variances differ between cells for {abbreviate_list((each.metric for each in unequal), 30)} (Brown-Forsythe test); "
        f"for {unequal[0].metric} the standard deviation runs from {smallest:.2g} to {largest:.2g}. The pooled ANOVA "
        "and Tukey test assume one variance, so their p-values are approximate. The paired tests do not."
    )
    return Finding(check, "warning", text)


def _leakage(results: Results) -> Iterator[Finding]:
    check = "Leakage"
    if results.scored_on_validation:
        text = "There is no test part. These results are on validation images, too high if those also chose the epoch."
        yield Finding("Test part", "warning", text)
    if not results.datasets:
        yield Finding(check, "unknown", "A results file does not say which images were in which part.")
        return
    if repeats := [
        f"{each.repeated_splits} in {name}" for name, each in results.datasets.items() if each.repeated_splits
    ]:
        text = f"Some splits repeat an earlier one's test part ({abbreviate_list(repeats)}), so there is less evidence than it seems."
        yield Finding("Repeated splits", "warning", text)
    leaks = [
        f"in {name}, {100 * share:.3g}% of the scored images have {what} on the training side"
        for name, dataset in results.datasets.items()
        for share, what in ((dataset.group_leak, "their patient or person"), (dataset.duplicate_leak, "an exact copy"))
        if share
    ]
    if leaks:
        yield Finding(check, "warning", f"Scores are likely to be too high: {'; '.join(leaks)}.")
    elif ungrouped := [name for name, dataset in results.datasets.items() if dataset.group_leak is None]:
        yield Finding(
            check,
            "unknown",
            f"No exact copy crosses parts, but no patients or persons are known for {abbreviate_list(ungrouped)}.",
        )
    else:
        yield Finding(check, "ok", "No patient, person or exact copy is on both sides of a split.")


def _baseline(results: Results) -> Finding:
    check, rows, beaten, n_cells = "Majority baseline", [], [], 0
    by_dataset = (
        results.runs.groupby(results.dataset_column, sort=False) if results.dataset_column else [("", results.runs)]
    )
    for dataset, runs in by_dataset:
        confusions = _confusions(results, runs)
        if len({confusion.shape for confusion in confusions}) != 1:
            continue
        totals = np.sum(confusions, axis=0).sum(axis=1)
        shares, commonest = totals / totals.sum(), int(totals.argmax())
        below = 0
        for cell, in_cell in runs.groupby(results.all_factors, sort=False):
            if matrices := _confusions(results, in_cell):
                n_cells += 1
                if np.mean([(m.trace() - m[commonest].sum()) / m.sum() for m in matrices]) <= 1e-12:
                    beaten.append(cell)
                    below += 1
        name = results.datasets[dataset].classes[commonest] if dataset in results.datasets else str(commonest)
        rmse = np.sqrt(shares @ (np.arange(len(shares)) - commonest) ** 2)
        rows.append([dataset, name, shares[commonest], rmse, 0.0, below])
    if not rows:
        return Finding(check, "unknown", "The results have no confusion matrices from which to count the classes.")
    table = pd.DataFrame(rows, columns=["dataset", "commonest class", "ccr", "rmse", "qwk", "cells no more accurate"])
    baseline = "always predicting the commonest class"
    if beaten:
        return Finding(
            check, "warning", f"{len(beaten):,} of {n_cells:,} cells are no more accurate than {baseline}.", table
        )
    return Finding(check, "ok", f"Every cell is more accurate than {baseline}.", table)

"""Checks the runs themselves for problems that a reader should know of before looking at any table of means."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.errors import abbreviate_list, pluralize
from analysis.report.check import Finding, warning_or_ok
from analysis.report.data_health import check_data
from analysis.stats.anova import FactorialModel
from analysis.stats.comparison import Comparison
from analysis.stored.plan import ALPHA
from analysis.studies.study import Study
from analysis.wording.numbers import join_with_and, name_combinations

MAX_CELLS_NAMED = 10


def check_health(results: Study, comparisons: list[Comparison]) -> list[Finding]:
    return [
        _check_completeness(results),
        _check_collapsed(results, comparisons),
        *_check_diverged(results),
        *_check_searches(results),
        _check_ignored_classes(results),
        _check_undefined_metrics(results),
        _check_variances(comparisons),
        *check_data(results),
        _check_majority_baseline(results),
    ]


def _name_cells(results: Study, cells: pd.DataFrame) -> str:
    """Name the cells in these rows by the factors that vary. Many cells are summed up by their methods."""
    method = "method" if "method" in results.all_factors else results.compare
    others = [factor for factor in results.all_factors if factor != method and results.runs[factor].nunique() > 1]
    cells = cells.loc[:, ~cells.columns.duplicated()][[method, *others]].drop_duplicates()
    if others and len(cells) > MAX_CELLS_NAMED:
        return f"{join_with_and(list(cells[method].unique()))}, in {len(cells):,} cells"
    return join_with_and([f"{name} ({', '.join(rest)})" if rest else name for name, *rest in cells.to_numpy()])


def _count_per_cell(results: Study, flagged: pd.Series, heading: str) -> pd.DataFrame:
    """Count the flagged runs and all runs in each cell. Cells with no flagged run are left out."""
    cells = flagged.groupby([results.runs[factor] for factor in results.all_factors], sort=False).agg(["sum", "size"])
    return cells[cells["sum"] > 0].set_axis([heading, "all runs"], axis=1).reset_index(allow_duplicates=True)


def _check_completeness(results: Study) -> Finding:
    """Check that a sweep finished every trial, or that all cells of a results file have equally many runs."""
    runs, unfinished = results.runs, (results.training.unfinished if results.training else None)
    if unfinished is not None:
        done = runs.trial_id.nunique()
        planned, failed = done + len(unfinished), int((unfinished.state == "failed").sum())
        problem = (
            f"Only {done:,} of {planned:,} planned trials finished. Of the rest, {failed:,} failed. Runs are missing "
            f"for {join_with_and(list(dict.fromkeys(t.method for t in results.training.plan.trials if t.trial_id not in set(runs.trial_id))))}."
        )
        return warning_or_ok(
            "Trials", problem if len(unfinished) else None, f"All {planned:,} planned trials finished.", unfinished
        )
    sizes = runs.groupby(results.all_factors).size()
    cells = f"{results.n_cells:,} {name_combinations(results.all_factors)}"
    smallest = sizes.min() if len(sizes) == results.n_cells else 0
    per_level = runs.groupby(results.compare, sort=False).size()
    fewer = list(per_level.index[per_level < per_level.max()])
    problem = (
        f"The {cells} have between {smallest} and {sizes.max()} runs each. Failed runs may be missing from the file"
        f"{f', which has fewer for {join_with_and(fewer)}' if fewer else ''}."
    )
    ok_text = f"The file has {pluralize(len(runs), 'run')}, {smallest} for each of the {cells}."
    return warning_or_ok("Trials", problem if smallest < sizes.max() else None, ok_text)


def _check_collapsed(results: Study, comparisons: list[Comparison]) -> Finding:
    check, runs = "Collapsed runs", results.runs
    if "collapsed" not in runs or "collapsed" in results.metrics:
        return Finding(
            check,
            "unknown",
            "It is not known whether any run predicts the same class for every image, because the results have "
            "neither confusion matrices nor a column named `collapsed`.",
        )
    if not runs.collapsed.any():
        return Finding(check, "ok", "No run predicts the same class for every image.")
    table = _count_per_cell(results, runs.collapsed, "collapsed runs")
    text = (
        f"{runs.collapsed.sum():,} of {len(runs):,} runs collapsed, which means that they predict the same class for "
        f"every image. They are included in every table. They are runs of {_name_cells(results, table)}. "
        f"{_describe_leaving_out_collapsed(results, comparisons)}"
    )
    return Finding(check, "warning", text, table)


def _describe_leaving_out_collapsed(results: Study, comparisons: list[Comparison]) -> str:
    """Say for which metrics the ranking would change without the cells that have a collapsed run."""
    remaining = results.runs[~results.runs.groupby(results.all_factors).collapsed.transform("any")]
    changed: list[str] = []
    unchanged = []
    for comparison in comparisons:
        metric, sign = comparison.metric, results.sign(comparison.metric)
        before, after = (
            (sign * model.marginal_means(results.compare)["mean"].dropna()).sort_values(ascending=False, kind="stable")
            for model in (comparison.model, FactorialModel(remaining, metric, results.all_factors))
        )
        if len(before) < 2 or len(after) != len(before):
            continue
        if list(before.index) == list(after.index):
            unchanged.append(metric)
        elif changed:  # Only the first change is spelled out, since a dozen rankings would bury the point.
            changed.append(metric)
        else:
            changed.append(f"{metric} (best first, from {' > '.join(before.index)} to {' > '.join(after.index)})")
    if not changed and not unchanged:
        return (
            "Their effect on the ranking cannot be checked, because the remaining results are not enough to rank "
            f"every {results.compare}."
        )
    # Marginal means leave the same combinations out for every level, because the comparison would otherwise be unfair.
    leaving_out = f"Leaving those out entirely, along with the matching runs of every other {results.compare},"
    if not changed:
        return f"{leaving_out} would not change the ranking on any metric."
    return f"{leaving_out} would change the ranking on {join_with_and(changed)}." + (
        f" The ranking on {join_with_and(unchanged)} would stay the same." if unchanged else ""
    )


def _check_diverged(results: Study) -> Iterator[Finding]:
    if "diverged" in results.runs and "diverged" not in results.metrics:
        diverged = results.runs.diverged
        table = _count_per_cell(results, diverged, "diverged runs")
        problem = (
            f"{pluralize(diverged.sum(), 'run')} diverged, which means that the loss or the outputs stopped being "
            "finite numbers during training. Such a run is scored with the best weights that it had reached until "
            f"then, and is included in the results. This concerns {_name_cells(results, table)}."
        )
        ok_text = "In every run, the loss remained a finite number throughout training."
        yield warning_or_ok("Diverged runs", problem if diverged.any() else None, ok_text, table)


def _check_searches(results: Study) -> Iterator[Finding]:
    """Warn of tuning searches in which most runs collapsed.

    It is normal for a search to try a value with which the network cannot learn. But when most of its runs learn
    nothing, the search had little to choose from.
    """
    if not (results.training.plan.tuning.searches if results.training and results.training.plan.tuning else []):
        return
    searches = pd.DataFrame(
        search.model_dump()
        for search in (
            results.training.plan.tuning.searches if results.training and results.training.plan.tuning else []
        )
    )
    weak = searches[searches.collapsed > searches.runs / 2]
    tally = (
        f"{searches.collapsed.sum():,} of {searches.runs.sum():,} tuning runs predict the same class for every image."
    )
    problem = (
        f"{tally} In {len(weak):,} of the {len(searches):,} searches for the best settings, most runs did so. Those "
        f"searches had little to choose from, so the tuning may be poor for {_name_cells(results, weak)}. With few "
        "images, a run can stop before it has learnt anything. To prevent that, raise `patience`, lower "
        "`batch_size`, or tune on more images."
    )
    table = weak[["dataset", "architecture", "method", "split", "collapsed", "runs"]].rename(
        columns={"collapsed": "collapsed runs", "runs": "all runs"}
    )
    yield warning_or_ok("Tuning", problem if len(weak) else None, tally, table)


def _confusion_matrices(results: Study, runs: pd.DataFrame) -> list[np.ndarray]:
    """Return the confusion matrices of those runs that have one. Rows are true classes, and columns predicted ones."""
    matrices = (results.details[row].confusion for row in runs.index if row in results.details)
    return [matrix for matrix in matrices if matrix is not None]


def _check_ignored_classes(results: Study) -> Finding:
    check = "Ignored classes"
    if not (n_known := len(_confusion_matrices(results, results.runs))):
        return Finding(
            check, "unknown", "The results have no confusion matrices, so it is not known which classes are predicted."
        )
    rows, n_ignoring = [], 0
    for cell, runs in results.runs.groupby(results.all_factors, sort=False):
        ignored_by_run = [
            np.flatnonzero((matrix.sum(axis=0) == 0) & (matrix.sum(axis=1) > 0))
            for matrix in _confusion_matrices(results, runs)
        ]
        if n_runs := sum(len(ranks) > 0 for ranks in ignored_by_run):
            n_ignoring += n_runs
            classes = results.classes.get(runs[results.dataset_column].iloc[0]) if results.dataset_column else None
            ranks, counts = np.unique(np.concatenate(ignored_by_run), return_counts=True)
            names = [
                f"{classes[rank] if classes else rank} ({pluralize(count, 'run')})"
                for rank, count in zip(ranks, counts, strict=True)
            ]
            rows.append([*cell, n_runs, len(ignored_by_run), ", ".join(names)])
    table = pd.DataFrame(
        rows, columns=[*results.all_factors, "runs that ignore a class", "all runs", "classes never predicted"]
    )
    problem = (
        f"In {n_ignoring:,} of {n_known:,} runs, one or more classes are ignored: some images belong to the class, but "
        "the network does not assign any image to it. The sensitivity for such a class is zero, and so is the run's "
        f"minimum sensitivity. This concerns {_name_cells(results, table)}."
    )
    ok_text = "In every run, each class that occurs is predicted for at least one image."
    return warning_or_ok(check, problem if rows else None, ok_text, table)


def _check_undefined_metrics(results: Study) -> Finding:
    missing = results.runs[list(results.metrics)].isna()
    for metric, methods in {name: each.not_for for name, each in results.metrics.items() if each.not_for}.items():
        missing[metric] &= ~results.runs["method"].isin(methods)
    remark = ""
    if {name: each.not_for for name, each in results.metrics.items() if each.not_for}:
        methods = next(iter({name: each.not_for for name, each in results.metrics.items() if each.not_for}.values()))
        remark = (
            f" Metrics that need class probabilities ({abbreviate_list(name for name, each in results.metrics.items() if each.not_for)}) do not apply to "
            f"methods that give none ({abbreviate_list(methods)})."
        )
    gaps = [f"{metric} in {pluralize(count, 'run')}" for metric, count in missing.sum().items() if count]
    problem = (
        f"There is no value for {join_with_and(gaps)}. Those runs are left out of that metric's tables. This concerns "
        f"{_name_cells(results, results.runs[missing.any(axis=1)])}.{remark}"
    )
    return warning_or_ok("Undefined metrics", problem if gaps else None, f"No value is missing.{remark}")


def _check_variances(comparisons: list[Comparison]) -> Finding:
    check, cells = "Equal variances", name_combinations(comparisons[0].study.all_factors)
    tested = [c for c in comparisons if np.isfinite(c.assumptions.equal_variances_p)]
    if not tested:
        text = f"Variances cannot be compared, because too few {cells} have three or more runs whose results differ."
        return Finding(check, "unknown", text)
    unequal = [c for c in tested if c.assumptions.equal_variances_p < ALPHA]
    if not unequal:
        text = f"The Brown-Forsythe test finds no significant difference in variance between the {cells}."
        return Finding(check, "ok", text)
    smallest, largest = unequal[0].assumptions.cells.sd.agg(["min", "max"])
    text = (
        f"For {join_with_and([c.metric for c in unequal])}, results vary more from run to run in some {cells} than in "
        f"others (Brown-Forsythe test). The standard deviation of {unequal[0].metric} ranges from {smallest:.2g} to "
        f"{largest:.2g}. The overall ANOVA and Tukey's test assume equal variances, so their p-values are approximate. "
        "The report's conclusions and the paired tests do not make this assumption."
    )
    return Finding(check, "warning", text)


def _check_majority_baseline(results: Study) -> Finding:
    """Compare each cell's mean accuracy with that of predicting the dataset's most common class for every image."""
    check, rows, no_better = "Majority baseline", [], []
    by_dataset = (
        results.runs.groupby(results.dataset_column, sort=False) if results.dataset_column else [("", results.runs)]
    )
    for dataset, runs in by_dataset:
        confusions = _confusion_matrices(results, runs)
        if len({confusion.shape for confusion in confusions}) != 1:
            continue
        totals = np.sum(confusions, axis=0).sum(axis=1)
        shares, commonest = totals / totals.sum(), int(totals.argmax())
        gains = {  # For each cell, this is its mean accuracy minus the baseline's on the same images.
            cell: np.mean([(matrix.trace() - matrix[commonest].sum()) / matrix.sum() for matrix in matrices])
            for cell, cell_runs in runs.groupby(results.all_factors, sort=False)
            if (matrices := _confusion_matrices(results, cell_runs))
        }
        no_better += (weak := [cell for cell, gain in gains.items() if gain <= 1e-12])
        name = results.class_names(dataset, len(totals))[commonest]
        rmse = np.sqrt(shares @ (np.arange(len(shares)) - commonest) ** 2)
        rows.append([dataset, name, shares[commonest], rmse, 0.0, len(weak)])
    if not rows:
        return Finding(
            check, "unknown", "The results have no confusion matrices, so the most common class is not known."
        )
    table = pd.DataFrame(
        rows,
        columns=[
            "dataset",
            "most common class",
            "baseline accuracy",
            "baseline root mean squared error",
            "baseline kappa",
            "cells whose accuracy is no higher",
        ],
    )
    baseline = "you would get by ignoring the image and always predicting the most common class"
    if no_better:
        cells = _name_cells(results, pd.DataFrame(no_better, columns=results.all_factors))
        return Finding(check, "warning", f"For {cells}, the mean accuracy is no higher than {baseline}.", table)
    return Finding(check, "ok", f"Every cell's mean accuracy is higher than {baseline}.", table)

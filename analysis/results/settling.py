"""Decide whether a sweep can stop before it has trained all of its splits.

A sweep with `settle` pauses after every few splits and examines the results so far. Each such check is called a *look*,
and is identified by the number of splits that have finished by then. The sweep stops once it has *settled*, by one of
two rules.

The rule `precision` looks after each repeat of cross-validation, and stops when more repeats would hardly narrow the
intervals about new patients. It never reads a difference or a p-value, so the significance level stays as it is.

The rule `tukey` stops when every pair of methods is either clearly different or clearly too close to matter, on these
images. Every such look is another chance to find a difference that is not real. The looks are therefore fixed in
advance, and the significance level is divided equally among them. All the looks together then find a false difference
no more often than a single test would.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.patients.design import MIN_REPEATS, Design
from analysis.patients.evidence import Evidence
from analysis.patients.influence import MeasuredPart
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import Results
from analysis.results.stored_plan import Settling
from analysis.stats.anova import FactorialModel
from analysis.stats.tukey import ALPHA, tukey

SPLITS_BETWEEN_LOOKS = 5
COLUMNS = ["metric", "splits", "margin", "looks", "alpha", "replayed"]


def planned_looks(n_splits: int, every: int = SPLITS_BETWEEN_LOOKS) -> list[int]:
    """Return the numbers of splits after which the results are checked, such as [5, 10, 12] for 12 splits."""
    return [*range(every, n_splits, every), n_splits]


def alpha_per_look(settling: Settling) -> float:
    """Return the significance level of each check. Tukey's rule divides ALPHA by the number of planned checks."""
    return ALPHA / len(settling.looks) if settling.rule == "tukey" else ALPHA


def is_precise_enough(runs: Iterable[MeasuredPart], design: Design, n_folds: int, settling: Settling) -> bool:
    """Return whether the rule `precision` is met on every dataset. `runs` are all the runs of some whole repeats."""
    by_dataset = defaultdict(list)
    for run in runs:
        by_dataset[run.source.dataset].append(run)
    return all(
        evidence.is_precise_enough(settling.metric, evidence.n_splits // n_folds, settling.looks[-1] // n_folds)
        for evidence in (Evidence(runs_of_dataset, design) for runs_of_dataset in by_dataset.values())
    )


def is_settled(runs: pd.DataFrame, factors: Sequence[str], settling: Settling, dataset: str | None = "dataset") -> bool:
    """Return whether every pair of levels of the last factor is either clearly different or too close to matter.

    A pair is clearly different if Tukey's interval for its difference excludes zero. It is too close to matter if the
    whole interval lies between minus and plus the margin. That must also hold within each dataset, since opposite
    effects on two datasets cancel out in their mean. `runs` has one row for each run so far, with a column for each
    factor and one for the metric. `dataset` is the factor that names the datasets, if there is one.
    """
    pooled = _tukey_intervals(runs, factors, settling)
    separated = (pooled.low > 0) | (pooled.high < 0)
    tables = [pooled]
    if dataset in factors[:-1] and not separated.all():
        tables += [_tukey_intervals(own, factors, settling).reindex(pooled.index) for _, own in runs.groupby(dataset)]
    alike = pd.concat(tables, axis=1).abs().max(axis=1, skipna=False) < settling.margin
    # A level whose metric is undefined in all runs so far appears in no pair. The sweep must not settle without it.
    return 0 < len(pooled) == math.comb(runs[factors[-1]].nunique(), 2) and bool((separated | alike).all())


def _tukey_intervals(runs: pd.DataFrame, factors: Sequence[str], settling: Settling) -> pd.DataFrame:
    """Return the columns `low` and `high`, indexed by each pair of levels as a set. Their sign is arbitrary."""
    model = FactorialModel(runs, settling.metric, factors)
    pairs = tukey(model, factors[-1], alpha=alpha_per_look(settling)).pairs
    return pairs[["low", "high"]].set_axis(list(map(frozenset, zip(pairs.a, pairs.b, strict=True))))


def replay(
    runs: pd.DataFrame,
    factors: Sequence[str],
    split: str,
    metric: str,
    margin: float,
    looks: list[int] | None = None,
    dataset: str | None = "dataset",
) -> Settling:
    """Work out from finished runs after how many splits a sweep would have stopped.

    Splits are taken in numerical order if they are all numbers, and otherwise in the order in which they first appear.
    In the result, `splits` is None if the sweep would not have settled at any check.
    """
    numbers = pd.to_numeric(runs[split], errors="coerce")
    split_order = pd.factorize(numbers, sort=True)[0] if numbers.notna().all() else pd.factorize(runs[split])[0]
    n_splits = int(split_order.max()) + 1
    settling = Settling(metric=metric, margin=margin, looks=looks or planned_looks(n_splits), replayed=True)
    reached = (look for look in settling.looks if look <= n_splits)
    settled = (look for look in reached if is_settled(runs[split_order < look], factors, settling, dataset))
    return settling.model_copy(update={"splits": next(settled, None)})


def with_replay(results: Results, options: ReportOptions) -> Results:
    """Add a replay and a note for each metric that --settle names. The rest of the report still uses all splits."""
    if not options.settle:
        return results
    if results.split is None:
        raise InputError("--settle needs to know which runs share a split. Name the column with --split.")
    margins = zip(match_names(options.settle, results.metrics, "metric"), options.settle.values(), strict=True)
    # A sweep that stopped early had planned more checks than its finished splits suggest, and so used a lower
    # significance level. The replay uses the sweep's own checks in order to get the same level.
    looks = results.settlings[0].looks if results.settlings else None
    replays = [
        replay(results.runs, results.all_factors, results.split, metric, margin, looks, results.dataset_column)
        for metric, margin in margins
    ]
    notes = [describe_settling(settling, results.compare) for settling in replays]
    return replace(results, settlings=[*results.settlings, *replays], notes=[*results.notes, *notes])


def settling_table(settlings: Sequence[Settling]) -> pd.DataFrame:
    """Return the rows of settled.csv. Its column `looks` holds the number of planned checks."""
    rows = [
        (
            settling.metric,
            settling.splits,
            settling.margin,
            len(settling.looks),
            alpha_per_look(settling),
            settling.replayed,
        )
        for settling in settlings
    ]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"splits": "Int64"})


def describe_settling(settling: Settling, compared: str) -> str:
    """Return the report's note that explains the rule for stopping early, and says whether the sweep stopped."""
    if settling.rule == "precision":
        return _describe_precision_rule(settling, compared)
    if settling.replayed:
        opening = "--settle asks when a sweep with these results could have stopped early. Such a sweep"
        stopped, uses = "would have stopped", "its comparisons would use"
    else:
        opening = "This sweep may stop early. It"
        stopped, uses = "stopped", "every comparison in this report uses"
    outcome = (
        "It has not settled at any check so far."
        if settling.splits is None
        else f"It {stopped} after {settling.splits} of {pluralize(settling.looks[-1], 'split')}."
    )
    return (
        f"{opening} checks its results after {abbreviate_list(settling.looks)} splits, and stops once it has settled. "
        f"That means that every pair of {compared}s is either clearly different or too close to matter: Tukey's "
        f"confidence interval for their difference in {settling.metric} excludes zero, or lies between "
        f"-{settling.margin:g} and {settling.margin:g}, on each dataset as well as overall. {outcome} "
        "Each check is another chance of a false finding, so "
        f"{uses} a significance level that is divided by the number of checks: {ALPHA:g} / {len(settling.looks)} = "
        f"{alpha_per_look(settling):.3g}. Settling is about these images only, and says nothing about new ones."
    )


def _describe_precision_rule(settling: Settling, compared: str) -> str:
    n_folds, most = settling.looks[0] // MIN_REPEATS, settling.looks[-1]
    if settling.splits is None:
        outcome = "It has not stopped at any check so far."
    elif settling.splits == most:
        outcome = f"It ran all {most // n_folds} repeats."
    else:
        outcome = (
            f"It stopped after {settling.splits // n_folds} of {most // n_folds} repeats ({settling.splits} splits)."
        )
    return (
        "This sweep may stop early. After each whole repeat of cross-validation from the second on, it works out how "
        f"much the remaining repeats could narrow the interval for the difference in {settling.metric} between each "
        f"pair of {compared}s on each dataset, or for the score of a lone {compared}. It stops once none could narrow "
        f"by more than about a tenth. {outcome} The rule reads the width of the intervals and never their "
        f"significance, so the significance level stays at {ALPHA:g}."
    )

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

from analysis.errors import InputError
from analysis.stats.anova import FactorialModel
from analysis.stats.evidence import Evidence, MeasuredPart
from analysis.stats.tukey import tukey
from analysis.stored.plan import Settling, planned_looks
from analysis.studies.design import Design
from analysis.studies.options import match_names
from analysis.studies.study import Study
from analysis.wording.findings import Finding

COLUMNS = ["metric", "splits", "margin", "looks", "alpha", "replayed"]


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
    pairs = tukey(model, factors[-1], alpha=settling.alpha).pairs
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


def with_replay(study: Study) -> Study:
    """Add a replay and a note for each metric that --settle names. The rest of the report still uses all splits."""
    if not (options := study.options).settle:
        return study
    if study.split is None:
        raise InputError("--settle needs to know which runs share a split. Name the column with --split.")
    margins = zip(match_names(options.settle, list(study.metrics), "metric"), options.settle.values(), strict=True)
    # A sweep that stopped early had planned more checks than its finished splits suggest, and so used a lower
    # significance level. The replay uses the sweep's own checks in order to get the same level.
    looks = study.settlings[0].looks if study.settlings else None
    replays = [
        replay(study.runs, study.all_factors, study.split, metric, margin, looks, study.dataset_column)
        for metric, margin in margins
    ]
    notes = []
    for settling in replays:
        notes.append(Finding("settling_by_tukey", settling=settling))
        notes.append(Finding("what_settling_means", settling=settling, compared=study.compare))
    return replace(study, settlings=[*study.settlings, *replays], notes=[*study.notes, *notes])


def settling_table(settlings: Sequence[Settling]) -> pd.DataFrame:
    """Return the rows of settled.csv. Its column `looks` holds the number of planned checks."""
    rows = [(each.metric, each.splits, each.margin, len(each.looks), each.alpha, each.replayed) for each in settlings]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"splits": "Int64"})

"""Stop adding splits once more of them would not change Tukey's table.

The looks are planned, and each gets an equal share of alpha, so all of them together err no more often than one test.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import Results
from analysis.results.stored_plan import Settling
from analysis.stats.anova import FactorialModel
from analysis.stats.tukey import ALPHA, tukey

SPLITS_BETWEEN_LOOKS = 5
COLUMNS = ["metric", "splits", "margin", "looks", "alpha", "replayed"]


def planned_looks(n_splits: int, every: int = SPLITS_BETWEEN_LOOKS) -> list[int]:
    return [*range(every, n_splits, every), n_splits]


def level_of(settling: Settling) -> float:
    return ALPHA / len(settling.looks)


def is_settled(runs: pd.DataFrame, factors: Sequence[str], settling: Settling) -> bool:
    """Whether each pair of the last factor's levels is separated, or is within the margin."""
    model = FactorialModel(runs, settling.metric, factors)
    pairs = tukey(model, factors[-1], alpha=level_of(settling)).pairs
    separated = (pairs.low > 0) | (pairs.high < 0)
    alike = (pairs.low > -settling.margin) & (pairs.high < settling.margin)
    # A level whose metric is undefined so far is in no pair, and must not pass for settled.
    return 1 < len(model.levels[factors[-1]]) == runs[factors[-1]].nunique() and bool((separated | alike).all())


def replay(
    runs: pd.DataFrame, factors: Sequence[str], split: str, metric: str, margin: float, looks: list[int] | None = None
) -> Settling:
    """On finished results, with numbered splits in their order and others as they come."""
    numbers = pd.to_numeric(runs[split], errors="coerce")
    place = pd.factorize(numbers, sort=True)[0] if numbers.notna().all() else pd.factorize(runs[split])[0]
    n_splits = int(place.max()) + 1
    settling = Settling(metric=metric, margin=margin, looks=looks or planned_looks(n_splits), replayed=True)
    reached = (look for look in settling.looks if look <= n_splits)
    settled = (look for look in reached if is_settled(runs[place < look], factors, settling))
    return settling.model_copy(update={"splits": next(settled, None)})


def with_replay(results: Results, options: ReportOptions) -> Results:
    """The rest of the report stays that of all the splits."""
    if not options.settle:
        return results
    if results.split is None:
        raise InputError("--settle needs to know which runs share a split. Name the column with --split.")
    margins = zip(match_names(options.settle, results.metrics, "metric"), options.settle.values(), strict=True)
    # A sweep that stopped early had planned more looks than its results show, and so had a lower level.
    looks = results.settlings[0].looks if results.settlings else None
    replays = [replay(results.runs, results.all_factors, results.split, *each, looks) for each in margins]
    notes = [describe_settling(each, results.compare) for each in replays]
    return replace(results, settlings=[*results.settlings, *replays], notes=[*results.notes, *notes])


def as_table(settlings: Sequence[Settling]) -> pd.DataFrame:
    rows = [
        (each.metric, each.splits, each.margin, len(each.looks), level_of(each), each.replayed) for each in settlings
    ]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"splits": "Int64"})


def describe_settling(settling: Settling, compared: str) -> str:
    is_replay = settling.replayed
    rule = (
        f"Tukey's interval for {settling.metric} excluded zero, or lay within {settling.margin:g}, "
        f"for every pair of {compared}s"
    )
    if settling.splits is None:
        outcome = f"It has not settled: at no look so far has it held that {rule}."
    else:
        verb = "would have stopped" if is_replay else "stopped"
        outcome = f"It {verb} after {settling.splits} of {pluralize(settling.looks[-1], 'split')}, when {rule}."
    uses = "A live sweep's comparisons would use" if is_replay else "Every comparison here uses"
    return (
        f"{'Replaying the rule for stopping early' if is_replay else 'This sweep may stop early'}, with looks after "
        f"{abbreviate_list(settling.looks)} splits. {outcome} {uses} the level {ALPHA:g} / {len(settling.looks)} = "
        f"{level_of(settling):.3g}. Settling speaks of these images only: it says nothing of new ones."
    )

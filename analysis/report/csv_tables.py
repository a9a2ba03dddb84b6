"""The report's CSV files, as data frames. Every file is always there, with its columns, even when it has no rows."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from analysis.report.comparison import Comparison
from analysis.report.cuts import cuts
from analysis.report.health import Finding
from analysis.results import settling
from analysis.results.results import TUNED_COLUMNS, Results
from analysis.stats import friedman, paired, permutation

PAIRS = ["a", "b", "difference", "low", "high", "p"]
RANKING = ["level", "mean", "subsets"]


def csv_frames(results: Results, comparisons: list[Comparison], health: list[Finding]) -> dict[str, pd.DataFrame]:
    def stacked(part: Callable[[Comparison], pd.DataFrame | None], columns: Sequence[str] = ()) -> pd.DataFrame:
        return _stack({(each.metric,): part(each) for each in comparisons}, ["metric"], columns)

    def within(part: str, columns: list[str]) -> pd.DataFrame:
        parts = {
            (each.metric, *key): getattr(found, part)
            for each in comparisons
            for key, found in each.tukey_within.items()
        }
        table = _stack(parts, ["metric", *results.factors], columns)
        for place, name in enumerate(["dataset", "architecture"], start=1):
            if name not in table:
                table.insert(place, name, "")
        return table

    by_dataset = {(each.metric, name): pairs for each in comparisons for name, pairs in each.paired.items()}
    return {
        "runs": results.runs,
        "summary": stacked(lambda each: _flat(each.by_cell)),
        "summary_by_dataset": stacked(lambda each: _flat(each.by_dataset)),
        "summary_overall": stacked(lambda each: _flat(each.by_level)),
        "normality": stacked(lambda each: _flat(each.assumptions.cells)),
        "anova": stacked(lambda each: each.anova),
        "tukey": stacked(lambda each: each.tukey.pairs),
        "groups": stacked(lambda each: each.tukey.ranking),
        "tukey_within": within("pairs", PAIRS),
        "groups_within": within("ranking", RANKING),
        "paired": _stack(by_dataset, ["metric", "dataset"], paired.COLUMNS),
        "permutation": stacked(lambda each: each.permutation and each.permutation.pairs, permutation.COLUMNS),
        "friedman": stacked(lambda each: each.friedman, friedman.COLUMNS),
        "settled": settling.as_table(results.settlings),
        "tuned": pd.DataFrame(columns=TUNED_COLUMNS) if results.tuned is None else results.tuned,
        "cuts": cuts(results),
        "health": pd.DataFrame([(f.check, f.status, f.text) for f in health], columns=["check", "status", "text"]),
    }


def _stack(parts: Mapping[tuple, pd.DataFrame | None], keys: list[str], columns: Sequence[str]) -> pd.DataFrame:
    present = {key: part for key, part in parts.items() if part is not None}
    if not present:
        return pd.DataFrame(columns=[*_apart_from(keys, columns), *columns])
    return _flat(pd.concat(present, names=[*keys, None]).droplevel(-1))


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis(_apart_from(table.index.names, table.columns)).reset_index()


def _apart_from(factors: Sequence[str], columns: Sequence[str]) -> list[str]:
    """A user's factor may be called `mean` or `a`, as one of our columns is."""
    return [f"factor {name}" if name in (*columns, *factors[:place]) else name for place, name in enumerate(factors)]

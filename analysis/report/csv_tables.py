"""Builds the report's CSV files as data frames. Every file is always written with its columns, even if it is empty."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from analysis.report.check import Finding
from analysis.report.cuts import summarize_cuts
from analysis.stats import conclusions, friedman, paired, permutation, settling
from analysis.stats.comparison import Comparison
from analysis.studies.study import SHARED_RULE, TUNED_COLUMNS, Study

PAIR_COLUMNS = ["a", "b", "difference", "low", "high", "p"]
RANKING_COLUMNS = ["level", "mean", "subsets"]


def csv_frames(results: Study, comparisons: list[Comparison], health: list[Finding]) -> dict[str, pd.DataFrame]:
    """Return the content of each CSV file, by the file's name without its extension."""

    def all_metrics(table_of: Callable[[Comparison], pd.DataFrame | None], columns: Sequence[str] = ()) -> pd.DataFrame:
        return _stack({(c.metric,): table_of(c) for c in comparisons}, ["metric"], columns)

    def tukey_within(attribute: str, columns: list[str]) -> pd.DataFrame:
        tables = {
            (c.metric, *key): getattr(test, attribute) for c in comparisons for key, test in c.tukey_within.items()
        }
        table = _stack(tables, ["metric", *results.factors], columns)
        for index, name in enumerate(["dataset", "architecture"], start=1):
            if name not in table:
                table.insert(index, name, "")
        return table

    paired_tests = {(c.metric, name): pairs for c in comparisons for name, pairs in c.paired.items()}
    shared = list(filter(None, [comparisons[0].under_shared_rule]))
    return {
        "runs": results.runs,
        "estimates": _estimates(comparisons),
        "comparisons": _differences(comparisons),
        "shared_rule_estimates": _estimates(shared).assign(rule=SHARED_RULE),
        "shared_rule_comparisons": _differences(shared).assign(rule=SHARED_RULE),
        "summary": all_metrics(lambda c: _index_to_columns(c.by_cell)),
        "summary_by_dataset": all_metrics(lambda c: _index_to_columns(c.by_dataset)),
        "summary_overall": all_metrics(lambda c: _index_to_columns(c.by_level)),
        "normality": all_metrics(lambda c: _index_to_columns(c.assumptions.cells)),
        "anova": all_metrics(lambda c: c.anova),
        "tukey": all_metrics(lambda c: c.tukey.pairs),
        "groups": all_metrics(lambda c: c.tukey.ranking),
        "tukey_within": tukey_within("pairs", PAIR_COLUMNS),
        "groups_within": tukey_within("ranking", RANKING_COLUMNS),
        "paired": _stack(paired_tests, ["metric", "dataset"], paired.COLUMNS),
        "permutation": all_metrics(lambda c: c.permutation.pairs if c.permutation else None, permutation.COLUMNS),
        "friedman": all_metrics(lambda c: c.friedman, friedman.COLUMNS),
        "settled": settling.settling_table(results.settlings),
        "tuned": pd.DataFrame(columns=TUNED_COLUMNS)
        if not (results.training and len(results.training.tuned))
        else results.training.tuned,
        "cuts": summarize_cuts(results),
        "health": pd.DataFrame([(f.check, f.status, f.text) for f in health], columns=["check", "status", "text"]),
    }


def _estimates(comparisons: list[Comparison]) -> pd.DataFrame:
    tables = {(c.metric,): c.estimates for c in comparisons if len(c.estimates)}
    return _stack(tables, ["metric"], conclusions.ESTIMATE_COLUMNS)


def _differences(comparisons: list[Comparison]) -> pd.DataFrame:
    tables = {
        (c.metric, each.dataset, each.part): each.pairs[conclusions.PAIR_COLUMNS]
        for c in comparisons
        for each in c.conclusions
        if len(each.pairs)
    }
    return _stack(tables, ["metric", "dataset", "part"], conclusions.PAIR_COLUMNS)


def _stack(tables: Mapping[tuple, pd.DataFrame | None], keys: list[str], columns: Sequence[str]) -> pd.DataFrame:
    """Concatenate tables, and put each one's key in leading columns that are named by `keys`.

    `columns` supplies the rest of the header when there is no table to take it from.
    """
    present = {key: table for key, table in tables.items() if table is not None}
    if not present:
        return pd.DataFrame(columns=[*_avoid_name_clashes(keys, columns), *columns])
    return _index_to_columns(pd.concat(present, names=[*keys, None]).droplevel(-1))


def _index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis(_avoid_name_clashes(table.index.names, table.columns)).reset_index()


def _avoid_name_clashes(factors: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Put "factor " before each name that is already taken, since a user's factor may be called `mean` or `a`."""
    return [f"factor {name}" if name in (*columns, *factors[:index]) else name for index, name in enumerate(factors)]

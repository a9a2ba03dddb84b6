"""Build the report's CSV files as data frames. A frame has its columns even if it has no rows."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from analysis.clinical.counts import count_exclusions, count_images
from analysis.report.health import Check
from analysis.scoring.metrics import scores_at_each_cut
from analysis.stats import conclusions, friedman, paired, permutation, settling
from analysis.stats.comparison import Comparison
from analysis.studies.study import SHARED_RULE, TUNED_COLUMNS, Study

PAIR_COLUMNS = ["a", "b", "difference", "low", "high", "p"]
RANKING_COLUMNS = ["level", "mean", "subsets"]
CUT_KEYS = ["dataset", "from_class", "level"]


def csv_frames(comparisons: list[Comparison], checks: list[Check]) -> dict[str, pd.DataFrame]:
    """Return the content of each CSV file, by the file's name without its extension."""
    study = comparisons[0].study

    def all_metrics(table_of: Callable[[Comparison], pd.DataFrame | None], columns: Sequence[str] = ()) -> pd.DataFrame:
        return _stack({(c.metric,): table_of(c) for c in comparisons}, ["metric"], columns)

    def tukey_within(attribute: str, columns: list[str]) -> pd.DataFrame:
        tables = {
            (c.metric, *key): getattr(test, attribute) for c in comparisons for key, test in c.tukey_within.items()
        }
        table = _stack(tables, ["metric", *study.factors], columns)
        for index, name in enumerate(["dataset", "architecture"], start=1):
            if name not in table:
                table.insert(index, name, "")
        return table

    paired_tests = {(c.metric, name): pairs for c in comparisons for name, pairs in c.paired.items()}
    shared = list(filter(None, [comparisons[0].under_shared_rule]))
    health = [(check.name, check.status, study.in_words(check.findings)) for check in checks]
    return {
        "runs": study.runs,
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
        "settled": settling.settling_table(study.settlings),
        "tuned": study.training.tuned if study.training else pd.DataFrame(columns=TUNED_COLUMNS),
        "cuts": _cuts(study),
        "health": pd.DataFrame(health, columns=["check", "status", "text"]),
        "data": count_images(study, comparisons[0].evidence),
        "exclusions": count_exclusions(study),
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


def _cuts(study: Study) -> pd.DataFrame:
    """Summarise the runs' sensitivity and specificity at each cut of the scale, such as "moderate or worse".

    Datasets are never pooled, because their cuts mean different things.
    """
    rows, measures = [], ["sensitivity", "specificity"]
    for dataset, runs in study.by_dataset().items():
        for row, level in runs[study.compare].items():
            if row in study.details and (confusion := study.details[row].confusion) is not None:
                names, scores = study.class_names(dataset, len(confusion)), scores_at_each_cut(confusion)
                rows += [
                    (dataset, names[rank], level, *(scores[f"{measure}_from_{rank}"] for measure in measures))
                    for rank in range(1, len(confusion))
                ]
    table = pd.DataFrame(rows, columns=[*CUT_KEYS, *measures]).astype(dict.fromkeys(measures, float))
    # Sorting by these codes keeps datasets, classes and levels in the order in which they first appear.
    table = table.sort_values(CUT_KEYS, key=lambda column: pd.Series(pd.factorize(column)[0]))
    summary = table.groupby(CUT_KEYS, sort=False).agg(
        n=("sensitivity", "size"),
        sensitivity=("sensitivity", "mean"),
        sensitivity_sd=("sensitivity", "std"),
        specificity=("specificity", "mean"),
        specificity_sd=("specificity", "std"),
    )
    return summary.reset_index()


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

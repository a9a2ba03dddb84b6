"""Summarises sensitivity and specificity at each cut of the scale, such as "moderate or worse"."""

import pandas as pd

from analysis.scoring.metrics import scores_at_each_cut
from analysis.studies.study import Study

COLUMNS = ["dataset", "from_class", "level", "n", "sensitivity", "sensitivity_sd", "specificity", "specificity_sd"]


def summarize_cuts(results: Study) -> pd.DataFrame:
    """Return the mean and standard deviation over the runs, for each dataset, cut and level.

    Datasets are never pooled, because their cuts mean different things.
    """
    rows = []
    for dataset, runs in results.by_dataset().items():
        for row, level in runs[results.compare].items():
            if row in results.details and (confusion := results.details[row].confusion) is not None:
                names, scores = results.class_names(dataset, len(confusion)), scores_at_each_cut(confusion)
                rows += [
                    (
                        dataset,
                        names[rank],
                        level,
                        scores[f"sensitivity_from_{rank}"],
                        scores[f"specificity_from_{rank}"],
                    )
                    for rank in range(1, len(confusion))
                ]
    if not rows:
        return pd.DataFrame(columns=COLUMNS)
    table = pd.DataFrame(rows, columns=[*COLUMNS[:3], "sensitivity", "specificity"])
    # Sorting by these codes keeps datasets, classes and levels in the order in which they first appear.
    table = table.sort_values(COLUMNS[:3], key=lambda column: pd.Series(pd.factorize(column)[0]))
    summary = table.groupby(COLUMNS[:3], sort=False).agg(
        {"sensitivity": ["size", "mean", "std"], "specificity": ["mean", "std"]}
    )
    return summary.set_axis(COLUMNS[3:], axis=1).reset_index()

"""Recognise and convert scikit-learn's `cv_results_`, with a row for each candidate and a column for each split."""

import re
from dataclasses import replace

from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.from_scores.metric_names import likely_direction
from analysis.studies.options import ReportOptions, match_names
from analysis.tables.spreadsheet import Table

CANDIDATE_COLUMN = "params"
SCORE_ON_SPLIT = re.compile(r"split(\d+)_(test_.+)")


def is_cv_results(table: Table) -> bool:
    return any(map(SCORE_ON_SPLIT.fullmatch, table.header))


def from_cv_results(table: Table, options: ReportOptions) -> RunsTable:
    options = replace(options, compare=options.compare or ("method" if table.has("method") else CANDIDATE_COLUMN))
    if options.metrics and all(map(table.has, options.metrics)):  # They ask for a column such as mean_test_score.
        return RunsTable(table, options)
    matches = list(filter(None, map(SCORE_ON_SPLIT.fullmatch, table.header)))
    splits, metrics = (list(dict.fromkeys(match[group] for match in matches)) for group in (1, 2))
    others = [position for position, name in enumerate(table.header) if not re.match(r"split\d+_", name)]
    positions = {split: others + [table.position(f"split{split}_{name}") for name in metrics] for split in splits}
    rows = [[split, *(row[position] for position in positions[split])] for row in table.rows for split in splits]
    settings = [table.header[position] for position in others]
    numbers = [number for number in table.row_numbers for _ in splits]

    reported = match_names(options.metrics or metrics, metrics, "metric")
    lower = match_names(options.lower_is_better, reported, "metric")
    # scikit-learn negates errors so that higher is better. An error with positive values came from somewhere else.
    lower += [
        name
        for name in reported
        if likely_direction(name) == -1 and not table.column(f"split{splits[0]}_{name}")[0].startswith("-")
    ]
    options = replace(
        options,
        metrics=reported,
        higher_is_better=[*options.higher_is_better, *(name for name in reported if name not in lower)],
    )
    note = (
        f"Recognised scikit-learn's cv_results_. Each candidate's scores on the {len(splits)} splits are its runs, and "
        "higher is better, except for positive errors. The best candidate was chosen on these same splits, so "
        "its score is too good as an estimate for new data."
    )
    converted = replace(table, header=["split", *settings, *metrics], rows=rows, row_numbers=numbers)
    return RunsTable(converted, options, [note], settings)

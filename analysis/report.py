"""Turn results into the report's tables, and write them."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from analysis.anova import Factorial
from analysis.csv_files import write_csv
from analysis.errors import InputError, counted
from analysis.results import Results
from analysis.tukey import tukey


@dataclass(frozen=True)
class Report:
    """`tables` holds each CSV file of `folder`, by its name without the extension."""

    folder: Path
    tables: dict[str, pd.DataFrame]
    notes: list[str]


def write_report(results: Results, folder: Path) -> Report:
    notes = list(results.notes)
    parts: dict[str, dict[str, pd.DataFrame]] = {"summary": {}, "anova": {}, "tukey": {}, "groups": {}}
    for metric in results.metrics:
        model = Factorial(results.runs, metric, results.all_factors)
        comparison = tukey(model, results.compare, metric in results.lower_is_better)
        by_cell = results.runs.groupby(results.all_factors, sort=False)[metric]
        parts["summary"][metric] = by_cell.agg(n="count", mean="mean", sd="std").reset_index()
        parts["anova"][metric] = model.anova()
        parts["tukey"][metric] = comparison.pairs
        parts["groups"][metric] = comparison.groups
        notes += [f"{metric}: {caveat}" for caveat in _caveats(model, len(results.runs))]
    tables = {"runs": results.runs} | {
        name: pd.concat(by_metric, names=["metric"]).reset_index(level=0).reset_index(drop=True)
        for name, by_metric in parts.items()
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            write_csv(table, folder / f"{name}.csv")
    except OSError as error:
        raise InputError(f"cannot write the report to {folder}: {error.strerror}") from None
    return Report(folder, tables, notes)


def _caveats(model: Factorial, n_runs: int) -> list[str]:
    caveats = []
    if model.n_runs < n_runs:
        caveats.append(f"undefined in {counted(n_runs - model.n_runs, 'run')}, which its tables leave out.")
    if model.empty_cells:
        caveats.append(f"{counted(model.empty_cells, 'cell')} without a run; means are over the complete combinations.")
    if model.unreplicated:
        caveats.append("one run per cell, so the highest interaction is the error term.")
    if pd.isna(model.error_variance):
        caveats.append("no variation within cells to test against.")
    return caveats

"""Write each run's answer for every case as one table. It is written some runs at a time, because it can be huge."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from analysis.report.analyse import Analysis
from analysis.report.manifest import CSV_NAME, PARQUET_NAME
from analysis.scoring.ratings import GAP
from analysis.stored.plan import StoredFactor
from analysis.studies.conditions import factor_columns
from analysis.studies.from_predictions.columns import LABEL_IS_COLUMN, MEDIAN, RATING_PREFIX, REFERENCE, UNIT_COLUMN
from analysis.studies.from_predictions.model_facts import FACTS_COLUMN, UNFAMILIAR_COLUMN, ModelFacts
from analysis.studies.parts import Part
from analysis.studies.study import FACTORS
from analysis.tables.csv_files import csv_text

MAX_CSV_ROWS = 1_000_000  # A spreadsheet cannot open many more.
ROWS_PER_BATCH = 50_000
ADDED_TYPES = {"grade_low": "Int64", "grade_high": "Int64", "referral_probability": "float64", "refer": "boolean"}


def predictions_file_name(analysis: Analysis) -> str:
    n_rows = sum(len(run.images) for run in analysis.measured_parts)
    return CSV_NAME if n_rows <= MAX_CSV_ROWS else PARQUET_NAME


def write_predictions(analysis: Analysis, path: Path, of_model: bool = False) -> None:
    """Write the table to `path`, which ends with `predictions_file_name`. `of_model` is for an evaluation."""
    parts, advice = [run.source for run in analysis.measured_parts], analysis.clinical.advice_columns
    n_classes = max(len(analysis.study.classes[part.dataset]) for part in parts)
    attributes = sorted({name for part in parts for name in part.load().attributes})
    raters = list(dict.fromkeys(rater for rated in analysis.study.rated.values() for rater in rated.raters))
    added = {name: ADDED_TYPES[name] for columns in advice.values() for name in columns}

    def table_of(part: Part) -> pd.DataFrame:
        columns = _columns_of(part, n_classes, attributes, analysis.study.varied)
        columns |= {name: advice.get(part, {}).get(name, np.nan) for name in added}
        if raters:
            columns |= _columns_of_raters(part, raters)
        if analysis.study.unit == "case":
            columns[UNIT_COLUMN] = "case"
        if of_model:
            columns |= _columns_of_model(part, analysis.study.classes[part.dataset])
        return pd.DataFrame(columns)

    size = max(1, ROWS_PER_BATCH // max(len(run.images) for run in analysis.measured_parts))
    batches = (parts[start : start + size] for start in range(0, len(parts), size))
    tables = (pd.concat(map(table_of, batch), ignore_index=True).astype(added) for batch in batches)
    first = next(tables)
    if path.name == CSV_NAME:
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(csv_text(first))
            file.writelines(csv_text(table).partition("\n")[2] for table in tables)
    else:
        schema = pa.Schema.from_pandas(first, preserve_index=False)
        with parquet.ParquetWriter(path, schema) as writer:
            writer.write_table(pa.Table.from_pandas(first, schema))
            for table in tables:
                writer.write_table(pa.Table.from_pandas(table, schema))


def _columns_of_raters(part: Part, raters: list[str]) -> dict[str, object]:
    answers = part.load()
    own = {} if answers.ratings is None else dict(zip(answers.raters, answers.ratings.T, strict=True))
    ranks = {rater: own.get(rater, np.full(len(answers.ids), GAP)).astype(np.int16) for rater in raters}
    columns = {RATING_PREFIX + rater: pd.arrays.IntegerArray(each, each == GAP) for rater, each in ranks.items()}
    return {LABEL_IS_COLUMN: MEDIAN if answers.labels_are_median else REFERENCE, **columns}


def _columns_of_model(part: Part, classes: list[str]) -> dict[str, object]:
    answers = part.load()
    facts = ModelFacts(format=1, classes=classes, kind=answers.kind, calibration=part.calibration)
    is_unfamiliar = False if answers.is_unfamiliar is None else answers.is_unfamiliar
    return {UNFAMILIAR_COLUMN: is_unfamiliar, FACTS_COLUMN: facts.model_dump_json()}


def _columns_of(
    part: Part, n_classes: int, attributes: list[str], varied: dict[str, StoredFactor]
) -> dict[str, object]:
    """Return one run's rows. A probability is empty if the method gives none, or the dataset lacks that class."""
    answers = part.load()
    probabilities = np.full((len(answers.ids), n_classes), np.nan)
    if answers.has_probabilities:
        probabilities[:, : answers.n_classes] = answers.probabilities
    factors = factor_columns(part.levels, varied)
    return {
        **{name: getattr(part, name) for name in FACTORS},
        **factors,
        "split": part.split,
        "part": part.part,
        "image": answers.ids,
        "group": "" if answers.patients is None else answers.patients,
        "label": answers.labels,
        "prediction": answers.predicted,
        **{f"p_{rank}": column for rank, column in enumerate(probabilities.T)},
        **{f"attribute {name}" if name in factors else name: answers.attributes.get(name, "") for name in attributes},
    }

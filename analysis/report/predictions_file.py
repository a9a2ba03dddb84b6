"""Write each run's answer for every image as one table. It is written a run at a time, because it can be huge."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from analysis.clinical.results import ClinicalResults
from analysis.report.manifest import CSV_NAME, PARQUET_NAME
from analysis.report.patients.answers import Answers
from analysis.studies.parts import Part
from analysis.tables.csv_files import csv_text

MAX_CSV_ROWS = 1_000_000  # A spreadsheet cannot open many more.
ADDED_TYPES = {"grade_low": "Int64", "grade_high": "Int64", "referral_probability": "float64", "refer": "boolean"}


def predictions_file_name(answers: Answers) -> str:
    return CSV_NAME if sum(len(part.images) for part in answers.parts) <= MAX_CSV_ROWS else PARQUET_NAME


def write_predictions(answers: Answers, clinical: ClinicalResults, path: Path) -> None:
    """Write the table to `path`, in the format of `predictions_file_name`."""
    added = {name: ADDED_TYPES[name] for columns in clinical.advice_columns.values() for name in columns}

    def whole_table(part: Part) -> pd.DataFrame:
        table, columns = _table_of(part, answers.n_classes, answers.attributes), clinical.advice_columns.get(part, {})
        return table.assign(**{name: columns.get(name, np.nan) for name in added}).astype(added)

    tables = (whole_table(part.source) for part in answers.parts)
    first = next(tables)
    if predictions_file_name(answers) == CSV_NAME:
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(csv_text(first))
            file.writelines(csv_text(table).partition("\n")[2] for table in tables)
    else:
        schema = pa.Schema.from_pandas(first, preserve_index=False)
        with parquet.ParquetWriter(path, schema) as writer:
            writer.write_table(pa.Table.from_pandas(first, schema))
            for table in tables:
                writer.write_table(pa.Table.from_pandas(table, schema))


def _table_of(part: Part, n_classes: int, attributes: list[str]) -> pd.DataFrame:
    """Return one run's rows. A probability is empty if the method gives none, or the dataset lacks that class."""
    graded = images = part.load()
    probabilities = np.full((len(images.ids), n_classes), np.nan)
    if graded.has_probabilities:
        probabilities[:, : graded.n_classes] = graded.probabilities
    return pd.DataFrame(
        {
            **{name: getattr(part, name) for name in ("dataset", "architecture", "method", "split", "part")},
            "image": images.ids,
            "group": "" if images.patients is None else images.patients,
            "label": graded.labels,
            "prediction": graded.predicted,
            **{f"p_{rank}": column for rank, column in enumerate(probabilities.T)},
            **{name: images.attributes.get(name, "") for name in attributes},
        }
    )

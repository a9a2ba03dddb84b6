"""Write the files that a finished trial leaves among its run's artifacts."""

from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.results.runs import DETAILS_FILE, TEST_FILE, VALIDATION_FILE
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import Graded
from analysis.tabular.csv_files import write_csv
from trainables.outcome import Epoch, Outcome

WEIGHTS_FILE = "weights.safetensors"
TRACEBACK_FILE = "traceback.txt"
MAX_ERROR_TAG_LENGTH = 1000


def write_run_files(folder: Path, outcome: Outcome, scored: Graded, classes: list[str]) -> None:
    """Write the trial's learning curves, details for the report, confusion matrix, split and raw outputs.

    `scored` holds the predictions for the test part, or for the validation part if the split has no test part.
    """
    curves = pd.DataFrame([asdict(epoch) for epoch in outcome.epochs], columns=[field.name for field in fields(Epoch)])
    write_csv(curves.rename(columns={"number": "epoch"}), folder / "curves.csv")
    curves_by_name = {name: curves[name].to_numpy(dtype=float) for name in curves.columns.drop("number")}
    (folder / DETAILS_FILE).write_text(RunDetails.of(scored, curves_by_name).to_json())

    matrix = pd.DataFrame(scored.confusion, columns=[f"predicted {name}" for name in classes])
    matrix.insert(0, "true class", classes)
    write_csv(matrix, folder / "confusion_matrix.csv")

    np.savez_compressed(folder / "split.npz", **vars(outcome.split))
    outcome.validation.save(folder / VALIDATION_FILE)
    if outcome.test is not None:
        outcome.test.save(folder / TEST_FILE)

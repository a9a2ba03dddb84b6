"""Store the values of the plugins' metrics on bootstrap samples of the patients, from which they get their intervals.

A report never runs a plugin, so `ordsweep run` works these out and keeps them with each run.
"""

import hashlib

import numpy as np
from mlflow.entities import Run

from analysis.errors import require_known_format
from analysis.scoring.predictions import Predictions
from analysis.stored.run_store import RunStore

FILE, FORMAT_VERSION = "plugin_scores.npz", 1
DRAWS = 200  # Each costs a call of the plugin. With this many, a standard error is good to about 5%.


def key_of(metric: str, version: str, predictions: Predictions) -> str:
    """Name the values by all that they depend on, so that those of other code or other answers are never used."""
    arrays = predictions.outputs, predictions.labels, predictions.predicted, np.asarray(predictions.patients)
    return hashlib.sha256(b"".join([f"{metric} {version}".encode(), *map(np.ndarray.tobytes, arrays)])).hexdigest()[:24]


def read(client: RunStore, run: Run) -> dict[str, np.ndarray]:
    """Return a run's values by their keys. A file that is damaged counts as missing, and the next `run` replaces it."""
    try:
        with client.reading(run.info.artifact_uri, FILE) as file, np.load(file, allow_pickle=False) as stored:
            scores = dict(stored)
        version = scores.pop("format_version").item()
    except Exception:  # Damage can make zipfile, zlib and NumPy raise nearly anything.
        return {}
    require_known_format(version, FORMAT_VERSION, f"The file {FILE} of {run.info.run_name}")
    return scores


def write(client: RunStore, run: Run, scores: dict[str, np.ndarray]) -> None:
    with client.writing(run.info.artifact_uri) as folder:
        np.savez_compressed(folder / FILE, format_version=FORMAT_VERSION, **scores)  # type: ignore[arg-type]

"""Tell a model's files which version they are, so that each of its answers can say so.

The registry gives the number only after it has the files, so this one file is added afterwards and never changed. Until
then the model answers null, since a guess could be another's number. A number is used again if its model is deleted,
and in other registries. The hash tells such versions apart.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `predict` seldom needs MLflow, which takes seconds to import.
    from mlflow.entities.model_registry import ModelVersion

    from analysis.stored.run_store import RunStore

# This tag on a version holds a hash of everything that decides its answers, so that none is made twice.
MODEL_TAG = "ordsweep.model"
FOLDER, FILE = "artifacts", "version.json"  # `grader` looks for it there.


def name_version(client: "RunStore", version: "ModelVersion") -> None:
    from orchestrator.store.sweep_artifacts import address_of

    if f"{FOLDER}/{FILE}" not in client.files(address := address_of(client, version), FOLDER):
        with client.writing(address, FOLDER) as folder:
            _write(folder / FILE, version)


def name_download(model: Path, version: "ModelVersion") -> None:
    """Name the copy of a version as the registry does now.

    Its files have no name if it is of an earlier release, and another one if it was renamed or copied in MLflow.
    """
    if (model / FOLDER).is_dir():
        _write(model / FOLDER / FILE, version)


def version_columns(model: Path) -> dict[str, str | None]:
    """Return the columns that name the version in this folder."""
    file = model / FOLDER / FILE
    return json.loads(file.read_bytes()) if file.exists() else {"model_version": None, "model_hash": None}


def columns_for(name: str, number: int | str, model_hash: str | None) -> dict[str, str | None]:
    return {"model_version": f"models:/{name}/{number}", "model_hash": model_hash}


def _write(file: Path, version: "ModelVersion") -> None:
    names = columns_for(version.name, version.version, version.tags.get(MODEL_TAG))
    file.write_text(json.dumps(names) + "\n", encoding="utf-8")

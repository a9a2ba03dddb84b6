"""Keep a registered model's files apart from its run's, so that deleting the run or the sweep leaves it whole."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow.entities import Experiment
from mlflow.entities.model_registry import ModelVersion
from safetensors import SafetensorError, safe_open

from analysis.errors import InputError
from analysis.results.run_store import RunStore, local_path
from orchestrator.store.database import MODELS_FOLDER
from orchestrator.store.home import Home


def upload_model(home: Home, experiment: Experiment, run_id: str, model: Path) -> tuple[str, str | None]:
    """Copy a model's folder among the sweep's artifacts. Return its address, and any logged model's id."""
    # The run's id tells `ordsweep clean` that the folder belongs to this store.
    source, model_id = f"{experiment.artifact_location}/{MODELS_FOLDER}/model-{uuid.uuid4().hex[:8]}-{run_id}", None
    client = home.client()
    if home.is_served and not source.startswith("s3:"):
        # A server registers files from its own storage only if they belong to a run or to a "logged model".
        logged = client.create_logged_model(experiment.experiment_id, "grader")
        source, model_id = logged.artifact_location, logged.model_id
    client.upload(source, model)
    if model_id is not None:
        client.finalize_logged_model(model_id, "READY")
    return source, model_id


@contextmanager
def reading_weights(client: RunStore, location: str, name: str, advice: str) -> Iterator[Path]:
    """Yield a path from which to read an artifact that holds weights. If it is damaged, the error names it."""
    with client.reading(location, name) as file:
        try:
            safe_open(file, "numpy")
        except SafetensorError:
            raise InputError(f"{local_path(location) or location}/{name} is damaged. {advice}") from None
        yield file


def has_files(client: RunStore, version: ModelVersion) -> bool:
    """Return False for a version whose files are gone, as `mlflow gc` can have left one of release 0.1.0."""
    return bool(client.files(address_of(client, version)))


def address_of(client: RunStore, version: ModelVersion) -> str:
    return client.get_model_version_download_uri(version.name, version.version)

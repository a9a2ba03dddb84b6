"""Keep a registered model's files apart from its run's, so that deleting the run or the sweep leaves it whole."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.entities.model_registry import ModelVersion
from mlflow.utils.file_utils import local_file_uri_to_path
from safetensors import SafetensorError, safe_open

from analysis.errors import InputError
from analysis.results import runs
from orchestrator.store.database import MODELS_FOLDER


def upload_model(client: MlflowClient, experiment: Experiment, run_id: str, model: Path) -> tuple[str, str | None]:
    """Copy a model's folder among the sweep's artifacts. Return its address, and any logged model's id."""
    # The run's id tells `ordsweep clean` that the folder belongs to this store.
    source, model_id = f"{experiment.artifact_location}/{MODELS_FOLDER}/model-{uuid.uuid4().hex[:8]}-{run_id}", None
    if client.tracking_uri.startswith("http") and not source.startswith("s3:"):
        # A server registers files from its own storage only if they belong to a run or to a "logged model".
        logged = client.create_logged_model(experiment.experiment_id, "grader")
        source, model_id = logged.artifact_location, logged.model_id
    runs.artifact_repository(client, source).log_artifacts(str(model))
    if model_id is not None:
        client.finalize_logged_model(model_id, "READY")
    return source, model_id


@contextmanager
def download_weights(client: MlflowClient, location: str, name: str, advice: str) -> Iterator[Path]:
    """Yield a temporary copy of an artifact that holds weights. If it is damaged, the error names the original."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(runs.artifact_repository(client, location).download_artifacts(name, folder))
        try:
            safe_open(file, "numpy")
        except SafetensorError:
            place = local_file_uri_to_path(location) if location.startswith("file:") else location
            raise InputError(f"{place}/{name} is damaged. {advice}") from None
        yield file


def has_files(client: MlflowClient, version: ModelVersion) -> bool:
    """Return False for a version whose files are gone, as `mlflow gc` can have left one of release 0.1.0."""
    return bool(runs.artifact_repository(client, address_of(client, version)).list_artifacts())


def address_of(client: MlflowClient, version: ModelVersion) -> str:
    return client.get_model_version_download_uri(version.name, version.version)

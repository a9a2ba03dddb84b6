"""Keep each frozen trunk's weights among its sweep's artifacts.

A frozen trial's run holds only its head. With one copy of the trunk beside the runs, a model can be registered from the
artifacts alone: after `ordsweep pull`, or when the packed datasets have been deleted.
"""

import tempfile
from collections.abc import Collection
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from analysis.errors import InputError, RunError
from analysis.results import runs
from orchestrator.store.home import Home
from orchestrator.store.model_files import download_weights
from trainables.weights.stored import StartingWeights, weights_file


def keep_trunks(home: Home, experiment: Experiment, digests: Collection[str]) -> None:
    artifacts = runs.artifact_repository(home.client(), experiment.artifact_location)
    for name in map(Path, map(weights_file, digests)):
        if name.as_posix() not in (file.path for file in artifacts.list_artifacts(name.parent.as_posix())):
            with tempfile.TemporaryDirectory() as folder:
                with Path(folder, name.name).open("wb") as file:
                    if not home.read_cached(name.as_posix(), file):
                        raise RunError(f"the file {name} has been deleted. Start the sweep again.")
                artifacts.log_artifacts(folder, name.parent.as_posix())


def load_trunk(client: MlflowClient, experiment: Experiment, digest: str) -> StartingWeights:
    advice = "run the sweep again, which stores it."
    try:
        location, name = experiment.artifact_location, weights_file(digest)
        with download_weights(client, location, name, f"Delete it, and {advice}") as file:
            return StartingWeights.load(file)
    except (OSError, MlflowException) as error:
        raise InputError(f"cannot read the frozen trunk from the sweep's artifacts ({error}), so {advice}") from None

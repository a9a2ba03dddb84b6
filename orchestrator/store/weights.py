"""Decide which runs keep their weights. Keeping all the networks of a study could fill hundreds of gigabytes."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.utils.file_utils import local_file_uri_to_path

from analysis.results import runs
from orchestrator.store.deleted_runs import unless_deleted
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.storage import LocalStorage, S3Storage

WEIGHTS_TAG = "weights"  # "kept" or "not kept"


class UploadedWeights(NamedTuple):
    """A trial's weights that its worker has put in the storage."""

    storage: LocalStorage | S3Storage
    key: str

    def copy_within_storage(self, artifact_uri: str) -> bool:
        """Make them a run's artifact without reading them. Return False if its artifacts lie somewhere else."""
        if isinstance(self.storage, S3Storage):
            folder = artifact_uri.removeprefix(f"{self.storage.address}/")
            if is_in_storage := folder != artifact_uri and self.storage.exists(self.key):
                self.storage.copy(self.key, f"{folder}/{WEIGHTS_FILE}")
            return is_in_storage
        if artifact_uri.startswith("file:"):
            with suppress(OSError):  # They may lie on another disk, or on one that has no hard links.
                (artifact := Path(local_file_uri_to_path(artifact_uri), WEIGHTS_FILE)).unlink(missing_ok=True)
                artifact.hardlink_to(self.storage.folder / self.key)
                return True
        return False


class WeightsKeeper:
    """Applies the sweep's `keep_models` setting. It never deletes the weights of a run that has a registered model."""

    def __init__(self, client: MlflowClient, keep_models: str, cell_of_trial: dict[str, str]) -> None:
        self._cell_of_trial = cell_of_trial
        self._client = client
        self._keep_models = keep_models
        self._best_of_cell: dict[str, Run] = {}

    def prune_earlier_runs(self, earlier_runs: Iterable[Run]) -> None:
        """Apply `keep_models` to the runs that have already finished. Runs that are not in the plan are left alone."""
        for run in earlier_runs:
            if runs.is_finished(run) and run.data.tags[runs.TRIAL_TAG] in self._cell_of_trial:
                self._apply_keep_models(run)

    @contextmanager
    def save_then_prune(self, run: Run, weights: bytes | UploadedWeights | None) -> Iterator[None]:
        """Save the run's weights if they should be kept, run the block, and then delete any weights that they beat.

        The block marks the run as finished, so a cell's best weights are not deleted until a finished run replaces
        them.
        """
        should_keep = weights is not None and (self._keep_models == "all" or self._is_best_so_far(run))
        if weights is not None and should_keep:
            self._save(run, weights)
            self._client.set_tag(run.info.run_id, WEIGHTS_TAG, "kept")
        else:
            self._delete_weights(run)  # An interrupted attempt may have left weights behind.
        yield
        if should_keep:
            self._apply_keep_models(self._client.get_run(run.info.run_id))

    def _save(self, run: Run, weights: bytes | UploadedWeights) -> None:
        if isinstance(weights, UploadedWeights) and weights.copy_within_storage(run.info.artifact_uri):
            return
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, WEIGHTS_FILE).open("wb") as file:
                if isinstance(weights, bytes):
                    file.write(weights)
                elif not weights.storage.get(weights.key, file):
                    raise ValueError(f"its weights, {weights.key}, have been deleted from the storage")
            self._client.log_artifacts(run.info.run_id, folder)

    def _cell_id(self, run: Run) -> str:
        """Return the run's cell in the current plan, which can differ from the one in the run's tag.

        A tuned sweep can reuse a trial that an untuned sweep has already run under another cell id.
        """
        return self._cell_of_trial.get(run.data.tags.get(runs.TRIAL_TAG, ""), run.data.tags.get("cell_id", ""))

    def _is_best_so_far(self, run: Run) -> bool:
        best = self._best_of_cell.get(self._cell_id(run))
        return best is None or best.info.run_id == run.info.run_id or preference(run) > preference(best)

    def _apply_keep_models(self, run: Run) -> None:
        """Delete whichever weights this finished run makes unnecessary: its own, or those of its cell's former best."""
        if self._keep_models == "all":
            return
        if self._keep_models == "none":
            self._delete_unless_registered(run)
            return
        cell = self._cell_id(run)
        former_best = self._best_of_cell.get(cell, run)
        best, beaten = (run, former_best) if self._is_best_so_far(run) else (former_best, run)
        self._best_of_cell[cell] = best
        # A best run that has no weights, such as one copied from another sweep, must not cost its cell the only ones.
        if beaten.info.run_id != best.info.run_id and best.data.tags.get(WEIGHTS_TAG) != "not kept":
            self._delete_unless_registered(beaten)

    def _delete_unless_registered(self, run: Run) -> None:
        if run.data.tags.get(WEIGHTS_TAG) != "not kept" and not self._is_registered(run):
            with unless_deleted(self._client, run.info.run_id):
                self._delete_weights(run)

    def _is_registered(self, run: Run) -> bool:
        return bool(self._client.search_model_versions(f"run_id = '{run.info.run_id}'", max_results=1))

    def _delete_weights(self, run: Run) -> None:
        self._client.set_tag(run.info.run_id, WEIGHTS_TAG, "not kept")
        if has_weights(self._client, run):
            runs.artifact_repository(self._client, run.info.artifact_uri).delete_artifacts(WEIGHTS_FILE)


def has_weights(client: MlflowClient, run: Run) -> bool:
    """Return whether the run's weights file exists. The tag is not used, since a restored store may have it wrong."""
    return any(
        file.path == WEIGHTS_FILE for file in runs.artifact_repository(client, run.info.artifact_uri).list_artifacts()
    )


def preference(run: Run) -> tuple[bool, float, int]:
    """Return a key by which the better run compares higher, in the same order that `ordsweep register` uses.

    A run that has not collapsed on validation images beats one that has, and then the higher validation QWK wins. A tie
    goes to the earlier split, so that the order in which runs finish does not matter. Test images have no say.
    """
    qwk = run.data.metrics[runs.VALIDATION_PREFIX + "qwk"]
    is_usable = run.data.tags.get("collapsed_on_validation") != "true"
    return is_usable, (-math.inf if math.isnan(qwk) else qwk), -int(run.data.params["split"])

"""Which runs keep their weights. A study's networks would otherwise fill hundreds of gigabytes."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from analysis.results import runs
from orchestrator.store.run_files import WEIGHTS_FILE

WEIGHTS_TAG = "weights"  # "kept" or "not kept"


class WeightsKeeper:
    """Applies `keep_models`. The weights of a run from which a model was registered are never deleted."""

    def __init__(self, client: MlflowClient, keep_models: str, cell_of_trial: dict[str, str]) -> None:
        self._cell_of_trial = cell_of_trial
        self._client = client
        self._keep_models = keep_models
        self._best_of_cell: dict[str, Run] = {}

    def adopt(self, earlier: Iterable[Run]) -> None:
        """Take over the weights of earlier runs, and delete those that the sweep does not keep."""
        for run in earlier:
            if runs.is_finished(run) and run.data.tags[runs.TRIAL_TAG] in self._cell_of_trial:
                self._prune_against(run)

    @contextmanager
    def offered(self, run: Run, weights: bytes | None) -> Iterator[None]:
        """Store the weights if they are wanted. Those that they beat go only once the block has finished the run."""
        wanted = weights is not None and (self._keep_models == "all" or self._beats_best(run))
        if weights is not None and wanted:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, WEIGHTS_FILE).write_bytes(weights)
                self._client.log_artifacts(run.info.run_id, folder)
            self._client.set_tag(run.info.run_id, WEIGHTS_TAG, "kept")
        else:
            self._delete(run)  # an interrupted attempt may have left some
        yield
        if wanted:
            self._prune_against(self._client.get_run(run.info.run_id))

    def _cell(self, run: Run) -> str:
        """A tuned sweep can come upon a trial that an untuned one has run, under another cell's id."""
        return self._cell_of_trial.get(run.data.tags.get(runs.TRIAL_TAG, ""), run.data.tags["cell_id"])

    def _beats_best(self, run: Run) -> bool:
        best = self._best_of_cell.get(self._cell(run))
        return best is None or best.info.run_id == run.info.run_id or _merit(run) > _merit(best)

    def _prune_against(self, run: Run) -> None:
        if self._keep_models == "all":
            return
        cell = self._cell(run)
        if self._keep_models == "best" and self._beats_best(run):
            if (beaten := self._best_of_cell.get(cell)) and beaten.info.run_id != run.info.run_id:
                self._discard(beaten)
            self._best_of_cell[cell] = run
        else:
            self._discard(run)

    def _discard(self, run: Run) -> None:
        if run.data.tags.get(WEIGHTS_TAG) != "not kept" and not self._is_registered(run):
            self._delete(run)

    def _is_registered(self, run: Run) -> bool:
        return bool(self._client.search_model_versions(f"run_id = '{run.info.run_id}'", max_results=1))

    def _delete(self, run: Run) -> None:
        self._client.set_tag(run.info.run_id, WEIGHTS_TAG, "not kept")
        if has_weights(self._client, run):
            runs.artifact_repository(self._client, run.info.artifact_uri).delete_artifacts(WEIGHTS_FILE)


def has_weights(client: MlflowClient, run: Run) -> bool:
    """By the file and not the tag, which a store that was restored from a copy may have wrong."""
    return any(
        file.path == WEIGHTS_FILE for file in runs.artifact_repository(client, run.info.artifact_uri).list_artifacts()
    )


def _merit(run: Run) -> tuple[bool, float, int]:
    """As `register` chooses. A tie goes to the earlier split, so that the order of finishing does not matter."""
    kappa = run.data.metrics[runs.VALIDATION_PREFIX + "qwk"]
    return not runs.has_collapsed(run), (-math.inf if math.isnan(kappa) else kappa), -int(run.data.params["split"])

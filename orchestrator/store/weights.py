"""Decide which runs keep their weights. Keeping all the networks of a study could fill hundreds of gigabytes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from mlflow.entities import Run

from analysis.stored import runs
from analysis.stored.outputs import VALIDATION_PREFIX
from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import RunStore, local_path
from orchestrator.store.home import Home
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.storage import S3Storage

WEIGHTS_TAG = "weights"  # "kept" or "not kept"
KEPT_BY_TAG = "keep_models"  # the setting under which the run's weights were saved; earlier releases left it out


class WeightsKeeper:
    """Applies the sweep's `keep_models` setting to the runs that finish under it.

    It never deletes weights that another setting kept, or those of a run that has a registered model.
    """

    def __init__(self, home: Home, keep_models: str, cell_of_trial: dict[str, str]) -> None:
        self._client, self._storage = home.client(), home.storage
        self._keep_models, self._cell_of_trial = keep_models, cell_of_trial
        self._best_of_cell: dict[str, Run] = {}

    def prune_earlier_runs(self, earlier_runs: Iterable[Run]) -> None:
        """Note each cell's best run so far, and finish the pruning of any driver that was killed."""
        for run in earlier_runs:
            if runs.is_finished(run) and run.data.tags[runs.TRIAL_TAG] in self._cell_of_trial:
                self._apply_keep_models(run)

    def save(self, run: Run, weights: bytes | str | None) -> dict[str, str]:
        """Save the weights of a run that is about to finish, if they should be kept. Return the tags that say so.

        `weights` is their content, or the key under which a worker has put them in the storage.
        """
        is_wanted = self._keep_models == "all" or (self._keep_models == "best" and self._rank(run)[0] is run)
        if weights and is_wanted:
            self._save(run.info.artifact_uri, weights)
            tags = {WEIGHTS_TAG: "kept", KEPT_BY_TAG: self._keep_models}
        else:
            _delete_file(self._client, run)  # An interrupted attempt may have left weights behind.
            tags = {WEIGHTS_TAG: "not kept"}
        run.data.tags.update(tags)
        return tags

    def prune(self, run: Run) -> None:
        """Delete any weights that this run's beat. It must be FINISHED by now."""
        if _is_kept_as_best(run):
            self._apply_keep_models(run)

    def _copy_within_storage(self, key: str, address: str) -> bool:
        """Make uploaded weights an artifact without reading them. Return False if the artifacts lie somewhere else."""
        if isinstance(self._storage, S3Storage):
            folder = address.removeprefix(f"{self._storage.address}/")
            if is_in_storage := folder != address and self._storage.exists(key):
                self._storage.copy(key, f"{folder}/{WEIGHTS_FILE}")
            return is_in_storage
        if on_disk := local_path(address):
            with suppress(OSError):  # They may lie on another disk, or on one that has no hard links.
                (on_disk / WEIGHTS_FILE).unlink(missing_ok=True)
                (on_disk / WEIGHTS_FILE).hardlink_to(self._storage.folder / key)
                return True
        return False

    def _save(self, address: str, weights: bytes | str) -> None:
        if isinstance(weights, str) and self._copy_within_storage(weights, address):
            return
        with self._client.writing(address) as folder, (folder / WEIGHTS_FILE).open("wb") as file:
            if isinstance(weights, bytes):
                file.write(weights)
            elif not self._storage.get(weights, file):
                raise ValueError(f"its weights, {weights}, have been deleted from the storage")

    def _cell_id(self, run: Run) -> str:
        """Return the run's cell in the current plan. Its tag has another if it was trained before the sweep tuned."""
        return self._cell_of_trial[run.data.tags[runs.TRIAL_TAG]]

    def _rank(self, run: Run) -> list[Run]:
        """Return the run and its cell's best so far, if that is another. The better is first, or else the earlier."""
        former = self._best_of_cell.get(self._cell_id(run), run)
        return [run] if former.info.run_id == run.info.run_id else sorted([former, run], key=preference, reverse=True)

    def _apply_keep_models(self, run: Run) -> None:
        """Delete whichever weights this finished run makes unnecessary: its own, or those of its cell's former best."""
        if self._keep_models != "best":
            return
        best, *others = self._rank(run)
        self._best_of_cell[self._cell_id(run)] = best
        # A best run that has no weights, such as one copied from another sweep, must not cost its cell the only ones.
        for beaten in filter(_is_kept_as_best, others if _is_kept_as_best(best) else []):
            if not self._client.search_model_versions(f"run_id = '{beaten.info.run_id}'"):
                with self._client.unless_deleted(beaten.info.run_id):
                    delete_weights(self._client, beaten)


def _is_kept_as_best(run: Run) -> bool:
    return (run.data.tags.get(WEIGHTS_TAG), run.data.tags.get(KEPT_BY_TAG)) == ("kept", "best")


def delete_weights(client: RunStore, run: Run) -> None:
    client.set_tag(run.info.run_id, WEIGHTS_TAG, "not kept")
    _delete_file(client, run)


def _delete_file(client: RunStore, run: Run) -> None:
    if _has_weights(client, run):
        client.delete_file(run.info.artifact_uri, WEIGHTS_FILE)


def surplus_weights(plan: StoredPlan, with_weights: Iterable[Run]) -> list[Run]:
    """Return those of these runs whose trials are in the plan, and whose weights its `keep_models` would not keep."""
    if (keep_models := plan.settings.get("keep_models", "best")) == "all":
        return []
    run_of_trial = {run.data.tags.get(runs.TRIAL_TAG): run for run in with_weights if runs.is_finished(run)}
    cells: defaultdict[tuple[str, ...], list[Run]] = defaultdict(list)
    for row in plan.trials:
        if (run := run_of_trial.get(row.trial_id)) and (keep_models == "none" or "frozen" not in run.data.params):
            cells[row.cell].append(run)
    best = {max(cell, key=preference).info.run_id for cell in cells.values() if keep_models == "best"}
    return list(
        {run.info.run_id: run for cell in cells.values() for run in cell if run.info.run_id not in best}.values()
    )


def _has_weights(client: RunStore, run: Run) -> bool:
    """Return whether the run's weights file exists. The tag is not used, since a restored store may have it wrong."""
    return WEIGHTS_FILE in client.files(run.info.artifact_uri)


def first_with_weights(client: RunStore, *candidates: Run | None) -> Run | None:
    """Return the first of a trial's runs, such as its own and one made by `--retrain`, that has finished weights."""
    return next((run for run in candidates if run and runs.is_finished(run) and _has_weights(client, run)), None)


def preference(run: Run) -> tuple[bool, float, int]:
    """Return a key by which the better run compares higher, in the same order that `ordsweep register` uses.

    A run that has not collapsed on validation images beats one that has, and then the higher validation QWK wins. A tie
    goes to the earlier split, so that the order in which runs finish does not matter. Test images have no say.
    """
    qwk = run.data.metrics[VALIDATION_PREFIX + "qwk"]
    is_usable = run.data.tags.get("collapsed_on_validation") != "true"
    return is_usable, (-math.inf if math.isnan(qwk) else qwk), -int(run.data.params["split"])

"""Find trials that another sweep in the store has finished, and read their results back.

A trial's id covers everything that affects its result, so any finished run with that id will do. It is copied, which
lets either sweep be deleted without harm to the other.
"""

import zlib
from collections.abc import Iterable
from functools import partial
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from mlflow.entities import Run

from analysis.errors import InputError
from analysis.outages import Refused
from analysis.scoring.predictions import Predictions
from analysis.stored import runs
from analysis.stored.external_scores import ExternalState
from analysis.stored.outputs import TEST_FILE, VALIDATION_FILE, FindNames, load_outputs
from analysis.stored.plan import StoredDataset, StoredExternal
from analysis.stored.planned_focus import FOCUS_TAGS
from analysis.stored.run_store import RunStore
from analysis.stored.upgrade import upgrade_run, with_numbers
from analysis.studies.from_sweep import RECORDED_SOFTWARE
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.weights import WEIGHTS_TAG, preference
from trainables.data.splits.split import Split
from trainables.outcome import Epoch, Outcome

REUSED_TAG = "reused_from_run"
COPIED_TAGS = {
    "threads",
    "resumed_after",
    "stacked",
    "device",
    *(runs.VERSION_PREFIX + name for name in RECORDED_SOFTWARE),
}
COPIED_TAGS |= set(FOCUS_TAGS)


class OtherSweeps:
    """The finished runs that other sweeps have on a plan's datasets. They are read once, when first needed."""

    def __init__(self, client: RunStore, plan: Plan) -> None:
        self._client, self._plan = client, plan
        self._found: dict[str, dict[str, Run]] = {}

    def finished(self, id_tag: str) -> dict[str, Run]:
        """Return the runs by trial id. A run that has kept its weights is preferred."""
        if id_tag not in self._found:
            others = [
                experiment.experiment_id
                for experiment in self._client.search_experiments()
                if runs.is_sweep(experiment) and experiment.name != self._plan.sweep.name
            ]
            query = f"attributes.status = 'FINISHED' AND tags.{id_tag} LIKE '%' AND tags.dataset_fingerprint = '{{}}'"
            found = [
                run
                for dataset in (self._plan.datasets.values() if others else ())
                for run in self._client.search_runs(others, query.format(dataset.fingerprint))
                if self._is_usable(run)
            ]
            self._found[id_tag] = {run.data.tags[id_tag]: run for run in sorted(found, key=_says_it_has_weights)}
        return self._found[id_tag]

    def find_reusable(self, trials: list[PlannedTrial]) -> dict[str, Run]:
        """Return a run for each of these trials that need not be trained.

        A trial is still trained if the sweep needs weights that the other did not keep: all of them with
        `keep_models: all` or `register: ensemble`, and each cell's best with `register: true`.
        """
        id_tag = runs.TUNING_TAG if trials and trials[0].trial.tuning else runs.TRIAL_TAG
        available = [planned for planned in trials if planned.id in self.finished(id_tag)]
        sources, sweep = {planned.id: self.finished(id_tag)[planned.id] for planned in available}, self._plan.sweep
        need_weights: Iterable[PlannedTrial] = []
        if id_tag == runs.TRIAL_TAG and (sweep.keep_models == "all" or sweep.register_ == "ensemble"):
            need_weights = available
        elif id_tag == runs.TRIAL_TAG and sweep.register_:
            worst_first = sorted(available, key=lambda planned: preference(sources[planned.id]))
            need_weights = {planned.cell_id: planned for planned in worst_first}.values()
        lacking = {planned.id for planned in need_weights if not _says_it_has_weights(sources[planned.id])}
        return {trial_id: run for trial_id, run in sources.items() if trial_id not in lacking}

    def _is_usable(self, run: Run) -> bool:
        try:
            upgrade_run(self._client, run)
        except (InputError, Refused):
            return False
        return int(run.data.tags.get(runs.FORMAT_TAG, 1)) <= runs.RUN_FORMAT_VERSION


def read_outcome(
    client: RunStore, run: Run, dataset: StoredDataset, architecture: str, find_names: FindNames
) -> Outcome:
    """Rebuild the outcome that a finished run recorded, with the dataset's external sets that its network scored."""
    tags, metrics = run.data.tags, run.data.metrics
    records = {external.record_for(architecture): external for external in dataset.external.values()}

    def load(file_name: str, source: StoredDataset | StoredExternal) -> Predictions:
        outputs = with_numbers(load_outputs(client, run, file_name), partial(find_names, source))
        if outputs.has_names:
            raise InputError(f"the run {run.info.run_id} holds names, which only its packed dataset can replace")
        return outputs

    try:
        with client.reading(run.info.artifact_uri) as folder:
            curves = pd.read_csv(folder / "curves.csv").rename(columns={"epoch": "number"})
            with np.load(folder / "split.npz", allow_pickle=False) as parts:
                split = Split(**parts)
            return Outcome(
                epochs=[Epoch.from_row(row) for row in curves.to_dict("records")],
                best_epoch=int(metrics["best_epoch"]),
                diverged_at=len(curves) + 1 if tags["diverged"] == "true" else None,
                split=split,
                validation=load(VALIDATION_FILE, dataset),
                test=load(TEST_FILE, dataset) if len(split.test) else None,
                weights=(folder / WEIGHTS_FILE).read_bytes() if (folder / WEIGHTS_FILE).exists() else None,
                parameters=int(metrics["parameters"]),
                model_bytes=int(metrics["model_bytes"]),
                seconds=metrics["seconds"],
                environment={tag: tags[tag] for tag in COPIED_TAGS & tags.keys()} | {REUSED_TAG: run.info.run_id},
                external={
                    record.id: load(record.outputs_file, external)
                    for record, external in records.items()
                    if record.state(tags) in (ExternalState.SCORED, ExternalState.REPRODUCED)
                },
            )
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error, Refused) as error:
        raise InputError(f"the files of the run {run.info.run_id} cannot be read ({error})") from None


def _says_it_has_weights(run: Run) -> bool:
    return run.data.tags.get(WEIGHTS_TAG) == "kept"

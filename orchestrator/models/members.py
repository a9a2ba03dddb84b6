"""The runs that one model is made from, which are a single run or an ensemble's: their answers and their weights."""

import shlex
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from mlflow.entities import Run

from analysis.errors import InputError, pluralize
from analysis.scoring.calibration import Calibration
from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import Predictions
from analysis.stored.external_scores import ExternalState
from analysis.stored.outputs import TEST_FILE, VALIDATION_FILE
from analysis.stored.plan import TEST_PART, StoredTrial
from analysis.stored.runs import COMMAND_TAG, RETRAINED_TAG, StoredSweep, runs_by_trial
from analysis.studies.from_parts import study_of_parts
from analysis.studies.from_sweep import leaks_of
from analysis.studies.options import ReportOptions, with_targets_of
from analysis.studies.parts import Part
from analysis.studies.study import Study
from analysis.studies.sweep_parts import with_names
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.sweep_artifacts import reading_weights
from orchestrator.store.weights import first_with_weights
from trainables.training.weights_header import read_trial

if TYPE_CHECKING:
    from trainables.trial import Trial
    from trainables.weights.stored import StartingWeights


class Members:
    """The trials of a model, of which the first is the chosen one, and the runs that hold their weights.

    A trial that was trained again has other weights than its first run, so everything is read from the later run.
    """

    def __init__(self, stored: StoredSweep, rows: list[StoredTrial]) -> None:
        self.stored, self.rows, self.runs = stored, rows, _runs_with_weights(stored, rows)
        self.chosen, self.dataset = rows[0], stored.plan.datasets[rows[0].dataset]

    @property
    def is_ensemble(self) -> bool:
        return len(self.rows) > 1

    @property
    def validates_singly(self) -> bool:
        """Whether it is an ensemble whose members trained on each other's validation images."""
        return self.is_ensemble and bool(self.stored.plan.folds or not self.stored.plan.repeats_are_seeds)

    @property
    def has_test_part(self) -> bool:
        """Whether the study has test images on which no member has trained. An ensemble needs official ones."""
        plan = self.stored.plan
        return not plan.scored_on_validation and (plan.repeats_are_seeds or not self.is_ensemble)

    @property
    def scored_files(self) -> dict[str, str]:
        """Name the saved outputs of each part that the model's very networks have scored, and have never seen."""
        files = {TEST_PART: TEST_FILE} if self.has_test_part else {}
        for key in self.dataset.external:
            record = self.stored.external_record(self.chosen, key)
            if {record.state(run.data.tags) for run in self.runs} <= {ExternalState.SCORED, ExternalState.REPRODUCED}:
                files[key] = record.outputs_file
        return files

    def study(self, calibration: Calibration | None = None) -> Study | None:
        """Return the study of this one model on its test part and the external sets, or None if it has neither."""
        if not self.scored_files:
            return None
        plan, row, classes = self.stored.plan, self.chosen, self.dataset.classes
        part_of_model = partial(Part, row.dataset, row.architecture, row.method, row.split, calibration=calibration)
        parts = [
            part_of_model(name, load=partial(replace, self.answers(file_name)))
            for name, file_name in self.scored_files.items()
        ]
        options = with_targets_of(calibration, classes, ReportOptions(metrics=list(METRICS)))
        if options.refer_from is not None:
            options = options.with_defaults({"referral_risk": plan.report_section.get("referral_risk")})
        unit, leaks = self.dataset.unit, leaks_of(plan)
        return study_of_parts(plan.name, parts, {row.dataset: classes}, options, [], leaks=leaks, unit=unit)

    def answers(self, file_name: str) -> Predictions:
        """Return what the model answers for the images of one file of saved outputs."""
        outputs = self._validation_outputs if file_name == VALIDATION_FILE else self._outputs(file_name)
        decided = outputs.under(self.chosen.rule, self._validation_outputs)
        return with_names(self.stored, self.chosen, file_name, decided)

    @cached_property
    def _validation_outputs(self) -> Predictions:
        return self._outputs(VALIDATION_FILE)

    def _outputs(self, file_name: str) -> Predictions:
        """Load the model's outputs. An ensemble's are the average of its members' outputs.

        Members that have different validation images trained on each other's, so those outputs are put end to end.
        """
        parts = [self.stored.outputs(row, file_name, run) for row, run in zip(self.rows, self.runs, strict=True)]
        if self.is_ensemble and all(np.array_equal(part.ids, parts[0].ids) for part in parts):
            import torch

            from trainables.training.ensemble import average_outputs

            stacked = torch.from_numpy(np.stack([part.outputs for part in parts]))
            return replace(parts[0], outputs=average_outputs(parts[0].kind, stacked).numpy())
        if self.is_ensemble and file_name != VALIDATION_FILE:
            raise ValueError("an ensemble cannot be scored on images that some of its members trained on")
        return Predictions.joined(parts)

    @cached_property
    def trials(self) -> list["Trial"]:
        return [read_trial(self._run_weights(run)) for run in self.runs]

    def weights(self) -> bytes:
        """Return one file with all of the model's weights, including a frozen trunk's."""
        from trainables.features.extraction import feature_sets
        from trainables.training.ensemble import Ensemble
        from trainables.training.network import Network

        trial = self.trials[0]
        if not (self.is_ensemble or trial.frozen):
            return self._run_weights(self.runs[0])
        networks = [Network.from_safetensors(self._run_weights(run)) for run in self.runs]
        if trial.frozen and trial.weights:
            if len({feature_sets(each)[0].key for each in self.trials}) > 1:
                raise InputError("tuning gave these runs different features, so they cannot share one frozen trunk")
            networks[0] = networks[0].with_trunk(self._trunk(trial.weights))
        return (Ensemble(networks) if self.is_ensemble else networks[0]).to_safetensors()

    def _trunk(self, digest: str) -> "StartingWeights":
        from trainables.weights.stored import StartingWeights, weights_file

        client, location = self.stored.client, self.stored.experiment.artifact_location
        advice = "run the sweep again, which stores it."
        try:
            with reading_weights(client, location, weights_file(digest), f"Delete it, and {advice}") as file:
                return StartingWeights.load(file)
        except OSError as error:
            raise InputError(f"cannot read the sweep's frozen trunk ({error}), so {advice}") from None

    def _run_weights(self, run: Run) -> bytes:
        advice = "Delete it. `ordsweep register` then gives the command that trains that one trial again."
        with reading_weights(self.stored.client, run.info.artifact_uri, WEIGHTS_FILE, advice) as file:
            return file.read_bytes()


def _runs_with_weights(stored: StoredSweep, rows: list[StoredTrial]) -> list[Run]:
    """Find the run that holds each trial's weights. A run made by --retrain is preferred to the original."""
    retrained = runs_by_trial(stored.client, stored.experiment, RETRAINED_TAG)
    found, lacking = [], []
    for row in rows:
        if run := first_with_weights(stored.client, retrained.get(row.trial_id), stored.runs[row.trial_id]):
            found.append(run)
        else:
            lacking.append(row)
    if lacking:
        started_by = stored.experiment.tags.get(COMMAND_TAG, "ordsweep run SWEEP_FILE")
        problem = (
            f"the chosen run is {rows[0].title}, and its weights were not kept. Train that one trial again"
            if len(rows) == 1
            else f"the weights of {len(lacking)} of the ensemble's {pluralize(len(rows), 'run')} were not kept, which "
            "`keep_models: all` would have done. Train those trials again"
        )
        commands = "".join(f"\n  {started_by} --retrain {shlex.quote(row.trial_id)}" for row in lacking)
        raise InputError(f"{problem}, then register:{commands}")
    return found

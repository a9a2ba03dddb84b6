"""The runs that one model is made from: a single run, or the members of an ensemble."""

import shlex
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from mlflow.entities import Run

from analysis.errors import InputError, pluralize
from analysis.scoring.predictions import Predictions
from analysis.stored import runs
from analysis.stored.external_scores import ExternalState
from analysis.stored.plan import StoredTrial
from orchestrator.models.choosing import Choice
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.sweep_artifacts import reading_weights
from orchestrator.store.weights import has_weights

if TYPE_CHECKING:
    from trainables.trial import Trial
    from trainables.weights.stored import StartingWeights


class ModelRuns(runs.StoredSweep):
    """A stored sweep in which the chosen trial stands for the model, so that its outputs are the model's own.

    A trial that was trained again has other weights than its first run, so the run that holds the weights is read.
    """

    members: list[tuple[StoredTrial, Run]]  # The chosen trial comes first.

    @classmethod
    def of(cls, stored: runs.StoredSweep, choice: Choice) -> Self:
        model = cls.__new__(cls)
        vars(model).update(vars(stored), members=_runs_with_weights(stored, choice.members))
        model.runs = stored.runs | {row.trial_id: run for row, run in model.members}
        return model

    @property
    def run(self) -> Run:
        """The run that the registry names as the source of the model."""
        return self.members[0][1]

    @property
    def is_ensemble(self) -> bool:
        return len(self.members) > 1

    @property
    def has_test_part(self) -> bool:
        """Whether there is a scored part that the model has not trained on. An ensemble needs an official one."""
        return not self.is_ensemble or self.has_official_test_part

    @property
    def has_official_test_part(self) -> bool:
        return self.plan.repeats_are_seeds and not self.plan.scored_on_validation

    @property
    def validates_members_singly(self) -> bool:
        """Whether it is an ensemble whose members trained on each other's validation images."""
        return self.is_ensemble and bool(self.plan.folds or not self.plan.repeats_are_seeds)

    def external_states(self, trial: StoredTrial) -> dict[str, ExternalState]:
        """Say for each external set whether the very networks of the model have scored it."""
        states = [runs.StoredSweep.external_states(self, row) for row, _ in self.members]
        own = (ExternalState.SCORED, ExternalState.REPRODUCED)
        return {
            key: ExternalState.SCORED if all(each[key] in own for each in states) else ExternalState.WAITING
            for key in states[0]
        }

    def outputs(self, trial: StoredTrial, file_name: str, run: Run | None = None) -> Predictions:
        """Load the model's outputs. An ensemble's are the average of its members' outputs.

        Members that have different validation images trained on each other's, so those outputs are put end to end.
        """
        parts = [runs.StoredSweep.outputs(self, row, file_name, own_run) for row, own_run in self.members]
        if not self.is_ensemble:
            return parts[0]
        if all(np.array_equal(part.ids, parts[0].ids) for part in parts):
            import torch

            from trainables.training.ensemble import average_outputs

            stacked = torch.from_numpy(np.stack([part.outputs for part in parts]))
            return replace(parts[0], outputs=average_outputs(parts[0].kind, stacked).numpy())
        if file_name != runs.VALIDATION_FILE:
            raise ValueError("an ensemble cannot be scored on images that some of its members trained on")
        return Predictions.joined(parts)

    @cached_property
    def trials(self) -> list["Trial"]:
        from trainables.training.network import read_trial

        return [read_trial(self._run_weights(run)) for _, run in self.members]

    def weights(self) -> bytes:
        """Return one file with all of the model's weights, including a frozen trunk's."""
        from trainables.features.extraction import feature_sets
        from trainables.training.ensemble import Ensemble
        from trainables.training.network import Network

        trial = self.trials[0]
        if not (self.is_ensemble or trial.frozen):
            return self._run_weights(self.run)
        networks = [Network.from_safetensors(self._run_weights(run)) for _, run in self.members]
        if trial.frozen and trial.weights:
            if len({feature_sets(each)[0].key for each in self.trials}) > 1:
                raise InputError("tuning gave these runs different features, so they cannot share one frozen trunk")
            networks[0] = networks[0].with_trunk(self._trunk(trial.weights))
        return (Ensemble(networks) if self.is_ensemble else networks[0]).to_safetensors()

    def _trunk(self, digest: str) -> "StartingWeights":
        from trainables.weights.stored import StartingWeights, weights_file

        location, advice = self.experiment.artifact_location, "run the sweep again, which stores it."
        try:
            with reading_weights(self.client, location, weights_file(digest), f"Delete it, and {advice}") as file:
                return StartingWeights.load(file)
        except OSError as error:
            raise InputError(f"cannot read the sweep's frozen trunk ({error}), so {advice}") from None

    def _run_weights(self, run: Run) -> bytes:
        advice = "Delete it. `ordsweep register` then gives the command that trains that one trial again."
        with reading_weights(self.client, run.info.artifact_uri, WEIGHTS_FILE, advice) as file:
            return file.read_bytes()


def _runs_with_weights(stored: runs.StoredSweep, rows: list[StoredTrial]) -> list[tuple[StoredTrial, Run]]:
    """Find the run that holds each trial's weights. A run made by --retrain is preferred to the original."""
    retrained = runs.runs_by_trial(stored.client, stored.experiment, runs.RETRAINED_TAG)
    found, lacking = [], []
    for row in rows:
        candidates = filter(None, (retrained.get(row.trial_id), stored.runs[row.trial_id]))
        if run := next((run for run in candidates if runs.is_finished(run) and has_weights(stored.client, run)), None):
            found.append((row, run))
        else:
            lacking.append(row)
    if lacking:
        started_by = stored.experiment.tags.get(runs.COMMAND_TAG, "ordsweep run SWEEP_FILE")
        problem = (
            f"the chosen run is {rows[0].title}, and its weights were not kept. Train that one trial again"
            if len(rows) == 1
            else f"the weights of {len(lacking)} of the ensemble's {pluralize(len(rows), 'run')} were not kept, which "
            "`keep_models: all` would have done. Train those trials again"
        )
        commands = "".join(f"\n  {started_by} --retrain {shlex.quote(row.trial_id)}" for row in lacking)
        raise InputError(f"{problem}, then register:{commands}")
    return found

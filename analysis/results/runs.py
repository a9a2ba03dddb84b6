"""Read a sweep from MLflow. The names of what `orchestrator.store.recorder` writes are defined here."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from analysis.errors import InputError, describe_unknown, require_known_format
from analysis.results.stored_plan import StoredPlan, StoredTrial
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS, Graded
from analysis.scoring.predictions import Predictions

RUN_FORMAT_VERSION = 1
FORMAT_TAG = "ordsweep.format_version"  # on experiments and on runs
PLAN_TAG = "ordsweep.plan"  # on the experiment: the plan's file among its artifacts
COMMAND_TAG = "ordsweep.command"  # on the experiment: how the sweep was last started
# A run has one of these, with its trial's id. Only the first kind is a result of the sweep.
TRIAL_TAG, RETRAINED_TAG, TUNING_TAG = "trial_id", "retrained_trial_id", "tuning_trial_id"
TEST_PREFIX, VALIDATION_PREFIX = "test_", "best_epoch_val_"
VERSION_PREFIX = "version."
DETAILS_FILE, VALIDATION_FILE, TEST_FILE = "details.json", "validation_outputs.npz", "test_outputs.npz"
PAGE_SIZE = 1000


@dataclass(frozen=True)
class Status:
    """How far a sweep has come. `failures` gives the error of each failed trial or tuning run, by its title.

    A trial whose search has a failed run counts as failed.
    """

    name: str
    planned: int
    finished: int
    failed: int
    running: int
    failures: dict[str, str]
    tuning: int = field(default=0, kw_only=True)  # tuning runs that are running


def find_experiment(client: MlflowClient, name: str) -> Experiment | None:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return None
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"the MLflow experiment {name!r} was deleted, and MLflow keeps its name. Give the sweep another name, "
            f"or bring it back with `mlflow experiments restore -x {experiment.experiment_id}`."
        )
    if FORMAT_TAG not in experiment.tags:
        raise InputError(f"the MLflow experiment {name!r} was not made by ordsweep. Give the sweep another name.")
    require_known_format(int(experiment.tags[FORMAT_TAG]), RUN_FORMAT_VERSION, f"The sweep {name!r}")
    return experiment


def artifact_repository(client: MlflowClient, uri: str) -> ArtifactRepository:
    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


def runs_by_trial(client: MlflowClient, experiment: Experiment, tag: str = TRIAL_TAG) -> dict[str, Run]:
    """The run of each trial id. If a deleted run was restored beside its successor, the first to finish counts."""
    runs: dict[str, Run] = {}
    for run in sorted(_all_runs(client, experiment, tag), key=lambda run: (not is_finished(run), run.info.start_time)):
        require_known_format(int(run.data.tags.get(FORMAT_TAG, 1)), RUN_FORMAT_VERSION, f"The run {run.info.run_id}")
        runs.setdefault(run.data.tags[tag], run)
    return runs


def is_finished(run: Run | None) -> bool:
    return run is not None and run.info.status == "FINISHED"


def has_collapsed(run: Run) -> bool:
    """Under the rule with which it was logged, on either part."""
    return "true" in (run.data.tags["collapsed"], run.data.tags.get("collapsed_on_validation"))


def status_of(name: str, trials: list[StoredTrial], runs: dict[str, Run]) -> Status:
    trials = _one_per_id(trials)

    def having(state: str) -> list[StoredTrial]:
        return [t for t in trials if t.trial_id in runs and runs[t.trial_id].info.status == state]

    failures = {trial.title: _error_of(runs[trial.trial_id]) for trial in having("FAILED")}
    return Status(name, len(trials), len(having("FINISHED")), len(failures), len(having("RUNNING")), failures)


class StoredSweep:
    """A sweep's latest plan, and the runs that belong to it. Runs of earlier settings are never mixed in."""

    def __init__(self, client: MlflowClient, name: str, plan: StoredPlan | None = None) -> None:
        experiment = find_experiment(client, name)
        if experiment is None or not (plan or PLAN_TAG in experiment.tags):
            known = [each.name for each in client.search_experiments() if PLAN_TAG in each.tags]
            raise InputError(describe_unknown("sweep", name, known))
        self.client, self.experiment = client, experiment
        try:
            self.plan = plan or StoredPlan.parse(self._read(experiment.artifact_location, experiment.tags[PLAN_TAG]))
        except (OSError, MlflowException) as error:
            raise InputError(
                f"cannot read the plan of {name!r} among its artifacts ({error}). `ordsweep run` stores it anew."
            ) from None
        self.runs = runs_by_trial(client, experiment)

    def status(self) -> Status:
        status = status_of(self.plan.name, self.plan.trials, self.runs)
        tuning = {run.info.run_id: run for awaited in self._awaited.values() for run in awaited}.values()
        failures = {run.info.run_name: _error_of(run) for run in tuning if run.info.status == "FAILED"}
        return replace(
            status,
            failed=status.failed + len(self._held_up),
            failures=status.failures | failures,
            tuning=sum(run.info.status == "RUNNING" for run in tuning),
        )

    @cached_property
    def _awaited(self) -> dict[str, list[Run]]:
        """For each trial that waits for its search, those of its tuning runs that have begun."""
        awaited = self.plan.tuning.awaited if self.plan.tuning else {}
        begun = runs_by_trial(self.client, self.experiment, TUNING_TAG) if awaited else {}
        return {trial_id: [begun[each] for each in ids if each in begun] for trial_id, ids in awaited.items()}

    @cached_property
    def _held_up(self) -> dict[str, Run]:
        """For each trial that cannot begin, the tuning run that failed."""
        return {key: run for key, awaited in self._awaited.items() for run in awaited if run.info.status == "FAILED"}

    def finished(self) -> list[StoredTrial]:
        return [trial for trial in self.plan.trials if is_finished(self.runs.get(trial.trial_id))]

    @property
    def scored_prefix(self) -> str:
        return VALIDATION_PREFIX if self.plan.scored_on_validation else TEST_PREFIX

    def plugin_metric_key(self, name: str, rule: str, run: Run) -> str:
        return self.scored_prefix + name + ("" if rule == run.data.tags["rule"] else f".{rule}")

    def scores(self, trial: StoredTrial) -> dict[str, float]:
        """The built-in metrics on the scored part."""
        return self.logged_scores(trial) or self.graded(trial, trial.rule)[1].scores()

    def logged_scores(self, trial: StoredTrial) -> dict[str, float] | None:
        """None if they were logged under another rule, or before one of the metrics existed."""
        logged = self.runs[trial.trial_id].data
        if trial.rule != logged.tags["rule"] or any(self.scored_prefix + m not in logged.metrics for m in METRICS):
            return None
        return {name: logged.metrics[self.scored_prefix + name] for name in METRICS}

    def graded(self, trial: StoredTrial, rule: str, run: Run | None = None) -> tuple[Graded, Graded]:
        """The saved outputs of the validation part and of the scored part, under `rule`."""
        artifacts = artifact_repository(self.client, (run or self.runs[trial.trial_id]).info.artifact_uri)
        names = [VALIDATION_FILE, VALIDATION_FILE if self.plan.scored_on_validation else TEST_FILE]
        try:
            with tempfile.TemporaryDirectory() as folder:
                validation, scored = (Predictions.load(Path(artifacts.download_artifacts(n, folder))) for n in names)
        except (OSError, ValueError, BadZipFile, MlflowException) as error:
            raise InputError(f"cannot read the saved outputs of {trial.title}: {error}") from None
        return Graded(validation, rule, validation), Graded(scored, rule, validation)

    def unfinished(self) -> pd.DataFrame:
        rows = []
        for trial in _one_per_id(self.plan.trials):
            if tuning_run := self._held_up.get(trial.trial_id):
                rows.append((trial.title, "failed", f"in tuning: {_error_of(tuning_run)}"))
            elif (run := self.runs.get(trial.trial_id)) is None:
                rows.append((trial.title, "not started", ""))
            elif not is_finished(run):
                rows.append((trial.title, run.info.status.lower(), _error_of(run)))
        return pd.DataFrame(rows, columns=["trial", "state", "error"]).sort_values("state", kind="stable")

    def details(self, trial: StoredTrial) -> RunDetails | None:
        try:
            return RunDetails.from_json(self._read(self.runs[trial.trial_id].info.artifact_uri, DETAILS_FILE))
        except (OSError, ValueError, MlflowException):
            return None

    def _read(self, location: str, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(artifact_repository(self.client, location).download_artifacts(name, folder)).read_bytes()


def _all_runs(client: MlflowClient, experiment: Experiment, tag: str) -> Iterator[Run]:
    # Oldest first, so that runs which start while we read cannot push others from one page to the next.
    token = None
    while True:
        page = client.search_runs(
            [experiment.experiment_id],
            f"tags.{tag} LIKE '%'",
            max_results=PAGE_SIZE,
            order_by=["attributes.start_time ASC"],
            page_token=token,
        )
        yield from page
        if not (token := page.token):
            return


def _error_of(run: Run) -> str:
    return run.data.tags.get("error", "")


def _one_per_id(trials: list[StoredTrial]) -> list[StoredTrial]:
    first: dict[str, StoredTrial] = {}
    return [trial for trial in trials if first.setdefault(trial.trial_id, trial) is trial]

"""Read a sweep from MLflow. The names of what `orchestrator.tracking` writes are defined here."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from analysis.errors import InputError, require_format, unknown
from analysis.metrics import METRICS
from analysis.results import Results
from analysis.stored_plan import StoredPlan, StoredTrial

RUN_FORMAT_VERSION = 1
FORMAT_TAG = "ordsweep.format_version"  # on experiments and on runs
PLAN_TAG = "ordsweep.plan"  # on the experiment: the plan's file among its artifacts
TEST_PREFIX, VALIDATION_PREFIX = "test_", "best_epoch_val_"
PAGE_SIZE = 1000


@dataclass(frozen=True)
class Status:
    """How far a sweep has come. `failures` gives the error of each failed trial, by its title."""

    name: str
    planned: int
    finished: int
    failed: int
    running: int
    failures: dict[str, str]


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
    require_format(int(experiment.tags[FORMAT_TAG]), RUN_FORMAT_VERSION, f"The sweep {name!r}")
    return experiment


def artifacts_at(client: MlflowClient, uri: str) -> ArtifactRepository:
    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


def runs_by_trial(client: MlflowClient, experiment: Experiment) -> dict[str, Run]:
    """The run of each trial id. If a deleted run was restored beside its successor, the first to finish counts."""
    runs: dict[str, Run] = {}
    for run in sorted(_all_runs(client, experiment), key=lambda run: (not is_finished(run), run.info.start_time)):
        if "trial_id" in run.data.tags:
            require_format(int(run.data.tags.get(FORMAT_TAG, 1)), RUN_FORMAT_VERSION, f"The run {run.info.run_id}")
            runs.setdefault(run.data.tags["trial_id"], run)
    return runs


def is_finished(run: Run | None) -> bool:
    return run is not None and run.info.status == "FINISHED"


def status_of(name: str, trials: list[StoredTrial], runs: dict[str, Run]) -> Status:
    def having(state: str) -> list[StoredTrial]:
        return [t for t in trials if t.trial_id in runs and runs[t.trial_id].info.status == state]

    failures = {trial.title: runs[trial.trial_id].data.tags.get("error", "") for trial in having("FAILED")}
    return Status(name, len(trials), len(having("FINISHED")), len(failures), len(having("RUNNING")), failures)


class StoredSweep:
    """A sweep's latest plan, and the runs that belong to it. Runs of earlier settings are never mixed in."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        experiment = find_experiment(client, name)
        if experiment is None or PLAN_TAG not in experiment.tags:
            known = [each.name for each in client.search_experiments() if PLAN_TAG in each.tags]
            raise InputError(unknown("sweep", name, known))
        with tempfile.TemporaryDirectory() as folder:
            artifacts = artifacts_at(client, experiment.artifact_location)
            self.plan = StoredPlan.parse(
                Path(artifacts.download_artifacts(experiment.tags[PLAN_TAG], folder)).read_bytes()
            )
        self.runs = runs_by_trial(client, experiment)

    def status(self) -> Status:
        return status_of(self.plan.name, self.plan.trials, self.runs)

    def results(self) -> Results:
        status = self.status()
        if not status.finished:
            raise InputError(f"no trial of the sweep {self.plan.name!r} has finished, so there is nothing to report")
        prefix = TEST_PREFIX if self.plan.test_share else VALIDATION_PREFIX
        finished = [trial for trial in self.plan.trials if is_finished(self.runs.get(trial.trial_id))]
        table = pd.DataFrame([_row(trial, self.runs[trial.trial_id], prefix) for trial in finished])
        notes = []
        if not self.plan.test_share:
            notes.append("The sweep has no test part: these results are on the validation images that chose the epoch.")
        if status.finished < status.planned:
            notes.append(f"Only {status.finished} of {status.planned} planned trials finished; {status.failed} failed.")
        for flag, meaning in (("collapsed", "collapsed to one predicted class"), ("diverged", "diverged")):
            if table[flag].any():
                notes.append(f"{table[flag].sum()} of {len(table)} runs {meaning}. They are kept in the tables.")
        return Results(
            name=self.plan.name,
            runs=table,
            compare="method",
            factors=["dataset", "architecture"],
            metrics=list(METRICS),
            lower_is_better={name for name, metric in METRICS.items() if metric.lower_is_better},
            notes=notes,
        )


def _all_runs(client: MlflowClient, experiment: Experiment) -> Iterator[Run]:
    # Oldest first, so that runs which start while we read cannot push others from one page to the next.
    token = None
    while True:
        page = client.search_runs(
            [experiment.experiment_id], max_results=PAGE_SIZE, order_by=["attributes.start_time ASC"], page_token=token
        )
        yield from page
        if not (token := page.token):
            return


def _row(trial: StoredTrial, run: Run, prefix: str) -> dict[str, object]:
    logged, tags = run.data.metrics, run.data.tags
    return {
        **trial.model_dump(),
        "epochs": int(logged["epochs"]),
        "seconds": logged["seconds"],
        "collapsed": tags["collapsed"] == "true",
        "diverged": tags["diverged"] == "true",
        **{name: logged.get(prefix + name, float("nan")) for name in METRICS},
        "val_qwk": logged[VALIDATION_PREFIX + "qwk"],
        "best_epoch": int(logged["best_epoch"]),
        "run_id": run.info.run_id,
    }

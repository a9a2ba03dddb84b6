"""Read a sweep from MLflow. The names of what `orchestrator.tracking` writes are defined here."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from analysis.details import RunDetails
from analysis.errors import InputError, counted, require_format, unknown
from analysis.metrics import METRICS
from analysis.options import ReportOptions, resolve
from analysis.results import Results
from analysis.stored_plan import StoredPlan, StoredTrial

RUN_FORMAT_VERSION = 1
FORMAT_TAG = "ordsweep.format_version"  # on experiments and on runs
PLAN_TAG = "ordsweep.plan"  # on the experiment: the plan's file among its artifacts
TEST_PREFIX, VALIDATION_PREFIX = "test_", "best_epoch_val_"
DETAILS_FILE = "details.json"
FACTORS = ["dataset", "architecture", "method"]
PAGE_SIZE = 1000
DOWNLOADS_AT_A_TIME = 8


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
        self.client, self.experiment = client, experiment
        try:
            self.plan = StoredPlan.parse(self._read(experiment.artifact_location, experiment.tags[PLAN_TAG]))
        except (OSError, MlflowException) as error:
            raise InputError(
                f"cannot read the plan of {name!r} among its artifacts ({error}). `ordsweep run` stores it anew."
            ) from None
        self.runs = runs_by_trial(client, experiment)

    def status(self) -> Status:
        return status_of(self.plan.name, self.plan.trials, self.runs)

    def results(self, options: ReportOptions) -> Results:
        plan = self.plan
        for name in ("factors", "split", "lower_is_better", "higher_is_better", "sheet", "test_share", "repeats"):
            if getattr(options, name) not in (None, (), []):
                raise InputError(f"--{name.replace('_', '-')} is for a results file; a sweep knows its own design")
        (compare,) = resolve([options.compare or "method"], FACTORS, "factor")
        metrics = list(dict.fromkeys(resolve(options.metrics or METRICS, list(METRICS), "metric")))
        finished = [trial for trial in plan.trials if is_finished(self.runs.get(trial.trial_id))]
        if not finished:
            raise InputError(f"no trial of the sweep {plan.name!r} has finished, so there is nothing to report")

        prefix = VALIDATION_PREFIX if plan.scored_on_validation else TEST_PREFIX
        table = pd.DataFrame([_row(trial, self.runs[trial.trial_id], prefix) for trial in finished])
        with ThreadPoolExecutor(DOWNLOADS_AT_A_TIME) as pool:
            details = {row: found for row, found in enumerate(pool.map(self._details, finished)) if found is not None}
        lost = f"The artifacts of {counted(len(finished) - len(details), 'run')} could not be read; figures lack them."
        lower_is_better = {name for name in metrics if METRICS[name].lower_is_better}
        return Results(
            name=plan.name,
            runs=table,
            compare=compare,
            factors=[factor for factor in FACTORS if factor != compare],
            split="split",
            metrics=metrics,
            lower_is_better=lower_is_better,
            margins=options.margins(table, metrics, lower_is_better),
            ss_type=options.ss_type,
            test_share=None if plan.repeats_are_seeds else plan.scored_share,
            repeats_are_seeds=plan.repeats_are_seeds,
            notes=[lost] if len(details) < len(finished) else [],
            details=details,
            datasets=plan.datasets,
            unfinished=self._unfinished(),
            scored_on_validation=plan.scored_on_validation,
        )

    def _unfinished(self) -> pd.DataFrame:
        rows = []
        for trial in self.plan.trials:
            if (run := self.runs.get(trial.trial_id)) is None:
                rows.append((trial.title, "not started", ""))
            elif not is_finished(run):
                rows.append((trial.title, run.info.status.lower(), run.data.tags.get("error", "")))
        return pd.DataFrame(rows, columns=["trial", "state", "error"]).sort_values("state", kind="stable")

    def _details(self, trial: StoredTrial) -> RunDetails | None:
        try:
            return RunDetails.from_json(self._read(self.runs[trial.trial_id].info.artifact_uri, DETAILS_FILE))
        except (OSError, ValueError, MlflowException):
            return None

    def _read(self, location: str, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(artifacts_at(self.client, location).download_artifacts(name, folder)).read_bytes()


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
        "parameters": int(logged["parameters"]),
        "model_bytes": int(logged["model_bytes"]),
        "run_id": run.info.run_id,
    }

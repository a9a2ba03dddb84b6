"""Keep a sweep's report in MLflow, as one run named `report`, so that the UI shows it."""

from pathlib import PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Experiment

from analysis.report.folder import Report
from analysis.results import runs

DIGEST_TAG = "ordsweep.report"
DESCRIPTION_TAG = "mlflow.note.content"


def log_report(client: MlflowClient, experiment: Experiment, report: Report) -> None:
    found = client.search_runs([experiment.experiment_id], f"tags.`{DIGEST_TAG}` LIKE '%'", max_results=1)
    tags = {DIGEST_TAG: "incomplete", DESCRIPTION_TAG: "The sweep's report. Open Artifacts, then report.html."}
    run = found[0] if found else client.create_run(experiment.experiment_id, tags=tags, run_name="report")
    if run.data.tags[DIGEST_TAG] == report.digest:
        return
    client.set_tag(run.info.run_id, DIGEST_TAG, "incomplete")
    artifacts = runs.artifact_repository(client, run.info.artifact_uri)
    for stale in {file.path for file in artifacts.list_artifacts("figures")} - set(report.files):
        artifacts.delete_artifacts(stale)
    for name in report.files:
        artifacts.log_artifact(str(report.folder / name), PurePosixPath(name).parent.name or None)
    client.set_terminated(run.info.run_id)
    client.set_tag(run.info.run_id, DIGEST_TAG, report.digest)

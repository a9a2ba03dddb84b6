"""Keep a sweep's report in MLflow, as one run named `report`, so that the UI shows it."""

from pathlib import PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Experiment

from analysis.report.folder import Report
from analysis.report.patients.predictions_file import CSV_NAME, PARQUET_NAME
from analysis.results import runs

DIGEST_TAG = "ordsweep.report"  # the digest of the stored report, or INCOMPLETE while it is being written
INCOMPLETE = "incomplete"
DESCRIPTION_TAG = "mlflow.note.content"  # MLflow's UI shows this tag as a description.
FILES_WITH_NAMES = {CSV_NAME, PARQUET_NAME, "worst_errors.csv", "suspect_labels.csv"}  # These stay on the user's disk.


def log_report(client: MlflowClient, experiment: Experiment, report: Report) -> None:
    """Upload the report's files in place of the earlier report's. Do nothing if this report is already stored."""
    existing = client.search_runs([experiment.experiment_id], f"tags.`{DIGEST_TAG}` LIKE '%'", max_results=1)
    tags = {DIGEST_TAG: INCOMPLETE, DESCRIPTION_TAG: "The sweep's report. Open Artifacts, then report.html."}
    run = existing[0] if existing else client.create_run(experiment.experiment_id, tags=tags, run_name="report")
    if run.data.tags[DIGEST_TAG] == report.digest:
        return
    client.set_tag(run.info.run_id, DIGEST_TAG, INCOMPLETE)
    artifacts = runs.artifact_repository(client, run.info.artifact_uri)
    stored = {file.path for folder in (None, "figures") for file in artifacts.list_artifacts(folder)}
    files = [name for name in report.files if name not in FILES_WITH_NAMES]
    for name in files:
        artifacts.log_artifact(str(report.folder / name), PurePosixPath(name).parent.name or None)
    # These go last, because `clean` knows the report of an earlier release by its files with names.
    for outdated in stored - set(files):
        if outdated.startswith("figures/") or outdated in FILES_WITH_NAMES:
            artifacts.delete_artifacts(outdated)
    client.set_terminated(run.info.run_id)
    client.set_tag(run.info.run_id, DIGEST_TAG, report.digest)

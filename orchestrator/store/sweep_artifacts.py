"""Keep in MLflow what belongs to a whole sweep: its plan, its frozen trunks and its report."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from mlflow.entities import Experiment

from analysis.errors import RunError
from analysis.report.folder import Report
from analysis.report.patients.predictions_file import CSV_NAME, PARQUET_NAME
from analysis.results import runs
from analysis.results.run_store import RunStore, local_path
from analysis.results.stored_plan import StoredPlan
from orchestrator.store.home import Home
from orchestrator.store.namesakes import claim_inputs, shares_its_folder
from trainables.settings import content_hash

DIGEST_TAG = "ordsweep.report"  # the digest of the stored report, or INCOMPLETE while it is being written
INCOMPLETE = "incomplete"
DESCRIPTION_TAG = "mlflow.note.content"  # MLflow's UI shows this tag as a description.
FILES_WITH_NAMES = {CSV_NAME, PARQUET_NAME, "worst_errors.csv", "suspect_labels.csv"}  # These stay on the user's disk.


def save_plan(home: Home, experiment: Experiment, plan: StoredPlan) -> None:
    claim_inputs(home, experiment, plan)
    client, content = home.client(), plan.model_dump_json(indent=1)
    with client.writing(experiment.artifact_location) as folder:
        (folder / (name := f"plan-{content_hash(content)}.json")).write_text(content, encoding="utf-8")
    client.set_experiment_tag(experiment.experiment_id, runs.PLAN_TAG, name)
    # On S3, a copy of the store may still point to an earlier plan. There they are left to `clean`, which asks.
    if on_disk := local_path(experiment.artifact_location):
        earlier = [path for path in on_disk.glob("plan-*.json") if path.name != name]
        if earlier and not shares_its_folder(client, experiment):
            for path in earlier:
                path.unlink(missing_ok=True)


def keep_trunks(home: Home, experiment: Experiment, files: Iterable[str]) -> None:
    """Copy frozen trunks from the packed datasets, so that a model can be registered from the artifacts alone."""
    client, location = home.client(), experiment.artifact_location
    for path in map(PurePosixPath, files):
        if str(path) not in client.files(location, str(path.parent)):
            with client.writing(location, str(path.parent)) as folder, (folder / path.name).open("wb") as file:
                if not home.read_cached(str(path), file):
                    raise RunError(f"the file {path} has been deleted. Start the sweep again.")


def log_report(client: RunStore, experiment: Experiment, report: Report) -> None:
    """Upload the report to the run named `report`, in place of the earlier one. Do nothing if it is already there."""
    existing = client.search_runs([experiment.experiment_id], f"tags.`{DIGEST_TAG}` LIKE '%'", max_results=1)
    tags = {DIGEST_TAG: INCOMPLETE, DESCRIPTION_TAG: "The sweep's report. Open Artifacts, then report.html."}
    run = existing[0] if existing else client.create_run(experiment.experiment_id, tags, "report")
    if run.data.tags[DIGEST_TAG] == report.digest:
        return
    client.set_tag(run.info.run_id, DIGEST_TAG, INCOMPLETE)
    location, files = run.info.artifact_uri, set(report.files) - FILES_WITH_NAMES
    outdated = {*client.files(location, "figures"), *(FILES_WITH_NAMES & client.files(location).keys())} - files
    for name in files:
        client.upload(location, report.folder / name, PurePosixPath(name).parent.name)
    # These go last, because `clean` knows the report of an earlier release by its files with names.
    for name in outdated:
        client.delete_file(location, name)
    client.set_terminated(run.info.run_id)
    client.set_tag(run.info.run_id, DIGEST_TAG, report.digest)

"""Keep in MLflow what belongs to a whole sweep: its plan, its frozen trunks, its report and its models' files."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from mlflow.entities import Experiment, Run
from mlflow.entities.model_registry import ModelVersion
from safetensors import SafetensorError, safe_open

from analysis.errors import InputError, RunError
from analysis.report.manifest import CSV_NAME, PARQUET_NAME
from analysis.stored import runs
from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import RunStore, local_path
from orchestrator.store.database import MODELS_FOLDER
from orchestrator.store.display import link_pages
from orchestrator.store.home import Home
from orchestrator.store.namesakes import claim_inputs
from orchestrator.store.storage import cached_key
from orchestrator.store.upgrade import shares_its_folder
from trainables.settings import content_hash

if TYPE_CHECKING:
    from analysis.report.manifest import Report

INCOMPLETE = "incomplete"  # the value of the report's tag while the report is being uploaded
TABLES_TAG = "ordsweep.report_tables"  # the CSV files that the reports in this run have had
BASIS_TAG = "ordsweep.report_basis"  # a hash of the report's digest, and of the plan and the runs that it was made from
DOCUMENTS = {"report.html", "tables.tex", "paragraphs.txt"}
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
                if not any(place.get(cached_key(str(path)), file) for place in home.places):
                    raise RunError(f"the file {path} has been deleted. Start the sweep again.")


def log_report(stored: runs.StoredSweep, report: "Report") -> None:
    """Upload the report to the run named `report`, in place of the earlier one. Do nothing if it is already there."""
    client, experiment = stored.client, stored.experiment
    run = runs.find_report(client, experiment)
    run = run or client.create_run(experiment.experiment_id, {runs.REPORT_TAG: INCOMPLETE}, "report")
    if run.data.tags.get(BASIS_TAG) != (basis := _basis(stored, report.digest)):
        client.set_tag(run.info.run_id, BASIS_TAG, basis)
    if run.data.tags[runs.REPORT_TAG] == report.digest:
        return
    location, files = run.info.artifact_uri, set(report.files) - FILES_WITH_NAMES
    # A table with no rows has no file. Any file that no report has had is a user's, and stays.
    tables = {*run.data.tags.get(TABLES_TAG, "").split(), *(f"{name}.csv" for name in report.tables)}
    client.log_values(run.info.run_id, {}, {runs.REPORT_TAG: INCOMPLETE, TABLES_TAG: " ".join(sorted(tables))})
    earlier = {*client.files(location, "figures"), *(client.files(location).keys() & (tables | FILES_WITH_NAMES))}
    for name in files:
        client.upload(location, report.folder / name, PurePosixPath(name).parent.name)
    # These go last, because `clean` knows the report of an earlier release by its files with names.
    for name in earlier - files:
        client.delete_file(location, name)
    client.set_terminated(run.info.run_id)
    link_pages(client, experiment)
    client.set_tag(run.info.run_id, runs.REPORT_TAG, report.digest)


def copy_logged_report(stored: runs.StoredSweep, folder: Path) -> bool:
    """Copy the documents and tables of MLflow's report. Return False unless it is that of the sweep as it is now."""

    def current() -> Run | None:
        run = runs.find_report(stored.client, stored.experiment)
        return run if run and run.data.tags.get(BASIS_TAG) == _basis(stored, run.data.tags[runs.REPORT_TAG]) else None

    if (run := current()) is None:
        return False
    location, wanted = run.info.artifact_uri, DOCUMENTS | set(run.data.tags.get(TABLES_TAG, "").split())
    names = (stored.client.files(location).keys() & wanted) - FILES_WITH_NAMES
    for name in names:
        stored.client.download(location, name, str(folder))
    return names >= DOCUMENTS and current() is not None  # A run of the sweep may have replaced it meanwhile.


def _basis(stored: runs.StoredSweep, digest: str) -> str:
    finished = [
        (stored.runs[trial.trial_id].info.run_id, repr(stored.external_states(trial))) for trial in stored.finished()
    ]
    return content_hash([digest, stored.plan.model_dump_json(), finished])


def upload_model(home: Home, experiment: Experiment, run_id: str, model: Path) -> tuple[str, str | None]:
    """Store a model's folder apart from its run, which it outlives. Return its address and any logged model's id."""
    # The run's id tells `ordsweep clean` that the folder belongs to this store.
    source, model_id = f"{experiment.artifact_location}/{MODELS_FOLDER}/model-{uuid.uuid4().hex[:8]}-{run_id}", None
    client = home.client()
    if home.is_served and not source.startswith("s3:"):
        # A server registers files from its own storage only if they belong to a run or to a "logged model".
        logged = client.create_logged_model(experiment.experiment_id, "grader", run_id)
        source, model_id = logged.artifact_location, logged.model_id
    client.upload(source, model)
    if model_id is not None:
        client.finalize_logged_model(model_id, "READY")
    return source, model_id


@contextmanager
def reading_weights(client: RunStore, location: str, name: str, advice: str) -> Iterator[Path]:
    """Yield a path from which to read an artifact that holds weights. If it is damaged, the error names it."""
    with client.reading(location, name) as file:
        try:
            safe_open(file, "numpy")
        except SafetensorError:
            raise InputError(f"{local_path(location) or location}/{name} is damaged. {advice}") from None
        yield file


def has_files(client: RunStore, version: ModelVersion) -> bool:
    """Return False for a version whose files are gone, as `mlflow gc` can have left one of release 0.1.0."""
    return bool(client.files(address_of(client, version)))


def address_of(client: RunStore, version: ModelVersion) -> str:
    return client.get_model_version_download_uri(version.name, version.version)

"""Make a plan the current one of its sweep."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment

from analysis.results import runs
from analysis.results.stored_plan import StoredPlan
from orchestrator.store.namesakes import shares_its_folder
from trainables.settings import content_hash


def save_plan(client: MlflowClient, experiment: Experiment, plan: StoredPlan) -> None:
    content = plan.model_dump_json(indent=1)
    file_name = f"plan-{content_hash(content)}.json"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, file_name)).write_text(content, encoding="utf-8")
        runs.artifact_repository(client, experiment.artifact_location).log_artifact(str(path))
    client.set_experiment_tag(experiment.experiment_id, runs.PLAN_TAG, file_name)
    # On S3, a copy of the store may still point to an earlier plan. There they are left to `clean`, which asks.
    if folder_on_disk := runs.local_path(experiment.artifact_location):
        earlier = [path for path in folder_on_disk.glob("plan-*.json") if path.name != file_name]
        if earlier and not shares_its_folder(client, experiment):
            for path in earlier:
                path.unlink(missing_ok=True)

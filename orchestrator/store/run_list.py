"""Make MLflow's list of a sweep's runs show what each run is, and how well it did."""

import json
from collections.abc import Container, Iterable

from mlflow.entities import Dataset, DatasetInput, Run

from analysis.stored import runs
from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import RunStore

SETTINGS_TAG = "settings"  # `current` for a trial of the latest plan, `earlier` for any other, or a run's purpose
VIEW_KEY = "ordsweep"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"  # The UI applies this tag if an address names its key.


def describe_view(plan: StoredPlan) -> str:
    """Return the columns and the order of the list, in the form in which the UI saves a shared view."""
    kappa = f"metrics.`{runs.VALIDATION_PREFIX if plan.scored_on_validation else runs.TEST_PREFIX}qwk`"
    columns = ["attributes.`Dataset`", "params.`method`", "params.`split`", kappa, f"tags.`{SETTINGS_TAG}`"]
    return json.dumps({"selectedColumns": columns, "orderByKey": f"tags.`{SETTINGS_TAG}`", "orderByAsc": True})


def log_dataset(client: RunStore, run_id: str, name: str, fingerprint: str) -> None:
    """Fill the run's Dataset column. Only the fingerprint is given as the source, since a path may be private."""
    source = json.dumps({"tags": {"fingerprint": fingerprint}})
    client.log_inputs(run_id, [DatasetInput(Dataset(name, fingerprint[:36], "code", source))])


def mark_settings(client: RunStore, found: Iterable[Run], id_tag: str, current_ids: Container[str]) -> None:
    """Tag each run as one of the current settings or of earlier ones, and give a run of release 0.1.0 its dataset."""
    for run in found:
        tags, value = run.data.tags, "current" if run.data.tags[id_tag] in current_ids else "earlier"
        if tags.get(SETTINGS_TAG) != value:
            with client.unless_deleted(run.info.run_id):
                if (
                    not (run.inputs and run.inputs.dataset_inputs)
                    and "dataset" in run.data.params
                    and "dataset_fingerprint" in tags
                ):
                    log_dataset(client, run.info.run_id, run.data.params["dataset"], tags["dataset_fingerprint"])
                client.set_tag(run.info.run_id, SETTINGS_TAG, value)

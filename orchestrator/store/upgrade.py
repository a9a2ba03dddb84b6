"""Bring up to date what releases 0.1.0 and 0.2.0 left in a home, and find what of it must not be deleted.

`analysis.stored.upgrade` reads their plans and runs, and `tidying.stored_names` takes the names out of them.
"""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from mlflow.entities import Experiment, Run, ViewType

from analysis.errors import InputError
from analysis.outages import Refused
from analysis.stored import runs
from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import RunStore, local_path
from analysis.stored.upgrade import corrected_aucs, parse_plan
from analysis.wording.markdown import MAX_DESCRIPTION_LENGTH
from orchestrator.console import warn
from orchestrator.store import display
from orchestrator.store.database import MODELS_FOLDER, transaction
from trainables.data.files.atomic import atomic_write


def copy_models_out_of_runs(database: Path) -> None:
    """Give each model of release 0.1.0 files of its own. Its run held them, so deleting the run destroyed it."""
    query = """
        SELECT DISTINCT source, run_uuid, artifact_location
        FROM model_versions JOIN runs ON run_id = run_uuid JOIN experiments USING (experiment_id)
        WHERE source LIKE 'file:%' AND substr(source, 1, length(artifact_uri) + 7) = artifact_uri || '/model-'
    """
    with transaction(database) as connection:
        for source, run_id, location in connection.execute(query).fetchall():
            new_source = f"{location}/{MODELS_FOLDER}/{source.rpartition('/')[2]}-{run_id}"
            old, new = (cast(Path, local_path(address)) for address in (source, new_source))
            try:
                if not new.exists():
                    with atomic_write(new, holding_lock=True) as draft:
                        shutil.copytree(old, draft)
            except OSError as error:
                if old.exists():
                    warn(f"the model {old} could not be copied out of its run, so do not delete that run: {error}")
                continue
            connection.execute(
                "UPDATE model_versions SET source = :new, storage_location = :new WHERE source = :old",
                {"new": new_source, "old": source},
            )


def upgrade_display(client: RunStore, experiment: Experiment) -> None:
    """Make MLflow's UI show a sweep that has not been run since as it shows a new one."""
    if display.VIEW_NAME not in experiment.tags.get(display.VIEW_TAG, ""):
        with suppress(InputError, Refused):  # Its plan cannot be read, or the store may only be read.
            stored = runs.StoredSweep(client, experiment.name)
            describe_runs(client, stored.runs.values())
            display.mark_settings(client, stored.runs.values(), {trial.trial_id for trial in stored.plan.trials})
            display.show_plan(client, experiment, stored.plan)


def describe_runs(client: RunStore, trial_runs: Iterable[Run]) -> None:
    """Fill their Dataset column, and start their descriptions with the result, unless a user has written one."""
    for run in trial_runs:
        run_id, tags, params = run.info.run_id, run.data.tags, run.data.params
        description = tags.get(display.DESCRIPTION_TAG, "")
        with client.unless_deleted(run_id):
            if not (run.inputs and run.inputs.dataset_inputs) and "dataset" in params and "dataset_fingerprint" in tags:
                display.log_dataset(client, run_id, params["dataset"], tags["dataset_fingerprint"])
            if runs.is_finished(run) and (not description or description.startswith("Confusion matrix of the ")):
                described = f"{display.describe_result(run.data.metrics)}\n\n{description}"
                if len(described) <= MAX_DESCRIPTION_LENGTH:
                    client.set_tag(run_id, display.DESCRIPTION_TAG, described)


def store_corrected_aucs(client: RunStore, trial_runs: Iterable[Run]) -> None:
    for run in filter(runs.is_finished, trial_runs):
        with suppress(InputError):  # Outputs that cannot be read are trained again, and then scored afresh.
            if aucs := corrected_aucs(client, run):
                client.log_values(run.info.run_id, aucs, {})


def shares_its_folder(client: RunStore, experiment: Experiment, its_runs: Sequence[Run] = ()) -> bool:
    """Whether another sweep has runs among this one's artifacts, as namesakes of two stores then could."""
    if runs.MARK_TAG in experiment.tags:
        return False
    own = {run.info.run_id for run in its_runs or client.search_runs([experiment.experiment_id], "", ViewType.ALL)}
    return any(
        re.fullmatch(r"[0-9a-f]{32}", folder) and client.files(experiment.artifact_location, f"{folder}/artifacts")
        for folder in client.files(experiment.artifact_location).keys() - own
    )


def plans_without_claims(home_folder: Path, own_sweeps: list[Experiment]) -> Iterator[StoredPlan]:
    """Yield the plans of other stores' sweeps that have not said what they use, but have their artifacts here."""
    own_folders = {local_path(sweep.artifact_location) for sweep in own_sweeps}
    for file in home_folder.glob("artifacts/*/plan-*.json"):
        with suppress(InputError, ValueError):
            if file.parent not in own_folders and (plan := parse_plan(file.read_bytes())).format_version < 3:
                yield plan

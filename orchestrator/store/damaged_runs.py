"""Find the finished runs whose saved outputs are damaged or gone, so that their work is done again."""

from collections.abc import Iterable
from typing import NamedTuple

from mlflow.entities import Experiment, Run

from analysis.errors import InputError, abbreviate_list
from analysis.outages import read_in_threads
from analysis.stored import runs
from analysis.stored.external_scores import ExternalRecord, ExternalState, scored_sets
from analysis.stored.outputs import DamagedOutputs, load_outputs, own_files
from analysis.stored.run_store import RunStore, local_path
from analysis.studies.from_sweep import PARALLEL_DOWNLOADS
from orchestrator.console import say
from orchestrator.store.display import SETTINGS_TAG

ID_TAGS = (runs.TRIAL_TAG, runs.RETRAINED_TAG, runs.TUNING_TAG)
DAMAGED_TAG = "damaged_trial_id"  # It takes the place of a damaged run's id tag, so that the run counts for nothing.


class _Damage(NamedTuple):
    run: Run
    has_own_outputs: bool  # whether its validation and test outputs are whole
    external: list[ExternalRecord]  # the external sets on which its outputs are not


def set_aside_damage(client: RunStore, experiment: Experiment) -> None:
    """Make each trial with damaged outputs unfinished, and each external set with damaged outputs unscored.

    The trial gets a new run. The damaged one keeps its files, weights included, until `ordsweep clean`.
    """
    finished = client.search_runs([experiment.experiment_id], "attributes.status = 'FINISHED'")
    found = _find_damage(client, experiment, (run for run in finished if run.data.tags.keys() & ID_TAGS))
    if found and not client.files(experiment.artifact_location):
        raise InputError(
            f"none of the files of the sweep {experiment.name!r} is at {experiment.artifact_location}. Put them back, "
            f"or start afresh with `ordsweep delete {experiment.name}`."
        )
    for run, has_own_outputs, external in found:
        run_id, tags = run.info.run_id, run.data.tags
        with client.unless_deleted(run_id):
            if has_own_outputs:
                say(f"The outputs of {run.info.run_name} on an external set are damaged or gone, so it is scored again")
                for record in external:
                    client.delete_tag(run_id, record.state_tag)
            else:
                say(f"The saved outputs of {run.info.run_name} are damaged or gone, so it is trained again")
                id_tag = next(tag for tag in ID_TAGS if tag in tags)
                client.log_values(run_id, {}, {DAMAGED_TAG: tags[id_tag], SETTINGS_TAG: "damaged"})
                client.delete_tag(run_id, id_tag)


def without_damage(stored: runs.StoredSweep) -> runs.StoredSweep:
    """Make `stored` show the sweep as `set_aside_damage` would leave it, without changing the store.

    Only files on a disk are checked, because downloading all of a sweep's outputs would take too long for `status`.
    """
    if local_path(stored.experiment.artifact_location) is None:
        return stored
    finished = {trial.trial_id: stored.runs[trial.trial_id] for trial in stored.finished()}
    if found := _find_damage(stored.client, stored.experiment, finished.values()):
        titles = abbreviate_list((str(damage.run.info.run_name) for damage in found), 3)
        say(f"Saved outputs of {titles} are damaged or gone. Running the sweep again makes them anew.")
    for run, has_own_outputs, external in found:
        for record in external:
            del run.data.tags[record.state_tag]
        if not has_own_outputs:
            del stored.runs[run.data.tags[runs.TRIAL_TAG]]
    return stored


def _find_damage(client: RunStore, experiment: Experiment, finished: Iterable[Run]) -> list[_Damage]:
    def are_whole(run: Run, *file_names: str) -> bool:
        try:
            for name in file_names:
                load_outputs(client, run, name)
        except DamagedOutputs:
            return False
        return True

    def examine(run: Run) -> _Damage:
        external = []
        for record in scored_sets(run.data.tags):
            is_another_network = record.state(run.data.tags) == ExternalState.NOT_REPRODUCED
            if not are_whole(run, record.outputs_file, *([record.validation_file] if is_another_network else [])):
                external.append(record)
        return _Damage(run, are_whole(run, *own_files(run).values()), external)

    # Threads shorten the wait for downloads, and would only slow down reading from a disk.
    n_threads = 1 if local_path(experiment.artifact_location) else PARALLEL_DOWNLOADS
    examined = read_in_threads(examine, list(finished), n_threads)
    return [each for each in examined if each.external or not each.has_own_outputs]

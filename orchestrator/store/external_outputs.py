"""Add a trial's results on external test sets to its run. Nothing else that the run holds is changed."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from analysis.errors import abbreviate_list, pluralize
from analysis.results.external_scores import PREFIX, ExternalRecord, ExternalState
from analysis.results.run_store import RunStore
from analysis.results.runs import restore_tags
from analysis.results.stored_plan import StoredExternal
from analysis.scoring.metrics import Graded
from analysis.scoring.predictions import Predictions
from orchestrator.store.run_files import MAX_ERROR_TAG_LENGTH, TRACEBACK_FILE
from trainables.outcome import ExternalOutputs, ScoringFailure


def record_external(
    client: RunStore,
    run_id: str,
    sets: Mapping[str, StoredExternal],
    results: ExternalOutputs,
    validation: Predictions | None,
    state: ExternalState = ExternalState.SCORED,
) -> None:
    """Save the outputs or the failure on each set.

    `sets` gives the sets' keys. `validation` holds the same network's validation outputs, which a failure does not
    need. `state` says which network it was.
    """
    key_of = {external.fingerprint: key for key, external in sets.items()}
    for fingerprint, result in results.items():
        record, run = ExternalRecord(fingerprint), client.get_run(run_id)
        restore_tags(client, run)
        tags, scores = {record.name("key"): key_of[fingerprint]}, {}
        with client.writing(run.info.artifact_uri) as folder:
            if isinstance(result, ScoringFailure):
                Path(folder, record.name(TRACEBACK_FILE)).write_text(result.traceback, encoding="utf-8")
            else:
                result.save(Path(folder, record.outputs_file))
                if validation is not None and state == ExternalState.NOT_REPRODUCED:
                    validation.save(Path(folder, record.validation_file))
        if error := describe_failure(result):
            failed = ExternalState.FAILED if isinstance(result, ScoringFailure) else ExternalState.NOT_FINITE
            tags |= {record.state_tag: failed.value, record.error_tag: error[:MAX_ERROR_TAG_LENGTH]}
        else:
            assert isinstance(result, Predictions)
            tags[record.state_tag] = state.value
            scores = Graded(result, run.data.tags["rule"], validation).scores()
            if record.error_tag in run.data.tags:
                client.delete_tag(run_id, record.error_tag)
        # The state is written last, so a run that claims a score has its outputs.
        client.log_values(run_id, {record.name(name): value for name, value in scores.items()}, tags)


def forget_external(client: RunStore, run_id: str, tags: Mapping[str, str]) -> None:
    """Disown what an unfinished attempt saved. A later attempt may end with another network and other sets."""
    for tag in tags:
        if tag.startswith(PREFIX):
            client.delete_tag(run_id, tag)


def describe_failure(result: Predictions | ScoringFailure) -> str | None:
    """Say why the result on an external set cannot be scored, or return None if it can."""
    if isinstance(result, ScoringFailure):
        return result.error
    is_finite = np.isfinite(result.outputs).reshape(len(result.ids), -1).all(axis=1)
    if is_finite.all():
        return None
    images = [f"image {row}" for row in result.ids[~is_finite]]
    return f"the network's outputs are not finite for {pluralize(len(images), 'image')} ({abbreviate_list(images, 3)})"

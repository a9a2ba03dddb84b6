"""Work out the AUCs of a run of release 0.1.0 or 0.2.0, which logged today's `auc_codes` under the name `auc`."""

from mlflow.entities import Run

from analysis.scoring.metrics import METRICS
from analysis.stored import runs
from analysis.stored.external_scores import PREFIX, ExternalRecord
from analysis.stored.run_store import RunStore


def corrected_aucs(client: RunStore, run: Run) -> dict[str, float]:
    """Return both AUCs of each part, by their keys in MLflow, or nothing if those that the run logged are right.

    The run must have been through `runs.restore_tags`, which takes away an `auc` that did not come from probabilities.
    """
    logged, tags = run.data.metrics, run.data.tags
    if not runs.is_finished(run) or runs.VALIDATION_PREFIX + "auc" in logged:
        return {}
    file_of = {runs.VALIDATION_PREFIX: runs.VALIDATION_FILE}
    if runs.TEST_PREFIX + "qwk" in logged:
        file_of[runs.TEST_PREFIX] = runs.TEST_FILE
    records = {ExternalRecord(tag.split("_")[1]) for tag in tags if tag.startswith(PREFIX)}
    file_of |= {record.name(""): record.outputs_file for record in records if record.state(tags).has_score}
    # An AUC is the same under every decision rule.
    parts = {prefix: runs.load_outputs(client, run, file).under("mode") for prefix, file in file_of.items()}
    return {prefix + name: METRICS[name].score(part) for prefix, part in parts.items() for name in ("auc", "auc_codes")}

"""Read what releases 0.1.0 and 0.2.0 stored in MLflow, and give it today's form. Nothing here changes the store."""

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from mlflow.entities import Run

from analysis.errors import InputError, require_known_format
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS, all_scores
from analysis.scoring.predictions import Predictions
from analysis.stored.external_scores import scored_sets
from analysis.stored.outputs import TEST_PREFIX, VALIDATION_PREFIX, Names, load_outputs, own_files
from analysis.stored.plan import FORMAT_VERSION, FROZEN_DECAY, StoredPlan
from analysis.stored.run_store import RunStore

# A finished run has these tags, which can all be worked out again from its other records.
DERIVED_TAGS = {"rule", "output_kind", "collapsed", "collapsed_on_validation", "diverged"}


def parse_plan(content: bytes) -> StoredPlan:
    """Read a plan of any version, with the defaults of what it lacks.

    Version 1 has no folds, external sets, attributes, copies, counts by part, `settle: precision` or lists of what is
    in use. Version 2 has no cautions or descriptions of methods, and took no images out of training.
    """
    stored = json.loads(content)
    require_known_format(stored.get("format_version"), FORMAT_VERSION, "This sweep's stored plan")
    plan = StoredPlan.model_validate(stored)
    if plan.format_version < 3:  # These versions named the files.
        for copies in filter(None, (dataset.copies for dataset in plan.datasets.values())):
            copies.examples = "`ordsweep data` lists them"
            copies.across_parts = [clause.partition(" (")[0] for clause in copies.across_parts]
    return plan


def upgrade_run(client: RunStore, run: Run) -> None:
    """Give a finished run today's tags, parameters and names of metrics."""
    tags, params, metrics = run.data.tags, run.data.params, run.data.metrics
    if not tags.keys() >= DERIVED_TAGS:
        _derive_tags(client, run)
    if "frozen" in params and params.get("weight_decay") == "None":
        params["weight_decay"] = FROZEN_DECAY["image"]
    # Their `auc` was today's `auc_codes`. The two differ only for exceedances, which need `corrected_aucs`.
    for key in (VALIDATION_PREFIX + "auc", TEST_PREFIX + "auc"):
        if key in metrics and f"{key}_codes" not in metrics:
            metrics[f"{key}_codes"] = metrics.pop(key) if tags["output_kind"] == "exceedance" else metrics[key]


def corrected_aucs(client: RunStore, run: Run) -> dict[str, float]:
    """Return both AUCs of each part by their keys in MLflow, or nothing if `upgrade_run` has left the run its own."""
    if VALIDATION_PREFIX + "auc" in run.data.metrics:
        return {}
    file_of = own_files(run) | {record.name(""): record.outputs_file for record in scored_sets(run.data.tags)}
    # An AUC is the same under every decision rule.
    parts = {prefix: load_outputs(client, run, file).under("mode") for prefix, file in file_of.items()}
    return {prefix + name: METRICS[name].score(part) for prefix, part in parts.items() for name in ("auc", "auc_codes")}


def with_numbers(saved: Predictions, find_names: Callable[[], Names | None]) -> Predictions:
    """Put numbers in place of the names of images and patients. They stay if the packed dataset is not at hand."""
    if not saved.has_names or (names := find_names()) is None:
        return saved
    rows = np.array([names.row_of_image[image] for image in saved.ids], dtype=np.int64)
    return replace(saved, ids=rows, patients=names.patient_numbers[rows])


def _derive_tags(client: RunStore, run: Run) -> None:
    """Work out the tags that the run lacks, also if a user has deleted them."""
    tags, metrics = run.data.tags, run.data.metrics
    parts = {prefix: load_outputs(client, run, file) for prefix, file in own_files(run).items()}
    validation = parts[VALIDATION_PREFIX]

    def gives_logged_scores(rule: str) -> bool:
        return all(
            np.isclose(metrics.get(prefix + name, value), value, equal_nan=True)
            for prefix, part in parts.items()
            for name, value in all_scores(part.under(rule, validation)).items()
            if not (METRICS[name].ignores_rule or np.isnan(value))
        )

    rules = (name for name, rule in RULES.items() if rule.fits(validation.kind) and gives_logged_scores(name))
    if (rule := tags.get("rule") or next(rules, None)) is None:
        raise InputError(f"the run {run.info.run_name} has lost its tag `rule`. Delete it, and run the sweep again.")
    flags = {
        "collapsed": parts.get(TEST_PREFIX, validation).under(rule, validation).has_collapsed,
        "collapsed_on_validation": validation.under(rule, validation).has_collapsed,
        "diverged": "diverged_at_epoch" in tags,
    }
    derived = {"rule": rule, "output_kind": validation.kind} | {tag: str(flag).lower() for tag, flag in flags.items()}
    tags.update(derived | tags)

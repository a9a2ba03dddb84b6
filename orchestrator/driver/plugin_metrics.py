"""Compute the metrics that a sweep's plugins define, from the saved outputs of its finished runs.

The values are stored with the runs, so that a report never has to run a plugin.
"""

import warnings
from itertools import islice

import numpy as np

from analysis.errors import InputError
from analysis.scoring.metrics import Metric
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import Bootstrap, patients_of
from analysis.stored import plugin_scores, runs
from analysis.stored.plan import StoredTrial
from orchestrator.console import begin_phase, with_progress
from orchestrator.planning.plan import Plan
from orchestrator.stalls import interrupted_if_stuck
from trainables.heartbeat import count_progress
from trainables.plugins.library import describe_plugin_error


def score_plugin_metrics(stored: runs.StoredSweep, plan: Plan) -> None:
    """Score each part of each finished run, unless this version of the plugin has already scored those very answers."""
    if not (finished := stored.finished()):
        return
    begin_phase("Computing the plugins' metrics")
    for trial in with_progress(finished, "trial"):
        with interrupted_if_stuck("a plugin's metric", plan.sweep.resources.check_seconds):
            _score_trial(stored, trial, plan.sweep.plugin_metrics)


def _score_trial(stored: runs.StoredSweep, trial: StoredTrial, metrics: dict[str, Metric]) -> None:
    run = stored.runs[trial.trial_id]
    known, new = plugin_scores.read(stored.client, run), {}
    values, versions = {}, {}
    for part, (file_name, validation_file) in stored.files_by_part(trial).items():
        predictions = stored.decided(trial, file_name, validation_file)
        for name, metric in metrics.items():
            version = stored.plan.own_metrics[name].version
            if (key := plugin_scores.key_of(name, version, predictions)) not in known:
                known[key] = new[key] = _on_bootstrap_samples(metric, predictions, trial)
            if part == stored.main_part:
                logged_as = stored.plugin_metric_key(name, trial.rule, run)
                values[logged_as], versions[runs.VERSION_PREFIX + logged_as] = known[key][0], version
    if new:
        plugin_scores.write(stored.client, run, known)
    if new or not versions.items() <= run.data.tags.items():
        stored.client.log_values(run.info.run_id, values, versions)
        run.data.metrics.update(values)
        run.data.tags.update(versions)


def _on_bootstrap_samples(metric: Metric, predictions: Predictions, trial: StoredTrial) -> np.ndarray:
    """Return the metric's value, and then those on the samples. A sample on which it fails has none."""
    try:
        values = [metric.score(predictions)]
    except (Exception, SystemExit) as error:
        raise InputError(
            f"a plugin's metric fails on {trial.title}: {describe_plugin_error(error)}\n"
            "No trial is lost. Fix the metric and run the sweep again."
        ) from error
    patients, patient_of = np.unique(patients_of(predictions), return_inverse=True)
    with warnings.catch_warnings(action="ignore"):
        for rows in count_progress(islice(Bootstrap(patient_of, patients).rows(), 1, 1 + plugin_scores.DRAWS)):
            try:
                values.append(metric.score(predictions.take(rows)))
            except (Exception, SystemExit):  # The sample may lack a class, for example.
                values.append(np.nan)
    return np.array(values)

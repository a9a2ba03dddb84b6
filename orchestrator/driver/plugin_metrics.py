"""Compute the metrics that a sweep's plugins define, from the saved outputs of its finished runs.

The values are stored with the runs, so that a report never has to run a plugin.
"""

from analysis.errors import InputError
from analysis.results import runs
from orchestrator.planning.plan import Plan
from orchestrator.stalls import interrupted_if_stuck
from trainables.plugins.library import describe_plugin_error


def score_plugin_metrics(stored: runs.StoredSweep, plan: Plan) -> None:
    """Score each finished run that lacks a plugin's metric, or was scored by another version of that plugin."""
    for row in stored.finished():
        run = stored.runs[row.trial_id]
        keys = {name: stored.plugin_metric_key(name, row.rule, run) for name in stored.plan.own_metrics}
        versions = {
            runs.VERSION_PREFIX + keys[name]: metric.version for name, metric in stored.plan.own_metrics.items()
        }
        if versions.items() <= run.data.tags.items():
            continue
        graded = stored.graded(row, row.rule)[1]
        try:
            with interrupted_if_stuck("a plugin's metric", plan.sweep.resources.check_seconds):
                values = {keys[name]: graded.score(metric) for name, metric in plan.sweep.plugin_metrics.items()}
        except (Exception, SystemExit) as error:
            raise InputError(
                f"a plugin's metric fails on {row.title}: {describe_plugin_error(error)}\n"
                "No trial is lost. Fix the metric and run the sweep again."
            ) from error
        stored.client.log_values(run.info.run_id, values, versions)
        stored.runs[row.trial_id] = stored.client.get_run(run.info.run_id)
        runs.restore_tags(stored.client, stored.runs[row.trial_id])

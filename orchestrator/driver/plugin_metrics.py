"""Score a sweep's finished runs by the metrics of its plugins, from their saved outputs.

The values are stored with the runs, so that a report never has to run a plugin.
"""

import time

from mlflow.entities import Metric, RunTag

from analysis.errors import InputError
from analysis.results import runs
from orchestrator.planning.plan import Plan
from trainables.plugins.library import describe_plugin_error


def score_plugin_metrics(stored: runs.StoredSweep, plan: Plan) -> None:
    """Only what is missing, or was computed by another version of its plugin."""
    for row in stored.finished():
        run = stored.runs[row.trial_id]
        keys = {name: stored.plugin_metric_key(name, row.rule, run) for name in stored.plan.own_metrics}
        versions = {runs.VERSION_PREFIX + keys[name]: each.version for name, each in stored.plan.own_metrics.items()}
        if versions.items() <= run.data.tags.items():
            continue
        graded = stored.graded(row, row.rule)[1]
        try:
            values = {keys[name]: graded.score(metric) for name, metric in plan.sweep.plugin_metrics.items()}
        except Exception as error:
            raise InputError(
                f"a plugin's metric fails on {row.title}: {describe_plugin_error(error)}\n"
                "The trials are safe. Mend the metric and run the sweep again."
            ) from error
        points = [Metric(key, value, int(time.time() * 1000), 0) for key, value in values.items()]
        stored.client.log_batch(run.info.run_id, metrics=points, tags=[RunTag(*tag) for tag in versions.items()])
        stored.runs[row.trial_id] = stored.client.get_run(run.info.run_id)

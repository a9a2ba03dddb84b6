"""Every write of a sweep to MLflow. Only the driver writes, so workers need neither the store nor a shared disk."""

import tempfile
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from mlflow.entities import Metric, Param, Run, RunTag

from analysis.results import runs
from analysis.scoring.metrics import Graded, scores_at_each_cut
from analysis.tabular import markdown
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.store.home import Home
from orchestrator.store.report_run import DESCRIPTION_TAG
from orchestrator.store.run_files import TRACEBACK_FILE, write_run_files
from orchestrator.store.storage import checkpoint_folder, checkpoint_key
from orchestrator.store.weights import WeightsKeeper
from trainables.outcome import Epoch, Outcome
from trainables.settings import content_hash

LONGEST_ERROR_TAG = 1000
# Runs that are no results of the sweep: what their names start with, and which weights they keep.
PURPOSES = {runs.RETRAINED_TAG: ("retrained", "all"), runs.TUNING_TAG: ("tuning", "none")}
EXPERIMENT_DESCRIPTION = (
    "An ordsweep sweep, with a run for each dataset / architecture / method / split and one named `report`. "
    "To see them, choose **Model training** at the top left."
)


class RunRecorder:
    """One sweep's experiment: a run per trial id, reused on retry. Artifacts are written first and FINISHED last.

    A write that fails may have reached the store all the same, so each method is safe to call again.
    """

    def __init__(
        self, home: Home, plan: Plan, id_tag: str = runs.TRIAL_TAG, trials: list[PlannedTrial] | None = None
    ) -> None:
        """With another `id_tag`, it records these `trials` in runs that are no results of the sweep."""
        self.id_tag, self.trials = id_tag, plan.trials if trials is None else trials
        self._purpose, self.keep_models = PURPOSES.get(id_tag, ("", plan.sweep.keep_models))
        self.checkpoints = "@".join(filter(None, [plan.sweep.name, self._purpose]))
        self.client = home.client(create=True)
        self._plan, self._storage = plan, home.storage
        name = plan.sweep.name
        self._experiment = runs.find_experiment(self.client, name) or self.client.get_experiment(
            self.client.create_experiment(
                name,
                home.artifact_location(name),
                {runs.FORMAT_TAG: str(runs.RUN_FORMAT_VERSION), DESCRIPTION_TAG: EXPERIMENT_DESCRIPTION},
            )
        )
        self.experiment_id = self._experiment.experiment_id
        self._run_ids: dict[str, str] = {}  # by trial id
        self._finished: set[str] = set()
        self._earlier: list[Run] = []  # until they are adopted
        self._perhaps_created: set[str] = set()
        self._last_logged_epoch: dict[str, int] = {}  # where it is known
        self._weights = WeightsKeeper(self.client, self.keep_models, {p.id: p.cell_id for p in self.trials})

    def read_runs(self) -> None:
        found = runs.runs_by_trial(self.client, self._experiment, self.id_tag)
        self._run_ids = {trial_id: run.info.run_id for trial_id, run in found.items()}
        self._finished = {trial_id for trial_id, run in found.items() if runs.is_finished(run)}
        self._earlier = list(found.values())

    def adopt_plan(self, command: str | None = None) -> None:
        """Make this plan the sweep's current one, and tidy up after a driver that was killed."""
        if command:
            self.client.set_experiment_tag(self.experiment_id, runs.COMMAND_TAG, command)
        content = self._plan.stored().model_dump_json(indent=1)
        file_name = f"plan-{content_hash(content)}.json"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, file_name)
            path.write_text(content, encoding="utf-8")
            runs.artifact_repository(self.client, self._experiment.artifact_location).log_artifact(str(path))
        self.client.set_experiment_tag(self.experiment_id, runs.PLAN_TAG, file_name)
        self.tidy_up()
        self._weights.adopt(self._earlier)
        self._earlier = []

    def tidy_up(self) -> None:
        """For when no lane is training."""
        self.abandon_running()
        needed = {checkpoint_key(self.checkpoints, planned.id) for planned in self.unfinished()}
        for key in set(self._storage.keys(checkpoint_folder(self.checkpoints))) - needed:
            self._storage.delete(key)

    def start(self, planned: PlannedTrial) -> None:
        if planned.id in self._run_ids:
            self.client.update_run(self._run_id(planned), status="RUNNING")
        else:
            self._run_ids[planned.id] = self._create_run(planned).info.run_id
            self._last_logged_epoch[planned.id] = 0
        if not self.client.get_run(self._run_id(planned)).data.params:
            self.client.log_batch(self._run_id(planned), params=_params(planned))

    def log_epoch(self, planned: PlannedTrial, epoch: Epoch) -> None:
        """A retry must not log a point twice."""
        if (last := self._last_logged_epoch.pop(planned.id, None)) is None:
            history = self.client.get_metric_history(self._run_id(planned), "val_loss")
            last = max((point.step for point in history), default=0)
        if epoch.number > last:
            points = {name: value for name, value in vars(epoch).items() if name != "number"}
            self.client.log_batch(self._run_id(planned), metrics=_metrics(points, step=epoch.number))
        self._last_logged_epoch[planned.id] = max(last, epoch.number)

    def suspend(self, planned: PlannedTrial) -> None:
        self._end(planned, "KILLED")

    def finish(self, planned: PlannedTrial, outcome: Outcome) -> None:
        run_id, classes = self._run_id(planned), self._plan.datasets[planned.row.dataset].classes
        scored = validation = Graded(outcome.validation, planned.row.rule, outcome.validation)
        values = {runs.VALIDATION_PREFIX + name: value for name, value in validation.scores().items()}
        if outcome.test is not None:
            scored = Graded(outcome.test, planned.row.rule, outcome.validation)
            scores = scored.scores() | scores_at_each_cut(scored.confusion)
            values |= {runs.TEST_PREFIX + name: value for name, value in scores.items()}
        values |= {
            "epochs": len(outcome.epochs),
            "best_epoch": outcome.best_epoch,
            "seconds": outcome.seconds,
            "parameters": outcome.parameters,
            "model_bytes": outcome.model_bytes,
        }
        tags = outcome.environment | {
            "rule": planned.row.rule,  # of the metrics above; a retry may have another than the first attempt
            "output_kind": outcome.validation.kind,
            "collapsed": str(scored.has_collapsed).lower(),
            "collapsed_on_validation": str(validation.has_collapsed).lower(),
            DESCRIPTION_TAG: _description(scored, classes, "validation" if outcome.test is None else "test"),
            "diverged": str(outcome.diverged_at is not None).lower(),
            **{f"version.{name}": metadata.version(name) for name in ("ordsweep", "ray", "mlflow")},
        }
        if outcome.diverged_at is not None:
            tags["diverged_at_epoch"] = str(outcome.diverged_at)

        with tempfile.TemporaryDirectory() as folder:
            write_run_files(Path(folder), outcome, scored, classes)
            for plugin in planned.trial.plugins:
                Path(folder, f"plugin-{plugin.file_name}").write_text(plugin.source, encoding="utf-8")
            self.client.log_artifacts(run_id, folder)
        logged = self.client.get_run(run_id).data.metrics
        changed = {name: value for name, value in values.items() if repr(logged.get(name)) != repr(float(value))}
        self.client.log_batch(run_id, metrics=_metrics(changed), tags=[RunTag(*tag) for tag in tags.items()])
        run = self.client.get_run(run_id)
        if "error" in run.data.tags:
            self.client.delete_tag(run_id, "error")
        with self._weights.offered(run, outcome.weights):
            self._end(planned, "FINISHED")
        self._finished.add(planned.id)
        self._storage.delete(checkpoint_key(self.checkpoints, planned.id))

    def fail(self, planned: PlannedTrial, error: str, traceback: str) -> None:
        self.client.log_text(self._run_id(planned), traceback, TRACEBACK_FILE)
        self.client.set_tag(self._run_id(planned), "error", error[:LONGEST_ERROR_TAG])
        self._end(planned, "FAILED")

    def abandon_running(self) -> None:
        running = "attributes.status = 'RUNNING' AND tags.cell_id LIKE '%'"
        while found := self.client.search_runs([self.experiment_id], running):
            for run in found:
                self.client.set_terminated(run.info.run_id, "KILLED")

    def unfinished(self) -> list[PlannedTrial]:
        return [planned for planned in self.trials if planned.id not in self._finished]

    def status(self) -> runs.Status:
        found = runs.runs_by_trial(self.client, self._experiment, self.id_tag)
        return runs.status_of(self._plan.sweep.name, [planned.row for planned in self.trials], found)

    def _create_run(self, planned: PlannedTrial) -> Run:
        if planned.id in self._perhaps_created and (
            found := self.client.search_runs([self.experiment_id], f"tags.{self.id_tag} = '{planned.id}'")
        ):
            return found[0]
        self._perhaps_created.add(planned.id)
        tags = {
            self.id_tag: planned.id,
            "cell_id": planned.cell_id,
            "dataset_fingerprint": planned.trial.fingerprint,
            runs.FORMAT_TAG: str(runs.RUN_FORMAT_VERSION),
        }
        title = f"{self._purpose}: {planned.title}".removeprefix(": ")
        return self.client.create_run(self.experiment_id, tags=tags, run_name=title[:250])

    def _run_id(self, planned: PlannedTrial) -> str:
        return self._run_ids[planned.id]

    def _end(self, planned: PlannedTrial, status: str) -> None:
        self.client.set_terminated(self._run_id(planned), status)
        self._last_logged_epoch.pop(planned.id, None)


def _description(scored: Graded, classes: list[str], part: str) -> str:
    """The UI shows it first on a run's page."""
    matrix = f"Confusion matrix of the {part} part:\n\n{markdown.confusion_matrix(scored.confusion, classes)}"
    return markdown.join_within_limit([matrix], "The confusion matrix is in the artifact confusion_matrix.csv.")


def _params(planned: PlannedTrial) -> list[Param]:
    splitting = planned.trial.splitting
    unused = {"test"} if splitting.official and splitting.test else set()
    params = {
        **planned.row.model_dump(include={"dataset", "architecture", "method", "split"}),
        **planned.trial.recipe.model_dump(),
        **{f"method.{key}": value for key, value in planned.trial.parameters.items()},
        **planned.trial.model_dump(include={"pretrained", "loss"}, exclude_defaults=True),
        **{f"splits.{key}": value for key, value in splitting.model_dump(exclude=unused, exclude_none=True).items()},
    }
    return [Param(key, str(value)) for key, value in params.items()]


def _metrics(values: Mapping[str, float], step: int = 0) -> list[Metric]:
    now = int(time.time() * 1000)
    return [Metric(name, float(value), now, step) for name, value in values.items()]

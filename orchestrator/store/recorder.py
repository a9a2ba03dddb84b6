"""Record a sweep's trials in MLflow.

The driver makes all of these writes. Workers never write to MLflow, so they need neither the store nor a shared disk.
"""

import secrets
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment, Metric, Param, Run, RunTag

from analysis.outages import Refused
from analysis.scoring.metrics import all_scores, scores_at_each_cut
from analysis.stored import runs
from analysis.stored.external_scores import PREFIX as EXTERNAL_PREFIX
from analysis.stored.outputs import TEST_PREFIX, VALIDATION_PREFIX
from analysis.stored.plan import FROZEN_DECAY, StoredDataset
from analysis.stored.run_store import as_metrics, now_in_milliseconds
from analysis.stored.status import Status
from orchestrator.console import warn
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.store import display, upgrade
from orchestrator.store.focus import FocusTagger
from orchestrator.store.home import Home
from orchestrator.store.namesakes import checkpoints_name
from orchestrator.store.run_files import (
    MAX_ERROR_TAG_LENGTH,
    TRACEBACK_FILE,
    describe_failure,
    record_external,
    write_run_files,
)
from orchestrator.store.storage import S3Storage, checkpoint_folder, checkpoint_key, trial_files_prefix
from orchestrator.store.sweep_artifacts import keep_trunks, save_plan
from orchestrator.store.weights import WeightsKeeper
from trainables.outcome import Epoch, Outcome, version_tags
from trainables.recipe import WITHOUT_EFFECT
from trainables.weights.stored import weights_file

# Retrained and tuning runs do not count among the sweep's results. This maps the tag that holds their trial id to
# the word that starts their names, and to the `keep_models` setting that applies to them.
PURPOSES = {runs.RETRAINED_TAG: ("retrained", "all"), runs.TUNING_TAG: ("tuning", "none")}
PARAMS_IF_SET = {"pretrained", "weights", "frozen", "views", "pool", "variables", "loss", "workers"}
POINTS_PER_WRITE = 900  # MLflow would divide a write of over 1,000 values and tags, and could then store half an epoch.


def _in_a_new_run_if_deleted(write: Callable[..., None]) -> Callable[..., None]:
    """Carry on, with the epochs so far, if a user deletes a trial's run in MLflow's UI while it is being written."""

    @wraps(write)
    def write_to_a_live_run(self: "RunRecorder", planned: PlannedTrial, *arguments: Any) -> None:
        try:
            write(self, planned, *arguments)
        except Refused:
            if planned.id not in self._run_ids or not self.client.is_deleted(self._run_ids[planned.id]):
                raise
            runs.find_experiment(self.client, self.plan.sweep.name)  # This raises an error if the sweep was deleted.
            warn(f"the run of {planned.title} was deleted in MLflow, so the trial goes on in a new run")
            del self._run_ids[planned.id]
            self.start(planned)
            self.log_epochs(planned, list(self._epochs[planned.id].values()))
            write(self, planned, *arguments)

    return write_to_a_live_run


class RunRecorder:
    """Writes one sweep's MLflow experiment. Each trial id has one run, which is reused if the trial is tried again.

    A run is marked FINISHED only after its artifacts have been written.
    """

    def __init__(
        self, home: Home, plan: Plan, id_tag: str = runs.TRIAL_TAG, trials: list[PlannedTrial] | None = None
    ) -> None:
        """Open the sweep's experiment, and read which trials already have a run.

        By default this records the plan's trials. With one of the tags in PURPOSES as `id_tag`, it records `trials` in
        runs that do not count among the sweep's results.
        """
        self.plan, self.id_tag, self.trials = plan, id_tag, plan.trials if trials is None else trials
        self._purpose, self.keep_models = PURPOSES.get(id_tag, ("", plan.sweep.keep_models))
        self.experiment = open_experiment(home, plan.sweep.name)
        self.client, self._home, self._storage = home.client(), home, home.storage
        # This names the folder of checkpoints. Each purpose has its own, so that `tidy_up` leaves the others alone.
        self.checkpoint_folder_name = checkpoints_name(self.experiment) + (f"@{self._purpose}" if self._purpose else "")
        self._earlier_runs = runs.runs_by_trial(self.client, self.experiment, id_tag)
        self._run_ids = {trial_id: run.info.run_id for trial_id, run in self._earlier_runs.items()}
        self._finished = {trial_id for trial_id, run in self._earlier_runs.items() if runs.is_finished(run)}
        self._rows_of_trial = defaultdict(list)
        for row in plan.rows:
            self._rows_of_trial[row.trial_id].append(row)
        self._focus = FocusTagger(self.client, plan)
        self._last_logged_epoch: dict[str, int] = {}  # by trial id
        self._started: dict[str, Run] = {}  # of each unfinished trial, as it was at its start
        self._epochs: defaultdict[str, dict[int, Epoch]] = defaultdict(dict)  # of each unfinished trial, by number
        # A frozen trial's weights are only a head's. They are all kept, as if each trial were a cell of its own.
        cells = {planned.id: planned.id if planned.trial.frozen else planned.cell_id for planned in self.trials}
        # In a copy of a home, the weights on S3 are also the original's, so none may be deleted.
        self._weights = WeightsKeeper(home, "all" if home.original_of(self.experiment) else self.keep_models, cells)

    def adopt_plan(self, command: str | None = None) -> None:
        """Store this plan as the sweep's current one, and tidy up after any earlier driver that was killed."""
        self.store_plan(command)
        self.tidy_up()
        earlier_runs, self._earlier_runs = self._earlier_runs.values(), {}  # They are out of date from here on.
        self._weights.prune_earlier_runs(earlier_runs)
        upgrade.describe_runs(self.client, earlier_runs)
        upgrade.store_corrected_aucs(self.client, earlier_runs)
        display.mark_settings(self.client, earlier_runs, {planned.id for planned in self.trials})
        for run in earlier_runs:
            if run.data.params:  # Otherwise `start` logs them all.
                display.log_levels(self.client, run, self._rows_of_trial[run.data.tags[self.id_tag]])

    def store_plan(self, command: str | None = None) -> None:
        """Store this plan as the sweep's current one, and the command that started it."""
        self.store_trunks()
        if command:
            self.client.set_experiment_tag(self.experiment.experiment_id, runs.COMMAND_TAG, command)
        save_plan(self._home, self.experiment, stored := self.plan.stored())
        display.show_plan(self.client, self.experiment, stored)

    def store_trunks(self) -> None:
        """Store the frozen trunks that belong to the heads which this recorder keeps."""
        frozen = {planned.trial.weights for planned in self.trials if planned.trial.frozen}
        if self.keep_models != "none":
            keep_trunks(self._home, self.experiment, map(weights_file, filter(None, frozen)))

    def tidy_up(self) -> None:
        """Mark RUNNING runs as KILLED, and delete unneeded checkpoints. Call this before recording any new start."""
        self.mark_running_as_killed()
        # Lanes may be at work already, so all of an unfinished trial's files stay: its drafts and final weights too.
        # So do the files of a trial that has no run here, which another store's sweep of this name may have written.
        ended = self._run_ids.keys() - {planned.id for planned in self.unfinished()}
        unneeded = tuple(trial_files_prefix(self.checkpoint_folder_name, trial_id) for trial_id in ended)
        for key in self._storage.keys(checkpoint_folder(self.checkpoint_folder_name)):
            if key.startswith(unneeded):
                self._storage.delete(key)

    @_in_a_new_run_if_deleted
    def start(self, planned: PlannedTrial) -> None:
        """Create the trial's run, or mark its existing run as RUNNING again."""
        if run_id := self._run_ids.get(planned.id):
            self.client.update_run(run_id, status="RUNNING")
            run, self._last_logged_epoch[planned.id] = self.client.get_run(run_id), runs.last_epoch(self.client, run_id)
        else:
            run, self._last_logged_epoch[planned.id] = self._create_run(planned), 0
            self._run_ids[planned.id] = run.info.run_id
        self._started[planned.id] = run
        if not run.data.params:
            display.log_dataset(self.client, run.info.run_id, planned.row.dataset, planned.trial.fingerprint)
            params = _run_params(planned, self.plan.datasets[planned.row.dataset])
            self.client.log_batch(run.info.run_id, params=params)
            run.data.params.update({param.key: param.value for param in params})
            display.log_levels(self.client, run, self._rows_of_trial[planned.id] or [planned.row])

    @_in_a_new_run_if_deleted
    def log_epochs(self, planned: PlannedTrial, epochs: list[Epoch]) -> None:
        """Log the metrics of consecutive epochs, apart from any that an earlier attempt has already logged."""
        self._epochs[planned.id] |= {epoch.number: epoch for epoch in epochs}
        self._log(planned, epochs, [], {})

    @_in_a_new_run_if_deleted
    def suspend(self, planned: PlannedTrial) -> None:
        """Mark the run of an interrupted trial as KILLED. The trial can be started again later."""
        self.client.set_terminated(self._run_ids[planned.id], "KILLED")

    @_in_a_new_run_if_deleted
    def finish(self, planned: PlannedTrial, outcome: Outcome, weights_key: str | None = None) -> None:
        """Store the trial's files, curves, metrics and weights, mark its run as FINISHED, and delete its checkpoint.

        The weights are those in the storage under `weights_key`, if it is given.
        """
        for part, predictions in (("validation", outcome.validation), ("test", outcome.test)):
            if problem := predictions and describe_failure(predictions):
                self.log_epochs(planned, outcome.epochs)
                raise ValueError(f"in the {part} part, {problem}")
        run, classes = self._started[planned.id], self.plan.datasets[planned.row.dataset].classes
        scored = validation = outcome.validation.under(planned.row.rule, outcome.validation)
        values = {VALIDATION_PREFIX + name: value for name, value in all_scores(validation).items()}
        if outcome.test is not None:
            scored = outcome.test.under(planned.row.rule, outcome.validation)
            scores = all_scores(scored) | scores_at_each_cut(scored.confusion)
            values |= {TEST_PREFIX + name: value for name, value in scores.items()}
        values |= {
            "epochs": len(outcome.epochs),
            "best_epoch": outcome.best_epoch,
            "seconds": outcome.seconds,
            "parameters": outcome.parameters,
            "model_bytes": outcome.model_bytes,
        }
        tags = {
            # The metrics above used this rule. It is a tag, which can change, because a retry may use another rule.
            "rule": planned.row.rule,
            "output_kind": outcome.validation.kind,
            "collapsed": str(scored.has_collapsed).lower(),
            "collapsed_on_validation": str(validation.has_collapsed).lower(),
            display.DESCRIPTION_TAG: display.describe_run(values, scored, classes),
            "diverged": str(outcome.diverged_at is not None).lower(),
            **version_tags("ordsweep", "ray", "mlflow"),
            **outcome.environment,  # A reused trial has the versions that trained it.
        }
        if outcome.diverged_at is not None:
            tags["diverged_at_epoch"] = str(outcome.diverged_at)

        run_id = run.info.run_id
        with tempfile.TemporaryDirectory() as folder:
            write_run_files(Path(folder), outcome, scored, classes)
            for plugin in planned.trial.plugins:
                Path(folder, f"plugin-{plugin.file_name}").write_text(plugin.source, encoding="utf-8")
            self.client.upload(run.info.artifact_uri, Path(folder))
        run.data.metrics.update(values)
        run.data.tags.update(tags)
        tags |= self._weights.save(run, weights_key or outcome.weights)
        epochs = outcome.epochs
        if planned.trial.tuning and planned.trial.frozen:  # Logging all its epochs takes as long as training them.
            shown = {*range(1, len(epochs), 10), outcome.best_epoch, len(epochs)}
            epochs = [epoch for epoch in epochs if epoch.number in shown]
        self._log(planned, epochs, as_metrics(values), tags)
        for tag in run.data.tags:  # An unfinished attempt may have had another network and other external sets.
            if tag == "error" or tag.startswith(EXTERNAL_PREFIX):
                self.client.delete_tag(run_id, tag)
        external_sets = self.plan.datasets[planned.row.dataset].external
        record_external(self.client, run_id, external_sets, outcome.external, outcome.validation)
        self.client.set_terminated(run_id)
        self._weights.prune(run)
        del self._started[planned.id]
        self._epochs.pop(planned.id, None)
        self._finished.add(planned.id)
        self._storage.delete(checkpoint_key(self.checkpoint_folder_name, planned.id))
        if weights_key:
            self._storage.delete(weights_key)

    @_in_a_new_run_if_deleted
    def fail(self, planned: PlannedTrial, error: str, traceback: str) -> None:
        self.client.log_text(self._run_ids[planned.id], traceback, TRACEBACK_FILE)
        self.client.set_tag(self._run_ids[planned.id], "error", error[:MAX_ERROR_TAG_LENGTH])
        self.client.set_terminated(self._run_ids[planned.id], "FAILED")

    def mark_running_as_killed(self) -> None:
        """Mark every trial's run that is still RUNNING as KILLED. The report's run has no `cell_id`, and is skipped."""
        query = "attributes.status = 'RUNNING' AND tags.cell_id LIKE '%'"
        for run in self.client.search_runs([self.experiment.experiment_id], query):
            self.client.set_terminated(run.info.run_id, "KILLED")

    def unfinished(self) -> list[PlannedTrial]:
        return [planned for planned in self.trials if planned.id not in self._finished]

    def status(self) -> Status:
        run_of_trial = runs.runs_by_trial(self.client, self.experiment, self.id_tag)
        return runs.count_trial_states(self.plan.sweep.name, [planned.row for planned in self.trials], run_of_trial)

    def _log(self, planned: PlannedTrial, epochs: list[Epoch], metrics: list[Metric], tags: dict[str, str]) -> None:
        """Log the epochs that the run lacks, and then the metrics and tags. Each write is costly, so there are few."""
        rows = {each.number: each.as_row() for each in epochs if each.number > self._last_logged_epoch[planned.id]}
        numbers, per_write = list(rows), max(1, POINTS_PER_WRITE // max(map(len, rows.values()), default=1))
        for first in range(0, len(numbers) or 1, per_write):
            batch, is_last = numbers[first : first + per_write], first + per_write >= len(numbers)
            # MLflow updates a curve's latest value for each point that is later than all before it.
            now, backwards = now_in_milliseconds(), reversed(batch)
            points = [Metric(key, float(value), now, n) for n in backwards for key, value in rows[n].items()]
            self.client.log_batch(
                self._run_ids[planned.id],
                metrics=[point for point in points if point.key != "number"] + (metrics if is_last else []),
                tags=[RunTag(*tag) for tag in tags.items() if is_last],
            )
            self._last_logged_epoch[planned.id] = max(batch, default=self._last_logged_epoch[planned.id])

    def _create_run(self, planned: PlannedTrial) -> Run:
        tags = {
            self.id_tag: planned.id,
            "cell_id": planned.cell_id,
            display.SETTINGS_TAG: self._purpose or "current",
            "dataset_fingerprint": planned.trial.fingerprint,
            runs.FORMAT_TAG: str(runs.RUN_FORMAT_VERSION),
            **({} if self._purpose else self._focus.tags_for(planned)),
        }
        title = f"{self._purpose}: {planned.title}" if self._purpose else display.run_name(planned.row)
        return self.client.create_run(self.experiment.experiment_id, tags=tags, run_name=title[:250])


def open_experiment(home: Home, name: str) -> Experiment:
    """Return the sweep's experiment for writing. It is created if it does not exist, and so is the store."""
    if experiment := runs.find_experiment(client := home.client_for_writing(create=True), name):
        return experiment
    if isinstance(home.storage, S3Storage):
        home.storage.require_private()
    # Another store may use the same folders, so a random mark keeps this sweep's files apart from a namesake's.
    mark = "" if home.is_self_contained else f"@{secrets.token_hex(3)}"
    tags = {runs.FORMAT_TAG: str(runs.RUN_FORMAT_VERSION)} | ({runs.MARK_TAG: mark} if mark else {})
    try:
        return client.get_experiment(client.create_experiment(name, home.artifact_location(name + mark), tags))
    except Refused:
        if experiment := runs.find_experiment(client, name):  # Another driver was first. The lease keeps one out.
            return experiment
        raise


def _run_params(planned: PlannedTrial, dataset: StoredDataset) -> list[Param]:
    """Return the trial's settings as MLflow parameters."""
    splitting = planned.trial.splitting
    unused = {"test"} if splitting.folds or (splitting.official and splitting.test) else set()
    params = {
        **planned.row.model_dump(include={"dataset", "architecture", "method", "split"}),
        **planned.trial.recipe.model_dump(exclude={"recipe"}),
        **{f"method.{key}": value for key, value in planned.trial.parameters.items()},
        **planned.trial.model_dump(include=PARAMS_IF_SET, exclude_defaults=True),
        **{f"splits.{key}": value for key, value in splitting.model_dump(exclude=unused, exclude_none=True).items()},
    }
    # A parameter cannot be changed, so these are left out while they are off. `vary` can then log a level such as 0.
    params = {key: value for key, value in params.items() if value is not None or key not in WITHOUT_EFFECT}
    if planned.trial.recipe.weight_decay is None:
        params["weight_decay"] = FROZEN_DECAY["case" if dataset.n_images else "image"]
    if planned.trial.pool and not planned.trial.frozen:
        params["images_per_case"] = planned.trial.recipe.most_images_per_case
    return [Param(key, str(value)) for key, value in params.items()]

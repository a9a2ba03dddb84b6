"""Estimate how long the rest of a sweep will take on one machine, and how much disk space it needs."""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import NamedTuple

from mlflow.entities import Run

from analysis.errors import InputError
from analysis.stored.runs import is_finished
from orchestrator.console import say
from orchestrator.driver.progress import Workload, workload_of
from orchestrator.driver.requests import resource_requests, training_request
from orchestrator.lanes.machine import usable_cores, usable_gpus
from orchestrator.lanes.messages import Layout, ResourceRequest
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.store.features import FeatureStore, WantedFeatures, wanted_features
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateTrial
from trainables.data.dataset import Dataset
from trainables.features.feature_set import FeatureSet
from trainables.plugins.library import describe_plugin_error
from trainables.training.timing import PREDICTION_COST, FeatureTiming, Hardware, Timing, time_an_epoch, time_features

FINISHED_BASIS = "finished trials"
TIMED_BASIS = "a short timing run"
ASSUMED_BASIS = "a count of operations at an assumed speed of the GPU, so it may be several times too high or low"
BYTES_PER_RUN = 60_000  # for a run's rows in the store and its small files
WEIGHT_COPIES_PER_CHECKPOINT = 4  # the current weights, the best weights, and Adam's two moments
TYPICAL_TRAINING_SHARE = 0.7  # of a dataset's images, which is how many an epoch goes through


@dataclass(frozen=True)
class Estimate:
    """The time and the disk space that the rest of a sweep needs.

    `seconds` holds a low and a high estimate. They differ while no finished trial shows when early stopping ends
    training. It is None if this machine lacks the CPUs or GPUs that the sweep asks for. `basis` says whether the
    figures come from finished trials, from a short timing run, or from an assumed speed.
    """

    seconds: tuple[float, float] | None
    disk_bytes: int
    basis: str


class _Cost(NamedTuple):
    """What one piece of work needs, of which `n_lanes` like it can be done at a time."""

    seconds: tuple[float, float]  # low and high
    disk_bytes: int
    n_lanes: int


def estimate_cost(
    plan: Plan,
    tuning_runs: list[PlannedTrial],
    runs: dict[str, Run],
    layout: Layout | None,
    home: Home,
    late_trials: list[LateTrial],
) -> Estimate:
    """Estimate the cost of the plan's unfinished trials, of the tuning runs that are left, and of the late trials.

    `runs` holds the sweep's existing runs by trial id. `layout` is None if the sweep does not fit on this machine.
    """
    estimator = _Estimator(plan, runs, layout, home)
    missing = [planned for planned in plan.trials if not is_finished(runs.get(planned.id))]
    to_train = missing + tuning_runs
    trials = [*map(estimator.training, to_train), *map(estimator.late_scoring, late_trials)]
    features = [estimator.features(*needed) for needed in _features_in_use(plan, to_train, late_trials)]
    feature_seconds = sum(cost.seconds[0] / cost.n_lanes for cost in features)
    # However many lanes there are, the trials take at least as long as the longest of them.
    longest = max((cost.seconds[0] for cost in trials), default=0.0)
    low, high = (max(longest, sum(cost.seconds[end] / cost.n_lanes for cost in trials)) for end in (0, 1))
    return Estimate(
        seconds=(feature_seconds + low, feature_seconds + high) if layout else None,
        disk_bytes=sum(cost.disk_bytes for cost in trials + features) + estimator.weight_bytes(missing),
        basis=estimator.basis,
    )


class _Estimator:
    """Prices single pieces of work, from finished runs that are like them, or else from a timing run."""

    def __init__(self, plan: Plan, runs: dict[str, Run], layout: Layout | None, home: Home) -> None:
        self._plan, self._layout, self._home, self._requests = plan, layout, home, resource_requests(plan.sweep)
        # The metrics of each finished run are listed twice: under its cell's id, and under its workload.
        self._finished: defaultdict[object, list[dict[str, float]]] = defaultdict(list)
        for planned in plan.trials:
            if is_finished(runs.get(planned.id)):
                for key in (planned.cell_id, workload_of(planned)):
                    self._finished[key].append(runs[planned.id].data.metrics)
        self._timings: dict[Workload, Timing] = {}
        self._features, self._feature_timing = FeatureStore(home), cache(self._time_features)
        self.basis = FINISHED_BASIS

    def training(self, planned: PlannedTrial) -> _Cost:
        recipe, per_epoch = planned.trial.recipe, self._timing(planned).epoch_seconds
        if planned.trial.tuning:
            per_epoch *= self._plan.sweep.splits.tuning_part or 1
        # Early stopping cannot end a trial before its first epoch and `patience` more have passed.
        fewest: float = min(recipe.max_epochs, (recipe.patience or recipe.max_epochs) + 1)
        most: float = recipe.max_epochs
        if similar := self._finished[planned.cell_id] or self._finished[workload_of(planned)]:
            fewest = most = min(max(fmean(run["epochs"] for run in similar), fewest), most)
        scoring_seconds, external_bytes = self._external_sets(planned)
        # A run saves its split, at about 2 bytes an image, and its outputs for the images that it does not train on.
        counts = self._plan.datasets[planned.row.dataset].counts
        own_bytes = int(sum(counts) * (2 + (1 - TYPICAL_TRAINING_SHARE) * _output_bytes(len(counts))))
        seconds = fewest * per_epoch + scoring_seconds, most * per_epoch + scoring_seconds
        n_lanes = self._count_lanes(training_request(planned, self._requests))
        return _Cost(seconds, BYTES_PER_RUN + own_bytes + external_bytes, n_lanes)

    def late_scoring(self, late: LateTrial) -> _Cost:
        seconds, disk_bytes = self._external_sets(late.planned, late.sets)
        seconds += 0 if late.run_with_weights else late.run.data.metrics["seconds"]
        return _Cost((seconds, seconds), disk_bytes, self._count_lanes(training_request(late.planned, self._requests)))

    def features(self, planned: PlannedTrial, wanted: WantedFeatures) -> _Cost:
        if not (n_images := sum(len(shard.rows) for shard in self._features.missing_shards(wanted))):
            return _Cost((0, 0), 0, 1)
        # A view costs as much as the plain images, unless those are averaged over flips.
        features = wanted.features.model_copy(update={"view": min(wanted.features.view, 1)})
        seconds_per_image, n_features = self._feature_timing(features, wanted.size, planned.row.architecture)
        seconds = n_images * seconds_per_image
        n_lanes = self._count_lanes(self._requests[planned.row.architecture])
        return _Cost((seconds, seconds), 4 * n_features * wanted.n_images, n_lanes)

    def weight_bytes(self, missing: list[PlannedTrial]) -> int:
        """Return the space for the weights that these trials keep, and for the running trials' checkpoints."""
        kept, keep = {}, self._plan.sweep.keep_models
        for planned in missing:
            if keep == "all" or (keep == "best" and planned.trial.frozen):
                kept[planned.id] = self._timing(planned).model_bytes
            elif keep == "best" and not self._finished[planned.cell_id]:
                kept[planned.cell_id] = self._timing(planned).model_bytes
        if not missing or self._plan.sweep.resources.checkpoint_seconds is None:
            return sum(kept.values())
        n_checkpoints = min(len(missing), max(self._layout.capacity.values()) if self._layout else 1)
        largest = max(self._timing(planned).model_bytes for planned in missing)
        return sum(kept.values()) + n_checkpoints * WEIGHT_COPIES_PER_CHECKPOINT * largest

    def _external_sets(self, planned: PlannedTrial, records: Container[str] | None = None) -> tuple[float, int]:
        """Return the seconds and bytes that the trial needs for these external sets, or for all if None."""
        dataset = self._plan.datasets[planned.row.dataset]
        ids = {each.record_for(planned.row.architecture).id: each for each in dataset.external.values()}
        sets = [each for record, each in ids.items() if records is None or record in records]
        n_images = 0 if planned.trial.tuning else sum(sum(each.counts) for each in sets)
        n_trained = TYPICAL_TRAINING_SHARE * (planned.trial.recipe.train_share or 1) * sum(dataset.counts)
        epochs = PREDICTION_COST * n_images / n_trained
        return epochs * self._timing(planned).epoch_seconds, n_images * _output_bytes(len(dataset.counts))

    def _count_lanes(self, request: ResourceRequest) -> int:
        return self._layout.capacity[self._layout.resources[request]] if self._layout else 1

    def _timing(self, planned: PlannedTrial) -> Timing:
        """Return an epoch's time and the model's size. The first trial of a workload stands for all of it."""
        if (workload := workload_of(planned)) not in self._timings:
            if earlier := self._finished[workload]:
                per_epoch = sum(run["seconds"] for run in earlier) / max(1, sum(run["epochs"] for run in earlier))
                self._timings[workload] = Timing(per_epoch, int(earlier[0]["model_bytes"]))
            else:
                self._timings[workload] = self._time_an_epoch(planned)
        return self._timings[workload]

    def _time_an_epoch(self, planned: PlannedTrial) -> Timing:
        trial, architecture = planned.trial, planned.row.architecture
        say(f"Timing {architecture} on {planned.row.dataset}")
        if self.basis == FINISHED_BASIS:
            self.basis = TIMED_BASIS
        dataset = self._plan.datasets[planned.row.dataset]
        n_features = None if trial.only_variables else dataset.preprocessing.get("features")
        if wanted := next(wanted_features(trial, dataset, ()), None):
            n_features = self._feature_timing(wanted.features, wanted.size, architecture).n_features
        hardware = Hardware("cpu", 1) if trial.frozen else self._hardware(architecture)
        with _timing_run(planned.title, self._plan):
            return time_an_epoch(trial, Dataset.open(self._home.datasets / trial.fingerprint), hardware, n_features)

    def _time_features(self, features: FeatureSet, size: tuple[int, ...], architecture: str) -> FeatureTiming:
        with _timing_run(architecture, self._plan):
            dataset = Dataset.open(self._home.datasets / features.fingerprint)
            return time_features(features, dataset, self._hardware(architecture), size)

    def _hardware(self, architecture: str) -> Hardware:
        """Return what stands for one of the architecture's lanes in a timing run."""
        cpus, gpus, _ = self._layout.resources[self._requests[architecture]] if self._layout else (1, 0, 1)
        if gpus and not usable_gpus():
            self.basis = ASSUMED_BASIS
            return Hardware("cpu", usable_cores(), share_of_absent_gpu=gpus)
        return Hardware("cuda" if gpus else "cpu", max(1, int(cpus)))


def _output_bytes(n_classes: int) -> int:
    """Return the size of one image's saved outputs: a float32 for each class, and 8 bytes for its label and id."""
    return 4 * n_classes + 8


@contextmanager
def _timing_run(title: str, plan: Plan) -> Iterator[None]:
    """Turn a failure or a hang into an InputError. These are the first steps that a plugin takes on real images."""
    with interrupted_if_stuck(f"the timing run of {title}", plan.sweep.resources.check_seconds):
        try:
            yield
        except (Exception, SystemExit) as error:
            raise InputError(f"the timing run of {title} failed: {describe_plugin_error(error)}") from error


def _features_in_use(
    plan: Plan, to_train: list[PlannedTrial], late_trials: list[LateTrial]
) -> list[tuple[PlannedTrial, WantedFeatures]]:
    """List each set of features that the remaining work needs, with one trial that needs it."""
    by_key = {}
    for planned in {each.cell_id: each for each in [*to_train, *(late.planned for late in late_trials)]}.values():
        dataset = plan.datasets[planned.row.dataset]
        for wanted in wanted_features(planned.trial, dataset, [each.fingerprint for each in dataset.external.values()]):
            by_key[wanted.features.key] = planned, wanted
    return list(by_key.values())

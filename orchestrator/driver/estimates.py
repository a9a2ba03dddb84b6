"""Estimate how long the rest of a sweep will take on one machine, and how much disk space it needs."""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from mlflow.entities import Run

from analysis.errors import InputError
from analysis.stored.runs import is_finished
from orchestrator.console import say
from orchestrator.driver.progress import workload_of
from orchestrator.driver.requests import resource_requests, training_request
from orchestrator.lanes.machine import usable_cores, usable_gpus
from orchestrator.lanes.messages import Layout
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.store.features import FeatureStore, WantedFeatures, wanted_features
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateTrial
from trainables.data.dataset import Dataset
from trainables.features.extraction import feature_sets
from trainables.features.feature_set import FeatureSet
from trainables.plugins.library import describe_plugin_error
from trainables.training.timing import PREDICTION_COST, FeatureTiming, Hardware, Timing, time_an_epoch, time_features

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
    # The metrics of each finished run are listed twice: under its cell's id, and under its dataset and architecture.
    finished: defaultdict[object, list[dict[str, float]]] = defaultdict(list)
    missing, requests = [], resource_requests(plan.sweep)
    for planned in plan.trials:
        if is_finished(runs.get(planned.id)):
            for key in (planned.cell_id, workload_of(planned.row)):
                finished[key].append(runs[planned.id].data.metrics)
        else:
            missing.append(planned)
    first_missing = {workload_of(planned.row): planned for planned in reversed(missing)}

    assumed: set[str] = set()  # the architectures whose speed could not be timed

    def hardware(architecture: str) -> Hardware:
        """Return what stands for one of the architecture's lanes in a timing run."""
        cpus, gpus, _ = layout.resources[requests[architecture]] if layout else (1, 0, 1)
        if gpus and not usable_gpus():
            assumed.add(architecture)
            return Hardware("cpu", usable_cores(), share_of_absent_gpu=gpus)
        return Hardware("cuda" if gpus else "cpu", max(1, int(cpus)))

    @cache
    def feature_timing(features: FeatureSet, architecture: str) -> FeatureTiming:
        with _timing_run(architecture, plan):
            return time_features(features, Dataset.open(home.datasets / features.fingerprint), hardware(architecture))

    @cache
    def timing(dataset: str, architecture: str) -> Timing:
        """Take an epoch's time and the model's size from finished runs, or measure them if there are none."""
        if earlier := finished[dataset, architecture]:
            per_epoch = sum(run["seconds"] for run in earlier) / max(1, sum(run["epochs"] for run in earlier))
            return Timing(per_epoch, int(earlier[0]["model_bytes"]))
        trial = first_missing[dataset, architecture].trial
        say(f"Timing {architecture} on {dataset}")
        n_features = feature_timing(feature_sets(trial)[0], architecture).n_features if trial.frozen else None
        timed_on = Hardware("cpu", 1) if trial.frozen else hardware(architecture)
        with _timing_run(first_missing[dataset, architecture].title, plan):
            return time_an_epoch(trial, Dataset.open(home.datasets / trial.fingerprint), timed_on, n_features)

    def count_lanes(planned: PlannedTrial, for_features: bool = False) -> int:
        request = requests[planned.row.architecture] if for_features else training_request(planned, requests)
        return layout.capacity[layout.resources[request]] if layout else 1

    def external_cost(planned: PlannedTrial, fingerprints: Container[str] | None = None) -> tuple[float, int]:
        """Return the seconds and bytes that the trial needs for these external sets, or for all if None."""
        dataset = plan.datasets[planned.row.dataset]
        sets = [each for each in dataset.external.values() if fingerprints is None or each.fingerprint in fingerprints]
        n_images = 0 if planned.trial.tuning else sum(sum(each.counts) for each in sets)
        epochs = PREDICTION_COST * n_images / (TYPICAL_TRAINING_SHARE * sum(dataset.counts))
        return epochs * timing(*workload_of(planned.row)).epoch_seconds, n_images * (4 * len(dataset.counts) + 8)

    low = high = longest_trial = 0.0  # in seconds
    kept_weight_bytes: dict[str, int] = {}
    disk_bytes, needed_timing_run = 0, False
    for planned in missing + tuning_runs:
        recipe, (per_epoch, model_bytes) = planned.trial.recipe, timing(*workload_of(planned.row))
        if planned.trial.tuning:
            per_epoch *= plan.sweep.splits.tuning_part or 1
        # Early stopping cannot end a trial before its first epoch and `patience` more have passed.
        min_epochs = min(recipe.max_epochs, (recipe.patience or recipe.max_epochs) + 1)
        epochs: tuple[float, float] = min_epochs, recipe.max_epochs
        if similar := finished[planned.cell_id] or finished[workload_of(planned.row)]:
            epochs = (min(max(fmean(run["epochs"] for run in similar), min_epochs), recipe.max_epochs),) * 2
        needed_timing_run |= not similar
        scoring_seconds, output_bytes = external_cost(planned)
        shortest, longest = (count * per_epoch + scoring_seconds for count in epochs)
        low, high = low + shortest / count_lanes(planned), high + longest / count_lanes(planned)
        longest_trial, disk_bytes = max(longest_trial, shortest), disk_bytes + output_bytes
        # A run saves its split, at about 2 bytes an image. For about 30% of the images (the validation and test parts)
        # it also saves one float32 output for each class, and about 8 bytes for the label and the id.
        counts = plan.datasets[planned.row.dataset].counts
        disk_bytes += BYTES_PER_RUN + int(sum(counts) * (2 + 0.3 * (4 * len(counts) + 8)))
        keep = "none" if planned.trial.tuning else plan.sweep.keep_models
        keep = "all" if keep == "best" and planned.trial.frozen else keep
        if keep == "all" or (keep == "best" and not finished[planned.cell_id]):
            kept_weight_bytes[planned.id if keep == "all" else planned.cell_id] = model_bytes
    for late in late_trials:
        seconds, output_bytes = external_cost(late.planned, late.fingerprints)
        seconds += 0 if late.run_with_weights else late.run.data.metrics["seconds"]
        low, high = low + seconds / count_lanes(late.planned), high + seconds / count_lanes(late.planned)
        longest_trial, disk_bytes = max(longest_trial, seconds), disk_bytes + output_bytes
    feature_seconds, store = 0.0, FeatureStore(home)
    for planned, wanted in _features_in_use(plan, missing + tuning_runs, late_trials):
        if n_images := sum(len(shard.rows) for shard in store.missing_shards(wanted)):
            # A view costs as much as the plain images, unless those are averaged over flips.
            features = wanted.features.model_copy(update={"view": min(wanted.features.view, 1)})
            seconds_per_image, n_features = feature_timing(features, planned.row.architecture)
            feature_seconds += n_images * seconds_per_image / count_lanes(planned, for_features=True)
            disk_bytes += 4 * n_features * wanted.n_images
    if missing and plan.sweep.resources.checkpoint_seconds is not None:
        n_checkpoints = min(len(missing), max(layout.capacity.values()) if layout else 1)
        largest_model_bytes = max(timing(*workload).model_bytes for workload in first_missing)
        disk_bytes += n_checkpoints * WEIGHT_COPIES_PER_CHECKPOINT * largest_model_bytes
    # However many lanes there are, the trials take at least as long as the longest of them.
    low, high = (feature_seconds + max(seconds, longest_trial) for seconds in (low, high))
    return Estimate(
        seconds=(low, high) if layout else None,
        disk_bytes=disk_bytes + sum(kept_weight_bytes.values()),
        basis=ASSUMED_BASIS if assumed else TIMED_BASIS if needed_timing_run else "finished trials",
    )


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

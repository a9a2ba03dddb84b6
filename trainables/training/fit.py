"""Train one trial or several together, and score external sets."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from analysis.scoring.predictions import Predictions, number_patients
from trainables.data.columns import read_columns
from trainables.data.dataset import Dataset
from trainables.data.variables import encode
from trainables.networks.placement import move_to_device, strict_float32
from trainables.outcome import Epoch, Outcome
from trainables.training.batches import BatchSource, LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.course import Course, timing
from trainables.training.network import Network
from trainables.training.stack import SMALLEST_STACK, Stack, can_stack
from trainables.training.stored_features import FeatureCases, open_views
from trainables.trial import Trial
from trainables.world import ALONE, World


def fit(
    trial: Trial,
    dataset: Dataset,
    lane_device: LaneDevice | None = None,
    keep_weights: bool = True,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    resume_from: Checkpoint | None = None,
    checkpoint_is_due: Callable[[], bool] = lambda: False,
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None,
    compile_trunk: bool = False,
    world: World = ALONE,
) -> Outcome:
    """Train a trial, restore the weights of its best epoch, and predict its validation and test parts.

    The result depends only on the trial and its dataset. Training has one stage for each of the method's losses. A
    stage ends at its last epoch, or earlier if the monitored value stops improving.

    `checkpoint_is_due` is called after each epoch from which training could resume. If it returns true,
    `on_checkpoint` gets a checkpoint. That shares its tensors with the network, so save it before the call returns.

    Every worker in `world` makes this call with the same trial and `resume_from`, and gets the same predictions. Any
    one of them can take the checkpoints alone.
    """
    course = Course(trial, dataset, lane_device or LaneDevice(), resume_from, compile_trunk, world)
    for epoch in course.epochs:
        on_epoch(epoch)  # The earlier attempt may have been cut off before it could report these epochs.
    while course.begin_next_stage():
        while not course.stage_is_over:
            with timing([course]):
                # Rank 0 decides for all, because a plugin's metric or loss may give each worker another value.
                course.add(result := world.broadcast(course.trainer.run_epoch(course.next_epoch)))
            if result is not None:
                on_epoch(result[0])
            if course.can_resume and checkpoint_is_due():
                on_checkpoint(course.checkpoint())
    return course.outcome(keep_weights)


def fit_in_stacks(
    trials: Sequence[Trial], dataset: Dataset, lane_device: LaneDevice | None = None, keep_weights: bool = True
) -> Iterator[tuple[Trial, Outcome]]:
    """Train trials that have the same `stack_key` together, and yield each as soon as it has finished.

    Each gets the outcome that `fit` would give it, except for rounding. Those that no stack suits are left out. An
    error may be that of one trial, or of a plugin's loss that does what a stack cannot, so the rest then need `fit`.
    """
    if len({trial.stack_key or trial.id for trial in trials}) > 1:
        raise ValueError("trials that are trained together need the same stack key")
    by_steps, lane_device = defaultdict(list), lane_device or LaneDevice()
    for trial in trials if len(trials) >= SMALLEST_STACK else []:
        course = Course(trial, dataset, lane_device)
        if not can_stack(course.trainer):
            return
        by_steps[math.ceil(len(course.trainer.epoch_rows(1)) / trial.recipe.batch_size)].append(course)
    for courses in by_steps.values():
        for course in _follow_together(courses) if len(courses) >= SMALLEST_STACK else []:
            outcome = course.outcome(keep_weights)
            outcome.environment["stacked"] = "true"
            yield course.trainer.trial, outcome


def _follow_together(courses: list[Course]) -> Iterator[Course]:
    """Yield each course when it is over. One that stops its first stage early waits for the others."""
    while going := [course for course in courses if course.begin_next_stage()]:
        stack = Stack([course.trainer for course in going])
        while going:
            with timing(going):
                results = stack.run_epoch([course.next_epoch for course in going])
                for course, result in zip(going, results, strict=True):
                    course.add(result)
            yield from (course for course in going if course.is_over)
            going = [course for course in going if not course.stage_is_over]
            stack.keep([course.trainer for course in going])


@torch.no_grad()
@strict_float32()
def predict_external(weights: bytes, dataset: Dataset, device: torch.device, variables: str = "") -> Predictions:
    """Return the raw outputs for all the cases of an external set. They may include values that are not finite.

    The network is rebuilt from its file of weights, even straight after training. A set therefore gets the same outputs
    whether it was there from the start or was added later, and cannot affect the training. `variables` is the hash of
    the set's file of them, if the network takes any.
    """
    samples = dataset.samples
    network = Network.from_safetensors(weights)
    move_to_device(network, device, is_plugin=network.has_plugin_backbone, only_predicts=True)
    trial, rows = network.trial, np.arange(len(samples))
    inputs = open_views(trial, dataset, is_external=True)[0] if trial.frozen else dataset.images
    source: BatchSource | FeatureCases
    if trial.frozen and trial.pool and samples.sizes:
        source = FeatureCases([inputs], samples.labels, samples.sizes, device)
    elif trial.only_variables:
        source = BatchSource(inputs, samples.labels, device)
    else:  # Each image is needed only once, so the set does not take the place of a dataset that is on the device.
        source = BatchSource(inputs, samples.labels, device, sizes=samples.sizes, depth=network.depth)
    if network.variables:
        source.variables = torch.from_numpy(encode(network.variables, read_columns(dataset, variables))).to(device)
    outputs = source.outputs(network, rows, trial.recipe).float().cpu().numpy()
    patients = number_patients(dataset.patients)
    return Predictions(network.head.kind, outputs, samples.labels, rows, samples.n_classes, patients)

"""Train and evaluate a trial's network, one epoch at a time."""

import math
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import Predictions, number_patients
from trainables.data.dataset import Dataset
from trainables.heartbeat import count_progress
from trainables.methods.objective import UNNAMED, Forward, Objective, total
from trainables.networks import cpu_rewrites
from trainables.networks.placement import strict_float32
from trainables.outcome import Epoch
from trainables.plugins.library import Library, load_method
from trainables.recipe import Recipe
from trainables.training.batches import BatchSource, LaneDevice, Thinning
from trainables.training.checkpoint import Tensors, add_prefix, select_prefix
from trainables.training.examples import draw_data, set_up, shares_of_votes
from trainables.training.measuring import MeanOverBatches, grade_in_batches
from trainables.training.network import Network
from trainables.training.replica import Replica
from trainables.training.stepping import Stepper
from trainables.trial import Trial
from trainables.world import ALONE, World

SCALER_STATE = ("scale", "_growth_tracker")  # the entries of float16's loss scaler that change during training


class Trainer:
    """Holds one trial's network, split, losses and optimiser. Call `begin_stage` before training with it."""

    def __init__(
        self,
        trial: Trial,
        dataset: Dataset,
        lane_device: LaneDevice,
        compile_trunk: bool = False,
        views: list[np.ndarray] | None = None,
        world: World = ALONE,
    ) -> None:
        dataset, self.split = draw_data(trial, dataset)
        samples, method, monitored = dataset.samples, load_method(trial), trial.recipe.monitored_metric
        self.trial, self.dataset, self.device, self._world = trial, dataset, lane_device.device, world
        lane_device.release_unused_memory()
        self.examples = set_up(trial, dataset, self.split.train, lane_device, views)
        self.network = self.examples.network
        if compile_trunk and isinstance(source := self.examples.source, BatchSource):
            portion = world.portion_of(source.largest_batch(trial.recipe), unit=self.network.depth or 1)
            self.network.compiled_batch_size = (portion.stop - portion.start) // self.network.images_per_row
            # A CUDA graph overwrites its gradients at the next batch, so they cannot be accumulated. Several workers
            # would cut it into pieces at each of their exchanges.
            self.network.uses_cuda_graphs = not trial.recipe.accumulate and world.size == 1
            lane_device.trunk_memory.adopt(self.network.trunk)
        self._transform = method.build_transform(samples.n_classes, trial.parameters)
        if trial.frozen:
            self._replica = Replica(self.network, world, of_features=self._transform)
        elif self._transform and max(samples.sizes or [1]) > self.network.images_per_row:
            raise ValueError("a transform of pixels needs one image, or one volume for a 3D trunk, in each case")
        else:
            self._replica = Replica(self.network, world, of_pixels=self._transform)
        self._patients = number_patients(dataset.patients)
        self._rule = trial.rule or method.default_rule
        self._monitored = Library(trial.plugins).metrics[monitored] if monitored else None
        self._votes = shares_of_votes(trial, dataset) if trial.recipe.votes else None
        trained = self.examples.cases[self.examples.training_rows]
        counts = np.bincount(samples.labels[trained], minlength=samples.n_classes)
        if self._votes is not None:  # Otherwise balanced weights would ignore a grade that only a minority ever gave.
            counts = self._votes[trained].sum(axis=0, dtype=np.float64)
        self.class_weights = torch.from_numpy(class_weights(counts, trial.recipe).astype(np.float32)).to(self.device)
        self._objectives = [Objective(loss, self.class_weights) for loss in method.build_losses(trial.parameters)]
        # Whether the loss of each stage gets nothing but the outputs and the labels.
        self.is_plain = [not (each.extras or self._transform or trial.recipe.votes) for each in self._objectives]

    def begin_stage(self, stage: int) -> None:
        """Start training with the method's first loss (stage 0) or its second (stage 1).

        Each stage gets a new optimiser, because an optimiser's moments are on the scale of the loss that made them.
        """
        self._stage, self._objective = stage, self._objectives[stage]
        groups = self.network.parameter_groups(len(self.split.train))
        self.stepper = Stepper(self.network, groups, self.trial.recipe, self._replica)

    @property
    def validated_network(self) -> Network:
        """The network that each epoch is judged by, and whose weights are kept: the average, if there is one."""
        return cast(Network, self.stepper.average.network) if self.stepper.average else self.network

    def state(self) -> Tensors:
        """Return the state of the network, the optimiser and the loss scaler, as named tensors for a checkpoint."""
        state, parameters = add_prefix("network.", self.network.state_dict()), self.stepper.parameters
        for index, moments in self.stepper.optimizer.state_dict()["state"].items():
            for name, value in moments.items():
                state[f"optimizer.{index}.{name}"] = (
                    value if name == "step" else cpu_rewrites.to_plain_shape(self.network, parameters[index], value)
                )
        if average := self.stepper.average:
            state |= add_prefix("average.", average.network.state_dict()) | {"steps": torch.tensor(average.steps)}
        scaler = self.stepper.scaler.state_dict()  # This is empty unless the precision is float16.
        return state | {f"scaler.{name}": torch.tensor(scaler[name]) for name in SCALER_STATE if scaler}

    def restore(self, state: Tensors) -> None:
        """Load tensors that `state` returned. Call `begin_stage` first, because it makes the optimiser."""
        self.network.load_state_dict(select_prefix("network.", state))
        if average := self.stepper.average:
            average.network.load_state_dict(select_prefix("average.", state))
            average.steps = int(state["steps"])
        optimizer, scaler = self.stepper.optimizer, self.stepper.scaler

        def match_layout(parameter: Tensor, moment: Tensor) -> Tensor:
            # A fused optimiser pairs elements by their position in memory, so a moment needs its parameter's layout.
            return torch.empty_like(parameter).copy_(cpu_rewrites.to_rewritten_shape(self.network, parameter, moment))

        moments = {
            index: {name: value if name == "step" else match_layout(parameter, value) for name, value in saved}
            for index, parameter in enumerate(self.stepper.parameters)
            if (saved := select_prefix(f"optimizer.{index}.", state).items())
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        scaler.load_state_dict(
            scaler.state_dict() | {name: value.item() for name, value in select_prefix("scaler.", state).items()}
        )

    def run_epoch(self, number: int) -> tuple[Epoch, float] | None:
        """Train for one epoch and validate. Return the epoch's record and its cost, or None if training diverged.

        The cost is the monitored value, negated if necessary so that lower is better.
        """
        self.seed_epoch(number)
        trial, rows = self.trial, self.epoch_rows(number)
        augment_generator = torch.Generator(self.device).manual_seed(trial.seed(f"augmentation {number}"))
        thinning_seed = trial.seed(f"thinning {number}")
        terms = self.train_on(
            rows, augment_generator, lambda done: trial.recipe.lr_at(number, done / len(rows)), thinning_seed
        )
        return self.end_epoch(number, terms)

    def seed_epoch(self, number: int) -> None:
        # Dropout, shuffling and augmentation each have a generator of their own, which is seeded anew for each epoch.
        # That way neither earlier trials nor a head's dropout can change which images a method sees.
        self._replica.seed(self.trial.seed(f"dropout {number}"), self.device)
        if self._transform:
            self._transform.seed(self.trial.seed(f"batch transform {number}"))

    def epoch_rows(self, number: int) -> np.ndarray:
        """Return the rows that the epoch with this number trains on, in order."""
        train, generator = (
            self.examples.training_rows,
            torch.Generator().manual_seed(self.trial.seed(f"epoch {number}")),
        )
        order = epoch_order(self.dataset.samples.labels[self.examples.cases[train]], self.trial.recipe, generator)
        return self.examples.with_random_views(train[order], generator)

    def end_epoch(self, number: int, train_terms: dict[str, float]) -> tuple[Epoch, float] | None:
        """Validate, and return what `run_epoch` does."""
        self._replica.share_buffers(self.validated_network)
        validation, val_terms = self._validate()
        train_loss, val_loss = sum(train_terms.values()), sum(val_terms.values())
        if not (math.isfinite(train_loss) and math.isfinite(val_loss) and np.isfinite(validation.outputs).all()):
            return None
        graded, cost = validation.under(self._rule, validation), val_loss
        if self._monitored is not None:
            # `score` would give kappa no value on validation images of one grade, and the first epoch would be kept.
            cost = float(self._monitored.compute(graded)) * (1 if self._monitored.lower_is_better else -1)
        epoch = Epoch(
            number,
            train_loss,
            val_loss,
            float(METRICS["qwk"].compute(graded)),
            METRICS["log_loss"].score(graded),
            self._stage + 1,
            {
                f"{curve}.{name}": value
                for curve, terms in (("train_loss", train_terms), ("val_loss", val_terms))
                for name, value in terms.items()
                if name != UNNAMED
            },
        )
        return epoch, math.inf if math.isnan(cost) else cost

    def predict(self, indices: np.ndarray, network: Network | None = None) -> Predictions:
        """Return the outputs for these cases."""
        return self._as_predictions(self._evaluate(network or self.network, indices), indices)

    @torch.no_grad()
    @strict_float32()
    def _evaluate(self, network: Network, rows: np.ndarray, before_head: bool = False) -> Tensor:
        # Some of timm's networks cache values of their weights, until they are next put into training mode.
        if network.training or network.has_trunk:
            network.train().eval()
        return self.examples.source.outputs(network, rows, self.trial.recipe, self._world, before_head=before_head)

    def _validate(self) -> tuple[Predictions, dict[str, float]]:
        """Return the outputs for the validation part, and the mean of each term of its loss."""
        network, rows = self.validated_network, self.split.validation
        if not self._objective.extras:
            validation = self.predict(rows, network)
            return validation, self._terms_of_whole(torch.from_numpy(validation.outputs).to(self.device), rows)
        features, labels = self._evaluate(network, rows, before_head=True), self.examples.source.labels(rows)
        batch_size, seed = self.trial.recipe.batch_size, self.trial.seed("validation batches")
        outputs, terms = grade_in_batches(self._objective, network.head, features, labels, batch_size, seed)
        return self._as_predictions(outputs, rows), terms

    def _as_predictions(self, outputs: Tensor, indices: np.ndarray) -> Predictions:
        samples = self.dataset.samples
        return Predictions(
            self.network.head.kind,
            outputs.float().cpu().numpy(),
            samples.labels[indices],
            indices,
            samples.n_classes,
            self._patients[indices],
        )

    def train_on(
        self,
        rows: np.ndarray,
        augment_generator: torch.Generator | None = None,
        lr_after: Callable[[int], float] | None = None,
        thinning_seed: int = 0,
    ) -> dict[str, float]:
        """Train on the cases at these rows. Return the mean of each term, or NaN if any batch's loss was not finite.

        This waits for the device only once all the batches have been sent to it.
        """
        recipe = self.trial.recipe
        thinning = Thinning(recipe.most_images_per_case, thinning_seed)
        batches = count_progress(self.examples.source.batches(rows, recipe.batch_size, self._world, thinning))
        if self._votes is not None:
            shares = torch.from_numpy(self._votes[self.examples.cases[rows]]).to(self.device).split(recipe.batch_size)
            batches = (batch._replace(labels=own) for batch, own in zip(batches, shares, strict=True))
        # A step's features, head and soft targets are not kept, so a loss that needs them is measured batch by batch.
        mean = None if self.is_plain[self._stage] else MeanOverBatches(self._objective)
        after_batch = mean.add if mean else None
        outputs, losses = self.stepper.run(batches, self.batch_loss, augment_generator, lr_after, after_batch)
        return self.training_terms(outputs, losses, rows, mean)

    def training_terms(
        self, outputs: Tensor, losses: Tensor, rows: np.ndarray, mean: MeanOverBatches | None = None
    ) -> dict[str, float]:
        """Return the mean of each term, given the outputs that these rows got in training and each batch's loss."""
        if not losses.isfinite().all():
            return {UNNAMED: math.nan}
        return mean.terms() if mean else self._terms_of_whole(outputs, rows)

    def head_inputs(self, rows: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what a frozen trial's head gets for these rows, and their labels, `size` rows at a time."""
        for batch in self.examples.source.batches(rows, size):
            yield self.network.case_features(batch.images, batch.sizes, batch.variables), batch.labels

    def batch_loss(self, forward: Forward, class_weights: Tensor | None = None) -> Tensor:
        summed = self.trial.recipe.reduction == "sum"
        return total(self._objective.terms(*forward, summed=summed, class_weights=class_weights))

    def _terms_of_whole(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        """Return the loss of all these images as one batch, since a kappa loss cannot be averaged over batches."""
        terms = self._objective.terms(outputs, self.examples.source.labels(rows))
        return {name: term.item() for name, term in terms.items()}


def class_weights(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Return a weight for each class, from the training part's class counts. The weights sum to one.

    Exponential weights are equation 13 of Barbero-Gómez et al. (2022). With `class_weights: none` that equation's
    constant is taken as zero, which makes all the weights equal.
    """
    if recipe.class_weights == "balanced":
        weights = (counts > 0) / np.maximum(counts, 1)
    else:
        weights = np.exp(-(recipe.class_weight_constant or 0) * (counts - counts.min()))
    return weights / weights.sum()


def epoch_order(labels: np.ndarray, recipe: Recipe, generator: torch.Generator) -> np.ndarray:
    """Return the indices into `labels` of the images that one epoch trains on, in order.

    Normally each image occurs once. Balanced sampling draws the same number of images with replacement, so that every
    class is equally likely.
    """
    if recipe.sampling == "balanced":
        chances = torch.from_numpy(1 / np.bincount(labels)[labels])
        order = torch.multinomial(chances, len(labels), replacement=True, generator=generator)
    else:
        order = torch.randperm(len(labels), generator=generator)
    # A last batch of a single image is dropped, because batch normalisation cannot train on it.
    return order.numpy()[:-1] if len(labels) % recipe.batch_size == 1 else order.numpy()

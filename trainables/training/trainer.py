"""One trial's network, optimiser and data, an epoch at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from analysis.scoring.metrics import METRICS, Graded
from analysis.scoring.predictions import Predictions
from trainables.data.dataset import Dataset
from trainables.data.splits import Splitter
from trainables.networks import cpu_rewrites
from trainables.outcome import Epoch
from trainables.plugins.library import Library, method_of
from trainables.training.batches import Batch, DeviceDatasets
from trainables.training.checkpoint import Tensors, prefixed, under
from trainables.training.imbalance import class_weights, epoch_order
from trainables.training.network import Network
from trainables.training.stepping import Stepper
from trainables.trial import Trial

SCALER_STATE = ("scale", "_growth_tracker")  # of float16's loss scaling


class Trainer:
    def __init__(
        self, trial: Trial, dataset: Dataset, device_datasets: DeviceDatasets, compile_trunk: bool = False
    ) -> None:
        samples, method, monitored = dataset.samples, method_of(trial), trial.recipe.monitored_metric
        self.trial, self.dataset, self.device = trial, dataset, device_datasets.device
        splitter = Splitter(samples, trial.splitting)
        self.split = (splitter.for_tuning if trial.tuning else splitter.split)(trial.split)
        self.network = Network(trial, samples.n_classes).to(self.device)
        self.n_parameters = sum(parameter.numel() for parameter in self.network.parameters())
        library = Library(trial.plugins)
        # A plugin may use its layers in ways that a rewrite cannot foresee.
        if self.device.type == "cpu" and not library.origin("BACKBONES", trial.architecture):
            cpu_rewrites.rewrite_for_cpu(self.network, dataset.images.shape[1:3])
        if compile_trunk:
            self.network.compiled_batch_size = trial.recipe.batch_size
        self._batch_source = device_datasets.of(dataset.fingerprint, dataset.images, samples.labels)
        self._losses = method.build_losses(trial.parameters)
        self._rule = trial.rule or method.default_rule
        self._monitored = library.metrics[monitored] if monitored else None
        counts = np.bincount(samples.labels[self.split.train], minlength=samples.n_classes)
        self._class_weights = self._on_device(class_weights(counts, trial.recipe).astype(np.float32))

    def begin_stage(self, stage: int) -> None:
        """With a new optimiser, since its moments are on the scale of one loss."""
        self._stage = stage
        recipe = self.trial.recipe
        self.stepper = Stepper(self.network, self.network.parameter_groups(), recipe.lr, recipe.momentum)

    def state(self) -> Tensors:
        state, parameters = prefixed("network.", self.network.state_dict()), self.stepper.parameters
        for place, moments in self.stepper.optimizer.state_dict()["state"].items():
            for name, each in moments.items():
                plain = each if name == "step" else cpu_rewrites.plain_shaped(self.network, parameters[place], each)
                state[f"optimizer.{place}.{name}"] = plain
        scaler = self.stepper.scaler.state_dict()
        return state | {f"scaler.{name}": torch.tensor(scaler[name]) for name in SCALER_STATE if scaler}

    def restore(self, state: Tensors) -> None:
        """Into the stage that has just begun."""
        self.network.load_state_dict(under("network.", state))
        optimizer, scaler = self.stepper.optimizer, self.stepper.scaler

        def like(parameter: Tensor, moment: Tensor) -> Tensor:
            # A fused optimiser pairs elements by their place in memory, so moments take their parameter's layout.
            return torch.empty_like(parameter).copy_(cpu_rewrites.tuned_shaped(self.network, parameter, moment))

        moments = {
            place: {name: each if name == "step" else like(parameter, each) for name, each in saved}
            for place, parameter in enumerate(self.stepper.parameters)
            if (saved := under(f"optimizer.{place}.", state).items())
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        scaler.load_state_dict(
            scaler.state_dict() | {name: each.item() for name, each in under("scaler.", state).items()}
        )

    def run_epoch(self, number: int) -> tuple[Epoch, float] | None:
        """The epoch's point on the curves, and the monitored value with less as better. None if it has diverged."""
        train_loss = self._train(number)
        validation = self.predict(self.split.validation)
        val_loss = self._mean_loss(self._on_device(validation.outputs), self.split.validation)
        if not (math.isfinite(train_loss) and math.isfinite(val_loss) and np.isfinite(validation.outputs).all()):
            return None
        graded, cost = Graded(validation, self._rule, validation), val_loss
        if self._monitored is not None:
            cost = graded.score(self._monitored) * (1 if self._monitored.lower_is_better else -1)
        epoch = Epoch(
            number,
            train_loss,
            val_loss,
            graded.score(METRICS["qwk"]),
            graded.score(METRICS["log_loss"]),
            self._stage + 1,
        )
        return epoch, math.inf if math.isnan(cost) else cost

    @torch.no_grad()
    def predict(self, indices: np.ndarray) -> Predictions:
        self.network.eval()
        outputs = torch.cat([self.network(images) for images, _ in self._batches(indices)])
        samples = self.dataset.samples
        return Predictions(
            self.network.head.kind,
            outputs.float().cpu().numpy(),
            samples.labels[indices],
            np.array([samples.ids[index] for index in indices]),
            samples.n_classes,
        )

    def _train(self, number: int) -> float:
        # Three streams, seeded anew for each epoch: neither earlier trials nor a head's dropout can shift the others.
        recipe, train = self.trial.recipe, self.split.train
        torch.manual_seed(self.trial.seed(f"dropout {number}"))
        shuffling = torch.Generator().manual_seed(self.trial.seed(f"epoch {number}"))
        augmenting = torch.Generator(self.device).manual_seed(self.trial.seed(f"augmentation {number}"))
        order = train[epoch_order(self.dataset.samples.labels[train], recipe, shuffling)]
        for group in self.stepper.optimizer.param_groups:
            group["lr"] = recipe.lr_at(number)
        return self.train_on(order, augmenting)

    def train_on(self, rows: np.ndarray, augmenting: torch.Generator | None = None) -> float:
        """The mean loss, or NaN if a batch's was not finite. Only at its end does this wait for the device."""
        outputs, losses = self.stepper.run(self._batches(rows), self.batch_loss, augmenting)
        return self._mean_loss(outputs, rows) if losses.isfinite().all() else math.nan

    def batch_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._loss(outputs, labels, summed=self.trial.recipe.reduction == "sum")

    def _loss(self, outputs: Tensor, labels: Tensor, summed: bool) -> Tensor:
        weights = self._class_weights[labels]
        return self._losses[self._stage](outputs, labels, weights if summed else weights / weights.sum())

    def _mean_loss(self, outputs: Tensor, rows: np.ndarray) -> float:
        """The loss of a whole part at once: the kappa loss is no average of its values on batches."""
        return self._loss(outputs, self._batch_source.labels(rows), summed=False).item()

    def _batches(self, rows: np.ndarray) -> Iterator[Batch]:
        return self._batch_source.batches(rows, self.trial.recipe.batch_size)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

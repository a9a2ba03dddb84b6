"""One trial's network, optimiser and data, an epoch at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from analysis.metrics import METRICS, Graded
from analysis.predictions import Predictions
from trainables.checkpoint import Tensors, prefixed, under
from trainables.data.dataset import Dataset
from trainables.data.splits import Splitter
from trainables.imbalance import class_weights, epoch_order
from trainables.library import Library, method_of
from trainables.network import Network
from trainables.outcome import Epoch
from trainables.trial import Trial


class Training:
    def __init__(self, trial: Trial, dataset: Dataset, device: torch.device) -> None:
        samples, method, monitored = dataset.samples, method_of(trial), trial.recipe.monitored_metric
        self.trial, self.dataset, self.device = trial, dataset, device
        self.split = Splitter(samples, trial.splitting).split(trial.split)
        self.network = Network(trial, samples.n_classes).to(device)
        self._losses = method.build_losses(trial.parameters)
        self._rule = trial.rule or method.default_rule
        self._monitored = Library(trial.plugins).metrics[monitored] if monitored else None
        counts = np.bincount(samples.labels[self.split.train], minlength=samples.n_classes)
        self._class_weights = self._on_device(class_weights(counts, trial.recipe).astype(np.float32))

    def begin_stage(self, stage: int) -> None:
        """With a new optimiser, since its moments are on the scale of one loss."""
        recipe, groups = self.trial.recipe, self.network.parameter_groups()
        self._stage = stage
        self.optimizer: torch.optim.Optimizer
        if recipe.optimizer == "sgd":
            momentum = recipe.momentum or 0
            self.optimizer = torch.optim.SGD(groups, recipe.lr, momentum, nesterov=momentum > 0, fused=True)
        else:
            self.optimizer = torch.optim.Adam(groups, recipe.lr, fused=True)

    def state(self) -> Tensors:
        state = prefixed("network.", self.network.state_dict())
        for place, moments in self.optimizer.state_dict()["state"].items():
            state |= prefixed(f"optimizer.{place}.", {name: each for name, each in moments.items() if each is not None})
        return state

    def restore(self, state: Tensors) -> None:
        """Into the stage that has just begun."""
        self.network.load_state_dict(under("network.", state))
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        moments = {
            # A fused optimiser pairs elements by their place in memory, so moments take their parameter's layout.
            place: {name: each if name == "step" else torch.empty_like(parameter).copy_(each) for name, each in saved}
            for place, parameter in enumerate(parameters)
            if (saved := under(f"optimizer.{place}.", state).items())
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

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
        outputs = torch.cat([self.network(self._images(batch)) for batch in self._batches(indices)])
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
        for group in self.optimizer.param_groups:
            group["lr"] = recipe.lr_at(number)
        self.network.train()
        seen, losses = [], []
        for batch in self._batches(order):
            outputs = self.network(self._images(batch), augmenting)
            loss = self._loss(outputs, batch, summed=recipe.reduction == "sum")
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            seen.append(outputs.detach())
            losses.append(loss.detach())
        return self._mean_loss(torch.cat(seen), order) if torch.stack(losses).isfinite().all() else math.nan

    def _loss(self, outputs: Tensor, indices: np.ndarray, summed: bool) -> Tensor:
        labels = self._on_device(self.dataset.samples.labels[indices])
        weights = self._class_weights[labels]
        return self._losses[self._stage](outputs, labels, weights if summed else weights / weights.sum())

    def _mean_loss(self, outputs: Tensor, indices: np.ndarray) -> float:
        """The loss of a whole part at once: the kappa loss is no average of its values on batches."""
        return self._loss(outputs, indices, summed=False).item()

    def _batches(self, indices: np.ndarray) -> list[np.ndarray]:
        size = self.trial.recipe.batch_size
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _images(self, indices: np.ndarray) -> Tensor:
        return self._on_device(self.dataset.images[indices])

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

"""The one training loop. A trial is a plain function of its settings and its dataset."""

import math
import platform
import time
from collections.abc import Callable
from importlib import metadata

import numpy as np
import torch
from torch import Tensor

from analysis import metrics
from analysis.predictions import Predictions
from trainables.data.dataset import Dataset
from trainables.data.splits import Splitter
from trainables.losses import class_weights
from trainables.methods import METHODS
from trainables.network import Network
from trainables.outcome import Epoch, Outcome
from trainables.trial import Trial


def fit(
    trial: Trial,
    dataset: Dataset,
    device: str = "cpu",
    keep_weights: bool = True,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Outcome:
    """Train until the validation loss stops improving, restore the best weights, and predict."""
    if dataset.fingerprint != trial.fingerprint:
        raise ValueError(f"the trial is for dataset {trial.fingerprint}, not {dataset.fingerprint}")
    started = time.perf_counter()
    training = Training(trial, dataset, torch.device(device))
    network, split, recipe = training.network, training.split, trial.recipe

    epochs: list[Epoch] = []
    best_epoch, best_loss, best_weights = 0, math.inf, _copy_weights(network)
    diverged_at = None
    for number in range(1, recipe.max_epochs + 1):
        epoch = training.run_epoch(number)
        if epoch is None:
            diverged_at = number
            break
        epochs.append(epoch)
        on_epoch(epoch)
        if epoch.val_loss < best_loss:
            best_epoch, best_loss, best_weights = number, epoch.val_loss, _copy_weights(network)
        elif recipe.patience is not None and number - best_epoch >= recipe.patience:
            break
    network.load_state_dict(best_weights)

    return Outcome(
        epochs=epochs,
        best_epoch=best_epoch,
        diverged_at=diverged_at,
        split=split,
        validation=training.predict(split.validation),
        test=training.predict(split.test) if len(split.test) else None,
        seconds=time.perf_counter() - started,
        weights=network.to_safetensors() if keep_weights else None,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        model_bytes=sum(tensor.nbytes for tensor in best_weights.values()),
        environment=_environment(training.device),
    )


class Training:
    """One trial's network, optimiser and data, an epoch at a time."""

    def __init__(self, trial: Trial, dataset: Dataset, device: torch.device) -> None:
        samples = dataset.samples
        self.trial, self.dataset, self.device = trial, dataset, device
        self.method = METHODS[trial.method]
        self.split = Splitter(samples, trial.splitting).split(trial.split)
        self.network = Network(trial, samples.n_classes).to(device)
        self.optimizer = torch.optim.Adam(self.network.parameter_groups(), lr=trial.recipe.lr, fused=True)
        counts = np.bincount(samples.labels[self.split.train], minlength=samples.n_classes)
        self.class_weights = self._on_device(class_weights(counts, trial.recipe).astype(np.float32))

    def run_epoch(self, number: int) -> Epoch | None:
        """Train once on every training image, then validate. None if the trial has diverged."""
        train_loss = self._train(number)
        validation = self.predict(self.split.validation)
        val_loss = self._mean_loss(self._on_device(validation.outputs), self.split.validation)
        if not (math.isfinite(train_loss) and math.isfinite(val_loss) and np.isfinite(validation.outputs).all()):
            return None
        graded = metrics.Graded(validation, self.method.rule)
        return Epoch(number, train_loss, val_loss, float(metrics.qwk(graded)), float(metrics.log_loss(graded)))

    @torch.no_grad()
    def predict(self, indices: np.ndarray) -> Predictions:
        self.network.eval()
        outputs = torch.cat([self.network(self._images(batch)) for batch in self._batches(indices)])
        samples = self.dataset.samples
        return Predictions(
            self.network.head.kind,
            outputs.cpu().numpy(),
            samples.labels[indices],
            np.array([samples.ids[index] for index in indices]),
            samples.n_classes,
        )

    def _train(self, number: int) -> float:
        # Seeded anew for each epoch, so that neither earlier trials nor the method's head shift the random stream.
        torch.manual_seed(self.trial.seed(f"epoch {number}"))
        order = self.split.train[torch.randperm(len(self.split.train)).numpy()]
        if len(order) % self.trial.recipe.batch_size == 1:
            order = order[:-1]  # batch normalisation cannot train on one image
        self.network.train()
        seen = []
        for batch in self._batches(order):
            outputs = self.network(self._images(batch))
            self.optimizer.zero_grad()
            self._loss(outputs, batch, self.trial.recipe.reduction).backward()
            self.optimizer.step()
            seen.append(outputs.detach())
        return self._mean_loss(torch.cat(seen), order)

    def _loss(self, outputs: Tensor, indices: np.ndarray, reduction: str) -> Tensor:
        labels = self._on_device(self.dataset.samples.labels[indices])
        weights = self.class_weights[labels]
        return self.method.loss(outputs, labels, weights if reduction == "sum" else weights / weights.sum())

    def _mean_loss(self, outputs: Tensor, indices: np.ndarray) -> float:
        """The loss of a whole part at once: the kappa loss is no average of its values on batches."""
        return self._loss(outputs, indices, "mean").item()

    def _batches(self, indices: np.ndarray) -> list[np.ndarray]:
        size = self.trial.recipe.batch_size
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _images(self, indices: np.ndarray) -> Tensor:
        return self._on_device(self.dataset.images[indices])

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _copy_weights(network: Network) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def _environment(device: torch.device) -> dict[str, str]:
    return {
        "version.python": platform.python_version(),
        **{f"version.{name}": metadata.version(name) for name in ("torch", "torchvision", "numpy")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": str(torch.get_num_threads()),
    }

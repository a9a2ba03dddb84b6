"""Try a method, a backbone or a metric on made-up input, so that one that cannot work is refused before training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from analysis.errors import InputError
from analysis.scoring.decisions import OutputKind
from analysis.scoring.metrics import Metric
from analysis.scoring.predictions import Predictions
from trainables.networks.backbones import Backbone
from trainables.networks.blocks import blocks_of
from trainables.networks.transformers import adapt_to_size, published_size
from trainables.plugins.library import describe_plugin_error, load_method
from trainables.trial import Trial

N_IMAGES, N_CLASSES, N_FEATURES = 8, 4, 6
OUTPUT_SHAPES: dict[OutputKind, tuple[int, ...]] = {
    "distribution": (N_IMAGES, N_CLASSES),
    "exceedance": (N_IMAGES, N_CLASSES - 1),
    "score": (N_IMAGES,),
}


@contextmanager
def _dry_run(failure_message: str) -> Iterator[None]:
    """Run a block with a fixed, temporary seed, and turn any error into an InputError that starts with the message."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure_message}: {describe_plugin_error(error)}") from error


def try_method(trial: Trial) -> None:
    """Raise InputError unless the trial's head gives the outputs that it declares and its losses accept them."""
    method = load_method(trial)
    with _dry_run(f"it fails on {N_IMAGES} made-up images of {N_CLASSES} classes"):
        head = method.build_head(Backbone(trunk=torch.nn.Identity, features=N_FEATURES), N_CLASSES, trial.parameters)
        outputs = head(torch.randn(N_IMAGES, N_FEATURES))
        if outputs.shape != OUTPUT_SHAPES[method.kind]:
            raise InputError(
                f"a head of kind {method.kind} must give outputs of shape {OUTPUT_SHAPES[method.kind]}, "
                f"not {tuple(outputs.shape)}"
            )
        if method.kind == "distribution" and not outputs.logsumexp(dim=1).abs().max() < 1e-3:
            raise InputError("a head of kind distribution must give log-probabilities, as `log_softmax` does")
        for loss in method.build_losses(trial.parameters):
            value = loss(outputs, torch.arange(N_IMAGES) % N_CLASSES, torch.ones(N_IMAGES))
            if not (isinstance(value, torch.Tensor) and value.ndim == 0 and value.requires_grad):
                raise InputError("a loss must return one number with a gradient, such as `weights @ per_image`")


@cache
def try_backbone(backbone: Backbone, name: str, height: int, width: int) -> None:
    """Raise InputError unless the backbone can take images of this size.

    A backbone that states its smallest side is not run. Any other must give as many features as it declares.
    """
    if backbone.smallest_side is not None:
        if min(height, width) < backbone.smallest_side:
            raise InputError(
                f"images of {height} x {width} pixels are too small for {name}. "
                f"Give the dataset `size: {backbone.smallest_side}` or more."
            )
        return
    with _dry_run(f"the trunk of {name} cannot be built"):
        trunk = backbone.trunk()
    refusal = f"{name} cannot take images of {height} x {width} pixels (the dataset's `size`, or the crop)"
    if (usual := published_size(trunk)) and usual != (height, width):
        refusal += f", and was built for {usual[0]} x {usual[1]}"
    with _dry_run(refusal), torch.no_grad():
        adapt_to_size(trunk, (height, width))
        shape = tuple(trunk.eval()(torch.zeros(2, 3, height, width)).shape)
    if shape != (2, backbone.features):
        raise InputError(
            f"the trunk of {name} gives outputs of shape {shape} for two images, but its `features` is "
            f"{backbone.features}. A trunk must give one row of `features` numbers for each image."
        )


@cache
def try_training_blocks(backbone: Backbone, name: str, n_trained: int) -> None:
    """Raise InputError if the trunk has fewer blocks than are to be trained."""
    with _dry_run(f"the trunk of {name} cannot be built"):
        n_blocks = len(blocks_of(backbone.trunk()))
    if n_trained > n_blocks:
        raise InputError(f"`train_blocks` is {n_trained}, but {name} has only {n_blocks}, counting its stem")


def find_loaded_weights(backbone: Backbone, name: str) -> dict[str, torch.Tensor]:
    """Return the tensors that a plugin's trunk loads, which are those that no seed changes. It may load none.

    Every trunk has some that start as zeros and ones, so the others alone decide whether it loads any.
    """
    with _dry_run(f"the trunk of {name} cannot be built"):
        first, second = (backbone.trunk() for _ in range(2))
        again = second.state_dict()
        fixed = {
            key: tensor
            for key, tensor in first.state_dict().items()
            if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and tensor.equal(again[key])
        }
    return fixed if any(key in fixed and len(each.unique()) > 2 for key, each in first.named_parameters()) else {}


def try_metric(name: str, metric: Metric) -> None:
    """Raise InputError unless the metric can score some made-up predictions."""
    with _dry_run(f"the metric {name} fails on made-up predictions"):
        outputs = torch.randn(OUTPUT_SHAPES["distribution"]).log_softmax(dim=1).numpy()
        labels = np.arange(N_IMAGES) % N_CLASSES
        metric.score(Predictions("distribution", outputs, labels, labels.astype(str), N_CLASSES).under("mode"))

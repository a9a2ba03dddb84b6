"""A backbone's trunk joined to a method's head, and the file that stores its weights."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from trainables.data.variables import Variable
from trainables.heartbeat import count_progress
from trainables.methods.heads import Head
from trainables.networks.backbones import Backbone, Block
from trainables.networks.pipeline import Pipeline
from trainables.networks.pooling import POOLINGS, Neck
from trainables.networks.trunks import blocks_of, is_weight
from trainables.plugins.library import Library, load_backbone, load_method
from trainables.recipe import input_size
from trainables.training.checkpoint import Tensors, copy_for_saving
from trainables.training.weights_header import WEIGHTS_FORMAT_VERSION, metadata_of, read_trial
from trainables.trial import NO_TRUNK, Trial
from trainables.weights.stored import NORMALISATION_KEY, StartingWeights, Trunk, build_trunk
from trainables.world import Portion

ROWS_PER_CHUNK = 4096
# A feature that hardly varies in the training part would become huge on an image where it does. Its standard deviation
# is therefore taken to be at least this share of the features' mean standard deviation.
SMALLEST_RELATIVE_DEVIATION = 0.05
FROZEN_VARIABLE_SCALE = 3.0


class FeatureScaler(Neck):
    """Gives each feature a mean of 0 and a variance of 1 / features, so that a typical image's vector has length 1.

    At that length a step of Adam changes the outputs through the weights about as much as it changes a bias, threshold
    or temperature. One learning rate therefore suits every head, and every number of features.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, features: np.ndarray, training_rows: np.ndarray, further_variance: Any = 0) -> None:
        """Measure the means and variances on the training rows alone, a chunk at a time."""
        if not len(self.mean):  # A baseline has only variables.
            return
        chunks = np.array_split(training_rows, math.ceil(len(training_rows) / ROWS_PER_CHUNK))
        mean = sum(features[rows].sum(axis=0, dtype=np.float64) for rows in chunks) / len(training_rows)
        variance = sum(np.square(features[rows] - mean).sum(axis=0) for rows in chunks) / len(training_rows)
        deviation = np.sqrt(variance + further_variance)
        deviation = np.maximum(deviation, SMALLEST_RELATIVE_DEVIATION * deviation.mean() or 1)
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(1 / (deviation * math.sqrt(len(deviation)))))

    def fit_to_images(self, cases: Sequence[Tensor], training_rows: np.ndarray) -> None:
        """Measure the means and variances over the images of the training cases. Each case counts the same."""
        means, within_cases = [], torch.zeros(len(self.mean), dtype=torch.float64)
        for row in count_progress(training_rows):
            means.append(cases[row].mean(dim=0))
            for chunk in cases[row].split(ROWS_PER_CHUNK):
                within_cases += (chunk - means[-1]).square_().sum(dim=0) / len(cases[row])
        self.fit(torch.stack(means).numpy(), np.arange(len(means)), within_cases.numpy() / len(means))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

    def folded_into(self, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        weight = layer.weight * self.scale
        return weight, layer.bias - weight @ self.mean


class Network(Pipeline):
    """The network of one trial. Building it seeds torch's global generator, anew for each of its parts.

    On a given split, every method therefore starts from the same trunk. `size` is that of the packed images, or of
    their volumes if the trunk takes those. `depth` is the number of slices in a volume, whatever the trunk.

    A frozen trial also needs `n_features`. It is trained without its trunk, and then takes features in place of images.
    A trial that names variables needs the `variables` that were fitted to its training cases.
    """

    head: Head

    def __init__(
        self,
        trial: Trial,
        n_classes: int,
        size: tuple[int, ...] | None = None,
        weights: StartingWeights | None = None,
        *,
        n_features: int | None = None,
        has_trunk: bool = True,
        depth: int | None = None,
        variables: Sequence[Variable] = (),
    ) -> None:
        recipe, trunk, neck = trial.recipe, Trunk(nn.Identity(), None), None
        has_trunk = has_trunk and trial.architecture != NO_TRUNK
        takes_volumes = has_trunk and size is not None and len(size) == 3
        if has_trunk:
            backbone = load_backbone(trial)
            torch.manual_seed(trial.seed("trunk"))
            trunk = build_trunk(backbone, size and input_size(size, recipe.augment), weights, bool(trial.frozen))
        if n_features is not None:
            # A frozen trunk's head is linear. The architecture's own hidden layers would overfit fixed features.
            backbone, neck = Backbone(trunk=nn.Identity, features=n_features), FeatureScaler(n_features)
        torch.manual_seed(trial.seed("pooling"))
        pooling = POOLINGS[trial.pool](backbone.features) if trial.pool else None
        n_inputs = sum(variable.width for variable in variables)
        torch.manual_seed(trial.seed("head"))
        super().__init__(
            trunk.module,
            _build_head(trial, backbone, n_classes, n_inputs),
            neck=neck,
            pooling=pooling,
            precision=recipe.precision if has_trunk else "float32",
            augmentation=recipe.augment,
            standardize=recipe.standardize,
            normalisation=trunk.normalisation,
            average_flips=recipe.average_flips,
            depth=size[0] if size and takes_volumes else depth,
            takes_volumes=takes_volumes,
            n_variable_inputs=n_inputs,
            variable_scale=_variable_scale(trial, backbone.features),
        )
        self.trial, self._backbone, self.has_trunk, self.variables = trial, backbone, has_trunk, tuple(variables)
        self._shape = {"n_classes": n_classes, "size": size, "n_features": n_features, "depth": depth}

    @property
    def has_plugin_backbone(self) -> bool:
        return Library(self.trial.plugins).plugin_that_added("BACKBONES", self.trial.architecture) is not None

    def freeze_early_blocks(self) -> None:
        """Stop training all of the trunk but its last `train_blocks` blocks, if that is set."""
        if n_trained := self.trial.recipe.train_blocks:
            for parameter in chain.from_iterable(blocks_of(self.trunk, self.takes_volumes)[:-n_trained]):
                parameter.requires_grad_(False)

    def features(
        self, images: torch.Tensor, augment_generator: torch.Generator | None = None, portion: Portion | None = None
    ) -> torch.Tensor:
        return super().features(images, augment_generator, portion) if self.has_trunk else images

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Blocks that are not trained stay in evaluation mode, so their running statistics stay too."""
        super().train(mode)
        for module in self.trunk.modules() if mode and self.trial.recipe.train_blocks else ():
            if (parameters := list(module.parameters())) and not any(each.requires_grad for each in parameters):
                module.eval()
        return self

    def parameter_groups(self, n_training_images: int) -> list[dict[str, Any]]:
        """Return the optimiser's groups: for each learning rate, one with weight decay and then one without."""
        recipe, is_decayed = self.trial.recipe, self._weight_decay_test()
        lr_factors: dict[int, float] = {}  # by the id of each parameter that has a rate of its own
        if self.pooling and self.trial.frozen:
            lr_factors |= dict.fromkeys(map(id, self.pooling.parameters()), self.pooling.frozen_lr_factor)
        if recipe.trunk_lr_factor or recipe.layer_decay:
            for depth, block in enumerate(reversed(blocks_of(self.trunk, self.takes_volumes))):
                factor = (recipe.trunk_lr_factor or 1) * (recipe.layer_decay or 1) ** (depth + 1)
                lr_factors |= dict.fromkeys(map(id, block), factor)
        decay = recipe.weight_decay_for(n_training_images)
        groups: dict[float, list[dict[str, Any]]] = {}
        for parameter in self.parameters():
            if parameter.requires_grad or not recipe.train_blocks:
                factor = lr_factors.get(id(parameter), 1)
                decayed, plain = groups.setdefault(
                    factor,
                    [{"params": [], "lr_factor": factor, "weight_decay": each} for each in (decay, 0)],
                )
                (decayed if is_decayed(parameter) else plain)["params"].append(parameter)
        return [group for pair in groups.values() for group in pair]

    def _weight_decay_test(self) -> Callable[[nn.Parameter], bool]:
        """Return a function that says whether a parameter has weight decay.

        Those that a head adds outside its blocks, such as thresholds, never do. With AdamW, neither do biases,
        normalisation layers or a transformer's embeddings, as is usual.
        """
        blocks = [module for module in self.head.modules() if isinstance(module, Block)]
        is_adamw = self.trial.recipe.optimizer == "adamw"
        only_hidden = self._backbone.decays_hidden_layers_only and not is_adamw
        modules = [block.hidden for block in blocks] if only_hidden else [self.trunk, *blocks]
        modules += [self.pooling] if self.pooling and not only_hidden else []
        decayed = {id(parameter) for module in modules for parameter in module.parameters()}
        return lambda parameter: id(parameter) in decayed and (is_weight(parameter, self.takes_volumes) or not is_adamw)

    def copy_weights(self) -> Tensors:
        """Return a copy of the state dict that further training will not change. It stays on the same device."""
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    @classmethod
    def from_safetensors(cls, content: bytes) -> Self:
        """Rebuild a network from the bytes that `to_safetensors` gave. It is on the CPU and in evaluation mode."""
        read_trial(content)  # This refuses a later format.
        return cls.restore(metadata_of(content), safetensors.torch.load(content))

    @classmethod
    def restore(cls, metadata: dict[str, str], tensors: Tensors) -> Self:
        shape = {key: json.loads(metadata.get(key, "null")) for key in ("n_classes", "size", "n_features", "depth")}
        shape["size"] = shape["size"] and tuple(shape["size"])
        shape["variables"] = [Variable(**each) for each in json.loads(metadata.get("variables", "[]"))]
        has_trunk = json.loads(metadata.get("has_trunk", "true"))
        with torch.random.fork_rng(devices=[]):  # Building a network would otherwise reseed the caller's generator.
            network = cls(Trial.model_validate_json(metadata["trial"]), **shape, has_trunk=has_trunk)
        network.normalisation = tensors.get(NORMALISATION_KEY)
        network.load_state_dict(tensors)
        return network.eval()

    def with_trunk(self, weights: StartingWeights) -> Self:
        """Return a frozen trial's whole network, from this head and the weights that its features came from."""
        shape: dict[str, Any] = self._shape
        with torch.random.fork_rng(devices=[]):
            whole = type(self)(self.trial, weights=weights, variables=self.variables, **shape)
        whole.neck, whole.pooling, whole.head = self.neck, self.pooling, self.head
        return whole.eval()

    @property
    def metadata(self) -> dict[str, str]:
        """What is needed to build the network again."""
        shape = {key: json.dumps(value) for key, value in (self._shape | {"has_trunk": self.has_trunk}).items()}
        if self.variables:
            shape["variables"] = json.dumps([asdict(variable) for variable in self.variables])
        return {"format_version": str(WEIGHTS_FORMAT_VERSION), "trial": self.trial.model_dump_json(), **shape}

    def to_safetensors(self) -> bytes:
        return safetensors.torch.save(copy_for_saving(self.state_dict()), self.metadata)


def _variable_scale(trial: Trial, n_features: int) -> float:
    """Return the factor that keeps a few variables from being drowned by hundreds of features.

    A trained trunk's features are each about 1. A variable gets their whole length, and so is learnt as fast as all of
    them. Stored features have a length of 1 together, and a strong weight decay. A variable is large enough to need
    only a small weight, which that decay hardly shrinks.
    """
    return FROZEN_VARIABLE_SCALE * max(1, trial.recipe.weight_decay or 0) if trial.frozen else math.sqrt(n_features)


def _build_head(trial: Trial, backbone: Backbone, n_classes: int, n_variable_inputs: int) -> Head:
    """Build a head that takes further inputs after the features. Those are large, so their weights start at zero."""
    if not n_variable_inputs:
        return load_method(trial).build_head(backbone, n_classes, trial.parameters)
    wider = replace(backbone, features=backbone.features + n_variable_inputs)
    head = load_method(trial).build_head(wider, n_classes, trial.parameters)
    for block in (module for module in head.modules() if isinstance(module, Block)):
        first = next(layer for layer in block.modules() if isinstance(layer, nn.Linear))
        if first.in_features == wider.features:
            nn.init.zeros_(first.weight[:, backbone.features :])
    return head

"""Make a backbone from the name of any torchvision or timm classifier."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from analysis.errors import InputError, describe_unknown
from trainables.networks.backbones import Backbone
from trainables.trial import TIMM_PREFIX

OWN_WEIGHTS_ADVICE = "Name a checkpoint with `weights: FILE`, or set `pretrained: false` for random weights."
# A torchvision network keeps its final layers in one of these attributes.
CLASSIFIER_ATTRIBUTES = ("fc", "classifier", "heads", "head")
# These two networks have auxiliary classifiers on their middle layers. The options switch those off, because they need
# a loss of their own, which no method here has.
CONSTRUCTOR_OPTIONS = {name: {"aux_logits": False, "init_weights": True} for name in ("googlenet", "inception_v3")}


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


@cache
def torchvision_backbone(name: str) -> Backbone:
    """Make a backbone from a torchvision classifier.

    The trunk ends before the classifier's first linear layer. The layers from there on are the fully connected block.
    """

    def build_trunk_and_block() -> tuple[nn.Module, list[nn.Module]]:
        from torchvision import models

        network = models.get_model(name, weights=None, **CONSTRUCTOR_OPTIONS.get(name, {}))
        attribute = next(candidate for candidate in CLASSIFIER_ATTRIBUTES if hasattr(network, candidate))
        layers = [layer for layer in getattr(network, attribute).modules() if not any(layer.children())]
        first_linear = next((index for index, layer in enumerate(layers) if isinstance(layer, nn.Linear)), None)
        if first_linear is None:
            raise InputError(
                f"{name} has no fully connected classifier that a method's head could replace. "
                "Choose another architecture."
            )
        setattr(network, attribute, nn.Sequential(*layers[:first_linear]))
        return network, layers[first_linear:]

    block = build_trunk_and_block()[1]
    hidden: list[int | Callable[[], nn.Module]] = [
        layer.out_features if isinstance(layer, nn.Linear) else partial(copy.deepcopy, layer) for layer in block[:-1]
    ]
    assert isinstance(block[0], nn.Linear)
    return Backbone(trunk=lambda: build_trunk_and_block()[0], features=block[0].in_features, hidden=tuple(hidden))


def timm_name(name: str, pretrained: bool, has_own_weights: bool = False) -> str:
    """Check the name of a timm architecture, and return the name that goes into a trial.

    A pretrained architecture's name gets the tag of its weights, such as ".a1_in1k". Otherwise a new default in timm
    could change a trial's result without changing its id.
    """
    import timm

    model = name.removeprefix(TIMM_PREFIX)
    architecture = model.partition(".")[0]
    if ":" in model or not timm.is_model(architecture):
        raise InputError(describe_unknown("timm model", model, timm.list_models()))
    # CLIP's weights fit both of these, but work only with the activation with which they were trained.
    quick = architecture.replace("_clip_", "_clip_quickgelu_")
    if has_own_weights and model == architecture and quick != architecture and timm.is_model(quick):
        raise InputError(
            f"a checkpoint does not say which activation it was trained with. For QuickGELU, which OpenAI's CLIP has, "
            f"write {TIMM_PREFIX}{quick}. For GELU, add the tag of the published weights that it comes from."
        )
    if not pretrained and model == architecture:
        return name
    if not (pretrained or has_own_weights):
        raise InputError(
            f"{name} names pretrained weights. Add `pretrained: true`, or write {TIMM_PREFIX}{architecture}."
        )
    if not (pretrained_names := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(f"{name} has no published weights. {OWN_WEIGHTS_ADVICE}")
    chosen = model if model != architecture else f"{model}.{timm.get_pretrained_cfg(model).tag}"  # type: ignore[union-attr]
    if chosen not in pretrained_names:
        raise InputError(describe_unknown("pretrained weights", chosen, pretrained_names))
    if timm.list_pretrained(twin := chosen.replace("_clip_", "_clip_quickgelu_")) and twin != chosen:
        raise InputError(f"{chosen} was trained with the activation QuickGELU. Write {TIMM_PREFIX}{twin}.")
    return TIMM_PREFIX + chosen


@cache
def timm_backbone(name: str) -> Backbone:
    """Make a backbone from a timm network. The network is run once, to count the features that it gives."""
    import timm

    trunk = partial(timm.create_model, name.removeprefix(TIMM_PREFIX), num_classes=0)
    try:
        example = trunk().eval()
    except Exception as error:  # timm's networks raise many types of error.
        raise InputError(f"cannot build {name}: {error}") from error
    settings: Any = example.pretrained_cfg
    with torch.no_grad():
        features = example(torch.zeros(1, 3, *settings["input_size"][1:])).shape[1]
    return Backbone(trunk=trunk, features=features)

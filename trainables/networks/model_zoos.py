"""Backbones by name, from torchvision and from timm."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from analysis.errors import InputError, describe_unknown
from trainables.networks.backbones import Backbone

TIMM_PREFIX = "timm/"
CLASSIFIER_NAMES = ("fc", "classifier", "heads", "head")
# Their extra classifiers half way up are trained by a loss of their own, which no method here has.
WITHOUT_SIDE_OUTPUTS = {name: {"aux_logits": False, "init_weights": True} for name in ("googlenet", "inception_v3")}


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


@cache
def torchvision_backbone(name: str) -> Backbone:
    """The trunk ends before the classifier's first linear layer; the rest is the fully connected block."""

    def cut() -> tuple[nn.Module, list[nn.Module]]:
        from torchvision import models

        network = models.get_model(name, weights=None, **WITHOUT_SIDE_OUTPUTS.get(name, {}))
        attribute = next(each for each in CLASSIFIER_NAMES if hasattr(network, each))
        layers = [layer for layer in getattr(network, attribute).modules() if not any(layer.children())]
        first = next((place for place, layer in enumerate(layers) if isinstance(layer, nn.Linear)), None)
        if first is None:
            raise InputError(f"{name} has no fully connected classifier to put a head in place of")
        setattr(network, attribute, nn.Sequential(*layers[:first]))
        return network, layers[first:]

    block = cut()[1]
    hidden: list[int | Callable[[], nn.Module]] = [
        layer.out_features if isinstance(layer, nn.Linear) else partial(copy.deepcopy, layer) for layer in block[:-1]
    ]
    assert isinstance(block[0], nn.Linear)
    return Backbone(trunk=lambda: cut()[0], features=block[0].in_features, hidden=tuple(hidden))


def timm_name(name: str, pretrained: bool) -> str:
    """With the tag of its weights, so that a new default in timm cannot change a trial under the same id."""
    try:
        import timm
    except ImportError:
        raise InputError(f"{name} needs another library: pip install timm") from None
    model = name.removeprefix(TIMM_PREFIX)
    architecture = model.partition(".")[0]
    if ":" in model or not timm.is_model(architecture):
        raise InputError(describe_unknown("timm model", model, timm.list_models()))
    if not pretrained:
        if model != architecture:
            raise InputError(
                f"{name} names pretrained weights. Add `pretrained: true`, or write {TIMM_PREFIX}{architecture}."
            )
        return name
    tagged = timm.list_pretrained(f"{architecture}.*")
    chosen = model if model != architecture else f"{model}.{timm.get_pretrained_cfg(model).tag}"  # type: ignore[union-attr]
    if chosen not in tagged:
        raise InputError(describe_unknown("pretrained weights", chosen, tagged))
    return TIMM_PREFIX + chosen


@cache
def timm_backbone(name: str, pretrained: bool) -> Backbone:
    import timm

    trunk = partial(timm.create_model, name.removeprefix(TIMM_PREFIX), pretrained=pretrained, num_classes=0)
    try:
        example = trunk().eval()
    except Exception as error:  # the hub's client has many kinds of its own
        raise InputError(f"cannot load {name}: {error}") from error
    settings: Any = example.pretrained_cfg
    with torch.no_grad():
        features = example(torch.zeros(1, 3, *settings["input_size"][1:])).shape[1]
    return Backbone(
        trunk=trunk, features=features, normalisation=(settings["mean"], settings["std"]) if pretrained else None
    )

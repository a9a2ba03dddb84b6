"""Make a backbone from the name of any torchvision or timm classifier. Those for videos take volumes."""

import copy
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from analysis.errors import InputError, describe_unknown
from trainables.networks.backbones import Backbone
from trainables.networks.trunks import built_size, require_whole_patches
from trainables.trial import TIMM_PREFIX

OWN_WEIGHTS_ADVICE = "Name a checkpoint with `weights: FILE`, or set `pretrained: false` for random weights."
# A torchvision network keeps its final layers in one of these attributes.
CLASSIFIER_ATTRIBUTES = ("fc", "classifier", "heads", "head")
# These two networks have auxiliary classifiers on their middle layers. The options switch those off, because they need
# a loss of their own, which no method here has.
CONSTRUCTOR_OPTIONS = {name: {"aux_logits": False, "init_weights": True} for name in ("googlenet", "inception_v3")}
# What may follow the name of one of timm's ViTs, as in timm/vit_base_patch16_224+pool=avg. Each option says something
# about a checkpoint that its tensors do not, and has a pattern and a type.
VIT_OPTIONS = {
    "eps": (r"[1-9](\.\d+)?e-\d\d?|0\.0*[1-9]\d*", float),
    "pool": ("avg|token", str),
    "size": (r"[1-9]\d{1,3}", int),
}


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models) + _video_names()


def _video_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models.video)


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

    trunk, block = build_trunk_and_block()
    hidden: list[int | Callable[[], nn.Module]] = [
        layer.out_features if isinstance(layer, nn.Linear) else partial(copy.deepcopy, layer) for layer in block[:-1]
    ]
    assert isinstance(block[0], nn.Linear)
    takes_volumes = name in _video_names()
    return Backbone(
        trunk=lambda: build_trunk_and_block()[0],
        features=block[0].in_features,
        takes_volumes=takes_volumes,
        hidden=tuple(hidden),
        # These pad whatever they are given. Saying so spares planning a trial run on volumes that may be very large.
        smallest_side=1 if takes_volumes and built_size(trunk) is None else None,
    )


def split_options(name: str) -> tuple[str, dict[str, Any]]:
    """Return an architecture's name without its options, and their values."""
    plain, *written = name.split("+") if name.startswith(TIMM_PREFIX) else [name]
    options: dict[str, Any] = {}
    for key, _, value in (option.partition("=") for option in written):
        if key not in VIT_OPTIONS or key in options or not re.fullmatch(VIT_OPTIONS[key][0], value):
            raise InputError(
                f"cannot read `+{key}={value}` in {name}. The options are +pool=avg or +pool=token, +eps=1e-12 and "
                "+size=224, or other such numbers, each at most once."
            )
        options[key] = VIT_OPTIONS[key][1](value)
    return plain, options


def join_options(plain: str, options: dict[str, Any]) -> str:
    return plain + "".join(f"+{key}={value}" for key, value in sorted(options.items()))


def timm_name(name: str, pretrained: bool, has_own_weights: bool = False) -> str:
    """Check the name of a timm architecture, and return the name that goes into a trial.

    A pretrained architecture's name gets the tag of its weights, such as ".a1_in1k". Otherwise a new default in timm
    could change a trial's result without changing its id.
    """
    import timm

    name, options = split_options(name)
    if options:
        if not has_own_weights:
            raise InputError(f"`{join_options('', options)}` describes a checkpoint. Name one with `weights: FILE`.")
        return join_options(timm_name(name, pretrained, has_own_weights), options)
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


def build_timm_trunk(name: str) -> nn.Module:
    """Build a timm network without its classifier, as the options in its name say."""
    import timm
    from timm.models.vision_transformer import VisionTransformer

    plain, options = split_options(name)
    arguments = {"img_size": options["size"]} if "size" in options else {}
    if "pool" in options:
        arguments |= {"global_pool": options["pool"], "fc_norm": True}
    trunk: Any = timm.create_model(plain.removeprefix(TIMM_PREFIX), num_classes=0, **arguments)
    if options and type(trunk) is not VisionTransformer:
        raise InputError("only timm's plain ViTs take options after their name")
    if "size" in options:
        require_whole_patches(trunk.patch_embed.img_size, trunk.patch_embed.patch_size)
    if "pool" in options:
        trunk.has_stated_pooling = True
    if "eps" in options and not isinstance(trunk.blocks[0].norm1, nn.LayerNorm):
        raise InputError("`+eps` is the epsilon of LayerNorm, and this network normalises in another way")
    for layer in trunk.modules() if "eps" in options else ():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = options["eps"]
    return trunk


@cache
def timm_backbone(name: str) -> Backbone:
    """Make a backbone from a timm network. The network is run once, to count the features that it gives."""
    trunk = partial(build_timm_trunk, name)
    try:
        example = trunk().eval()
    except Exception as error:  # timm's networks raise many types of error.
        raise InputError(f"cannot build {name}: {error}") from error
    settings: Any = example.pretrained_cfg
    size = split_options(name)[1].get("size")
    with torch.no_grad():
        features = example(torch.zeros(1, 3, *((size, size) if size else settings["input_size"][1:]))).shape[1]
    return Backbone(trunk=trunk, features=features)

"""Convert a ViT, DINOv2 or ResNet that the library `transformers` saved. The library itself is not needed.

Equal shapes do not make equal networks. The rest is in the `config.json` beside the weights, or else the library's
default, and the architecture must agree with it.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analysis.errors import InputError, abbreviate_list
from trainables.networks.model_zoos import build_timm_trunk, join_options, split_options
from trainables.trial import TIMM_PREFIX
from trainables.weights.other_layouts import replace_under, under
from trainables.weights.stored import Normalisation

# The first layer of a network for images, after the prefix under which the network lies.
FIRST_LAYER = re.compile(r"(|.*\.)(embeddings\.patch_embeddings?|embedder\.embedder)\.")
# These are the library's names for the networks that compute what timm's ViT or torchvision's ResNet does.
MODEL_TYPES = ("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "resnet")
OTHER_WAYS = "Use timm's copy of it, as `timm/NAME` with `pretrained: true`, or a plugin that loads it."
# Each pattern is replaced in turn. The library's version 5 has other names in memory than in its files.
VIT_NAMES = {
    r"^embeddings\.(cls_token|mask_token|register_tokens)$": r"\1",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"^pooler\.": "head.pooler.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.(?:attention\.)?([qkv])(uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1$": r".ls\1.gamma",
}
RESNET_NAMES: dict[str, Any] = {
    r"^embedder\.embedder\.": "layer.0.",
    r"^encoder\.stages\.(\d+)\.layers\.": lambda stage: f"layer{int(stage[1]) + 1}.",
    r"layer\.(\d)\.convolution\.": lambda layer: f"conv{int(layer[1]) + 1}.",
    r"layer\.(\d)\.normalization\.": lambda layer: f"bn{int(layer[1]) + 1}.",
    r"\.shortcut\.convolution\.": ".downsample.0.",
    r"\.shortcut\.normalization\.": ".downsample.1.",
}
# timm has one layer for what the library has several.
JOINED_LAYERS = {".attn.qkv.": (".attn.q.", ".attn.k.", ".attn.v."), ".mlp.fc1.": (".mlp.gate_proj.", ".mlp.up_proj.")}
VIT_BY_WIDTH = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}
RESNET_SETTINGS = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}


def find_networks(tensors: dict[str, Tensor], chosen: str | None) -> list[str]:
    """Return the prefixes of the networks that have the library's names, within the user's `weights_prefix`."""
    start = f"{chosen.removesuffix('.')}." if chosen else ""
    return sorted({found[1] for name in tensors if (found := FIRST_LAYER.match(name)) and found[1].startswith(start)})


def convert(
    tensors: dict[str, Tensor], prefixes: list[str], trunk: nn.Module, architecture: str, folder: Path, side: int | None
) -> dict[str, Tensor]:
    """Give those networks the trunk's names. Raise InputError unless the trunk would compute what they do.

    `side` is that of the images that will reach the trunk, if they are known to be squares of one size.
    """
    config = _read_json(folder / "config.json")
    if "model_type" not in config:  # A training script may keep its own settings under that name.
        config = {}
    elif config["model_type"] not in MODEL_TYPES:
        raise _not_converted(f"config.json has the model_type {config['model_type']!r:.40}")
    for prefix in prefixes:
        inside = under(prefix, tensors)
        is_resnet = "embedder.embedder.convolution.weight" in inside
        for pattern, replacement in (RESNET_NAMES if is_resnet else VIT_NAMES).items():
            inside = {re.sub(pattern, replacement, name): tensor for name, tensor in inside.items()}
        if unknown := [name for name in inside if re.match(r"(embeddings|encoder)\.|blocks\.\d+\.attention\.", name)]:
            raise _not_converted(f"it has {abbreviate_list(unknown, 2)}")
        if is_resnet:
            _check_resnet(inside, config, architecture)
        else:
            inside = _convert_vit(inside, config, trunk, architecture, side)
        tensors = replace_under(prefix, tensors, inside)
    return tensors


def stated_normalisation(folder: Path) -> Normalisation | None:
    """Return the normalisation in the settings of the library's image processor, if they lie beside the weights."""
    settings = _read_json(path := folder / "preprocessor_config.json")
    if not settings:
        return None
    match settings.get("image_mean"), settings.get("image_std"):
        case [_, _, _] as means, [_, _, _] as deviations if (
            all(isinstance(value, int | float) and math.isfinite(value) for value in means + deviations)
            and min(deviations) > 0
            and settings.get("do_normalize", True)
            and settings.get("do_rescale", True)
            and math.isclose(settings.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4)
        ):
            return [float(mean) for mean in means], [float(deviation) for deviation in deviations]
    raise InputError(
        f"{path.name} does not normalise pixels in 0..1 by three means and deviations. Say how the network wants them "
        "with `normalisation: [[MEANS], [DEVIATIONS]]`."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"the {path.name} beside it cannot be read ({error}). Fetch that file again.") from error


def _not_converted(reason: str) -> InputError:
    return InputError(
        f"it has the names of `transformers`, whose usual ViT, DINOv2 and ResNet can be converted, but {reason}. "
        f"{OTHER_WAYS}"
    )


def _check_resnet(tensors: dict[str, Tensor], config: dict[str, Any], architecture: str) -> None:
    for key, usual in RESNET_SETTINGS.items():
        if config.get(key, usual) != usual:
            raise _not_converted(f"config.json has {key}: {config[key]!r:.40}")
    # A ResNet is named by the number of its layers. Its variants can have the same tensors, and pool differently.
    name = f"resnet{2 + sum(bool(re.fullmatch(r'layer.*conv..weight', name)) for name in tensors)}"
    if name not in ("resnet18", "resnet26", "resnet34", "resnet50", "resnet101", "resnet152"):
        raise _not_converted(f"it would be a {name}")
    if architecture.removeprefix(TIMM_PREFIX).partition(".")[0] != name:
        raise InputError(f"it is a ResNet of `transformers`. Write `architecture: {TIMM_PREFIX}{name}`.")


def _convert_vit(
    tensors: dict[str, Tensor], config: dict[str, Any], trunk: Any, architecture: str, side: int | None
) -> dict[str, Tensor]:
    from timm.layers import resample_abs_pos_embed

    if absent := {"cls_token", "pos_embed", "patch_embed.proj.weight", "norm.weight"} - tensors.keys():
        raise _not_converted(f"it has nothing for {abbreviate_list(sorted(absent))}")
    for joined, parts in JOINED_LAYERS.items():
        for first in [name for name in tensors if parts[0] in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in tensors for name in names):
                tensors[first.replace(parts[0], joined)] = torch.cat([tensors.pop(name) for name in names])
    _check_vit(tensors, config, trunk, architecture, side)
    # This is how the library itself resamples the positions, if the option `size` asks for another size.
    has_registers = "register_tokens" in tensors
    grid = list(trunk.patch_embed.grid_size)
    tensors["pos_embed"] = resample_abs_pos_embed(tensors["pos_embed"].float(), grid, antialias=has_registers)
    if has_registers:  # timm converts them, and knows DINOv2's layout by this token.
        tensors.setdefault("mask_token", torch.zeros(1))
    return tensors


def _check_vit(
    tensors: dict[str, Tensor], config: dict[str, Any], trunk: Any, architecture: str, side: int | None
) -> None:
    """Raise InputError unless the trunk is the same network. The message names an architecture that is."""
    import timm

    named, options = split_options(architecture)
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    is_dinov2 = "blocks.0.ls1.gamma" in tensors
    registers = tensors["register_tokens"].shape[1] if "register_tokens" in tensors else 0
    # The trunk is built for the images' size, because the library resamples positions otherwise than timm does later.
    size = side if side and side % patch == 0 else options.get("size")
    theirs = {
        "width": width,
        "depth": sum(name.endswith(".norm1.weight") for name in tensors),
        "patch size": patch,
        "layer scale": is_dinov2,
        "number of registers": registers,
        "positions for patches only": registers > 0,
        "pooling": "token",
        "activation": "silu" if config.get("use_swiglu_ffn") else config.get("hidden_act"),
        "number of heads": config.get("num_attention_heads"),
        "epsilon": config.get("layer_norm_eps", options.get("eps", 1e-6 if is_dinov2 else 1e-12)),
        "image size": size or math.isqrt(tensors["pos_embed"].shape[1]) * patch,
    }

    def differences(ours: dict[str, Any]) -> list[str]:
        return [
            f"{key}: {value!s:.40}, not {ours[key]}" for key, value in theirs.items() if value not in (None, ours[key])
        ]

    ours = _describe_vit(trunk)
    if ours and not differences(ours):
        if is_dinov2 and not size:  # It is hardly ever run at the size of its positions.
            raise InputError(
                "a DINOv2 of `transformers` keeps its features only at the size that it is built for. Give the side "
                f"of your images, as in `architecture: {join_options(named, options | {'size': 224})}`."
            )
        return
    advice = OTHER_WAYS
    ending = "224" if not is_dinov2 else "reg4_dinov2" if registers else "dinov2"
    for name in (named, f"{TIMM_PREFIX}vit_{VIT_BY_WIDTH.get(width)}_patch{patch}_{ending}"):
        if name.startswith(TIMM_PREFIX) and timm.is_model(name.removeprefix(TIMM_PREFIX)):
            with torch.device("meta"):
                plain = _describe_vit(build_timm_trunk(name))
            needed = {"eps": "epsilon", "size": "image size"}
            if plain and not differences(plain | {key: theirs[key] for key in needed.values()}):
                changed = {option: theirs[key] for option, key in needed.items() if theirs[key] != plain[key]}
                advice = f"Write `architecture: {join_options(name, changed)}`."
                break
    listed = f" ({'; '.join(differences(ours))})" if ours else ""
    raise InputError(f"it is a ViT of `transformers` that differs from {architecture}{listed}. {advice}")


def _describe_vit(trunk: Any) -> dict[str, Any] | None:
    """Return what decides the features of timm's plain ViT beside its weights, or None for any other trunk."""
    from timm.models.vision_transformer import Block, VisionTransformer

    if type(trunk) is not VisionTransformer or type(block := trunk.blocks[0]) is not Block:
        return None
    activation: Any = block.mlp.act
    return {
        "width": trunk.embed_dim,
        "depth": len(trunk.blocks),
        "patch size": trunk.patch_embed.patch_size[0],
        "layer scale": not isinstance(block.ls1, nn.Identity),
        "number of registers": trunk.num_reg_tokens,
        "positions for patches only": trunk.no_embed_class,
        "pooling": trunk.global_pool,
        "activation": type(activation).__name__.lower(),
        "number of heads": block.attn.num_heads,
        "epsilon": block.norm1.eps,
        "image size": trunk.patch_embed.img_size[0],
    }

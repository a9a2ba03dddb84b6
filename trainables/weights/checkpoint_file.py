"""Read a user's own checkpoint without running any code that it may hold, and find a trunk's weights in it."""

import argparse
import json
import math
import pickle
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from analysis.errors import InputError, abbreviate_list, pluralize
from trainables.networks.model_zoos import CLASSIFIER_ATTRIBUTES
from trainables.recipe import input_size
from trainables.trial import Trial
from trainables.weights.other_layouts import CLIP_PATCHES, CLIP_POSITIONS, prefixes_of, under

SAVING_ADVICE = "Save only the tensors, with `torch.save(model.state_dict(), FILE)` or as a .safetensors file."
NAMES_SHOWN = 4
# The built-in vgg11 keeps its convolutions under another name than torchvision's does.
OWN_NAME_OF_FEATURES = "0."
# Older checkpoints lack this count, which batch normalisation keeps but does not use.
OPTIONAL_ENDING = "num_batches_tracked"
# Tensors with such names serve a head or the training. Any other may have had a part in computing the features.
OUTSIDE_THE_TRUNK = re.compile(
    r"(?i)head|^fc(?!_norm)|classif|last_linear|logit|aux|decoder|mask_token|^proj|loss|criterion"
)
REGISTER_TOKENS = {"register_tokens", "reg_token"}
# What a pickled NumPy number or array is made with, in NumPy 1 and 2.
NUMPY_NAMES = [
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


class _Skipped:
    """Stands in for NumPy while a checkpoint is read. A score beside the weights is not needed, so none is built."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the file. One inside nested dictionaries is named by its keys, joined with dots."""
    if not path.is_file():
        raise InputError("this is a folder. Name the file that holds the weights." if path.exists() else "no such file")
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            # Many training scripts save their command-line arguments beside the weights. Those hold no code.
            harmless: list[Any] = [argparse.Namespace, *((_Skipped, name) for name in NUMPY_NAMES)]
            with torch.serialization.safe_globals(harmless), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises many types of error.
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"it holds the Python object {named[1]}, and loading that could run code. {SAVING_ADVICE}"
            ) from None
        raise InputError(
            f"it cannot be read as a file of weights ({type(error).__name__}). It may be cut short, or in another "
            f"format. {SAVING_ADVICE}"
        ) from error
    if not (tensors := dict(_named_tensors(content, ""))):
        raise InputError(f"it holds no dictionary of tensors. {SAVING_ADVICE}")
    return tensors


class OwnFile(NamedTuple):
    """What a file of weights that ordsweep saved says about them."""

    trial: Trial
    input_size: tuple[int, ...] | None  # Release 0.1.0 did not record it.


def describe_own_file(path: Path) -> OwnFile | None:
    """Return the description in a readable checkpoint, or None if ordsweep did not save it. No plugin in it is run."""
    if path.suffix.lower() != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if not {"trial", "n_classes", "format_version"} <= metadata.keys():
        return None
    if "members" in metadata:
        raise InputError("it holds an ensemble. Name the weights of one of its runs.")
    trial, size = Trial.model_validate_json(metadata["trial"]), json.loads(metadata.get("size", "null"))
    return OwnFile(trial, size and input_size(tuple(size), trial.recipe.augment))


def _named_tensors(content: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _named_tensors(value, f"{prefix}{key}.")


class FoundTrunk(NamedTuple):
    state: dict[str, Tensor]  # a complete state dict for the trunk
    prefix: str  # what stood before the trunk's names in the checkpoint, such as "model.backbone."
    unused: list[str]  # the names of the checkpoint's other tensors, such as those of its classifier
    resampled_from: int | None  # the image size that a ViT's positions were for, if the trunk is built for another


def has_names_of(trunk: nn.Module, tensors: dict[str, Tensor], chosen: str | None) -> bool:
    """Return whether a checkpoint has every tensor of the trunk without being renamed."""
    return not _missing(trunk.state_dict(), _locate(tensors, trunk, chosen)[2])


def _missing(wanted: dict[str, Tensor], found: dict[str, Tensor]) -> list[str]:
    return [name for name in wanted if name not in found and not name.endswith(OPTIONAL_ENDING)]


def _locate(
    tensors: dict[str, Tensor], trunk: nn.Module, chosen: str | None
) -> tuple[dict[str, Tensor], str, dict[str, Tensor]]:
    """Return all the tensors, the trunk's prefix among them, and what lies under that prefix."""
    wanted = trunk.state_dict()
    if all(name.startswith(OWN_NAME_OF_FEATURES) for name in wanted):
        tensors = {name.replace("features.", OWN_NAME_OF_FEATURES, 1): tensor for name, tensor in tensors.items()}
    prefix = _find_prefix(tensors, wanted, chosen)
    return tensors, prefix, _convert_transformer(under(prefix, tensors), trunk)


def match_to_trunk(tensors: dict[str, Tensor], trunk: nn.Module, chosen: str | None = None) -> FoundTrunk:
    """Take the trunk's tensors from a checkpoint. Raise InputError unless the trunk will run as it was trained.

    `chosen` is the user's `weights_prefix`. It says where the trunk is, and that whatever else lies there may be left.
    """
    wanted = trunk.state_dict()
    tensors, prefix, found = _locate(tensors, trunk, chosen)
    unused = [name for name in found if name not in wanted]
    if REGISTER_TOKENS.intersection(unused):
        raise InputError(
            "it was trained with register tokens, which this architecture lacks. Name one that has them, as "
            "timm/vit_small_patch14_reg4_dinov2 does."
        )
    if "fc_norm.weight" in unused and set(_missing(wanted, found)) == {"norm.weight", "norm.bias"}:
        raise InputError(
            "it has `fc_norm` in place of `norm`, so it normalises its features after pooling them. If it pools the "
            "mean of the patches, as fine-tuned MAE and RETFound do, add `+pool=avg` to the architecture's name. If it "
            "takes the class token, add `+pool=token`."
        )
    # A deeper network of the same family has all the trunk's tensors, and further ones in the same layers.
    layers = {name.partition(".")[0] for name in wanted} - set(CLASSIFIER_ATTRIBUTES)
    mismatches = {
        "missing": _missing(wanted, found),
        "of another shape": [
            f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in found and found[name].shape != tensor.shape
        ],
        "in excess": [name for name in unused if name.partition(".")[0] in layers],
    }
    if any(mismatches.values()):
        listed = "; ".join(
            f"{pluralize(len(names), 'key')} {kind} ({abbreviate_list(names, NAMES_SHOWN)})"
            for kind, names in mismatches.items()
            if names
        )
        raise InputError(
            f"it is a checkpoint of another network: {listed}. Name the architecture that it was made for."
        )
    if chosen is None and (doubtful := [name for name in unused if not OUTSIDE_THE_TRUNK.search(name)]):
        raise InputError(
            f"it has tensors that this architecture would run without ({abbreviate_list(doubtful, NAMES_SHOWN)}). Name "
            f"the architecture that it was made for. If they are no part of the trunk, add {_as_key(prefix)}."
        )
    state = {name: found.get(name, tensor).to(tensor.dtype) for name, tensor in wanted.items()}
    if damaged := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise InputError(f"some of its weights are not finite ({abbreviate_list(damaged, NAMES_SHOWN)})")
    outside = [name for name in tensors if not name.startswith(prefix)]
    resampled_from = _resampled_from(under(prefix, tensors), wanted)
    return FoundTrunk(state, prefix, [prefix + name for name in unused] + outside, resampled_from)


def _resampled_from(tensors: dict[str, Tensor], wanted: dict[str, Tensor]) -> int | None:
    positions = tensors.get("pos_embed", tensors.get(CLIP_POSITIONS))
    if positions is None or not {"pos_embed", "patch_embed.proj.weight"} <= wanted.keys():
        return None
    # The square root also drops the few positions of class and register tokens.
    theirs, ours = (math.isqrt(each.shape[-2]) for each in (positions, wanted["pos_embed"]))
    return None if theirs == ours else theirs * wanted["patch_embed.proj.weight"].shape[-1]


def _find_prefix(tensors: dict[str, Tensor], wanted: dict[str, Tensor], chosen: str | None) -> str:
    """Return the prefix under which most of the wanted names occur. Wrappers and training scripts add such prefixes."""
    counts: Counter[str] = Counter()
    for name in tensors:
        counts.update(prefix for prefix in prefixes_of(name) if name.removeprefix(prefix) in wanted)
    start = f"{chosen.removesuffix('.')}." if chosen else ""
    if chosen and not any(name.startswith(start) for name in tensors):
        parts = abbreviate_list(dict.fromkeys(name.partition(".")[0] for name in tensors))
        raise InputError(f"none of its keys starts with {start!r}, which `weights_prefix` names. It has: {parts}.")
    counts = Counter({prefix: count for prefix, count in counts.items() if prefix.startswith(start)})
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    if not best or (chosen is not None and start in best):
        return start
    names = [name for name in wanted if all(prefix + name in tensors for prefix in best)]
    if len(names) > len(wanted) / 2 and any(
        not tensors[prefix + name].equal(tensors[best[0] + name]) for prefix in best[1:] for name in names
    ):
        raise InputError(
            f"it holds {len(best)} such networks, as a student and its teacher would be. Choose one with "
            f"{' or '.join(map(_as_key, best))}."
        )
    return best[0]


def _as_key(prefix: str) -> str:
    return f'`weights_prefix: "{prefix.removesuffix(".")}"`'


def _convert_transformer(tensors: dict[str, Tensor], trunk: nn.Module) -> dict[str, Tensor]:
    """Let timm convert a vision transformer's checkpoint that is for another image size, or in its authors' layout."""
    if type(trunk).__module__ == "timm.models.vision_transformer":
        from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

        with suppress(Exception):  # It fails on another network's tensors, which the caller then describes.
            # timm would also resample patches of another size, but those belong to another network.
            patches = tensors.get("patch_embed.proj.weight", tensors.get(CLIP_PATCHES))
            if isinstance(trunk, VisionTransformer) and (
                patches is None or patches.shape == trunk.state_dict()["patch_embed.proj.weight"].shape
            ):
                return checkpoint_filter_fn(dict(tensors), trunk)
    return tensors

"""Find a trunk's weights among the tensors of a checkpoint, and refuse a checkpoint of another network."""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn

from analysis.errors import InputError, abbreviate_list, pluralize
from trainables.networks.model_zoos import CLASSIFIER_ATTRIBUTES

NAMES_SHOWN = 4
# The built-in vgg11 keeps its convolutions under another name than torchvision's does.
OWN_NAME_OF_FEATURES = "0."
# Older checkpoints lack this count, which batch normalisation keeps but does not use.
OPTIONAL_ENDING = "num_batches_tracked"
# Tensors with such names serve a head or the training. Any other may have had a part in computing the features.
OUTSIDE_THE_TRUNK = re.compile(r"(?i)head|^fc|classif|last_linear|logit|aux|decoder|mask_token|^proj|loss|criterion")
REGISTER_TOKENS = {"register_tokens", "reg_token"}


class Matched(NamedTuple):
    state: dict[str, Tensor]  # a complete state dict for the trunk
    prefix: str  # what stood before the trunk's names in the checkpoint, such as "model.backbone."
    unused: list[str]  # the names of the checkpoint's other tensors, such as those of its classifier


def match_to_trunk(tensors: dict[str, Tensor], trunk: nn.Module, chosen: str | None = None) -> Matched:
    """Take the trunk's tensors from a checkpoint. Raise InputError unless the trunk will run as it was trained.

    `chosen` is the user's `weights_prefix`. It says where the trunk is, and that whatever else lies there may be left.
    """
    wanted = trunk.state_dict()
    if all(name.startswith(OWN_NAME_OF_FEATURES) for name in wanted):
        tensors = {name.replace("features.", OWN_NAME_OF_FEATURES, 1): tensor for name, tensor in tensors.items()}
    prefix = _find_prefix(tensors, wanted, chosen)
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    found = _convert_transformer(inside, trunk)
    unused = [name for name in found if name not in wanted]
    if REGISTER_TOKENS.intersection(unused):
        raise InputError(
            "it was trained with register tokens, which this architecture lacks. Name one that has them, as "
            "timm/vit_small_patch14_reg4_dinov2 does."
        )
    # A deeper network of the same family has all the trunk's tensors, and further ones in the same layers.
    layers = {name.partition(".")[0] for name in wanted} - set(CLASSIFIER_ATTRIBUTES)
    mismatches = {
        "missing": [name for name in wanted if name not in found and not name.endswith(OPTIONAL_ENDING)],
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
    return Matched(state, prefix, [prefix + name for name in unused] + outside)


def _find_prefix(tensors: dict[str, Tensor], wanted: dict[str, Tensor], chosen: str | None) -> str:
    """Return the prefix under which most of the wanted names occur. Wrappers and training scripts add such prefixes."""
    counts: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(position + 1 for position, character in enumerate(name) if character == ".")]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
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
            patches = tensors.get("patch_embed.proj.weight")
            if isinstance(trunk, VisionTransformer) and (
                patches is None or patches.shape == trunk.state_dict()["patch_embed.proj.weight"].shape
            ):
                return checkpoint_filter_fn(dict(tensors), trunk)
    return tensors

"""Find a trunk's weights among the tensors of a checkpoint, and refuse a checkpoint of another network."""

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


class Matched(NamedTuple):
    state: dict[str, Tensor]  # a complete state dict for the trunk
    prefix: str  # what stood before the trunk's names in the checkpoint, such as "model.backbone."
    unused: list[str]  # the names of the checkpoint's other tensors, such as those of its classifier


def match_to_trunk(tensors: dict[str, Tensor], trunk: nn.Module) -> Matched:
    """Take the trunk's tensors from a checkpoint. Raise InputError if any is missing or has another shape."""
    wanted = trunk.state_dict()
    if all(name.startswith(OWN_NAME_OF_FEATURES) for name in wanted):
        tensors = {name.replace("features.", OWN_NAME_OF_FEATURES, 1): tensor for name, tensor in tensors.items()}
    prefix = _commonest_prefix(tensors, wanted)
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    found = _convert_transformer(inside, trunk)
    unused = [name for name in found if name not in wanted]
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
    state = {name: found.get(name, tensor).to(tensor.dtype) for name, tensor in wanted.items()}
    if damaged := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise InputError(f"some of its weights are not finite ({abbreviate_list(damaged, NAMES_SHOWN)})")
    outside = [name for name in tensors if not name.startswith(prefix)]
    return Matched(state, prefix, [prefix + name for name in unused] + outside)


def _commonest_prefix(tensors: dict[str, Tensor], wanted: dict[str, Tensor]) -> str:
    """Return the prefix under which most of the wanted names occur. Wrappers and training scripts add such prefixes."""
    counts: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(position + 1 for position, character in enumerate(name) if character == ".")]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    return max(counts, key=counts.__getitem__, default="")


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

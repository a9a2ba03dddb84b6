"""Give a trunk's own names to tensors that other programs name differently."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

# The modules of timm whose converters are used, with their options. Others may give a tensor another role: EVA's moves
# the final normalisation behind the pooling.
TIMM_CONVERTERS: dict[str, dict[str, Any]] = {
    "timm.models.convnext": {},
    "timm.models.swin_transformer": {},
    "timm.models.vision_transformer": {"adapt_layer_scale": True},
}
CLIP_PATCHES, CLIP_POSITIONS = "visual.conv1.weight", "visual.positional_embedding"


def prefixes_of(name: str) -> list[str]:
    """Return "", "model." and "model.fc." for "model.fc.bias"."""
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def replace_under(prefix: str, tensors: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, Tensor]:
    outside = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return {prefix + name: tensor for name, tensor in others.items()} | outside


def rename_for(trunk: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename each network in a checkpoint that has this trunk's layers in another layout. It keeps its prefix."""
    wanted = trunk.state_dict().keys()
    counts = Counter(prefix for name in tensors for prefix in prefixes_of(name))
    for prefix in sorted((prefix for prefix in counts if counts[prefix] > len(wanted) / 2), key=len, reverse=True):
        inside = under(prefix, tensors)
        best = max([inside, *_renamings(inside, trunk)], key=lambda renamed: len(wanted & renamed.keys()))
        if len(wanted & best.keys()) > len(wanted) / 2:
            tensors = replace_under(prefix, tensors, best)
    return tensors


def _renamings(tensors: dict[str, Tensor], trunk: nn.Module) -> Iterator[dict[str, Tensor]]:
    # nn.Sequential(*network.children()) numbers the layers. Those without weights count too, so a trunk from which a
    # pooling or an activation was taken does not match.
    layers = {str(number): name for number, (name, _) in enumerate(trunk.named_children())}
    yield {re.sub(r"^\d+", lambda at: layers.get(at[0], at[0]), name): tensor for name, tensor in tensors.items()}
    # DINOv2's training code divides the blocks into chunks.
    yield {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name): tensor for name, tensor in tensors.items()}
    if (module := type(trunk).__module__) in TIMM_CONVERTERS:
        with suppress(Exception):  # It fails on another network's tensors, which the caller then describes.
            converted = sys.modules[module].checkpoint_filter_fn(dict(tensors), trunk, **TIMM_CONVERTERS[module])
            if CLIP_POSITIONS in tensors:  # Whether they may be resampled is decided later.
                converted["pos_embed"] = tensors[CLIP_POSITIONS].unsqueeze(0)
            # timm would also resample patches and windows of another size, but those belong to another network.
            originals = {tensor.data_ptr() for tensor in tensors.values()}
            if all(converted[name].data_ptr() in originals for name in trunk.state_dict().keys() & converted.keys()):
                yield converted

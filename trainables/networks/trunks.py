"""Look into a trunk of any architecture: divide it into blocks, adapt it to an image size, and pool its tokens.

Vision transformers are recognised by their attributes, so that a plugin's is treated like timm's and torchvision's.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from analysis.errors import InputError

CONTAINERS = (nn.Sequential, nn.ModuleList)


def blocks_of(trunk: Any, takes_volumes: bool = False) -> list[list[nn.Parameter]]:
    """Return the parameters of each block, from the input to the output. The stem counts as the first block."""
    if hasattr(trunk, "group_matcher"):  # timm's networks describe their own blocks.
        from timm.models import group_parameters

        groups = list(group_parameters(trunk, trunk.group_matcher(coarse=False), return_values=True).values())
    else:
        groups = list(_parameter_groups(trunk, is_in_container=False))
    blocks: list[list[nn.Parameter]] = []
    for group in filter(None, groups):
        # A normalisation layer belongs to the block before it, and a class token to the stem after it.
        if blocks and not all(any(is_weight(each, takes_volumes) for each in part) for part in (group, blocks[-1])):
            blocks[-1] += group
        else:
            blocks.append(list(group))
    return blocks


def _parameter_groups(module: nn.Module, is_in_container: bool) -> Iterator[list[nn.Parameter]]:
    """Yield the parameters of each item in a sequence of layers, and of each single layer outside such sequences."""
    is_container = isinstance(module, CONTAINERS)
    if is_in_container and not is_container:
        yield list(module.parameters())
    else:
        yield list(module.parameters(recurse=False))
        for child in module.children():
            yield from _parameter_groups(child, is_container)


def is_weight(parameter: nn.Parameter, takes_volumes: bool) -> bool:
    """Return whether this is a linear layer's matrix or a convolution's kernel.

    A 3D kernel counts only in a trunk that takes volumes. In any other, it would change the results of stored trials.
    """
    return parameter.ndim in (2, 4) or (takes_volumes and parameter.ndim == 5)


def built_size(trunk: Any) -> tuple[int, ...] | None:
    """Return the size of the images or volumes for which a transformer is built, or None for any other trunk."""
    if _is_video_mvit(trunk):
        patches = trunk.pos_encoding.temporal_size, *trunk.pos_encoding.spatial_size
        return tuple(count * step for count, step in zip(patches, trunk.conv_proj.stride, strict=True))
    if hasattr(trunk, "conv_proj") and hasattr(trunk, "class_token"):
        return trunk.image_size, trunk.image_size
    return getattr(getattr(trunk, "patch_embed", None), "img_size", None)


def _is_video_mvit(trunk: Any) -> bool:
    return hasattr(trunk, "conv_proj") and hasattr(getattr(trunk, "pos_encoding", None), "temporal_size")


def published_size(trunk: Any) -> tuple[int, ...] | None:
    """Return the image size that a trunk is known to take, even if it cannot be adapted to others."""
    return tuple(getattr(trunk, "pretrained_cfg", {}).get("input_size", ())[1:]) or built_size(trunk)


def adapt_to_size(trunk: Any, size: tuple[int, ...]) -> None:
    """Make a transformer that is built for one image size take another, by interpolating its position embeddings.

    Any other trunk is left as it is.
    """
    patches: Any = getattr(trunk, "patch_embed", None)
    if built_size(trunk) in (None, size):
        return
    if _is_video_mvit(trunk):  # It would run on another shape with as many patches, and mistake their positions.
        raise InputError("torchvision's MViT takes no other size than the one that it was built for.")
    if len(size) > 2:
        return
    if hasattr(patches, "strict_img_size"):  # one of timm's
        if not getattr(patches, "dynamic_img_pad", True):
            require_whole_patches(size, patches.patch_size)
        if patches.strict_img_size and hasattr(trunk, "set_input_size"):
            trunk.set_input_size(img_size=size)
    elif hasattr(trunk, "conv_proj"):  # one of torchvision's
        from torchvision.models.vision_transformer import interpolate_embeddings

        require_whole_patches(size, (trunk.patch_size,) * 2)
        if size[0] != size[1]:
            raise InputError("torchvision's transformers take only square images. Those of timm take any shape.")
        resized = interpolate_embeddings(size[0], trunk.patch_size, trunk.state_dict())["encoder.pos_embedding"]
        trunk.image_size, trunk.encoder.pos_embedding = size[0], nn.Parameter(resized)


def require_whole_patches(size: tuple[int, ...], patch: tuple[int, int]) -> None:
    if size[0] % patch[0] or size[1] % patch[1]:
        height, width = (max(1, round(side / step)) * step for side, step in zip(size, patch, strict=True))
        raise InputError(
            f"its patches of {patch[0]} x {patch[1]} pixels do not divide that size. The nearest size that they do "
            f"divide is {height if height == width else [height, width]}."
        )


class JoinedTokens(nn.Module):
    """A transformer whose features are its class token, followed by the mean of its patch tokens.

    The class token alone was trained to say what an image shows. Small lesions show more in the patch tokens.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    @staticmethod
    def can_wrap(trunk: nn.Module) -> bool:
        if hasattr(trunk, "has_stated_pooling"):  # Its tokens are normalised only after they are pooled.
            return False
        return getattr(trunk, "cls_token", None) is not None and hasattr(trunk, "num_prefix_tokens")

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.transformer.forward_features(pixels).float()
        return torch.cat([tokens[:, 0], tokens[:, self.transformer.num_prefix_tokens :].mean(dim=1)], dim=1)

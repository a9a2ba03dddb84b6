"""Divide a trunk into its blocks, such as the eight residual blocks of ResNet18 and the stem that comes before them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList)


def blocks_of(trunk: Any) -> list[list[nn.Parameter]]:
    """Return the parameters of each block, from the input to the output. The stem counts as the first block."""
    if hasattr(trunk, "group_matcher"):  # timm's networks describe their own blocks.
        from timm.models import group_parameters

        groups = list(group_parameters(trunk, trunk.group_matcher(coarse=False), return_values=True).values())
    else:
        groups = list(_parameter_groups(trunk, is_in_container=False))
    blocks: list[list[nn.Parameter]] = []
    for group in filter(None, groups):
        # A normalisation layer belongs to the block before it, and a class token to the stem after it.
        if blocks and not (_has_weights(group) and _has_weights(blocks[-1])):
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


def _has_weights(parameters: list[nn.Parameter]) -> bool:
    """Return whether there is a linear layer's matrix or a convolution's kernel among these parameters."""
    return any(parameter.ndim in (2, 4) for parameter in parameters)

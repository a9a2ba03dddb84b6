"""Augmentation on the device: one resampling of the whole batch, with a separate draw for each image."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from trainables.recipe import Augmentation


def central_crop(images: Tensor, size: tuple[int, int]) -> Tensor:
    top, left = (images.shape[2] - size[0]) // 2, (images.shape[3] - size[1]) // 2
    return images[:, :, top : top + size[0], left : left + size[1]]


def augment(images: Tensor, settings: "Augmentation", generator: torch.Generator) -> Tensor:
    """N x 3 x H x W floats to the crop's size. What comes from outside an image repeats its edge."""
    n_images, channels, height, width = images.shape
    out_height, out_width = settings.crop or (height, width)
    draws = torch.rand(8, n_images, generator=generator, device=images.device)
    either_way = 2 * draws - 1
    angle, scale = math.radians(settings.rotate) * either_way[0], 1 / (1 + settings.zoom * either_way[1])
    cos, sin = scale * angle.cos(), scale * angle.sin()

    def mirror(draw: Tensor, direction: str) -> Tensor:
        return torch.where((draw < 0.5) & (settings.flip in (direction, "both")), -1.0, 1.0)

    def centre(crop_draw: Tensor, shift_draw: Tensor, side: int, out_side: int) -> Tensor:
        # Crops start on whole pixels, so that cropping alone does not blur.
        return (crop_draw * (side - out_side + 1)).floor() - (side - out_side) / 2 + settings.shift * side * shift_draw

    # Worked out in pixels, so that a rotation does not shear an oblong image, and then scaled to the grid's -1..1.
    across, down = mirror(draws[2], "horizontal") * out_width, mirror(draws[3], "vertical") * out_height
    x = torch.stack([cos * across, -sin * down, 2 * centre(draws[4], either_way[5], width, out_width)], dim=1)
    y = torch.stack([sin * across, cos * down, 2 * centre(draws[6], either_way[7], height, out_height)], dim=1)
    transforms = torch.stack([x / width, y / height], dim=1)
    grid = functional.affine_grid(transforms, [n_images, channels, out_height, out_width], align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

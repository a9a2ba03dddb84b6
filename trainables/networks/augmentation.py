"""Augment images on the training device. Each image gets its own random transform, in one resampling of the batch."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from trainables.world import Portion

if TYPE_CHECKING:
    from trainables.recipe import Augmentation


def central_crop(images: Tensor, size: tuple[int, int]) -> Tensor:
    top, left = (images.shape[2] - size[0]) // 2, (images.shape[3] - size[1]) // 2
    return images[:, :, top : top + size[0], left : left + size[1]]


def _draw(count: int, images: Tensor, generator: torch.Generator, portion: Portion | None) -> Tensor:
    """Return `count` x N numbers in 0..1. A `portion` of a batch gets those that it would get in the whole."""
    portion = portion or Portion(0, len(images), len(images))
    return torch.rand(count, portion.total, generator=generator, device=images.device)[:, portion.rows]


def augment(
    images: Tensor, settings: "Augmentation", generator: torch.Generator, portion: Portion | None = None
) -> Tensor:
    """Randomly rotate, zoom, flip, crop and shift each of N x 3 x H x W float images.

    The result has the crop's size if there is a crop. Pixels that fall outside an image repeat its nearest edge.
    """
    n_images, channels, height, width = images.shape
    out_height, out_width = settings.crop or (height, width)
    # The rows are for the angle, the zoom, the two flips, the horizontal crop and shift, and the vertical ones.
    draws = _draw(8, images, generator, portion)
    signed_draws = 2 * draws - 1
    angle, scale = math.radians(settings.rotate) * signed_draws[0], 1 / (1 + settings.zoom * signed_draws[1])
    cos, sin = scale * angle.cos(), scale * angle.sin()

    def flip_sign(draw: Tensor, direction: str) -> Tensor:
        return torch.where((draw < 0.5) & (settings.flip in (direction, "both")), -1.0, 1.0)

    def centre(crop_draw: Tensor, shift_draw: Tensor, side: int, out_side: int) -> Tensor:
        """Return the offset in pixels from the image's centre to the output's centre, along one axis."""
        # Crops start on whole pixels, so that cropping alone does not blur.
        return (crop_draw * (side - out_side + 1)).floor() - (side - out_side) / 2 + settings.shift * side * shift_draw

    # The transform is worked out in pixels, so that a rotation does not shear an oblong image. Only then is it scaled
    # to the coordinates from -1 to 1 that `affine_grid` uses.
    across, down = flip_sign(draws[2], "horizontal") * out_width, flip_sign(draws[3], "vertical") * out_height
    x = torch.stack([cos * across, -sin * down, 2 * centre(draws[4], signed_draws[5], width, out_width)], dim=1)
    y = torch.stack([sin * across, cos * down, 2 * centre(draws[6], signed_draws[7], height, out_height)], dim=1)
    transforms = torch.stack([x / width, y / height], dim=1)
    grid = functional.affine_grid(transforms, [n_images, channels, out_height, out_width], align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def change_colours(
    images: Tensor, settings: "Augmentation", generator: torch.Generator, portion: Portion | None = None
) -> Tensor:
    """Randomly change the brightness, contrast, saturation and hue of each of N x 3 x H x W images, in 0..1.

    torchvision's ColorJitter is not used, because it draws one change for a whole batch.
    """
    draws = 2 * _draw(4, images, generator, portion)[..., None, None, None] - 1
    brightness, contrast, saturation = (
        1 + (strength or 0) * draw
        for strength, draw in zip((settings.brightness, settings.contrast, settings.saturation), draws[:3], strict=True)
    )
    grey = images.mean(dim=1, keepdim=True)
    level, colour = grey.mean(dim=(2, 3), keepdim=True), images - grey
    if settings.hue:  # The colour is turned around the axis of greys, from red towards green.
        angle = 2 * math.pi * settings.hue * draws[3]
        colour = angle.cos() * colour + angle.sin() / math.sqrt(3) * (colour.roll(1, dims=1) - colour.roll(-1, dims=1))
    return (brightness * (level + contrast * (grey - level + saturation * colour))).clamp(0, 1)

"""Augment images on the training device. Each image gets its own random transform, in one resampling of the batch.

With a `depth`, each run of that many images is the slices of one volume, which all get the same transform. The images,
and a worker's `portion` of them, must then be whole volumes.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from trainables.world import Portion

if TYPE_CHECKING:
    from trainables.recipe import Augmentation

Chance = torch.Generator | list[torch.Generator]  # one for the batch, or one on the CPU for each picture or volume


def central_crop(images: Tensor, size: tuple[int, int]) -> Tensor:
    top, left = (images.shape[2] - size[0]) // 2, (images.shape[3] - size[1]) // 2
    return images[:, :, top : top + size[0], left : left + size[1]]


def _draw(count: int, images: Tensor, generator: Chance, portion: Portion | None, depth: int) -> Tensor:
    """Return `count` rows of numbers in 0..1, with a column for each picture or volume.

    A `portion` of a batch gets those that it would get in the whole.
    """
    if isinstance(generator, list):
        return torch.stack([torch.rand(count, generator=each) for each in generator], dim=1).to(images.device)
    portion = portion or Portion(0, len(images), len(images))
    if any(n_slices % depth for n_slices in portion):
        raise ValueError(f"only whole volumes of {depth} slices can be augmented, but these are {portion}")
    draws = torch.rand(count, portion.total // depth, generator=generator, device=images.device)
    return draws[:, portion.start // depth : portion.stop // depth]


def augment(
    images: Tensor, settings: "Augmentation", generator: Chance, portion: Portion | None = None, depth: int = 1
) -> Tensor:
    """Randomly rotate, zoom, flip, crop and shift each of N x 3 x H x W float images.

    The result has the crop's size if there is a crop. Pixels that fall outside an image repeat its nearest edge.
    A volume is rotated and cropped in the plane of its slices, and zoomed and shifted along all three axes.
    """
    n_images, channels, height, width = images.shape
    out_height, out_width = settings.crop or (height, width)
    # The rows are for the angle, the zoom, the two flips, the horizontal crop and shift, and the vertical ones.
    draws = _draw(8, images, generator, portion, depth)
    signed_draws = 2 * draws - 1
    angle, scale = math.radians(settings.rotate) * signed_draws[0], 1 / (1 + settings.zoom * signed_draws[1])
    cos, sin = scale * angle.cos(), scale * angle.sin()

    def flip_sign(draw: Tensor, direction: str) -> Tensor:
        return torch.where((draw < 0.5) & (settings.flip in (direction, "both", "all")), -1.0, 1.0)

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
    stacks = images.reshape(-1, depth * channels, height, width)  # As channels, a volume's slices share one grid.
    grid = functional.affine_grid(transforms, [*stacks.shape[:2], out_height, out_width], align_corners=False)
    stacks = functional.grid_sample(stacks, grid, padding_mode="border", align_corners=False)
    if depth > 1:
        flip_draw, shift_draw = _draw(2, images, generator, portion, depth)
        step = scale * torch.where((flip_draw < 0.5) & (settings.flip == "all"), -1.0, 1.0)
        stacks = _resample_slices(
            stacks.view(len(stacks), depth, -1), step, settings.shift * depth * (2 * shift_draw - 1)
        )
    return stacks.view(n_images, channels, out_height, out_width)


def _resample_slices(volumes: Tensor, step: Tensor, offset: Tensor) -> Tensor:
    """Interpolate new slices in N x D x values volumes, `step` slices apart and centred `offset` from the middle."""
    depth = volumes.shape[1]
    slices, middle = torch.arange(depth, device=volumes.device), (depth - 1) / 2
    positions = (middle + offset[:, None] + step[:, None] * (slices - middle)).clamp(0, depth - 1)
    volume = torch.arange(len(volumes), device=volumes.device)[:, None]
    below, above = (volumes[volume, nearest.long()] for nearest in (positions.floor(), positions.ceil()))
    return below.lerp_(above, positions.frac()[..., None])


def change_colours(
    images: Tensor, settings: "Augmentation", generator: Chance, portion: Portion | None = None, depth: int = 1
) -> Tensor:
    """Randomly change the brightness, contrast, saturation and hue of each of N x 3 x H x W images, in 0..1.

    torchvision's ColorJitter is not used, because it draws one change for a whole batch.
    """
    draws = 2 * _draw(4, images, generator, portion, depth)[..., None, None, None, None] - 1
    volumes = images.unflatten(0, (-1, depth))  # N x D x 3 x H x W, where a picture has one slice
    brightness, contrast, saturation = (
        1 + (strength or 0) * draw
        for strength, draw in zip((settings.brightness, settings.contrast, settings.saturation), draws[:3], strict=True)
    )
    grey = volumes.mean(dim=2, keepdim=True)
    level, colour = grey.mean(dim=(1, 3, 4), keepdim=True), volumes - grey
    if settings.hue:  # The colour is turned around the axis of greys, from red towards green.
        angle = 2 * math.pi * settings.hue * draws[3]
        colour = angle.cos() * colour + angle.sin() / math.sqrt(3) * (colour.roll(1, dims=2) - colour.roll(-1, dims=2))
    return (brightness * (level + contrast * (grey - level + saturation * colour))).clamp(0, 1).flatten(0, 1)

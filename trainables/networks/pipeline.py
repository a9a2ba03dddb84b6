"""From pixels to raw outputs. With `feed`, `speed` and `stepping` it is the hot path, which needs only torch."""

from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainables.networks.augmentation import augment, central_crop

if TYPE_CHECKING:
    from trainables.recipe import Augmentation

SMALLEST_DEVIATION = 1 / 255  # so that a channel of one colour is not divided by zero


class Pipeline(nn.Module):
    """N x H x W x 3 uint8 images to raw outputs."""

    normalisation: Tensor | None

    def __init__(
        self,
        trunk: nn.Module,
        head: nn.Module,
        *,
        precision: str = "float32",
        augmentation: "Augmentation | None" = None,
        standardize: bool = False,
        normalisation: Any = None,
    ) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head
        self.precision, self.augmentation, self.standardize = precision, augmentation, standardize
        self.compiled_batch_size: int | None = None  # batches of this size go through torch.compile
        self.register_buffer("normalisation", torch.tensor(normalisation)[..., None, None] if normalisation else None)

    def forward(self, images: Tensor, augmenting: torch.Generator | None = None) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).float() / 255
        if self.augmentation and augmenting:
            pixels = augment(pixels, self.augmentation, augmenting)
        elif self.augmentation and self.augmentation.crop:
            pixels = central_crop(pixels, self.augmentation.crop)
        if self.standardize:
            deviation, mean = torch.std_mean(pixels, dim=(2, 3), correction=0, keepdim=True)
            pixels = (pixels - mean) / deviation.clamp(min=SMALLEST_DEVIATION)
        elif self.normalisation is not None:
            pixels = (pixels - self.normalisation[0]) / self.normalisation[1]
        # Predictions are always in float32, and so are heads: thresholds and logarithms need it.
        return self.head((self._training_features(pixels) if self.training else self.trunk(pixels)).float())

    def _training_features(self, pixels: Tensor) -> Tensor:
        is_full = self.precision == "float32"
        with nullcontext() if is_full else torch.autocast(pixels.device.type, getattr(torch, self.precision)):
            if len(pixels) != self.compiled_batch_size:
                return self.trunk(pixels)
            torch.compiler.cudagraph_mark_step_begin()
            return _compiled_call()(self.trunk, pixels)


@cache
def _compiled_call() -> Any:
    """One function for all of a lane's trials, so a trunk of a kind that it has met is not compiled again."""
    torch.compiler.config.recompile_limit = 256  # a version for each architecture, size and precision
    return torch.compile(lambda trunk, pixels: trunk(pixels), mode="reduce-overhead", dynamic=False)

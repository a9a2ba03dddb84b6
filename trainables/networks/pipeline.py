"""The whole forward pass, from pixels to raw outputs.

Each training step runs in this module, `cpu_rewrites`, `training.batches` and `training.stepping`. They need only torch
and NumPy, so that benchmarks/speed.py can run them without an installation of ordsweep.
"""

from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainables.networks.augmentation import augment, central_crop

if TYPE_CHECKING:
    from trainables.recipe import Augmentation

MIN_DEVIATION = 1 / 255  # Without this floor, standardising a constant channel would divide by zero.


class Pipeline(nn.Module):
    """A module that scales, augments and normalises N x H x W x 3 uint8 images, and applies a trunk and a head."""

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
        self.compiled_batch_size: int | None = None  # Training batches of this size go through torch.compile.
        self.register_buffer("normalisation", torch.tensor(normalisation)[..., None, None] if normalisation else None)

    def forward(self, images: Tensor, augment_generator: torch.Generator | None = None) -> Tensor:
        """Return the raw outputs. Images are augmented only if there is a generator to draw the changes from."""
        pixels = images.permute(0, 3, 1, 2).float() / 255
        if self.augmentation and augment_generator:
            pixels = augment(pixels, self.augmentation, augment_generator)
        elif self.augmentation and self.augmentation.crop:
            pixels = central_crop(pixels, self.augmentation.crop)
        if self.standardize:
            deviation, mean = torch.std_mean(pixels, dim=(2, 3), correction=0, keepdim=True)
            pixels = (pixels - mean) / deviation.clamp(min=MIN_DEVIATION)
        elif self.normalisation is not None:
            pixels = (pixels - self.normalisation[0]) / self.normalisation[1]
        # Only the trunk may use a lower precision, and only in training. Heads need float32 for their thresholds and
        # logarithms.
        return self.head((self._training_features(pixels) if self.training else self.trunk(pixels)).float())

    def _training_features(self, pixels: Tensor) -> Tensor:
        """Run the trunk in the training precision, and compiled if the batch has the size that is compiled for."""
        is_float32 = self.precision == "float32"
        with nullcontext() if is_float32 else torch.autocast(pixels.device.type, getattr(torch, self.precision)):
            if len(pixels) != self.compiled_batch_size:
                return self.trunk(pixels)
            torch.compiler.cudagraph_mark_step_begin()
            return _compiled_call()(self.trunk, pixels)


@cache
def _compiled_call() -> Any:
    """Return a compiled function that applies a trunk to pixels.

    All of a lane's trials share this one function, so an architecture that the lane has met is not compiled again.
    """
    torch.compiler.config.recompile_limit = 256  # Each architecture, image size and precision needs its own version.
    return torch.compile(lambda trunk, pixels: trunk(pixels), mode="reduce-overhead", dynamic=False)

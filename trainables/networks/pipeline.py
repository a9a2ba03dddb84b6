"""The whole forward pass, from pixels to raw outputs.

Each training step runs in this module, `cpu_rewrites`, `training.batches` and `training.stepping`. They need only torch
and NumPy, so that benchmarks/speed.py can run them without an installation of ordsweep.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from trainables.networks.augmentation import Chance, augment, central_crop, change_colours
from trainables.networks.pooling import Neck, Pooling, learnt_features
from trainables.world import Portion

if TYPE_CHECKING:
    from trainables.recipe import Augmentation

MIN_DEVIATION = 1 / 255  # Without this floor, standardising a constant channel would divide by zero.
# For each value of `average_flips`, these are the axes to reverse for each mirror image of pixels that end in H x W.
MIRRORED_AXES = {"horizontal": [[-1]], "vertical": [[-2]], "both": [[-1], [-2], [-2, -1]]}


class Pipeline(nn.Module):
    """A module that scales, augments and normalises N x H x W x 3 uint8 images, and applies a trunk and a head.

    A `pooling` joins the features of each case's images. Without one, each image is a case. A `neck` changes the
    features before they reach the head. After them, the head gets each case's encoded variables, if there are any,
    times `variable_scale`.
    """

    normalisation: Tensor | None

    def __init__(
        self,
        trunk: nn.Module,
        head: nn.Module,
        *,
        neck: Neck | None = None,
        pooling: Pooling | None = None,
        precision: str = "float32",
        augmentation: "Augmentation | None" = None,
        standardize: bool = False,
        normalisation: Any = None,
        average_flips: str | None = None,
        depth: int | None = None,
        takes_volumes: bool = False,
        n_variable_inputs: int = 0,
        variable_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.trunk, self.neck, self.head, self.average_flips = trunk, neck or Neck(), head, average_flips
        self.pooling, self.takes_volumes = pooling, takes_volumes
        self.n_variable_inputs, self.variable_scale = n_variable_inputs, variable_scale
        if pooling:
            pooling.n_variable_inputs = n_variable_inputs
        self.depth = depth  # If the images are slices, each run of this many is a volume.
        self.precision, self.augmentation, self.standardize = precision, augmentation, standardize
        self.compiled_batch_size: int | None = None  # Training batches of this size go through torch.compile.
        self.uses_cuda_graphs = True  # if it is compiled
        self.pixel_layout: torch.memory_format | None = None  # If it is set, the trunk always gets this layout.
        self.register_buffer("normalisation", torch.tensor(normalisation)[..., None, None] if normalisation else None)

    @property
    def images_per_row(self) -> int:
        """How many images give one row of features."""
        return self.depth if self.depth and self.takes_volumes else 1

    def rows_of(self, sizes: Sequence[int]) -> list[int]:
        """Return how many rows of features each case has, given how many images it has."""
        return [size // self.images_per_row for size in sizes]

    def forward(
        self,
        images: Tensor,
        augment_generator: torch.Generator | None = None,
        sizes: Sequence[int] | None = None,
        variables: Tensor | None = None,
    ) -> Tensor:
        """Return each case's raw outputs. Images are augmented only if there is a generator to draw changes from."""
        return self.grade(self.features(images, augment_generator), sizes and self.rows_of(sizes), variables)

    def grade(
        self, features: Tensor | list[Tensor], sizes: Sequence[int] | None = None, variables: Tensor | None = None
    ) -> Tensor:
        """Return each case's raw outputs, given the features of its images and how many of those rows each case has.

        Without `sizes`, a network that pools takes all the rows as one case, or else a list with a tensor for each.
        """
        return self.head(learnt_features(self.head, self.case_features(features, sizes, variables)))

    def case_features(
        self, features: Tensor | list[Tensor], sizes: Sequence[int] | None = None, variables: Tensor | None = None
    ) -> Tensor:
        """Return one row for each case, which has been through the pooling and the neck, and ends in its variables."""
        if self.pooling is None:
            pooled = cast(Tensor, features)
        elif isinstance(features, list):
            pooled = self.pooling.of_any_sizes(features, self.neck, self.head)
        elif sizes is None:
            pooled = self.pooling(features[None], self.neck, self.head)
        elif len(set(sizes)) == 1:
            pooled = self.pooling(features.unflatten(0, (len(sizes), sizes[0])), self.neck, self.head)
        else:
            pooled = self.pooling.of_any_sizes(features.split(list(sizes)), self.neck, self.head)
        if not self.n_variable_inputs:
            return self.neck(pooled)
        if variables is None:
            raise ValueError("this network needs the variables of each case")
        return torch.cat([self.neck(pooled), self.variable_scale * variables], dim=1)

    def shares(self, features: Tensor) -> Tensor:
        """Return each row's share in the answer for one case, which has all these rows."""
        assert self.pooling is not None
        return self.pooling.shares(features[None], self.neck, self.head)[0]

    def features(
        self, images: Tensor, augment_generator: torch.Generator | None = None, portion: Portion | None = None
    ) -> Tensor:
        return self.features_of_pixels(self.pixels(images, augment_generator, portion))

    def features_of_pixels(self, pixels: Tensor) -> Tensor:
        # Only the trunk may use a lower precision, and here only in training. Heads need float32 for their thresholds
        # and logarithms.
        pixels = self._normalised(pixels)
        return (self._training_features(pixels) if self.training else self._averaged_over_flips(pixels)).float()

    def frozen_features(self, images: Tensor, augment_generator: Chance | None) -> Tensor:
        """Return the features that are stored for a frozen trunk, which are computed in the chosen precision."""
        pixels = self._normalised(self.pixels(images, augment_generator))
        with self._lower_precision(pixels):
            return self._averaged_over_flips(pixels).float()

    def pixels(self, images: Tensor, augment_generator: Chance | None, portion: Portion | None = None) -> Tensor:
        """Return augmented pixels in 0..1: N x 3 x H x W images, or N x 3 x D x H x W volumes for a 3D trunk."""
        pixels, depth = images.permute(0, 3, 1, 2).float() / 255, self.depth or 1
        if self.augmentation and augment_generator:
            pixels = augment(pixels, self.augmentation, augment_generator, portion, depth)
            if self.augmentation.changes_colours:
                pixels = change_colours(pixels, self.augmentation, augment_generator, portion, depth)
        elif self.augmentation and self.augmentation.crop:
            pixels = central_crop(pixels, self.augmentation.crop)
        return pixels.unflatten(0, (-1, depth)).transpose(1, 2) if self.takes_volumes else pixels

    def _normalised(self, pixels: Tensor) -> Tensor:
        if self.normalisation is not None and not self.standardize:
            by_channel = self.normalisation[..., None] if self.takes_volumes else self.normalisation
            pixels = (pixels - by_channel[0]) / by_channel[1]
        if self.standardize:
            deviation, mean = torch.std_mean(pixels, dim=list(range(2, pixels.ndim)), correction=0, keepdim=True)
            pixels = (pixels - mean) / deviation.clamp(min=MIN_DEVIATION)
        return pixels if self.pixel_layout is None else pixels.contiguous(memory_format=self.pixel_layout)

    def _averaged_over_flips(self, pixels: Tensor) -> Tensor:
        if self.average_flips is None:
            return self.trunk(pixels)
        versions = [pixels, *(pixels.flip(axes) for axes in MIRRORED_AXES[self.average_flips])]
        return self.trunk(torch.cat(versions)).float().unflatten(0, (len(versions), -1)).mean(dim=0)

    def _lower_precision(self, pixels: Tensor) -> AbstractContextManager:
        is_float32 = self.precision == "float32"
        return nullcontext() if is_float32 else torch.autocast(pixels.device.type, getattr(torch, self.precision))

    def _training_features(self, pixels: Tensor) -> Tensor:
        """Run the trunk in the training precision, and compiled if the batch has the size that is compiled for."""
        with self._lower_precision(pixels):
            if len(pixels) != self.compiled_batch_size:
                return self.trunk(pixels)
            torch.compiler.cudagraph_mark_step_begin()
            return _compiled_call(self.uses_cuda_graphs)(self.trunk, pixels)


@cache
def _compiled_call(uses_cuda_graphs: bool) -> Any:
    """Return a compiled function that applies a trunk to pixels.

    All of a lane's trials share this one function, so an architecture that the lane has met is not compiled again.
    """
    # Each architecture, image size and precision needs its own version.
    torch.compiler.config.recompile_limit = 256
    mode = "reduce-overhead" if uses_cuda_graphs else "default"
    return torch.compile(lambda trunk, pixels: trunk(pixels), mode=mode, dynamic=False)

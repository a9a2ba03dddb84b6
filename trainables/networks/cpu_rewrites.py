"""Replace some layers by equivalents that train faster on a CPU. The results differ only by rounding.

With small images, the deeper feature maps have only a few pixels. A general convolution routine then spends most of its
time multiplying the zeros of the padding. `rewrite_for_cpu` finds such layers, and a few other wasteful ones, and swaps
in the modules of this file.

- Each rewrite is chosen from shapes alone and never by timing, so a trial repeats exactly.
- A rewritten network's state dict has the keys and shapes of the plain network's, so no stored file depends on this.

"Plain" means as it was before the rewrite. A "tap" is one position of a convolution's kernel, so a 3 x 3 kernel has
nine taps. docs/speed.md lists the ideas that were measured and did not help.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables.networks.pipeline import Pipeline
from trainables.networks.placement import put_channels_last

MAX_SMALL_MAP_PIXELS = 4  # `SmallMapConvolution` pays off for outputs with at most this many pixels.
MIN_WINOGRAD_CHANNELS = 128  # With fewer input channels, Winograd's transforms cost more time than they save.


def rewrite_for_cpu(network: Pipeline, size: tuple[int, ...]) -> None:
    """Rewrite the network in place. Afterwards it works only for images of this height and width.

    Call this before making the optimiser, because it replaces some of the parameters.
    """
    put_channels_last(network)
    if network.takes_volumes:  # The rewrites are all for 2D layers.
        return
    calls = _record_calls(network, size)
    for name, module in list(network.named_modules()):
        # A rewrite is made for one input shape, so it cannot replace a module that is called several times, or never.
        if len(calls.get(module, ())) != 1:
            continue
        inputs, outputs = calls[module][0]
        # Types are compared exactly, because a subclass may have a different `forward`.
        if type(module) is nn.Conv2d and WinogradConvolution.can_replace(module, inputs):
            network.set_submodule(name, WinogradConvolution(module, inputs.shape[2]))
        elif type(module) is nn.Conv2d and SmallMapConvolution.can_replace(module, outputs):
            network.set_submodule(name, SmallMapConvolution(module, inputs.shape[2:], outputs.shape[2:]))
        elif type(module) is nn.Linear and inputs is calls[network.trunk][0][1]:  # It reads the trunk's output.
            if (copies := _copies_of_each_feature(network.trunk, calls)) > 1:
                network.set_submodule(name, LinearOfCopies(module, copies))
        # This recognises a ShuffleNet unit without the slow import of torchvision.
        elif type(module).__module__ == "torchvision.models.shufflenetv2" and hasattr(module, "branch2"):
            network.set_submodule(name, ShuffleUnit(module))


def to_plain_shape(network: nn.Module, parameter: Tensor, moment: Tensor) -> Tensor:
    """Return one of the optimiser's moments for `parameter`, in the shape that it would have in the plain network.

    Checkpoints store moments in this shape. Only the weight of a `SmallMapConvolution` has another, and the taps that
    it does not train get zeros.
    """
    owner = _small_map_owner(network, parameter)
    return moment if owner is None else owner.write_into_full_kernel(moment, torch.zeros_like(owner.whole))


def to_rewritten_shape(network: nn.Module, parameter: Tensor, moment: Tensor) -> Tensor:
    """Undo `to_plain_shape`: cut a moment from a checkpoint down to the shape of `parameter`."""
    owner = _small_map_owner(network, parameter)
    return moment if owner is None else moment[owner.window]


class _ConvolutionReplacement(nn.Module):
    """The base of modules that replace an `nn.Conv2d`. It copies the settings, which some of timm's networks read."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"):
            setattr(self, name, getattr(plain, name))


class SmallMapConvolution(_ConvolutionReplacement):
    """A convolution with a tiny output, which computes and trains only the taps that ever meet a pixel.

    For example, a padded 3 x 3 kernel on a map of one pixel meets that pixel with its centre tap. The other eight taps
    only multiply padding and cannot affect the output. They are trimmed off, and keep their initial values.

    Attributes:
        whole: The plain layer's full kernel, which is kept for saving and loading.
        window: The index that selects the trimmed kernel from `whole`.
        weight: The trimmed kernel, which is what is trained.
        margins: The padding that the trimmed kernel still needs on the left, right, top and bottom.
        joins_all: Whether every output pixel depends on every input pixel.
        table: For each pair of an output pixel and an input pixel, the flat index of the tap that joins them.
    """

    whole: Tensor

    def __init__(self, plain: nn.Conv2d, size: torch.Size, out_size: torch.Size) -> None:
        super().__init__(plain)
        self.size, self.out_size, self.stride, self.groups = size, out_size, plain.stride, plain.groups
        self.padding: tuple[int, ...] = plain.padding  # type: ignore[assignment]
        # There is one matrix for each axis, height first. Its entry [o, i] is the tap through which output position o
        # reads input position i. An entry outside the kernel means that o does not read i.
        taps_by_axis = [
            torch.arange(side) - torch.arange(out_side)[:, None] * stride + padding
            for side, out_side, stride, padding in zip(size, out_size, plain.stride, self.padding, strict=True)
        ]
        # Along each axis, the kernel is trimmed to the range of taps that occur in that matrix.
        kept_ranges = [
            slice(max(0, int(taps.min())), min(kernel_side, int(taps.max()) + 1))
            for taps, kernel_side in zip(taps_by_axis, plain.kernel_size, strict=True)
        ]
        self.window = (slice(None), slice(None), *kept_ranges)
        self.register_buffer("whole", plain.weight.detach(), persistent=False)
        self.weight = nn.Parameter(self.whole[self.window].clone(memory_format=torch.channels_last))
        self.bias = plain.bias

        # From here on, taps are numbered within the trimmed kernel.
        height, width = self.weight.shape[2:]
        row_taps, column_taps = (taps - kept.start for taps, kept in zip(taps_by_axis, kept_ranges, strict=True))
        # Padding must cover the taps before the one that joins the first output to the first pixel, and those after
        # the one that joins the last output to the last pixel. A negative amount crops pixels that no output reads.
        self.margins = [
            int(amount)
            for taps, kernel_side in ((column_taps, width), (row_taps, height))
            for amount in (taps[0, 0], kernel_side - 1 - taps[-1, -1])
        ]
        # These two broadcast to the shape output row x output column x input row x input column.
        rows, columns = row_taps[:, None, :, None], column_taps[None, :, None, :]
        self.joins_all = bool(((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).all())
        self.table = (rows * width + columns).flatten()

    @staticmethod
    def can_replace(layer: nn.Conv2d, outputs: Tensor) -> bool:
        """Return whether the layer has a small enough output, no dilation, and a stated amount of zero padding."""
        is_ordinary = layer.dilation == (1, 1) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return is_ordinary and outputs.shape[2:].numel() <= MAX_SMALL_MAP_PIXELS

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            raise ValueError(f"this layer was rewritten for {tuple(self.size)} pixels, not {tuple(images.shape[2:])}")
        pixels, weight = images.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)

        # With one tap and no padding, each output pixel is a linear layer applied to one input pixel.
        if self.groups == 1 and weight.shape[1:3] == (1, 1) and not any(amount > 0 for amount in self.margins):
            read_pixels = pixels[:, :: self.stride[0], :: self.stride[1]][:, : self.out_size[0], : self.out_size[1]]
            return functional.linear(read_pixels, weight.flatten(1), self.bias).permute(0, 3, 1, 2)

        # When every output pixel depends on every input pixel, the convolution is one linear layer on the flattened
        # map. Its matrix holds, for each pair of pixels, the weights of the tap that joins them.
        if self.groups == 1 and self.joins_all:
            matrix = weight.flatten(1, 2)
            if self.out_size.numel() > 1:  # For a single output pixel, the taps are already in the pixels' order.
                matrix = matrix.index_select(1, self.table)
            result = functional.linear(pixels.flatten(1), matrix.reshape(-1, pixels.shape[1:].numel()))
            result = result.unflatten(1, (-1, *self.out_size)).contiguous(memory_format=torch.channels_last)
            return result if self.bias is None else result + self.bias[:, None, None]

        # A depthwise convolution on a single pixel multiplies each channel by one number.
        if self.size == (1, 1) and self.weight.shape[:2] == (self.groups, 1) and self.out_size == (1, 1):
            result = images * self.weight[:, 0]
            return result if self.bias is None else result + self.bias[:, None, None]

        # oneDNN works along a row of pixels at a time, and these rows are too short for it. As the last axis of a
        # volume, the batch makes long ones, and the padding is skipped. torch gives it to oneDNN only in two halves.
        if self.groups == 1 and self.weight.shape == self.whole.shape and len(images) % 2 == 0:
            halves = images.unflatten(0, (2, -1)).movedim(1, -1).contiguous(memory_format=torch.channels_last_3d)
            kernel = weight.unsqueeze(3).movedim(-1, 1)
            result = functional.conv3d(halves, kernel, self.bias, (*self.stride, 1), (*self.padding, 0))
            return result.permute(0, 4, 2, 3, 1).flatten(0, 1).permute(0, 3, 1, 2)

        # Any other case is an ordinary convolution with the trimmed kernel. The padding is a separate step, because
        # oneDNN, which runs torch's convolutions on a CPU, takes a slow path when it has to pad maps this small.
        padded = functional.pad(images, self.margins)
        return functional.conv2d(padded, self.weight, self.bias, self.stride, groups=self.groups)

    def write_into_full_kernel(self, trimmed: Tensor, full: Tensor) -> Tensor:
        """Overwrite the trained taps of `full` with `trimmed`, in place, and return `full`."""
        full[self.window] = trimmed
        return full

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Save the full kernel as `weight`, as the plain layer would."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.write_into_full_kernel(self.weight.detach(), self.whole)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load a full kernel, and take the trained taps from it."""
        self.whole.copy_(state[f"{prefix}weight"])
        super()._load_from_state_dict(state | {f"{prefix}weight": self.whole[self.window]}, prefix, *rest)


class WinogradConvolution(_ConvolutionReplacement):
    """A padded 3 x 3 convolution on a 2 x 2 or 4 x 4 map, by Winograd's algorithm.

    Along one axis, the convolution of pixels x with taps w can be written as y = A (G w * B x). B, G and A are small
    fixed matrices, and * multiplies element by element. Only that middle step has to be done for every pair of an
    input and an output channel. It takes 3 products instead of 6 on a side of 2, and 6 instead of 12 on a side of 4.
    Over both axes, that leaves a quarter of the products.
    """

    transforms: list[Tensor]  # B, G and A, each acting on both axes of a flattened map or kernel

    def __init__(self, plain: nn.Conv2d, side: int) -> None:
        super().__init__(plain)
        # The weight keeps its shape, but is laid out tap by tap in memory, which is the order that `forward` reads.
        self.weight = nn.Parameter(plain.weight.detach().permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1))
        self.bias = plain.bias
        if side == 2:
            # With zero padding, y0 = w1 x0 + w2 x1 and y1 = w0 x0 + w1 x1. Three products are enough for both:
            # m0 = w1 (x0 + x1), m1 = (w2 - w1) x1 and m2 = (w0 - w1) x0 give y0 = m0 + m1 and y1 = m0 + m2.
            tables = [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]
            along_axis = [torch.tensor(table, dtype=torch.float64) for table in tables]
        else:
            # This is Toom and Cook's construction, which multiplies polynomials by evaluating them at six points and
            # interpolating. The points are five small numbers, which keep rounding errors low, and infinity.
            points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)
            # evaluate[n] maps the n coefficients of a polynomial to its six values. Its value "at infinity" is its
            # highest coefficient.
            evaluate = {n: torch.cat([points[:, None] ** torch.arange(n), torch.eye(n)[-1:]]) for n in (3, 4, 6)}
            # B would act on six padded pixels. Its first and last columns only meet padding, so they are dropped.
            along_axis = [evaluate[6].inverse().T[:, 1:-1], evaluate[3], evaluate[4].T]
        # The Kronecker product of a matrix with itself applies that matrix along both axes.
        self.transforms = [torch.kron(matrix.contiguous(), matrix.contiguous()) for matrix in along_axis]

    @staticmethod
    def can_replace(layer: nn.Conv2d, inputs: Tensor) -> bool:
        """Return whether the layer is an ordinary 3 x 3 convolution on a 2 x 2 or 4 x 4 map with enough channels."""
        form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
        is_ordinary = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        return is_ordinary and inputs.shape[2:] in ((2, 2), (4, 4)) and layer.in_channels >= MIN_WINOGRAD_CHANNELS

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):  # The transforms would magnify the rounding errors of half precision.
            return functional.conv2d(images, self.weight, self.bias, padding=1)
        input_transform, weight_transform, output_transform = (matrix.to(images.dtype) for matrix in self.transforms)

        def transformed(matrix: Tensor, maps: Tensor) -> Tensor:
            """Apply a P x (H * W) matrix to the last two axes of an I x J x H x W tensor, giving P x I x J."""
            return (matrix @ maps.permute(2, 3, 0, 1).flatten(0, 1).flatten(1)).unflatten(1, maps.shape[:2])

        # At each of the P transformed positions, an N x in_channels matrix is multiplied by an in_channels x
        # out_channels one. That makes the products G w * B x and sums them over the input channels.
        products = transformed(input_transform, images) @ transformed(weight_transform, self.weight.transpose(0, 1))
        # The last transform turns the P positions into H x W pixels, which are rearranged to N x out_channels x H x W.
        result = (
            (output_transform @ products.flatten(1)).view(*images.shape[2:], *products.shape[1:]).permute(2, 3, 0, 1)
        )
        result = result.contiguous(memory_format=torch.channels_last)
        return result if self.bias is None else result + self.bias[:, None, None]


class LinearOfCopies(nn.Module):
    """A linear layer whose input repeats each feature `copies` times in a row.

    On small images, VGG's last feature map has one pixel, which its adaptive pooling stretches to 7 x 7. Its first
    linear layer therefore sees each feature 49 times. Adding up the 49 weights and multiplying by one copy gives the
    same result with far fewer products. The parameters are still the plain layer's.
    """

    def __init__(self, plain: nn.Linear, copies: int) -> None:
        super().__init__()
        self.weight, self.bias, self.copies = plain.weight, plain.bias, copies

    def forward(self, features: Tensor) -> Tensor:
        summed = self.weight.unflatten(1, (-1, self.copies)).sum(dim=2)
        return functional.linear(features[:, :: self.copies], summed, self.bias)


class ShuffleUnit(nn.Module):
    """A ShuffleNetV2 unit that joins and shuffles its two halves in one step.

    torchvision concatenates the halves and then interleaves their channels, which copies the data twice. Stacking them
    on a new last axis interleaves them in a single copy, and keeps the channels-last layout.
    """

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.stride, self.branch1, self.branch2 = plain.stride, plain.branch1, plain.branch2

    def forward(self, images: Tensor) -> Tensor:
        kept, changed = images.chunk(2, dim=1) if self.stride == 1 else (self.branch1(images), images)
        halves = [kept, self.branch2(changed.contiguous(memory_format=torch.channels_last))]
        return torch.stack([half.permute(0, 2, 3, 1) for half in halves], dim=4).flatten(3).permute(0, 3, 1, 2)


Calls = dict[nn.Module, list[tuple[Tensor, Tensor]]]  # the input and the output of each call of each module


def _record_calls(network: Pipeline, size: tuple[int, ...]) -> Calls:
    """Run the network on one black image, and return every module's inputs and outputs."""
    calls: Calls = {}

    def record(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if arguments:
            calls.setdefault(module, []).append((arguments[0], output))

    hooks = [module.register_forward_hook(record) for module in network.modules()]
    with torch.no_grad():
        network.eval()(torch.zeros(1, *size, 3, dtype=torch.uint8), variables=torch.zeros(1, network.n_variable_inputs))
    for hook in hooks:
        hook.remove()
    return calls


def _copies_of_each_feature(trunk: nn.Module, calls: Calls) -> int:
    """Return how often the trunk repeats each feature. This exceeds 1 if its last pooling stretches a single pixel."""
    if isinstance(trunk, nn.Sequential) and list(map(type, trunk[-2:])) == [nn.AdaptiveAvgPool2d, nn.Flatten]:
        unpooled, pooled = calls[trunk[-2]][0]
        return pooled.shape[2:].numel() if unpooled.shape[2:] == (1, 1) else 1
    return 1


def _small_map_owner(network: nn.Module, parameter: Tensor) -> SmallMapConvolution | None:
    """Return the `SmallMapConvolution` whose weight is `parameter`, or None if there is none."""
    rewritten = (module for module in network.modules() if isinstance(module, SmallMapConvolution))
    return next((module for module in rewritten if module.weight is parameter), None)

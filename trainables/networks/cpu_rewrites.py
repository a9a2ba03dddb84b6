"""Make training faster on a CPU without changing what is computed, but for rounding.

On small images most feature maps have a few pixels, where general convolution kernels spend their time on padding.
Each rewrite here is chosen by shapes alone, never by timing, so a trial repeats exactly. Weights are saved in their
plain shapes, so no stored file knows of any of this. docs/speed.md has what was tried and lost.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables.networks.pipeline import Pipeline

MOST_PIXELS = 4  # of an output that is worth a rewrite
FEWEST_WINOGRAD_CHANNELS = 128  # with fewer, the transforms cost more than they save


def rewrite_for_cpu(network: Pipeline, size: tuple[int, int]) -> None:
    """In place, for images of this size only. Call it before the optimiser is made."""
    network.to(memory_format=torch.channels_last)
    calls = _calls(network, size)
    for name, module in list(network.named_modules()):
        if len(calls.get(module, ())) != 1:
            continue
        given, result = calls[module][0]
        if type(module) is nn.Conv2d and WinogradConvolution.suits(module, given):
            network.set_submodule(name, WinogradConvolution(module, given.shape[2]))
        elif type(module) is nn.Conv2d and _is_worth_rewriting(module, result):
            network.set_submodule(name, SmallMapConvolution(module, given.shape[2:], result.shape[2:]))
        elif type(module) is nn.Linear and given is calls[network.trunk][0][1]:
            if (copies := _copies_of_each_feature(network.trunk, calls)) > 1:
                network.set_submodule(name, LinearOfCopies(module, copies))
        elif type(module).__module__ == "torchvision.models.shufflenetv2" and hasattr(module, "branch2"):
            network.set_submodule(name, ShuffleUnit(module))


def plain_shaped(network: nn.Module, parameter: Tensor, moment: Tensor) -> Tensor:
    """An optimiser's state for one parameter, as the plain network would hold it."""
    owner = _owner(network, parameter)
    return moment if owner is None else owner.widened(moment, torch.zeros_like(owner.whole))


def tuned_shaped(network: nn.Module, parameter: Tensor, moment: Tensor) -> Tensor:
    owner = _owner(network, parameter)
    return moment if owner is None else moment[owner.window]


class _InPlaceOfAConvolution(nn.Module):
    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"):
            setattr(self, name, getattr(plain, name))  # some of timm's networks read them


class SmallMapConvolution(_InPlaceOfAConvolution):
    """Trains only the taps that ever meet a pixel. The others cannot affect an output, and stay as they started."""

    whole: Tensor

    def __init__(self, plain: nn.Conv2d, size: torch.Size, out_size: torch.Size) -> None:
        super().__init__(plain)
        self.size, self.out_size, self.stride, self.groups = size, out_size, plain.stride, plain.groups
        # Along each axis, the tap that joins each output to each input.
        paddings: Any = plain.padding
        taps = [
            torch.arange(side) - torch.arange(outs)[:, None] * stride + padding
            for side, outs, stride, padding in zip(size, out_size, plain.stride, paddings, strict=True)
        ]
        live = [
            slice(max(0, int(t.min())), min(k, int(t.max()) + 1)) for t, k in zip(taps, plain.kernel_size, strict=True)
        ]
        self.window = (slice(None), slice(None), *live)
        self.register_buffer("whole", plain.weight.detach(), persistent=False)
        self.weight = nn.Parameter(self.whole[self.window].clone(memory_format=torch.channels_last))
        self.bias = plain.bias
        (height, width), (rows, columns) = self.weight.shape[2:], (t - s.start for t, s in zip(taps, live, strict=True))
        # Before and after, which is negative where the last pixels are never met.
        self.margins = [
            int(amount) for t, k in ((columns, width), (rows, height)) for amount in (t[0, 0], k - 1 - t[-1, -1])
        ]
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        self.joins_all = bool(((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).all())
        self.table = (rows * width + columns).flatten()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            raise ValueError(f"this layer was rewritten for {tuple(self.size)} pixels, not {tuple(images.shape[2:])}")
        pixels, weight = images.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)
        if self.groups == 1 and weight.shape[1:3] == (1, 1) and not any(amount > 0 for amount in self.margins):
            met = pixels[:, :: self.stride[0], :: self.stride[1]][:, : self.out_size[0], : self.out_size[1]]
            return functional.linear(met, weight.flatten(1), self.bias).permute(0, 3, 1, 2)
        if self.groups == 1 and self.joins_all:  # every output sees every input, so it is one matrix
            matrix = weight.flatten(1, 2)
            if self.out_size.numel() > 1:
                matrix = matrix.index_select(1, self.table)
            result = functional.linear(pixels.flatten(1), matrix.reshape(-1, pixels.shape[1:].numel()))
            result = result.unflatten(1, (-1, *self.out_size)).contiguous(memory_format=torch.channels_last)
            return result if self.bias is None else result + self.bias[:, None, None]
        if self.size == (1, 1) and self.weight.shape[:2] == (self.groups, 1) and self.out_size == (1, 1):
            result = images * self.weight[:, 0]
            return result if self.bias is None else result + self.bias[:, None, None]
        padded = functional.pad(images, self.margins)  # oneDNN's own padding falls to a slow path here
        return functional.conv2d(padded, self.weight, self.bias, self.stride, groups=self.groups)

    def widened(self, live: Tensor, whole: Tensor) -> Tensor:
        whole[self.window] = live
        return whole

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.widened(self.weight.detach(), self.whole)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.whole.copy_(state[f"{prefix}weight"])
        super()._load_from_state_dict(state | {f"{prefix}weight": self.whole[self.window]}, prefix, *rest)


class WinogradConvolution(_InPlaceOfAConvolution):
    """3 x 3 on a whole map of 2 x 2 or 4 x 4, in a quarter of the products: y = A (G w * B x), along each axis."""

    transforms: list[Tensor]

    def __init__(self, plain: nn.Conv2d, side: int) -> None:
        super().__init__(plain)
        # Tap by tap in memory, which is how it is used.
        self.weight = nn.Parameter(plain.weight.detach().permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1))
        self.bias = plain.bias
        if side == 2:  # with zero padding it is a 2 x 2 Toeplitz matrix, which takes three products
            tables = [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]
            along_axis = [torch.tensor(table, dtype=torch.float64) for table in tables]
        else:  # Toom and Cook's interpolation, at small points and at infinity
            points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)
            at = {n: torch.cat([points[:, None] ** torch.arange(n), torch.eye(n)[-1:]]) for n in (3, 4, 6)}
            along_axis = [at[6].inverse().T[:, 1:-1], at[3], at[4].T]
        self.transforms = [torch.kron(each.contiguous(), each.contiguous()) for each in along_axis]

    @staticmethod
    def suits(layer: nn.Conv2d, given: Tensor) -> bool:
        form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
        is_usual = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        return is_usual and given.shape[2:] in ((2, 2), (4, 4)) and layer.in_channels >= FEWEST_WINOGRAD_CHANNELS

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):  # the transforms would magnify half precision's rounding
            return functional.conv2d(images, self.weight, self.bias, padding=1)
        of_images, of_weight, back = (each.to(images.dtype) for each in self.transforms)

        def transformed(matrix: Tensor, maps: Tensor) -> Tensor:
            return (matrix @ maps.permute(2, 3, 0, 1).flatten(0, 1).flatten(1)).unflatten(1, maps.shape[:2])

        products = transformed(of_images, images) @ transformed(of_weight, self.weight.transpose(0, 1))
        result = (back @ products.flatten(1)).view(*images.shape[2:], *products.shape[1:]).permute(2, 3, 0, 1)
        result = result.contiguous(memory_format=torch.channels_last)
        return result if self.bias is None else result + self.bias[:, None, None]


class LinearOfCopies(nn.Module):
    """VGG pools a map of one pixel up to 7 x 7, so its first linear layer sees each feature 49 times."""

    def __init__(self, plain: nn.Linear, copies: int) -> None:
        super().__init__()
        self.weight, self.bias, self.copies = plain.weight, plain.bias, copies

    def forward(self, features: Tensor) -> Tensor:
        summed = self.weight.unflatten(1, (-1, self.copies)).sum(dim=2)
        return functional.linear(features[:, :: self.copies], summed, self.bias)


class ShuffleUnit(nn.Module):
    """ShuffleNet's join and shuffle as one copy that stays channels-last."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.stride, self.branch1, self.branch2 = plain.stride, plain.branch1, plain.branch2

    def forward(self, images: Tensor) -> Tensor:
        kept, changed = images.chunk(2, dim=1) if self.stride == 1 else (self.branch1(images), images)
        halves = [kept, self.branch2(changed.contiguous(memory_format=torch.channels_last))]
        return torch.stack([half.permute(0, 2, 3, 1) for half in halves], dim=4).flatten(3).permute(0, 3, 1, 2)


Calls = dict[nn.Module, list[tuple[Tensor, Tensor]]]


def _calls(network: Pipeline, size: tuple[int, int]) -> Calls:
    """Each module's input and output on one black image."""
    calls: Calls = {}

    def note(module: nn.Module, given: tuple[Any, ...], result: Any) -> None:
        if given:
            calls.setdefault(module, []).append((given[0], result))

    hooks = [module.register_forward_hook(note) for module in network.modules()]
    with torch.no_grad():
        network.eval()(torch.zeros(1, *size, 3, dtype=torch.uint8))
    for hook in hooks:
        hook.remove()
    return calls


def _is_worth_rewriting(layer: nn.Conv2d, result: Tensor) -> bool:
    is_plain = layer.dilation == (1, 1) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return is_plain and result.shape[2:].numel() <= MOST_PIXELS


def _copies_of_each_feature(trunk: nn.Module, calls: Calls) -> int:
    if isinstance(trunk, nn.Sequential) and list(map(type, trunk[-2:])) == [nn.AdaptiveAvgPool2d, nn.Flatten]:
        given, result = calls[trunk[-2]][0]
        return result.shape[2:].numel() if given.shape[2:] == (1, 1) else 1
    return 1


def _owner(network: nn.Module, parameter: Tensor) -> SmallMapConvolution | None:
    rewritten = (module for module in network.modules() if isinstance(module, SmallMapConvolution))
    return next((module for module in rewritten if module.weight is parameter), None)

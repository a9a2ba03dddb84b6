"""The built-in architectures. Each can build its trunk and its own fully connected block.

torchvision is imported only when a trunk is built, because the import takes seconds and planning can often skip it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """An architecture's fully connected part: its hidden layers, if it has any, then one linear layer."""

    def __init__(self, hidden: nn.Module, output: nn.Linear) -> None:
        super().__init__()
        self.hidden = hidden
        self.output = output

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.hidden(features))


@dataclass(frozen=True, kw_only=True, eq=False)
class Backbone:
    """An architecture: how to build its trunk, and the fully connected block from which heads are made."""

    trunk: Callable[[], nn.Module]  # builds a module that maps N x 3 x H x W images to N x `features`
    features: int
    takes_volumes: bool = False  # If it is true, the trunk takes N x 3 x D x H x W volumes instead.
    # These are the block's hidden layers. A number stands for a linear layer of that width. Anything else is called
    # to build a layer.
    hidden: tuple[int | Callable[[], nn.Module], ...] = ()
    # If this is set, the block's linear layers start from a normal distribution with this standard deviation, as they
    # do in some of torchvision's networks.
    linear_std: float | None = None
    weight_decay: float = 0.0  # the default for the training setting of the same name
    decays_hidden_layers_only: bool = False  # whether weight decay applies only to the block's hidden layers
    # If this is set, pixels in 0..1 are normalised with these means and standard deviations, one for each channel.
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None
    # The trunk's pooling leaves nothing of an image with a shorter side than this, or of a volume with fewer slices. If
    # it is unset, planning runs the trunk to find out whether a dataset's images are large enough.
    smallest_side: int | None = None
    description: str = ""

    def block(self, outputs: int, width_divisor: int = 1, bias: bool = True) -> Block:
        """Build a new fully connected block with this many outputs.

        The hidden layers' widths are divided by `width_divisor`. `bias` says whether the output layer has a bias.
        """
        layers: list[nn.Module] = []
        inputs = self.features
        for layer in self.hidden:
            if isinstance(layer, int):
                width = max(1, layer // width_divisor)
                layers.append(self._linear(inputs, width))
                inputs = width
            else:
                layers.append(layer())
        return Block(nn.Sequential(*layers), self._linear(inputs, outputs, bias))

    def _linear(self, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias)
        if self.linear_std is not None:
            nn.init.normal_(layer.weight, std=self.linear_std)
            if bias:
                nn.init.zeros_(layer.bias)
        return layer


def _initialised(trunk: nn.Module) -> nn.Module:
    """Give every convolution He's normal initialisation and a zero bias, in place, and return the trunk."""
    for layer in trunk.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return trunk


def _from_torchvision(name: str, classifier: str) -> nn.Module:
    """Build an untrained torchvision network without its final layers, which are in the attribute `classifier`."""
    from torchvision import models

    network = models.get_model(name, weights=None)
    setattr(network, classifier, nn.Identity())
    return _initialised(network)


def _vgg11() -> nn.Module:
    from torchvision.models import vgg

    # Only the convolutions are built. The whole network would first initialise 120 million fully connected weights,
    # which would then be thrown away.
    return _initialised(nn.Sequential(vgg.make_layers(vgg.cfgs["A"]), nn.AdaptiveAvgPool2d(7), nn.Flatten()))


def _resnet18_small_stem() -> nn.Module:
    network = _from_torchvision("resnet18", "fc")
    network.conv1 = _initialised(nn.Conv2d(3, 64, 3, padding=1, bias=False))
    network.maxpool = nn.Identity()
    return network


def _tiny(width: int) -> nn.Module:
    return _initialised(
        nn.Sequential(
            *_normalised_convolution(3, width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            *_normalised_convolution(width, 2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            *_normalised_convolution(2 * width, 4 * width),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
    )


def _tiny_3d() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU()]

    layers = [*stage(3, 8), nn.MaxPool3d(2), *stage(8, 16), nn.MaxPool3d(2), *stage(16, 32)]
    return _initialised(nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten()))


def _beckham_resnet() -> nn.Module:
    """Build the residual network of Beckham and Pal (2016)."""
    widths = [32] * 2 + [64] * 3 + [128] * 3 + [256] * 3
    blocks = [_BasicBlock(inputs, outputs) for inputs, outputs in zip([32, *widths[:-1]], widths, strict=True)]
    stem = [nn.Conv2d(3, 32, 7, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    return _initialised(nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


class _BasicBlock(nn.Module):
    """A residual block whose shortcut has no parameters.

    A block that adds channels also halves the image. Its shortcut then takes every other pixel, and pads the channels
    with zeros on both sides.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added = (1 if inputs == outputs else 2), (outputs - inputs) // 2
        self.residual = nn.Sequential(
            *_normalised_convolution(inputs, outputs, self.stride),
            nn.ReLU(),
            *_normalised_convolution(outputs, outputs),
        )

    def forward(self, images: Tensor) -> Tensor:
        shortcut = functional.pad(images[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.added, self.added))
        return functional.relu(self.residual(images) + shortcut)


def _normalised_convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]


BACKBONES = {
    "vgg11": Backbone(
        description="VGG11",
        trunk=_vgg11,
        features=512 * 7 * 7,
        hidden=(4096, nn.ReLU, nn.Dropout) * 2,
        linear_std=0.01,
        weight_decay=5e-4,
        decays_hidden_layers_only=True,
        smallest_side=32,
    ),
    "resnet18": Backbone(
        description="ResNet18",
        trunk=partial(_from_torchvision, "resnet18", "fc"),
        features=512,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "mobilenet_v3_large": Backbone(
        description="MobileNetV3, large",
        trunk=partial(_from_torchvision, "mobilenet_v3_large", "classifier"),
        features=960,
        hidden=(1280, nn.Hardswish, partial(nn.Dropout, 0.2)),
        linear_std=0.01,
        smallest_side=1,
    ),
    "shufflenet_v2_x2_0": Backbone(
        description="ShuffleNetV2, twice the width",
        trunk=partial(_from_torchvision, "shufflenet_v2_x2_0", "fc"),
        features=2048,
        smallest_side=1,
    ),
    "beckham_resnet": Backbone(
        description="the residual network of Beckham and Pal (2016)",
        trunk=_beckham_resnet,
        features=256,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "resnet18_small_stem": Backbone(
        description="ResNet18 with a 3 x 3 first convolution and no early pooling, for images of about 32 pixels",
        trunk=_resnet18_small_stem,
        features=512,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "tiny": Backbone(
        description="three convolutions, for the demo and tests",
        trunk=partial(_tiny, 8),
        features=32,
        smallest_side=4,
    ),
    "tiny_wide": Backbone(
        description="three convolutions, with twice as many channels as in tiny",
        trunk=partial(_tiny, 16),
        features=64,
        smallest_side=4,
    ),
    "tiny_3d": Backbone(
        description="tiny with 3D convolutions, for volumes",
        trunk=_tiny_3d,
        features=32,
        takes_volumes=True,
        smallest_side=4,
    ),
}

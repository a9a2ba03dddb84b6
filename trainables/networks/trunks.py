"""The convolutional parts of the built-in architectures. Each maps N x 3 x H x W to N x features.

torchvision is imported only when a trunk is built, because the import takes seconds and planning can often skip it.
"""

from torch import Tensor, nn
from torch.nn import functional


def initialise_convolutions(trunk: nn.Module) -> nn.Module:
    """Give every convolution He's normal initialisation and a zero bias, in place, and return the trunk."""
    for layer in trunk.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return trunk


def from_torchvision(name: str, classifier: str) -> nn.Module:
    """Build an untrained torchvision network without its final layers, which are in the attribute `classifier`."""
    from torchvision import models

    network = models.get_model(name, weights=None)
    setattr(network, classifier, nn.Identity())
    return initialise_convolutions(network)


def vgg11() -> nn.Module:
    from torchvision.models import vgg

    # Only the convolutions are built. The whole network would first initialise 120 million fully connected weights,
    # which would then be thrown away.
    return initialise_convolutions(nn.Sequential(vgg.make_layers(vgg.cfgs["A"]), nn.AdaptiveAvgPool2d(7), nn.Flatten()))


def resnet18_small_stem() -> nn.Module:
    network = from_torchvision("resnet18", "fc")
    network.conv1 = initialise_convolutions(nn.Conv2d(3, 64, 3, padding=1, bias=False))
    network.maxpool = nn.Identity()
    return network


def tiny(width: int) -> nn.Module:
    return initialise_convolutions(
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


def beckham_resnet() -> nn.Module:
    """Build the residual network of Beckham and Pal (2016)."""
    widths = [32] * 2 + [64] * 3 + [128] * 3 + [256] * 3
    blocks = [_BasicBlock(inputs, outputs) for inputs, outputs in zip([32, *widths[:-1]], widths, strict=True)]
    stem = [nn.Conv2d(3, 32, 7, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    return initialise_convolutions(nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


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

"""The architectures. Each gives a trunk and a builder for its own fully connected block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from trainables.networks import trunks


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
    trunk: Callable[[], nn.Module]  # builds a network from N x 3 x H x W to N x `features`
    features: int
    # The block's hidden layers: a number is a linear layer of that width, and anything else builds a layer.
    hidden: tuple[int | Callable[[], nn.Module], ...] = ()
    linear_std: float | None = None  # where torchvision starts linear layers from a normal distribution
    weight_decay: float = 0.0
    decays_hidden_layers_only: bool = False
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None  # each channel's mean and deviation in 0..1
    smallest_side: int | None = None  # below this, the pooling leaves nothing of an image; unset, it is tried out
    description: str = ""

    def block(self, outputs: int, width_divisor: int = 1, bias: bool = True) -> Block:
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


BACKBONES = {
    "vgg11": Backbone(
        description="VGG11",
        trunk=trunks.vgg11,
        features=512 * 7 * 7,
        hidden=(4096, nn.ReLU, nn.Dropout) * 2,
        linear_std=0.01,
        weight_decay=5e-4,
        decays_hidden_layers_only=True,
        smallest_side=32,
    ),
    "resnet18": Backbone(
        description="ResNet18",
        trunk=partial(trunks.from_torchvision, "resnet18", "fc"),
        features=512,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "mobilenet_v3_large": Backbone(
        description="MobileNetV3, large",
        trunk=partial(trunks.from_torchvision, "mobilenet_v3_large", "classifier"),
        features=960,
        hidden=(1280, nn.Hardswish, partial(nn.Dropout, 0.2)),
        linear_std=0.01,
        smallest_side=1,
    ),
    "shufflenet_v2_x2_0": Backbone(
        description="ShuffleNetV2, twice the width",
        trunk=partial(trunks.from_torchvision, "shufflenet_v2_x2_0", "fc"),
        features=2048,
        smallest_side=1,
    ),
    "beckham_resnet": Backbone(
        description="the second paper's residual network",
        trunk=trunks.beckham_resnet,
        features=256,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "resnet18_small_stem": Backbone(
        description="ResNet18 with a 3 x 3 first convolution and no early pooling, for images of about 32 pixels",
        trunk=trunks.resnet18_small_stem,
        features=512,
        weight_decay=1e-4,
        smallest_side=1,
    ),
    "tiny": Backbone(
        description="three convolutions, for the demo and tests",
        trunk=partial(trunks.tiny, 8),
        features=32,
        smallest_side=4,
    ),
    "tiny_wide": Backbone(
        description="tiny at twice the width", trunk=partial(trunks.tiny, 16), features=64, smallest_side=4
    ),
}

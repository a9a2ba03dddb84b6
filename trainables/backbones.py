"""The architectures. Each gives a trunk and a builder for its own fully connected block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn


class Block(nn.Module):
    """An architecture's fully connected part: its hidden layers, if it has any, then one linear layer."""

    def __init__(self, hidden: nn.Module, output: nn.Linear) -> None:
        super().__init__()
        self.hidden = hidden
        self.output = output

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.hidden(features))


@dataclass(frozen=True)
class Backbone:
    description: str
    trunk: Callable[[], nn.Module]  # N x 3 x H x W in 0..1, to N x `features`
    features: int
    smallest_side: int = 1  # below this, nothing is left of an image after the pooling
    hidden_widths: tuple[int, ...] = ()
    activation: Callable[[], nn.Module] = nn.ReLU
    dropout: float = 0.0
    linear_std: float | None = None  # where torchvision starts linear layers from a normal distribution
    weight_decay: float = 0.0
    decays_hidden_layers_only: bool = False

    def block(self, outputs: int, width_divisor: int = 1) -> Block:
        layers: list[nn.Module] = []
        inputs = self.features
        for full_width in self.hidden_widths:
            width = max(1, full_width // width_divisor)
            layers += [self._linear(inputs, width), self.activation(), nn.Dropout(self.dropout)]
            inputs = width
        return Block(nn.Sequential(*layers), self._linear(inputs, outputs))

    def _linear(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs)
        if self.linear_std is not None:
            nn.init.normal_(layer.weight, std=self.linear_std)
            nn.init.zeros_(layer.bias)
        return layer


def _he_initialised(trunk: nn.Module) -> nn.Module:
    for layer in trunk.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return trunk


def _torchvision_trunk(name: str, classifier: str) -> nn.Module:
    from torchvision import models  # takes seconds, which planning need not spend

    network = models.get_model(name, weights=None)
    setattr(network, classifier, nn.Identity())
    return _he_initialised(network)


def _vgg11_trunk() -> nn.Module:
    from torchvision import models

    # Built from its layer list, since the whole network would first fill 120 million weights that are thrown away.
    convolutions = models.vgg.make_layers(models.vgg.cfgs["A"])
    return _he_initialised(nn.Sequential(convolutions, nn.AdaptiveAvgPool2d(7), nn.Flatten()))


def _tiny_trunk(width: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return _he_initialised(
        nn.Sequential(
            *stage(3, width),
            nn.MaxPool2d(2),
            *stage(width, 2 * width),
            nn.MaxPool2d(2),
            *stage(2 * width, 4 * width),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
    )


BACKBONES = {
    "vgg11": Backbone(
        "VGG11",
        _vgg11_trunk,
        features=512 * 7 * 7,
        smallest_side=32,
        hidden_widths=(4096, 4096),
        dropout=0.5,
        linear_std=0.01,
        weight_decay=5e-4,
        decays_hidden_layers_only=True,
    ),
    "resnet18": Backbone("ResNet18", partial(_torchvision_trunk, "resnet18", "fc"), features=512, weight_decay=1e-4),
    "mobilenet_v3_large": Backbone(
        "MobileNetV3, large",
        partial(_torchvision_trunk, "mobilenet_v3_large", "classifier"),
        features=960,
        hidden_widths=(1280,),
        activation=nn.Hardswish,
        dropout=0.2,
        linear_std=0.01,
    ),
    "shufflenet_v2_x2_0": Backbone(
        "ShuffleNetV2, twice the width", partial(_torchvision_trunk, "shufflenet_v2_x2_0", "fc"), features=2048
    ),
    "tiny": Backbone(
        "three convolutions, for the demo and tests", partial(_tiny_trunk, 8), features=32, smallest_side=4
    ),
    "tiny_wide": Backbone("tiny at twice the width", partial(_tiny_trunk, 16), features=64, smallest_side=4),
}

"""Heads turn a trunk's features into one of the output kinds of `analysis.decisions`.

Equation numbers are those of Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022).
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from analysis.decisions import OutputKind
from trainables.backbones import Backbone


class Head(nn.Module):
    """Built from (backbone, number of classes); maps N x features to outputs of its `kind`."""

    kind: ClassVar[OutputKind]


class SoftmaxHead(Head):
    kind = "distribution"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(n_classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.block(features).log_softmax(dim=1)


class CumulativeLinkHead(Head):
    """One latent value f and Q - 1 thresholds b, with P(class <= q) = sigmoid(b_q - f) (equations 6 and 7)."""

    kind = "distribution"
    # Keeps the logarithm of a class's probability finite however hard training pushes two thresholds together.
    SMALLEST_GAP = 1e-6

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(1)
        # The thresholds start one unit apart around zero. Positive gaps keep them in order.
        self.first_threshold = nn.Parameter(torch.tensor([-(n_classes - 2) / 2]))
        self.raw_gaps = nn.Parameter(torch.full((n_classes - 2,), math.log(math.expm1(1 - self.SMALLEST_GAP))))

    def forward(self, features: Tensor) -> Tensor:
        gaps = functional.softplus(self.raw_gaps) + self.SMALLEST_GAP
        margins = torch.cat([self.first_threshold, gaps]).cumsum(dim=0) - self.block(features)
        # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)). The difference itself is exactly zero in
        # float32 once |f| passes about 14; the logarithms of the three factors stay accurate.
        below_upper = functional.pad(functional.logsigmoid(margins), (0, 1))
        above_lower = functional.pad(functional.logsigmoid(-margins), (1, 0))
        return below_upper + above_lower + functional.pad(torch.log(-torch.expm1(-gaps)), (1, 1))


class BinaryDecompositionHead(Head):
    """Q - 1 fully connected blocks, each with 1 / (Q - 1) of the hidden units and one output (section 4.4)."""

    kind = "exceedance"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(backbone.block(1, width_divisor=n_classes - 1) for _ in range(n_classes - 1))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([block(features) for block in self.blocks], dim=1)

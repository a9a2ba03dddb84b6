"""Heads turn a trunk's features into one of the output kinds of `analysis.decisions`.

A head's keyword-only arguments are parameters of the methods that use it. docs/methods.md gives the sources.
"""

import math
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from analysis.scoring.decisions import OutputKind
from trainables.methods.links import LINKS, NEGLIGIBLE_LOG
from trainables.networks.backbones import Backbone


class Head(nn.Module):
    """Built from (backbone, number of classes); maps N x features to outputs of its `kind`."""

    kind: ClassVar[OutputKind] = "distribution"


class Softmax(Head):
    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(n_classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.block(features).log_softmax(dim=1)


class Copoc(Softmax):
    """A rising sequence r, from sums of absolute values, so that softmax(-|r|) has one peak."""

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__(backbone, n_classes)
        # r starts by crossing zero at the middle class. From outputs near zero it tends to lie wholly above zero,
        # where its first term cancels in the softmax and gets no gradient, and the first class stays the mode for good.
        self.register_buffer("start", torch.tensor([-(n_classes - 1) / 2] + [1.0] * (n_classes - 1)), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        raw = self.block(features) + self.start
        rising = torch.cat([raw[:, :1], raw[:, 1:].abs()], dim=1).cumsum(dim=1)
        return (-rising.abs()).log_softmax(dim=1)


class CumulativeLink(Head):
    """One latent value f and Q - 1 thresholds b, with P(class <= q) = F(b_q - f) (first paper, equations 6 and 7)."""

    # Keeps the logarithm of a class's probability finite however hard training pushes two thresholds together.
    SMALLEST_GAP = 1e-6

    def __init__(
        self, backbone: Backbone, n_classes: int, *, link: Literal["logit", "probit", "cloglog"] = "logit"
    ) -> None:
        super().__init__()
        self.block = backbone.block(1)
        self.link = LINKS[link]
        # The thresholds start one unit apart around zero. Positive gaps keep them in order.
        self.first_threshold = nn.Parameter(torch.tensor([-(n_classes - 2) / 2]))
        self.raw_gaps = nn.Parameter(torch.full((n_classes - 2,), math.log(math.expm1(1 - self.SMALLEST_GAP))))

    def forward(self, features: Tensor) -> Tensor:
        gaps = functional.softplus(self.raw_gaps) + self.SMALLEST_GAP
        return self.link(torch.cat([self.first_threshold, gaps]).cumsum(dim=0) - self.block(features), gaps)


class Exceedances(Head):
    """One block with Q - 1 outputs."""

    kind: ClassVar[OutputKind] = "exceedance"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(n_classes - 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.block(features)


class Conditional(Exceedances):
    """Output k is the logit of passing class k, having reached it. Their products are an exact distribution."""

    kind = "distribution"

    def forward(self, features: Tensor) -> Tensor:
        return _chain(self.block(features))


class StickBreaking(Conditional):
    """Output k is the logit of the share that class k breaks off what is left of the stick."""

    def forward(self, features: Tensor) -> Tensor:
        return _chain(-self.block(features))


def _chain(passing: Tensor) -> Tensor:
    reached = functional.pad(functional.logsigmoid(passing).cumsum(dim=1), (1, 0))
    return reached + functional.pad(functional.logsigmoid(-passing), (0, 1))


class BinaryDecomposition(Head):
    """Q - 1 blocks, each with 1 / (Q - 1) of the hidden units and one output (first paper, section 4.4)."""

    kind = "exceedance"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(backbone.block(1, width_divisor=n_classes - 1) for _ in range(n_classes - 1))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([block(features) for block in self.blocks], dim=1)


class Coral(Head):
    """One set of weights for all Q - 1 tasks, and a bias for each, which start in falling order."""

    kind = "exceedance"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(1, bias=False)
        self.biases = nn.Parameter(torch.arange(n_classes - 1, 0, -1) / (n_classes - 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.block(features) + self.biases


class _OneParameterFamily(Head):
    """log p_k = (k * natural parameter + a constant for k) / temperature, normalised. The temperature is learnt."""

    log_base: Tensor

    def __init__(self, backbone: Backbone, log_base: Tensor) -> None:
        super().__init__()
        self.block = backbone.block(1)
        self.log_temperature = nn.Parameter(torch.zeros(1))
        self.register_buffer("log_base", log_base, persistent=False)

    def distribution(self, natural: Tensor) -> Tensor:
        ranks = torch.arange(len(self.log_base), device=natural.device)
        return ((ranks * natural + self.log_base) / self.log_temperature.exp()).log_softmax(dim=1)


class Binomial(_OneParameterFamily):
    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        log_factorials = torch.arange(1.0, n_classes + 1).lgamma()
        super().__init__(backbone, -log_factorials - log_factorials.flip(0))

    def forward(self, features: Tensor) -> Tensor:
        return self.distribution(self.block(features))


class Poisson(_OneParameterFamily):
    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__(backbone, -torch.arange(1.0, n_classes + 1).lgamma())

    def forward(self, features: Tensor) -> Tensor:
        raw = self.block(features)
        log_rate = functional.softplus(raw.clamp(min=NEGLIGIBLE_LOG)).log()
        return self.distribution(torch.where(raw < NEGLIGIBLE_LOG, raw, log_rate))


class Score(Head):
    """One linear output, which starts at the middle of the scale."""

    kind = "score"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(1)
        self.middle = (n_classes - 1) / 2

    def forward(self, features: Tensor) -> Tensor:
        return self.block(features)[:, 0] + self.middle


class LearntAnchors(Head):
    """The second paper's `learn a`: a . softmax, with no bias. That softmax is no distribution over the classes."""

    kind = "score"

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__()
        self.block = backbone.block(n_classes)
        self.anchors = nn.Parameter(torch.arange(float(n_classes)))

    def forward(self, features: Tensor) -> Tensor:
        return (self.block(features).softmax(dim=1) * self.anchors).sum(dim=1)


class SquashedAnchors(LearntAnchors):
    """Its `learn a (sigm)`: the same through a sigmoid, scaled to the ranks."""

    def __init__(self, backbone: Backbone, n_classes: int) -> None:
        super().__init__(backbone, n_classes)
        self.anchors = nn.Parameter(((torch.arange(n_classes) + 0.5) / n_classes).logit())

    def forward(self, features: Tensor) -> Tensor:
        return (len(self.anchors) - 1) * super().forward(features).sigmoid()


HEADS: dict[str, type[Head]] = {
    "softmax": Softmax,
    "copoc": Copoc,
    "cumulative_link": CumulativeLink,
    "conditional": Conditional,
    "stick_breaking": StickBreaking,
    "binomial": Binomial,
    "poisson": Poisson,
    "exceedances": Exceedances,
    "binary_decomposition": BinaryDecomposition,
    "coral": Coral,
    "score": Score,
    "learnt_anchors": LearntAnchors,
    "squashed_anchors": SquashedAnchors,
}

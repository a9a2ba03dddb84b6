"""The one table that names methods. Nothing outside it branches on a method's name."""

from collections.abc import Callable
from dataclasses import dataclass

from trainables import heads, losses
from trainables.backbones import Backbone


@dataclass(frozen=True)
class Method:
    description: str
    head: Callable[[Backbone, int], heads.Head]
    loss: losses.Loss
    rule: str


METHODS = {
    "nominal": Method("softmax with cross-entropy", heads.SoftmaxHead, losses.cross_entropy, "mode"),
    "qwk": Method("softmax with the quadratic weighted kappa loss", heads.SoftmaxHead, losses.log_kappa, "mode"),
    "clm": Method("cumulative link model with the logit link", heads.CumulativeLinkHead, losses.cross_entropy, "mode"),
    "obd": Method(
        "ordinal binary decomposition with error-correcting output codes",
        heads.BinaryDecompositionHead,
        losses.squared_code_distance,
        "nearest_code",
    ),
}

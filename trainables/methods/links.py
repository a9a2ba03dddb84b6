"""Link functions of cumulative link models, in log space.

Each maps N x (Q - 1) margins (threshold minus latent value) and the Q - 2 gaps between thresholds to N x Q
log-probabilities. A plain difference of cumulative probabilities is exactly zero in float32 a few units away from the
thresholds, and its gradient with it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# Past this, exp(-exp(z)) is zero in any precision, and exp(z) is continued as a straight line so that it stays finite.
STEEPEST = 10.0
# Below this, 1 - exp(-d) equals d.
NEGLIGIBLE_LOG = -20.0


def log_one_minus_exp(negative: Tensor) -> Tensor:
    return torch.log(-torch.expm1(negative))


def logit(margins: Tensor, gaps: Tensor) -> Tensor:
    """sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u))."""
    below_upper = functional.pad(functional.logsigmoid(margins), (0, 1))
    above_lower = functional.pad(functional.logsigmoid(-margins), (1, 0))
    return below_upper + above_lower + functional.pad(log_one_minus_exp(-gaps), (1, 1))


def probit(margins: Tensor, gaps: Tensor) -> Tensor:
    """Each class's interval is mirrored into the lower tail, where the normal's logarithm is accurate."""
    precise, log_cdf = margins.double(), torch.special.log_ndtr
    centres = -(precise[:, :-1] + gaps / 2).abs()
    upper, lower = log_cdf(centres + gaps / 2), log_cdf(centres - gaps / 2)
    middle = upper + log_one_minus_exp(lower - upper)
    return torch.cat([log_cdf(precise[:, :1]), middle, log_cdf(-precise[:, -1:])], dim=1).to(margins.dtype)


def cloglog(margins: Tensor, gaps: Tensor) -> Tensor:
    """P(class <= q) = 1 - exp(-exp(margin)): survive to the lower threshold, then fail before the upper one."""
    hazards = margins.clamp(max=STEEPEST).exp() + math.exp(STEEPEST) * (margins - STEEPEST).relu()
    log_added_hazards = margins + functional.pad(log_one_minus_exp(-gaps), (1, 0))
    fails = log_one_minus_exp(-log_added_hazards.clamp(NEGLIGIBLE_LOG, STEEPEST).exp())
    fails = torch.where(log_added_hazards < NEGLIGIBLE_LOG, log_added_hazards, fails)
    return functional.pad(-hazards, (1, 0)) + functional.pad(fails, (0, 1))


LINKS = {"logit": logit, "probit": probit, "cloglog": cloglog}

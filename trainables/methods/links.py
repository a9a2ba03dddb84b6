"""The link functions of cumulative link models, computed in log space.

For N images and Q classes, each function takes the N x (Q - 1) `offsets`, which are each threshold minus each image's
latent value, and the Q - 2 `gaps` between neighbouring thresholds. It returns N x Q log-probabilities.

The obvious formula subtracts two cumulative probabilities. It is avoided because in float32 the difference is exactly
zero once the latent value is a few units away from the thresholds, and so is its gradient.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# For z above this, exp(-exp(z)) is zero in any precision. From here on, exp(z) is continued as a straight line so that
# it stays finite.
MAX_EXPONENT = 10.0
# When log(d) is below this, d is so small that 1 - exp(-d) and log(1 + d) both equal d to within rounding.
NEGLIGIBLE_LOG = -20.0


def log_one_minus_exp(negative: Tensor) -> Tensor:
    """Return log(1 - exp(x)) for negative x, without losing accuracy near zero."""
    return torch.log(-torch.expm1(negative))


def logit(offsets: Tensor, gaps: Tensor) -> Tensor:
    """Apply the logistic link.

    For a class with upper offset u and lower offset l, the probability sigmoid(u) - sigmoid(l) equals the product
    sigmoid(u) * sigmoid(-l) * (1 - exp(l - u)). The logarithms of those three terms are added.
    """
    below_upper = functional.pad(functional.logsigmoid(offsets), (0, 1))
    above_lower = functional.pad(functional.logsigmoid(-offsets), (1, 0))
    return below_upper + above_lower + functional.pad(log_one_minus_exp(-gaps), (1, 1))


def probit(offsets: Tensor, gaps: Tensor) -> Tensor:
    """Apply the normal link, working in float64.

    The normal distribution is symmetric, so each class's interval can be mirrored into the lower tail. There the
    logarithm of the cumulative distribution function is accurate.
    """
    precise, log_cdf = offsets.double(), torch.special.log_ndtr
    centres = -(precise[:, :-1] + gaps / 2).abs()
    upper, lower = log_cdf(centres + gaps / 2), log_cdf(centres - gaps / 2)
    middle = upper + log_one_minus_exp(lower - upper)
    return torch.cat([log_cdf(precise[:, :1]), middle, log_cdf(-precise[:, -1:])], dim=1).to(offsets.dtype)


def cloglog(offsets: Tensor, gaps: Tensor) -> Tensor:
    """Apply the complementary log-log link, for which P(class <= q) = 1 - exp(-exp(offset)).

    This is computed as in survival analysis, with exp(offset) as the cumulative hazard. A class's probability is that
    of surviving to its lower threshold, times that of then failing before its upper one.
    """
    hazards = offsets.clamp(max=MAX_EXPONENT).exp() + math.exp(MAX_EXPONENT) * (offsets - MAX_EXPONENT).relu()
    log_added_hazards = offsets + functional.pad(log_one_minus_exp(-gaps), (1, 0))
    log_failure = log_one_minus_exp(-log_added_hazards.clamp(NEGLIGIBLE_LOG, MAX_EXPONENT).exp())
    log_failure = torch.where(log_added_hazards < NEGLIGIBLE_LOG, log_added_hazards, log_failure)
    return functional.pad(-hazards, (1, 0)) + functional.pad(log_failure, (0, 1))


LINKS = {"logit": logit, "probit": probit, "cloglog": cloglog}

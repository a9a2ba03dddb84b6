import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logit
from sklearn.metrics import cohen_kappa_score

from trainables.methods import losses
from trainables.methods.heads import CumulativeLink
from trainables.networks.backbones import Backbone
from trainables.recipe import Recipe
from trainables.training.trainer import class_weights


def test_class_weights_are_equation_13_of_barbero_gomez_2022():
    counts = np.array([47047, 4468, 9470, 1503, 1378])
    terms = [math.exp(-3e-5 * count) for count in counts]
    assert class_weights(counts, Recipe().resolved(0)) == pytest.approx([term / sum(terms) for term in terms])
    assert class_weights(counts, Recipe(class_weights="none")) == pytest.approx([0.2] * 5)
    assert class_weights(np.array([30, 0, 10]), Recipe(class_weights="balanced")) == pytest.approx([0.25, 0, 0.75])


def test_cross_entropy_is_torchs_weighted_sum():
    torch.manual_seed(0)
    logits, labels, by_class = torch.randn(9, 4), torch.randint(0, 4, (9,)), torch.rand(4)
    expected = torch.nn.functional.cross_entropy(logits, labels, by_class, reduction="sum")
    torch.testing.assert_close(losses.cross_entropy(logits.log_softmax(1), labels, by_class[labels]), expected)


def test_the_kappa_loss_is_scikit_learns_kappa_with_each_image_spread_over_the_classes():
    torch.manual_seed(0)
    log_probabilities, labels = torch.randn(30, 5).double().log_softmax(1), torch.randint(0, 5, (30,))
    weights = torch.rand(5).double()[labels]
    spread = (weights[:, None] * log_probabilities.exp()).ravel()
    kappa = cohen_kappa_score(
        labels.repeat_interleave(5), list(range(5)) * 30, weights="quadratic", sample_weight=spread
    )
    assert losses.log_kappa(log_probabilities, labels, weights).item() == pytest.approx(math.log(1 - kappa))


def test_the_code_distance_matches_the_example_of_barbero_gomez_2022():
    logits = torch.tensor(logit([[0.8, 0.3, 0.2]] * 4))
    distances = [
        losses.squared_code_distance(logits, torch.arange(4), weights).item() for weights in torch.eye(4).double()
    ]
    assert distances == pytest.approx([0.77, 0.17, 0.57, 1.17])


def link_head(n_classes, link):
    head = CumulativeLink(Backbone(trunk=torch.nn.Identity, features=1), n_classes, link=link)
    head.block = torch.nn.Identity()
    return head


LINKS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("n_classes", "thresholds"), [(2, [0]), (5, [-1.5, -0.5, 0.5, 1.5])])
def test_the_cumulative_link_is_equations_6_and_7_of_barbero_gomez_2022(n_classes, thresholds, link):
    latent = np.array([[-3.0], [0.2], [2.0]], dtype=np.float32)
    expected = np.diff(LINKS[link].cdf(np.array(thresholds) - latent), prepend=0, append=1)
    assert link_head(n_classes, link)(torch.tensor(latent)).exp().detach().numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("link", LINKS)
def test_the_cumulative_link_is_accurate_and_still_learns_far_from_its_thresholds(link):
    latent = torch.tensor([[100.0], [-100.0]], requires_grad=True)
    outputs = link_head(5, link)(latent)
    upper, lower = LINKS[link].logcdf([-100.5, -101.5])
    assert outputs[0, 1].item() == pytest.approx(upper + np.log1p(-np.exp(lower - upper)), rel=1e-5)
    losses.cross_entropy(outputs, torch.tensor([1, 1]), torch.ones(2)).backward()
    assert latent.grad[0] > 0.99 and latent.grad[1] < -0.99


def test_the_losses_of_beckham_and_pal_2016_match_a_worked_example():
    log_probabilities, label, weight = torch.tensor([[0.2, 0.5, 0.3]]).log(), torch.tensor([2]), torch.ones(1)
    assert losses.squared_error_of_mean(log_probabilities, label, weight).item() == pytest.approx((2 - 1.1) ** 2)
    logits = torch.tensor([[0.9, 0.4, 0.2]]).logit()
    assert losses.binary_cross_entropy(logits, label, weight).item() == pytest.approx(-math.log(0.9 * 0.4 * 0.8))

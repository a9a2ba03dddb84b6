import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from scipy.special import logit, softmax
from sklearn.metrics import cohen_kappa_score

from analysis.scoring import decisions
from analysis.scoring.decisions import RULES, Outputs, fit_cuts


def exceedances(above):
    return Outputs("exceedance", logit(np.array(above)), len(above[0]) + 1)


def decide(rule, above):
    return RULES[rule].decide(exceedances(above)).tolist()


def test_the_worked_example_of_barbero_gomez_et_al_2022():
    above = np.array([[0.8, 0.3, 0.2]])
    assert decisions.squared_code_distances(above)[0] == pytest.approx([0.77, 0.17, 0.57, 1.17])
    assert decide("nearest_code", above) == [1]


def test_the_rules_differ_on_inconsistent_exceedances():
    rules = ["nearest_code", "count_above_half", "first_below_half"]
    assert [decide(rule, [[0.9, 0.4, 0.9, 0.9]]) for rule in rules] == [[4], [3], [1]]


def test_on_a_distribution_four_rules_are_the_median_and_the_rounded_mean_has_the_least_cost():
    probabilities = np.random.default_rng(0).dirichlet([0.5] * 6, 500)
    predicted = {
        name: rule.decide(Outputs("distribution", np.log(probabilities), 6))
        for name, rule in RULES.items()
        if not rule.is_fitted
    }
    medians = [np.quantile(range(6), 0.5, weights=p, method="inverted_cdf") for p in probabilities]
    for rule in ("median", "nearest_code", "count_above_half", "first_below_half"):
        assert predicted[rule].tolist() == medians
    assert (
        predicted["rounded_mean"].tolist()
        == predicted["least_cost"].tolist()
        == np.rint(probabilities @ range(6)).tolist()
    )
    assert predicted["mode"].tolist() != medians


def test_a_score_is_rounded_onto_the_scale_and_gives_no_probabilities():
    scores = Outputs("score", np.array([-7, 0.4, 0.6, 2.2, 9]), 4)
    assert RULES["rounded_mean"].decide(scores).tolist() == [0, 0, 1, 2, 3]
    with pytest.raises(ValueError, match="no probabilities"):
        RULES["mode"].decide(scores)


@pytest.mark.parametrize("seed", range(4))
def test_no_single_cut_point_can_be_moved_to_a_higher_kappa(seed):
    random = np.random.default_rng(seed)
    labels = random.integers(0, 4, 30)
    scores = 1 + 0.3 * labels + random.normal(0, 0.3, 30)

    def kappa(cuts):
        return cohen_kappa_score(labels, np.searchsorted(cuts, scores), labels=range(4), weights="quadratic")

    cuts = fit_cuts(Outputs("score", scores, 4), labels)
    assert kappa(cuts) > kappa([0.5, 1.5, 2.5])
    moves = [[*cuts[:n], to, *cuts[n + 1 :]] for n in range(3) for to in np.sort(scores)[:-1] + 1e-9]
    assert max(kappa(move) for move in moves if move == sorted(move)) <= kappa(cuts) + 1e-9


def test_exceedances_are_ranked_by_their_unsquared_distance_to_each_code():
    above = np.array([[0.8, 0.3, 0.2], [0.1, 0.6, 0.9]])
    codes = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert exceedances(above).ranking_scores == pytest.approx(softmax(-cdist(above, codes), axis=1))


def test_probabilities_are_differences_of_monotone_exceedances():
    probabilities = exceedances([[0.9, 0.4, 0.7]]).probabilities
    assert probabilities[0] == pytest.approx([0.1, 0.5, 0.0, 0.4])


@pytest.mark.parametrize("kind", ["distribution", "exceedance"])
@given(arrays(np.float32, (5, 4), elements=st.floats(-1000, 1000, width=32)))
def test_any_outputs_give_a_distribution(kind, outputs):
    probabilities = Outputs(kind, outputs, 5 if kind == "exceedance" else 4).probabilities
    assert (probabilities >= 0).all()
    assert probabilities.sum(axis=1) == pytest.approx(1)

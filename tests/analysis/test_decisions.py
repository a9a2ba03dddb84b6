import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from scipy.special import logit, softmax

from analysis import decisions


def test_the_first_papers_worked_example():
    above = np.array([[0.8, 0.3, 0.2]])
    assert decisions.squared_code_distances(above)[0] == pytest.approx([0.77, 0.17, 0.57, 1.17])
    assert decisions.nearest_code("exceedance", logit(above)).tolist() == [1]


def test_nearest_code_outvotes_one_wrong_output():
    assert decisions.nearest_code("exceedance", logit(np.array([[0.9, 0.4, 0.9, 0.9]]))).tolist() == [4]


def test_exceedances_are_ranked_by_their_unsquared_distance_to_each_code():
    above = np.array([[0.8, 0.3, 0.2], [0.1, 0.6, 0.9]])
    codes = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert decisions.ranking_scores("exceedance", logit(above)) == pytest.approx(softmax(-cdist(above, codes), axis=1))


def test_probabilities_are_differences_of_monotone_exceedances():
    found = decisions.probabilities("exceedance", logit(np.array([[0.9, 0.4, 0.7]])))
    assert found[0] == pytest.approx([0.1, 0.5, 0.0, 0.4])


@pytest.mark.parametrize("kind", ["distribution", "exceedance"])
@given(arrays(np.float32, (5, 4), elements=st.floats(-1000, 1000, width=32)))
def test_any_outputs_give_a_distribution(kind, outputs):
    found = decisions.probabilities(kind, outputs)
    assert (found >= 0).all()
    assert found.sum(axis=1) == pytest.approx(1)

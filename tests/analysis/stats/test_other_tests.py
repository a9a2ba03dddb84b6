import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from analysis.stats.anova import FactorialModel
from analysis.stats.assumptions import check_assumptions
from analysis.stats.friedman import friedman
from analysis.stats.paired import holm, paired_tests
from analysis.stats.permutation import permutation_test
from analysis.stats.tukey import tukey


def scores(*shape, seed=0):
    return np.random.default_rng(seed).normal(0.5, 0.02, shape)


def test_seeds_on_one_split_get_the_plain_paired_t_test():
    values = scores(8, 3, 2)
    (ours,) = paired_tests(values, ["a", "b"], test_share=0).itertuples()
    theirs = stats.ttest_rel(*values.mean(axis=1).T)
    assert [ours.p, ours.low, ours.high] == pytest.approx([theirs.pvalue, *theirs.confidence_interval()])


@pytest.mark.parametrize("sign", [1, -1])
def test_holdouts_widen_the_variance_and_the_posterior_has_the_same_scale(sign):
    differences = np.array([0.01, 0.02, 0.03, 0.06])
    values = np.stack([0.5 + differences, np.full(4, 0.5)], axis=1)[:, None]
    (ours,) = paired_tests(values, ["a", "b"], 0.2, sign, margin=0.01).itertuples()
    posterior = stats.t(3, sign * 0.03, np.sqrt((1 / 4 + 20 / 80) * differences.var(ddof=1)))
    assert ours.p == pytest.approx(2 * min(posterior.cdf(0), posterior.sf(0)))
    expected = [posterior.sf(0.01), posterior.cdf(0.01) - posterior.cdf(-0.01), posterior.cdf(-0.01)]
    assert [ours.p_better, ours.p_equivalent, ours.p_worse] == pytest.approx(expected)


def test_a_split_that_lacks_a_run_is_left_out_of_that_runs_pairs_only():
    values = scores(6, 2, 3)
    whole, without = paired_tests(values, list("abc"), 0.2), paired_tests(values[1:], list("abc"), 0.2)
    values[0, 1, 2] = np.nan
    ours = paired_tests(values, list("abc"), 0.2)
    assert ours.splits.tolist() == [6, 5, 5]
    assert ours.p.tolist() == pytest.approx([whole.p[0], without.p[1], without.p[2]])


def test_a_difference_that_never_varies_is_not_tested():
    first = scores(5, 1)
    assert paired_tests(np.stack([first, first + 0.1], axis=2), ["a", "b"], 0.2).p.isna().all()


@settings(max_examples=15)  # statsmodels collects garbage on every call
@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm_agrees_with_statsmodels(p):
    expected = [np.nan, *multipletests(p, method="holm")[1]]
    assert holm(np.array([np.nan, *p])) == pytest.approx(expected, nan_ok=True)


def test_the_permutation_test_agrees_with_full_enumeration():
    blocks, pairs = scores(5, 3) + np.array([0, 0.02, 0.06]), list(itertools.combinations(range(3), 2))

    def t_statistics(values):
        return np.stack([abs(stats.ttest_rel(values[..., a], values[..., b], axis=-1).statistic) for a, b in pairs])

    every_shuffle = np.array(list(itertools.product(*map(itertools.permutations, blocks))))
    exact = (t_statistics(every_shuffle).max(axis=0) >= t_statistics(blocks)[:, None] - 1e-9).mean(axis=1)
    assert permutation_test(blocks, list("abc"), 20_000).p.tolist() == pytest.approx(exact, abs=0.01)


def assert_about_five_per_cent(rejections):
    assert stats.binomtest(sum(rejections), len(rejections), 0.05).pvalue > 0.01


def test_with_no_true_difference_tukey_errs_in_five_per_cent_of_studies():
    random = np.random.default_rng(0)
    runs = pd.DataFrame(itertools.product(range(2), range(3), range(4), range(4)), columns=["d", "a", "m", "split"])
    runs = runs.drop(index=[0, 1, 20, 55])
    studies = (runs.assign(y=runs.d * 5 + runs.a + random.normal(size=len(runs))) for _ in range(1500))
    assert_about_five_per_cent(
        [tukey(FactorialModel(s, "y", ["d", "a", "m"]), "m").pairs.p.min() < 0.05 for s in studies]
    )


def test_so_does_the_permutation_test_on_values_that_are_mostly_zero():
    random = np.random.default_rng(0)
    studies = (np.maximum(random.normal(-0.5, 1, (24, 4)), 0) * random.lognormal(size=(24, 1)) for _ in range(1500))
    assert_about_five_per_cent([permutation_test(study, list("abcd"), 399).p.min() < 0.05 for study in studies])


def test_friedman_agrees_with_scipy_and_with_demsars_critical_difference():
    means = pd.DataFrame((scores(14, 4) + np.array([0, 0.01, 0.02, 0.05])).round(2), columns=list("abcd"))
    ours, theirs = friedman(means), stats.friedmanchisquare(*means.to_numpy().T)
    assert [ours.chi_sq[0], ours.p[0]] == pytest.approx([theirs.statistic, theirs.pvalue])
    assert ours.critical_difference[0] == pytest.approx(2.569 * np.sqrt(4 * 5 / (6 * 14)), abs=1e-3)
    assert (ours.level.iloc[-1], friedman(means, sign=-1).level.iloc[0]) == ("d", "d")
    assert ours.subsets.iloc[0] == "1" not in ours.subsets.iloc[-1]


def test_the_checks_of_assumptions_agree_with_scipy():
    cells = {"a": scores(20), "b": np.exp(100 * scores(30, seed=1) - 50), "c": scores(9, seed=2)}
    runs = pd.DataFrame([(name, y) for name, values in cells.items() for y in values], columns=["m", "y"])
    ours = check_assumptions(runs.sample(frac=1, random_state=0), "y", ["m"])
    expected = {name: stats.kstest(stats.zscore(values, ddof=1), "norm").pvalue for name, values in cells.items()}
    assert ours.cells.p.to_dict() == pytest.approx(expected)
    assert ours.equal_variances_p == pytest.approx(stats.levene(*cells.values()).pvalue)

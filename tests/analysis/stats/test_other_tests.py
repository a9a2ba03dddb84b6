import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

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


@given(st.lists(st.floats(0, 1), max_size=12))
def test_holm_follows_its_definition_and_does_not_count_tests_that_were_not_made(p):
    steps = [(value, min(1, value * (len(p) - rank))) for rank, value in enumerate(sorted(p))]
    expected = [max(scaled for smaller, scaled in steps if smaller <= value) for value in p]
    assert holm(np.array([np.nan, *p])) == pytest.approx([np.nan, *expected], nan_ok=True)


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


def test_the_permutation_test_errs_in_five_per_cent_of_studies_whose_values_are_mostly_zero():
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


def runs_in(cells):
    return pd.DataFrame([(name, y) for name, values in cells.items() for y in values], columns=["m", "y"])


def test_the_checks_of_assumptions_follow_their_definitions():
    cells = {"a": scores(20), "b": np.exp(100 * scores(30, seed=1) - 50), "c": scores(9, seed=2)}
    runs = runs_in(cells | {"too small": [0.1, 0.9, np.nan]})
    ours = check_assumptions(runs.sample(frac=1, random_state=0), "y", ["m"])
    for name, values in cells.items():
        normal = stats.norm.cdf(np.sort(values), values.mean(), values.std(ddof=1))
        steps = np.linspace(0, 1, len(values) + 1)
        distance = max(*(steps[1:] - normal), *(normal - steps[:-1]))
        expected = [distance, stats.kstwo.sf(distance, len(values))]
        assert ours.cells.loc[name, ["statistic", "p"]].tolist() == pytest.approx(expected)
    assert np.isnan(ours.cells.p["too small"])
    distances = [abs(values - np.median(values)) for values in cells.values()]
    assert ours.equal_variances_p == pytest.approx(stats.f_oneway(*distances).pvalue)


@pytest.mark.parametrize(
    "cells",
    [
        {"a": [0.1, 0.2, 0.4]},
        {"a": [0.1] * 3, "b": [0.7] * 3},
        {"a": [0.1, 0.1, 0.3, 0.3], "b": [0.2, 0.2, 0.9, 0.9]},
    ],
)
def test_equal_variances_are_not_tested_where_the_test_has_no_error_term(cells):
    assert np.isnan(check_assumptions(runs_in(cells), "y", ["m"]).equal_variances_p)

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.formula.api import ols

from analysis.stats import studentized_range
from analysis.stats.anova import FactorialModel
from analysis.stats.tukey import homogeneous_subsets, tukey
from tests.analysis.stats.test_anova import design


@pytest.mark.parametrize("n_means", [2, 3, 10, 60])
@pytest.mark.parametrize("df", [1, 2, 7, 60, 928, 50_000])
def test_the_studentized_range_agrees_with_scipy(n_means, df):
    q = np.array([0, 0.3, 2, 4.5, 7, 30])
    expected = stats.studentized_range.sf(q, n_means, df)
    assert studentized_range.survival(q, n_means, df) == pytest.approx(expected, abs=2e-8)
    critical = studentized_range.critical_value(0.05, n_means, df)
    assert stats.studentized_range.sf(critical, n_means, df) == pytest.approx(0.05, abs=2e-8)


@pytest.mark.parametrize("df", [1, 5, 928, 10**6])
def test_tiny_p_values_are_right_too(df):
    q = np.array([10.0, 20, 45, 1000])
    assert studentized_range.survival(q, 2, df) == pytest.approx(2 * stats.t.sf(q / 2**0.5, df), rel=1e-6, abs=1e-300)


def test_one_factor_with_unequal_cells_agrees_with_scipy():
    runs = design(1, sizes=(3, 12), levels=(1, 1, 4))
    theirs = stats.tukey_hsd(*(cell.y for _, cell in runs.groupby("c")))
    interval = theirs.confidence_interval()
    for pair in tukey(FactorialModel(runs, "y", ["c"]), "c").pairs.itertuples():
        expected = [matrix[pair.a, pair.b] for matrix in (theirs.statistic, interval.low, interval.high, theirs.pvalue)]
        assert [pair.difference, pair.low, pair.high, pair.p] == pytest.approx(expected, abs=1e-7)


def test_unequal_cells_compare_marginal_means_on_the_factorial_error():
    runs = design(2)
    model = ols("y ~ 0 + C(a):C(b):C(c)", runs).fit()
    for pair in tukey(FactorialModel(runs, "y", ["a", "b", "c"]), "c").pairs.itertuples():
        contrast = [(f"C(c)[{pair.a}]" in name) - (f"C(c)[{pair.b}]" in name) for name in model.params.index]
        test = model.t_test(np.array(contrast) / 6)
        assert pair.difference == pytest.approx(test.effect.item())
        q = abs(test.tvalue.item()) * 2**0.5
        assert pair.p == pytest.approx(stats.studentized_range.sf(q, 4, model.df_resid), abs=1e-7)


def test_the_interval_for_tooth_growth_agrees_with_r(real_data):
    model = FactorialModel(pd.read_csv(real_data / "ToothGrowth.csv"), "len", ["supp", "dose"])
    pair = tukey(model, "dose").pairs.query("a == 1 and b == 2").iloc[0]
    assert [pair.difference, pair.low, pair.high] == pytest.approx([-6.365, -9.132512, -3.597488], abs=1e-6)


def test_a_method_gains_nothing_from_missing_the_hard_dataset():
    rows = [("easy", m, 0.9 + e) for m in "ab" for e in (-0.01, 0.01)] + [("hard", "a", 0.1), ("hard", "a", 0.12)]
    result = tukey(FactorialModel(pd.DataFrame(rows, columns=["d", "m", "y"]), "y", ["d", "m"]), "m")
    assert result.ranking["mean"].tolist() == pytest.approx([0.9, 0.9])


def test_subsets_run_from_worst_to_best_and_may_overlap():
    rows = [(name, mean + noise) for name, mean in zip("bca", (2, 4, 0), strict=True) for noise in (-1, 0, 1)]
    model = FactorialModel(pd.DataFrame(rows, columns=["m", "y"]), "y", ["m"])
    assert tukey(model, "m").ranking.to_numpy().tolist() == [["a", 0, "1"], ["b", 2, "1 2"], ["c", 4, "2"]]
    assert tukey(model, "m", lower_is_better=True).ranking.level.tolist() == ["c", "b", "a"]


@given(st.sets(st.sampled_from(list(itertools.combinations(range(6), 2)))))
def test_subsets_are_exactly_the_largest_sets_without_a_difference(differing):
    candidates = [frozenset(s) for size in range(1, 7) for s in itertools.combinations(range(6), size)]
    alike = [s for s in candidates if not any(a in s and b in s for a, b in differing)]
    assert set(homogeneous_subsets(6, differing)) == {s for s in alike if not any(s < other for other in alike)}

"""The 960 runs of Barbero-Gómez et al. (2022) must give the tables that the paper published."""

import pandas as pd
import pytest

import ordsweep


@pytest.fixture(scope="module")
def report(real_data, tmp_path_factory):
    return ordsweep.report(real_data / "ecoc-2022-results.xlsx", out=tmp_path_factory.mktemp("report"))


def rows(report, table, metric):
    all_rows = pd.read_csv(report.folder / f"{table}.csv", dtype={"subsets": str})
    return all_rows[all_rows.metric == metric]


@pytest.mark.parametrize(
    ("metric", "subsets", "means", "f", "close_pair"),
    [
        ("qwk", "qwk / nominal / clm / obd", [0.3313, 0.4767, 0.5378, 0.5466], 6277.5, None),
        ("auc_codes", "qwk / nominal, clm / obd", [0.5946, 0.7587, 0.7602, 0.7684], 11252.3, 0.5347),
        ("rmse", "qwk / nominal / clm, obd", [1.4199, 1.2652, 1.1205, 1.1017], 200.7, 0.5832),
        ("spearman", "qwk / nominal / clm / obd", [0.3340, 0.4634, 0.5183, 0.5269], 5837.7, None),
        ("ccr", "qwk / obd / nominal, clm", [0.3748, 0.5174, 0.5950, 0.6089], 676.9, 0.0826),
    ],
)
def test_the_report_reproduces_table_3_of_the_paper(report, metric, subsets, means, f, close_pair):
    ranking, anova = rows(report, "groups", metric), rows(report, "anova", metric).set_index("term")
    assert " / ".join(ranking.groupby("subsets")["level"].agg(", ".join)) == subsets
    assert ranking["mean"].tolist() == pytest.approx(means, abs=5e-5)
    assert (anova.f["method"], anova.df["method"], anova.df["residual"]) == (pytest.approx(f, abs=0.05), 3, 928)
    largest_p = rows(report, "tukey", metric).p.max()
    assert largest_p == pytest.approx(close_pair, abs=5e-5) if close_pair else largest_p < 0.05
    assert (rows(report, "normality", metric).p < 0.05).sum() <= 2


def test_tukey_uses_the_factorial_error(report):
    assert rows(report, "tukey", "qwk").query("a == 'clm' and b == 'obd'").p.item() == pytest.approx(4e-6, abs=5e-7)


def test_the_negation_of_rmse_is_undone(report):
    obd = rows(report, "summary_by_dataset", "rmse").query("method == 'obd'").set_index("dataset")["mean"]
    assert obd.to_dict() == pytest.approx({"retinopathy": 1.0797, "adience": 1.1237}, abs=5e-5)
    assert "negation has been undone" in report.notes[0]


@pytest.mark.parametrize("metric", ["ms", "gms"])
def test_the_sensitivities_fail_the_assumptions_and_get_the_permutation_test(report, metric):
    cells = rows(report, "normality", metric)
    assert (cells.constant.sum(), (cells.p < 0.05).sum()) == (17, 6)
    assert (rows(report, "permutation", metric).p < 0.05).sum() == 5  # clm and qwk are both zero in every run.
    assert report.metrics_unfit_for_tukey == ["ms", "gms"]


def test_the_report_shows_collapsed_runs_and_differences_between_cells(report):
    collapsed = report.tables["runs"].query("collapsed")
    assert (len(collapsed), set(collapsed.architecture), set(collapsed.method)) == (55, {"vgg11"}, {"qwk"})
    assert "would change the ranking by kappa" in report.notes[1]
    assert "obd has the best mean." in report.answer[2]
    assert "It comes first for 5 of the 8 combinations of dataset and architecture" in report.answer[2]
    assert report.tables["health"].set_index("check").status["Equal variances"] == "warning"
    within = rows(report, "groups_within", "qwk")
    assert (within.architecture.isna().sum(), within.architecture.notna().sum()) == (8, 32)


def test_the_corrected_test_and_the_answer_that_rests_on_it(report):
    pair = rows(report, "paired", "qwk").query("a == 'clm' and b == 'obd'").set_index("dataset")
    assert pair.difference.to_dict() == pytest.approx({"retinopathy": -0.01892, "adience": 0.00119}, abs=5e-6)
    assert pair.standard_error.to_dict() == pytest.approx({"retinopathy": 0.00666, "adience": 0.00579}, abs=5e-6)
    assert (round(pair.p["retinopathy"], 4), round(pair.p["adience"], 3)) == (0.0081, 0.838)
    assert "It comes first for none of the 4 architectures" in report.answer[0]
    assert "does not differ significantly from obd" in report.answer[0]
    assert "On retinopathy, obd has the best" in report.answer[1]
    assert "beat nominal and qwk" in report.answer[1]
    # The corrected t-test alone would claim this lead too. Its variance times the factor c does not.
    assert "does not differ significantly from clm (obd minus clm: +0.019," in report.answer[1]

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ordsweep
from tests.results_tables import made_up_runs
from tests.support import chromium

AWKWARD_NAMES = ["<b>", "a_b & 5%", "=1+1", "1-off", "$x^{$", "_[é]--κ\\"]


def report(runs, **options):
    runs.to_csv("results.csv", index=False)
    return ordsweep.report("results.csv", out="out", **options)


def answer_and_notes(written):
    return " ".join(written.answer + written.notes)


def test_the_answer_follows_each_metrics_direction():
    for metric in ("qwk", "rmse"):
        written = report(made_up_runs(splits=10), metrics=[metric], test_share=0.2)
        assert written.answer[0].startswith("On d1, c has the best mean")
        assert "expected to beat b and a on new images" in written.answer[0]
        assert (written.tables["paired"].p_worse > 0.95).all()  # In each pair, the first method is the worse.


def test_without_the_test_share_nothing_is_claimed_for_new_images():
    written = report(made_up_runs())
    assert "Nothing can be said about new images, because the overlap between splits is unknown" in answer_and_notes(
        written
    )
    assert written.tables["paired"].empty
    seeds = report(made_up_runs(), repeats="seeds")
    assert "on this one split, on average over random seeds" in seeds.answer[0]
    assert "new images" not in answer_and_notes(seeds)


def test_the_order_of_rows_changes_no_verdict():
    runs = made_up_runs()
    first, second = report(runs, test_share=0.2), report(runs.sample(frac=1, random_state=1), test_share=0.2)
    assert first.tables["groups"].round(12).equals(second.tables["groups"].round(12))
    for table, column in (("paired", "p_holm"), ("tukey_within", "p"), ("anova", "sum_sq"), ("permutation", "p")):
        assert sorted(first.tables[table][column]) == pytest.approx(sorted(second.tables[table][column]))


@pytest.mark.parametrize(
    ("change", "explanation", "tested"),
    [
        (lambda runs: runs.drop(index=[0, 1, 7]), "have different numbers of runs", True),
        (lambda runs: runs.drop(index=range(5)), "no results for 1 of the combinations", True),
        (lambda runs: runs.query("(dataset == 'd1') == (method == 'a')"), "no combination of the other factors", False),
        (lambda runs: runs.query("split == 0"), "from the interaction of all the factors", True),
        (lambda runs: runs[:15].query("split == 0"), "variation between runs cannot be estimated", False),
        (lambda runs: runs[:1], "nothing to compare it with", False),
        (lambda runs: runs.query("method == 'a'"), "averaged over architecture (to compare those", False),
        (lambda runs: runs.assign(qwk=0.0), "error variance is zero", False),
        (lambda runs: runs.assign(qwk=runs.qwk.where(runs.method != "b")), "no value for qwk in 20 runs", True),
        (lambda runs: runs.assign(qwk=runs.qwk.where(runs.dataset != "d1")), "no value for qwk in 30 runs", True),
        (lambda runs: runs.assign(rmse=np.nan), "Tukey's test finds it significantly better", True),
        (lambda runs: runs.drop(columns="split"), "no column says which runs share a split", True),
        (lambda runs: runs[:15].drop(columns=["dataset", "architecture"]), "c has the best mean", True),
    ],
)
def test_an_incomplete_design_gets_an_explanation_and_what_can_still_be_computed(change, explanation, tested):
    written = report(change(made_up_runs()), test_share=0.2, metrics=["qwk", "rmse"])
    assert explanation in answer_and_notes(written)
    assert written.tables["tukey"].query("metric == 'qwk'").p.notna().any() == tested
    groups, overall = (written.tables[name].dropna(subset="mean") for name in ("groups", "summary_overall"))
    assert sorted(groups["mean"]) == pytest.approx(sorted(overall["mean"]))
    assert " nan" not in written.page.read_text()


def test_friedman_starts_at_six_datasets():
    five, twelve = (made_up_runs([f"d{n}" for n in range(count)], ["small"]) for count in (5, 12))
    many = report(twelve, test_share=0.2)
    assert many.answer[0].startswith("Over 12 datasets, c has the best mean rank")
    assert Path("out/figures/critical-difference.pdf").exists()
    Path("out/figures/mine.png").touch()
    assert report(five, test_share=0.2).tables["friedman"].empty
    assert {path.stem for path in Path("out/figures").iterdir()} == {"differences", "interaction", "mine"}


def test_health_from_confusion_matrices():
    runs = made_up_runs(["d"])
    collapsed = (runs.method == "c") & (runs.architecture == "large")
    matrices = np.where(collapsed, "[[6, 0], [4, 0]]", "[[5, 1], [1, 3]]")
    written = report(runs.assign(qwk=runs.qwk.mask(collapsed, 0), confusion_matrix=matrices))
    health = written.tables["health"].set_index("check").text
    assert health["Collapsed runs"].startswith("5 of 30 runs")
    assert "change the ranking on qwk (best first, from b > a > c to c > b > a)." in health["Collapsed runs"]
    assert "The ranking on rmse would stay the same" in health["Collapsed runs"]
    assert health["Ignored classes"].startswith("In 5 of 30 runs")
    assert health["Majority baseline"].startswith("For c (large), the mean accuracy")
    assert all("c (large)" in health[check] for check in ("Collapsed runs", "Ignored classes"))
    assert written.tables["summary"].n.tolist() == [5] * 12


def test_the_input_is_never_overwritten():
    made_up_runs().to_csv("runs.csv")
    with pytest.raises(ordsweep.InputError, match="overwrite its own input"):
        ordsweep.report("runs.csv", out=".")


def test_factors_may_be_named_like_the_reports_own_columns():
    runs = made_up_runs().rename(columns={"dataset": "a", "architecture": "mean"})
    tables = report(runs, factors=["a", "mean"]).tables
    assert set(tables["tukey_within"]["factor a"]) == {"d1", "d2"}
    assert set(tables["summary"]["factor mean"]) == {"small", "large"}


def test_the_tooth_growth_example_of_r_from_the_command_line(cli, real_data):
    arguments = ["--compare", "dose", "--factors", "supp", "--metrics", "len", "--ss-type", "2", "--margin", "len:1"]
    arguments += ["--higher-is-better", "len"]
    assert cli("report", real_data / "ToothGrowth.csv", *arguments, "--out", "out")[0] == 0
    assert pd.read_csv("out/anova.csv").f[:3].tolist() == pytest.approx([15.572, 92.000, 4.107], abs=5e-4)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Return a report whose names contain characters that are special in HTML, LaTeX, spreadsheets and paths."""
    folder = tmp_path_factory.mktemp("awkward")
    runs = made_up_runs(["../<i>d</i>", "#2 {x}"], ["~a", "|b"], AWKWARD_NAMES)
    metrics = ["1-off", "<script>alert(1)</script>"]
    runs = runs.rename(columns=dict(zip(["qwk", "rmse"], metrics, strict=True)))
    runs.assign(seconds=1.0, confusion_matrix="[[5, 1], [1, 3]]").to_csv(folder / "a&b.csv", index=False)
    return ordsweep.report(folder / "a&b.csv", out=folder / "out", test_share=0.2, higher_is_better=metrics)


def test_names_stay_text_in_csv_and_never_become_paths(awkward):
    assert pd.read_csv(awkward.folder / "groups.csv").level[:6].tolist() == [
        *AWKWARD_NAMES[:2],
        "'=1+1",
        *AWKWARD_NAMES[3:],
    ]
    assert {path.parent for path in awkward.folder.parent.rglob("*.png")} == {awkward.folder / "figures"}


@pytest.mark.parametrize("included", [False, True])
def test_the_latex_compiles_with_names_as_text(awkward, included):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not installed")
    shutil.copy(awkward.folder / "tables.tex", "tables.tex" if included else "paper.tex")
    if included:
        Path("paper.tex").write_text(
            r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}Epilogue\end{document}"
        )
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"").stdout.decode(
        "latin1"
    )
    assert "Output written" in log
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], capture_output=True, text=True).stdout
    assert all(name in text for name in ("<b>", "& 5%", "=1+1", "#2 {x}"))
    assert ("Epilogue" in text) == included


def test_the_page_in_a_browser(awkward):
    alone = Path(shutil.copy(awkward.page, "alone.html")).absolute()
    with chromium() as browser:
        page, requested = browser.new_page(viewport={"width": 420, "height": 800}, offline=True), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(alone.as_uri())
        assert [url for url in requested if not url.startswith("data:")] == [alone.as_uri()]
        assert page.locator("main b, main i, script").count() == 0
        assert page.locator("#answer p").first.inner_text() == awkward.answer[0]
        first_table = page.locator("#means table").first
        assert first_table.locator("td:first-child").all_inner_texts() == AWKWARD_NAMES
        for style, level in (("best", AWKWARD_NAMES[-1]), ("second", AWKWARD_NAMES[-2])):
            assert first_table.locator(f"tr:has(td:nth-child(2).{style}) td").first.inner_text() == level
        widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
        assert len(widths) == 6 and min(widths) > 500
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        page.get_by_text("By dataset, architecture and method", exact=True).click()
        assert page.locator("#means table").last.is_visible()


def test_ties_are_not_wins():
    runs = made_up_runs([f"d{n}" for n in range(6)], ["small"], ["a", "b"])
    mostly_tied = report(runs.assign(qwk=runs.qwk.where(runs.dataset == "d0", 0)), metrics=["qwk"])
    assert "Not counting ties, b has the best mean on 1 dataset." in mostly_tied.answer[0]
    assert "the 6 datasets are taken one at a time, it comes first in 1 of them" in answer_and_notes(mostly_tied)
    assert "a share the best mean" in answer_and_notes(report(runs.assign(qwk=runs.split / 10), metrics=["qwk"]))


def test_a_test_on_fewer_splits_says_so():
    runs = made_up_runs(["d"], splits=15).query("method != 'a' or split < 10")
    written = report(runs.assign(qwk=runs.qwk.mask(runs.method == "a", 0.9)), test_share=0.2, metrics=["qwk"])
    assert "on only 10 of 15 splits" in written.answer[0]
    assert "only the 20 of 30 combinations of dataset, architecture and split that have a run" in written.answer[1]


def test_without_predictions_the_corrected_test_gets_the_calibrated_factor():
    runs = made_up_runs(["d"], ["small"], ["a", "b"], splits=10)
    # This matrix has a kappa of 0.4. No column is taken for kappa, whatever its name.
    for changed, factor in ((runs.assign(confusion_matrix="[[7, 3], [3, 7]]"), 1.5 + 2 * 0.15), (runs, 2.6)):
        tables = report(changed, test_share=0.2).tables
        assert tables["comparisons"].standard_error[0] ** 2 == pytest.approx(
            factor * tables["paired"].standard_error[0] ** 2
        )
    few = report(runs.query("split < 9"), test_share=0.2)
    assert "No claim is made about its difference from a, because" in few.answer[0]
    assert "at least 10 splits, and has 9" in few.answer[0]
    assert few.tables["comparisons"][["low", "high", "p"]].isna().all(axis=None)


def test_a_columns_name_changes_no_p_value(monkeypatch):
    monkeypatch.setattr("analysis.report.documents.render_documents", lambda *_: {})
    runs = made_up_runs(["d"], ["small"], ["a", "b"], splits=10).drop(columns="rmse")
    reports = (
        report(runs.rename(columns={"qwk": name}), test_share=0.2, higher_is_better=[name])
        for name in ("qwk", "test_qwk", "Kappa", "agreement")
    )
    assert len({each.tables["comparisons"].p.item() for each in reports}) == 1


def test_a_test_that_was_not_made_is_not_recommended():
    assert "Cite" not in report(made_up_runs(["d"], ["small"], splits=1), test_share=0.2).page.read_text()


def test_runs_that_predict_the_commonest_class_do_not_beat_the_baseline_when_test_parts_differ_in_size():
    runs = made_up_runs(["d"], ["small"], ["a"], splits=2).assign(
        confusion_matrix=["[[70,0],[30,0]]", "[[71,0],[32,0]]"]
    )
    assert "For a, the mean accuracy is no higher" in answer_and_notes(report(runs))

"""The builders of tables, on made-up studies."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure

from analysis.report.analyse import analyse
from analysis.report.documents import render_documents
from analysis.report.figures.comparison_plots import differences_plot
from analysis.report.tables import clinical, scores, significance
from analysis.report.tables import study as about_study
from analysis.report.tables.paper import paper_tables
from analysis.report.tables.table import estimates
from analysis.scoring.predictions import Predictions
from analysis.stored.plan import StoredMethod, StoredPlan, StoredTrial, Tuning
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from analysis.studies.study import Study, Training, describe_metric
from analysis.wording.findings import Finding
from tests.analysis.report.studies import analysed, answers, good_and_poor, of_parts, parts_of
from tests.results_tables import made_up_runs

LABELS = np.arange(120) % 4


def study_of(runs):
    metrics = {name: describe_metric(name) for name in ("qwk", "rmse")}
    factors = ["dataset", "architecture"]
    return Study("study", ReportOptions(), runs, metrics, "method", factors, "split", "dataset", test_share=0.2)


def study_of_answers(noises, splits=1, **options):
    """`noises` is by architecture and method. Every split tests the same images."""
    random, ids = np.random.default_rng(0), np.arange(len(LABELS)).astype(str)

    def part(architecture, method, split):
        predicted = np.rint(LABELS + random.normal(0, noises[architecture, method], len(LABELS))).clip(0, 3)
        answers = replace(Predictions.given(LABELS, predicted, 4), ids=ids, patients=ids)
        return Part("eyes", architecture, method, split, "test", lambda: answers)

    parts = [part(*cell, split) for cell in noises for split in range(splits)]
    return study_of_parts("study", parts, {"eyes": list("0123")}, ReportOptions(metrics=["qwk", "mae"], **options), [])


def cells(table):
    return [list(map(str, row)) for row in table.rows]


def test_the_main_table_has_each_datasets_means_and_the_best_in_bold():
    runs = made_up_runs()
    runs.loc[(runs.dataset == "d2") & (runs.method == "a"), "rmse"] -= 0.5
    table = paper_tables(analyse(study_of(runs)))[0]
    assert (table.label, table.spans) == ("main", [("", 1), ("d1", 2), ("d2", 2)])
    expected = runs.groupby(["dataset", "method"])[["qwk", "rmse"]].agg(["mean", "std"])
    keys = [(dataset, metric) for dataset in ("d1", "d2") for metric in ("qwk", "rmse")]
    for column, (dataset, metric) in zip(table.values, keys, strict=True):
        shown = [[float(entry.value), float(entry.spread[1:])] for entry in column.entries]
        assert shown == pytest.approx(expected.loc[dataset, metric].to_numpy(), abs=5.1e-4)
    best = [row[0].value for column in range(1, 5) for row in table.rows if row[column].is_bold]
    assert best == ["c", "c", "c", "a"]


def test_equal_scores_share_a_place_and_none_is_bold():
    table = scores.ranking_table(analyse(study_of(made_up_runs(["d"]).assign(qwk=0.5))).lead)
    assert [row[0] for row in cells(table)] == ["1"] * 3
    assert not any(entry.is_bold for entry in table.values[0].entries)


def test_a_tie_on_one_dataset_is_not_bold_although_another_has_a_winner():
    runs = made_up_runs()
    table = scores.ranking_table(analyse(study_of(runs.assign(qwk=runs.qwk.mask(runs.dataset == "d1", 0.5)))).lead)
    assert [(row[0].value, row[2].value) for row in table.rows if row[-1].is_bold] == [("d2", "c")]


@pytest.mark.parametrize(
    ("missing", "has_gaps"),
    [
        ("split < 0", False),
        ("dataset == 'd1' and (split > 2 or architecture == 'large')", False),  # The methods all lack the same.
        ("dataset == 'd1' and architecture == 'large' and method == 'b'", True),
        ("(method == 'a' and split == 0) or (method != 'a' and split == 1)", True),  # The cells are of equal size.
    ],
)
def test_captions_say_if_the_methods_have_different_runs(missing, has_gaps):
    analysis = analyse(study_of(made_up_runs().query(f"not ({missing})")))
    tables = [scores.ranking_table(analysis.lead), *paper_tables(analysis)]
    said = {table.label: table.caption.values["has_gaps"] for table in tables}
    assert said.items() >= dict.fromkeys(["ranking", "main", "means", "differences", "tukey"], has_gaps).items()


def test_captions_say_if_only_an_external_set_lacks_a_run():
    noises = {"a": 0.5, "b": 1}
    parts = parts_of(noises, 2, patients=40) + parts_of(noises, 2, fixed=True, part="clinic", patients=40)
    for kept in (parts, parts[:-1]):
        assert scores.ranking_table(analyse(of_parts(kept)).lead).caption.values["has_gaps"] == (kept is not parts)


def test_a_difference_in_an_error_is_negative_and_its_caption_knows_that():
    kappa, error = map(scores.differences_table, analyse(study_of(made_up_runs(["d"], methods="ab"))).comparisons)
    for table, difference in ((kappa, 0.05), (error, -0.05)):
        ((a, b, shown, *_),) = table.rows
        assert (a.value, b.value, float(shown.value)) == ("b", "a", pytest.approx(difference, abs=0.01))
        assert table.caption.values["lower_is_better"] == (difference < 0)


def test_a_dataset_without_any_score_does_not_change_which_test_is_named():
    of_one_grade = [answers(name, np.full(40, 2), np.full(40, 2), dataset="healthy") for name in ("good", "poor")]
    lead = analyse(of_parts([*good_and_poor(), *of_one_grade])).lead
    assert scores.differences_table(lead).caption.values["from_patients"]
    assert differences_plot(lead)[0].caption.values["test"] == "patients"


def test_the_test_set_is_named_although_the_other_has_no_scores():
    lead = analysed("one grade in the clinic").lead
    for table in (scores.ranking_table(lead), scores.differences_table(lead), scores.scores_table([lead])):
        assert {row[0] for row in cells(table)} == {"eyes"}


@pytest.mark.parametrize(("splits", "headings"), [(9, ["a − b"]), (10, ["a − b", "adjusted p"])])
def test_differences_have_p_values_only_if_some_pair_could_be_tested(splits, headings):
    table = scores.differences_table(analyse(study_of(made_up_runs(splits=splits))).lead)
    assert [column.heading for column in table.values] == headings
    assert table.caption.values["has_test"] == (splits == 10)


def test_of_many_methods_the_ranking_and_the_pairs_show_the_best():
    lead = analyse(study_of(made_up_runs(architectures=["small"], methods=[f"m{n}" for n in range(20)]))).lead
    ranking = scores.ranking_table(lead)
    assert ranking.caption.values["only_first"] == 16
    assert [row[2] for row in cells(ranking)] == [f"m{n}" for n in range(19, 3, -1)] * 2
    assert [row[1] for row in cells(scores.differences_table(lead))] == ["m19"] * 2 * 19


def test_every_score_stays_with_its_model_when_the_models_are_sorted():
    analysis = analyse(study_of_answers({("x", "a"): 2, ("x", "b"): 0.3, ("y", "a"): 0.6, ("y", "b"): 1.2}))
    table, errors = scores.scores_table(analysis.comparisons), analysis.study.runs.set_index(["architecture", "method"])
    assert [row[:2] for row in cells(table)] == [["x", "b"], ["y", "a"], ["y", "b"], ["x", "a"]]
    for architecture, method, _, error, _ in table.rows:
        assert float(error.value) == pytest.approx(errors.mae[architecture.value, method.value], abs=0.0051)
    assert [entry.is_bold for entry in table.values[1].entries] == [True, False, False, False]


def test_subsets_have_enough_digits_to_tell_means_apart():
    runs = made_up_runs(["d"], ["small"], splits=2)
    runs["qwk"] = runs.method.map({"a": 0.1, "b": 0.8101, "c": 0.8104}) + np.where(runs.split, 0.05, -0.05)
    (table,) = significance.subsets_tables(analyse(study_of(runs)).lead)
    assert cells(table) == [["c", "", "0.8104"], ["b", "", "0.8101"], ["a", "0.1000", ""]]


def test_the_permutation_test_comes_first_where_tukeys_cannot_be_trusted():
    runs = made_up_runs()
    tables = significance.subsets_tables(analyse(study_of(runs.assign(qwk=runs.qwk.mask(runs.method == "a", 0)))).lead)
    assert [table.label for table in tables] == ["permutation", "tukey"]
    assert not tables[1].caption.values["is_trusted"]


def test_a_column_has_the_same_decimals_throughout():
    rows = pd.DataFrame({"value": [0.6851, 0.73, 1.0], "low": [0.68, 0.5, 1.0], "high": [0.69, 0.9, 1.0]})
    assert [entry.value for entry in estimates("AUC", rows).entries] == ["0.69", "0.73", "1.00"]


@pytest.mark.parametrize("splits", [1, 3])
def test_captions_explain_counts_that_exceed_the_images(splits):
    analysis = analyse(study_of_answers({("x", "a"): 0.5}, splits, refer_from="2"))
    assert clinical.referral_table(analysis).caption.values["repeats_images"] == (splits > 1)
    counted = clinical.confusion_table(analysis, analysis.overview.test_sets[0]).caption.values
    assert (counted["images"], counted["answers"]) == (120, 120 * splits)


def test_a_confusion_matrix_counts_only_the_images_that_its_model_was_tested_on():
    parts = [part for part in parts_of({"good": 0.2, "poor": 3}, splits=5) if part.method == "poor" or part.split < 3]
    analysis = analyse(of_parts(parts))
    counted = clinical.confusion_table(analysis, analysis.overview.test_sets[0]).caption.values
    assert (counted["runs"], counted["images"], counted["answers"]) == (3, 240, 240)  # three of five folds of 400


def test_a_leak_is_stated_in_the_caption_of_every_result_and_no_other(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    leak = Finding("exclusions_table", are_files=False)  # Any words that no caption of this study has will do.
    analysis = analyse(replace(study_of_answers({("x", "a"): 0.5, ("x", "b"): 1}), leaks={("eyes", "test"): [leak]}))
    documents = render_documents(analysis)
    captions = BeautifulSoup(documents["report.html"], "html.parser").select(".caption, figcaption")
    assert [each.parent.get("data-label") for each in captions if str(leak) not in each.text] == ["data"]
    pieces = documents["tables.tex"].decode().split(r"\caption")[1:]
    assert [r"\label{tab:data}" in piece for piece in pieces] == [str(leak) not in piece for piece in pieces]


def test_a_sweeps_methods_settings_and_tuning():
    cell = {"trial_id": "", "dataset": "d", "architecture": "small", "method": "a", "rule": "mode"}
    trials = [StoredTrial(**cell, split=split, tuned={"lr": lr}) for split, lr in enumerate([0.1, 0.01, 0.01])]
    plan = StoredPlan(name="study", settings={}, scored_share=0.2, datasets={}, trials=trials)
    plan.tuning = Tuning(metric="qwk", candidates=2, halving=False, sees="each_split")
    settings = {
        (architecture, method): {
            "epochs": "3",
            "lr": architecture,
            "loss": "x" if architecture + method == "1a" else "y",
        }
        for architecture in "12"
        for method in "ab"
    }
    training = Training(plan, trials, pd.DataFrame(), settings, {})
    study = replace(study_of(made_up_runs(methods="ab").assign(rule="mode")), training=training)
    assert not about_study.methods_table(study)  # Plans of earlier releases describe no methods.
    plan.methods = {name: StoredMethod(description=f"about {name}", source=name.upper()) for name in "abz"}
    assert cells(about_study.methods_table(study)) == [["a", "about a", "A", "mode"], ["b", "about b", "B", "mode"]]
    assert cells(about_study.tuning_table(study)) == [["lr", "0.01 (2), 0.1 (1)"]]
    used_for = [row[2] for row in cells(about_study.settings_table(study))]
    assert used_for == ["all", "1", "2", "a on 1", "b on 1, a on 2 and b on 2"]

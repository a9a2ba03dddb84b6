"""Every claim of the answer must be true of the figures behind it."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from analysis.report.analyse import analyse
from analysis.wording.numbers import format_estimate
from tests.analysis.report.studies import (
    LABELS,
    analysed,
    answers,
    codes,
    every,
    noisy,
    of_parts,
    of_scores,
    only,
    parts_of,
    read_by_two_rules,
)
from tests.results_tables import made_up_runs


@pytest.mark.parametrize(
    ("study", "code", "values"),
    [
        ("clear winner", "outcome_clear", {"survives_shared_rule": True, "on_one_split": False, "trained_once": False}),
        ("lead from the rule", "outcome_clear", {"survives_shared_rule": False}),
        ("seeds", "outcome_clear", {"on_one_split": True}),
        ("ordinary sweep", "outcome_close", {"rivals": ["obd"]}),
        ("behind on shared splits", "outcome_behind", {"rivals": ["b"]}),
        ("baseline trained once", "outcome_partly_tested", {"rivals": ["published"]}),
        ("lead despite the rule", "outcome_clear", {"trained_once": True}),
        ("clear on one dataset", "outcome_mixed", {}),
        ("one repeat", "outcome_untested", {}),
        ("no test share", "outcome_untested", {}),
        ("exact tie", "headline_tie", {"leaders": ["a", "b"]}),
        ("winners differ", "headline_no_winner", {"leaders": {"d1": ["c"], "d2": ["a"]}}),
        ("one grade in the clinic", "on_test_sets", {"titles": ["eyes"], "total": 2}),
        ("twelve datasets", "headline_ranks", {"leaders": ["c"], "datasets": 12, "close": []}),
        ("rules on many datasets", "headline_ranks", {"survives_shared_rule": False}),
        ("architectures disagree", "lead_metric", {"is_average": True}),
        ("mostly tied", "headline_ranks", {"leaders": ["b"], "close": None}),
        ("registered model", "headline_score", {"names": ["model"], "test_sets": 1}),
        ("never on one architecture", "headline_no_value", {}),
    ],
)
def test_the_headline_claims_no_more_than_the_tests_show(study, code, values):
    assert only(analysed(study).headline, code).items() >= values.items()


def test_the_answer_quotes_the_tables():
    analysis = analysed("clear winner")
    (pair,), estimates = analysis.table("comparisons").itertuples(), analysis.table("estimates")
    best, difference = only(analysis.answer, "best_score"), only(analysis.answer, "difference")
    assert (best["leaders"], best["images"], best["patients"]) == (["good"], 400, 200)
    assert best["score"].values["value"] == pytest.approx(estimates.query("method == 'good'").value.mean())
    assert (difference["a"], difference["b"], pair.a) == ("good", "poor", "poor")
    quoted = [difference[name] for name in ("value", "low", "high", "p")]
    assert quoted == pytest.approx([-pair.difference, -pair.high, -pair.low, pair.p_holm])
    assert only(analysis.answer, "scope_new") == {"of_patients": True, "has_one_training_set": False}
    assert only(analysis.answer, "limit_averages")["factors"] == ["architecture"]
    assert "study_images_outcome" not in codes(analysis.answer)


def test_a_tie_comes_before_the_leads_and_only_the_runner_up_is_quoted():
    _, tie, lead = analysed("ordinary sweep").answer[0]
    assert (tie.code, tie.values["rivals"], tie.values["test"].values["b"]) == ("no_difference", ["obd"], "obd")
    assert (lead.code, lead.values["rivals"], lead.values["test"]) == ("is_ahead", ["nominal"], "")


@pytest.mark.parametrize("metric", ["qwk", "rmse"])
def test_the_answer_follows_each_metrics_direction(metric):
    analysis = analyse(of_scores(made_up_runs(splits=10), metrics=[metric]))
    assert only(analysis.answer[0], "best_score")["leaders"] == ["c"]
    assert only(analysis.answer[0], "is_ahead")["rivals"] == ["b", "a"]
    assert (analysis.table("paired").p_worse > 0.95).all()  # In each pair, the first method is the worse.


@pytest.mark.parametrize(
    ("study", "reason", "values"),
    [
        ("one repeat", "too_few_repeats", {"needed": 2}),
        ("four seeds", "too_few_trainings", {"needed": 5, "found": 4}),
        ("nine splits", "too_few_shared_splits", {"needed": 10, "found": 9}),
        ("one patient", "only_one_patient", {}),
        ("few patients", "too_few_patients", {}),
        ("lost patients", "patients_lost", {}),
        ("no shared split", "no_shared_split", {}),
        ("exact tie", "no_variation", {}),
        ("no test share", "overlap_unknown", {}),
        ("no split column", "split_unknown", {}),
        ("datasets compared", "datasets_unpaired", {}),
    ],
)
def test_without_a_test_nothing_is_claimed_however_large_the_difference(study, reason, values):
    analysis = analysed(study)
    assert only(analysis.answer, reason).items() >= values.items()
    assert not {"is_ahead", "no_difference"} & set(codes([analysis.answer, analysis.results_paragraph]))
    assert analysis.table("comparisons")[["low", "high", "p", "p_holm"]].isna().all(axis=None)
    assert "cite_nothing" in codes(analysis.what_to_cite)


def test_too_few_splits_for_a_claim_still_give_intervals():
    assert all(analysed(name).table("estimates").low.notna().all() for name in ("one repeat", "four seeds"))


def test_seeds_on_one_split_say_nothing_of_new_images():
    said = codes(analysed("seeds").answer)
    assert "scope_one_split" in said and "scope_new" not in said
    assert analysed("no test share").table("paired").empty


def test_a_level_can_be_behind_on_the_splits_that_it_shares():
    analysis = analysed("behind on shared splits")
    behind = only(analysis.answer, "is_behind")
    assert (behind["name"], behind["rivals"]) == ("a", ["b"])
    assert (behind["test"].values["splits"], behind["test"].values["all_splits"]) == (10, 15)


def test_a_permutation_test_on_fewer_blocks_says_so():
    scope = only(analysed("constant on fewer splits").answer, "complete_blocks")
    assert (scope["used"], scope["blocks"], scope["factors"]) == (20, 30, ["architecture", "split"])


def test_equivalence_is_claimed_only_from_the_interval():
    parts = parts_of({"a": 0.5, "b": 0.5})
    (pair,) = analysed("equivalent").table("comparisons").itertuples()
    assert pair.p > 0.05
    for factor in (0.99, 1.01):
        analysis = analyse(of_parts(parts, margin={"qwk": max(-pair.low, pair.high) * factor}))
        assert ("is_equivalent" in codes(analysis.answer)) == (factor > 1)


def test_the_limits_name_the_test_sets_that_they_concern():
    answer = analysed("ordinary sweep").answer
    assert only(answer, "limit_adjusted") == {"tests": 6, "test_sets": 2}
    assert only(answer, "limit_one_training_set")["test_sets"] == ["eyes's external set clinic"]
    assert [each["has_one_training_set"] for each in every(answer, "scope_new")] == [False, True]
    assert "limit_one_model" in codes(analysed("exact tie").answer) and "limit_one_model" not in codes(answer)


def test_a_level_that_was_trained_once_among_others_is_named():
    assert only(analysed("baseline trained once").answer, "limit_trained_once")["levels"] == ["published"]
    assert "limit_trained_once" not in codes([analysed("ordinary sweep").answer, analysed("exact tie").answer])


def test_an_average_names_the_architectures_that_it_leaves_out():
    analysis = analysed("an architecture is missing")
    kappa = cohen_kappa_score(LABELS, noisy(0.3), weights="quadratic")
    assert only(analysis.answer, "score")["value"] == pytest.approx(kappa)
    for said in (analysis.answer, analysis.results_paragraph):
        assert only(said, "left_out_of_means")["names"] == ["large"]
    assert only(analysed("empty cell").answer[0], "left_out_of_means")["names"] == ["small"]
    assert "left_out_of_means" not in codes(analysed("unbalanced").answer)


def test_a_best_mean_that_is_not_best_everywhere_says_so():
    assert only(analysed("architectures disagree").answer, "wins_in_some").items() >= {"wins": 1, "total": 2}.items()
    assert "wins_in_some" not in codes(analysed("clear winner").answer)


def test_friedman_starts_at_six_datasets_which_share_a_paragraph():
    twelve = analysed("twelve datasets")
    clear = twelve.table("comparisons").query("metric == 'qwk' and b == 'c'").groupby("dataset").p_holm.max() < 0.05
    assert only(twelve.answer[0], "datasets_won") == {
        "name": "c",
        "won": 12,
        "clear": clear.sum(),
        "is_shared_rule": False,
    }
    assert 0 < clear.sum() < 12
    assert {"too_few_to_rank", "no_claim_on_any_dataset"} <= set(codes(analysed("too few to rank").answer[0]))
    five = analyse(of_scores(made_up_runs([f"d{n}" for n in range(5)], ["small"])))
    assert five.table("friedman").empty and len(every(five.answer, "best_score")) == 5


def test_ties_are_not_wins():
    answer = analysed("mostly tied").answer
    assert only(answer, "datasets_won") == {"name": "b", "won": 1, "clear": None, "is_shared_rule": False}
    assert only(answer, "wins_in_some") == {"wins": 1, "total": 6, "factors": ["dataset"]}
    assert "no_dataset_won" in codes(analysed("all tied").answer)
    assert set(only(analysed("all tied").answer, "best_on_study_images")["leaders"]) == {"a", "b"}
    tie = analysed("exact tie")
    assert only(tie.answer, "best_score")["leaders"] == only(tie.results_paragraph, "had_best")["leaders"] == ["a", "b"]


@pytest.mark.parametrize(
    ("study", "explanation", "tested"),
    [
        ("unbalanced", "unbalanced_cells", True),
        ("empty cell", "empty_cells", True),
        ("nothing in common", "no_tukey", False),
        ("one split", "unreplicated_cells", True),
        ("one split of one dataset", "no_error_term", False),
        ("one run", "headline_score", False),
        ("one method", "compare_another_factor", False),
        ("no variation", "no_error_variance", False),
        ("a method without values", "values_missing", True),
        ("a dataset without values", "results_missing", True),
        ("a metric without values", "study_images_outcome", True),
        ("no split column", "split_unknown", True),
        ("no factors", "best_score", True),
    ],
)
def test_an_incomplete_design_gets_an_explanation_and_what_can_still_be_computed(study, explanation, tested):
    analysis = analysed(study)
    assert explanation in codes([analysis.headline, analysis.answer, analysis.warnings, analysis.lead.caveats])
    assert analysis.table("tukey").query("metric == 'qwk'").p.notna().any() == tested
    groups, overall = (analysis.table(name).dropna(subset="mean") for name in ("groups", "summary_overall"))
    assert sorted(groups["mean"]) == pytest.approx(sorted(overall["mean"]))


def test_a_lead_that_comes_from_the_decision_rule_is_called_so():
    analysis = analysed("lead from the rule")
    kappas = [cohen_kappa_score(LABELS, each, weights="quadratic") for each in (noisy(0.25), noisy(0.35, seed=1))]
    assert only(analysis.answer, "is_ahead")["rivals"] == ["by_mode"]
    for said in (analysis.answer, analysis.results_paragraph):
        place = only(said, "place_from_rules")
        assert (place["name"], place["leaders"]) == ("by_mean", ["by_mode"])
        assert list(map(float, place["values"])) == pytest.approx(kappas, abs=0.005)
        assert only(said, "lead_from_rules")["rivals"] == ["by_mode"]
    assert analysis.table("shared_rule_estimates").value.tolist() == pytest.approx(kappas)
    assert analysis.table("shared_rule_comparisons").difference.item() == pytest.approx(kappas[0] - kappas[1])
    assert not only(analysis.methods_paragraph, "shared_rule_used")["rules_are_known"]
    assert only(analysed("lead despite the rule").answer, "survives_shared_rule")["beaten"] == ["by_mode"]
    own, shared = every(analysed("rules on many datasets").answer, "datasets_won")
    assert (own["name"], own["won"], shared["won"]) == ("by_mean", 7, 0)


def test_methods_that_follow_one_rule_or_lack_probabilities_get_no_second_comparison():
    by_mode, by_mean = read_by_two_rules()
    alike = [answers("a", noisy(0.25), probabilities=by_mode.load().probabilities), by_mean]
    even = np.tile([0.4, 0.1, 0.1, 0.4], (400, 1))  # Any of tied probabilities is the most probable.
    tied = [answers(name, 3 * (noisy(1, n) > 1), probabilities=even) for n, name in enumerate("ab")]
    for analysis in (analyse(of_parts(alike)), analyse(of_parts(tied)), analysed("some without probabilities")):
        assert analysis.table("shared_rule_estimates").empty
        assert not [code for code in codes(analysis.answer) if "rule" in code]


def test_kappa_has_no_value_on_a_set_with_one_grade():
    analysis = analysed("one grade in the clinic")
    assert set(analysis.table("estimates").query("part == 'clinic'").metric) == {"mae"}
    for said in (analysis.answer[1], analysis.results_paragraph):
        assert only(said, "no_value")["reason"].code == "images_of_one_grade"


@pytest.mark.parametrize(
    ("study", "code", "share"),
    [
        ("leaking patients", "leak_of_patients", 0.85),
        ("leaking copies", "leak_of_copies", 1),
        ("leaking external set", "leak_of_external_copies", 0.5),
        ("leaking validation part", "leak_of_patients", 0.85),
    ],
)
def test_every_sentence_with_a_score_or_a_claim_states_a_leak(study, code, share):
    analysis = analysed(study)
    results = [each for each in analysis.results_paragraph if not each.code.startswith(("limit_", "no_test_part"))]
    sentences = [*analysis.headline, *analysis.answer[0], *results, analysis.leak_note, analysis.methods_paragraph]
    assert len(sentences) >= 8 and all(only(each, code) == {"share": share} for each in sentences)
    assert "scope_new" not in codes(sentences)
    assert "no patient both" not in " ".join(map(str, analysis.methods_paragraph))


def test_the_model_to_register_is_named_or_its_absence_explained():
    assert only(analysed("ordinary sweep").answer, "best_to_register")["models"] == {"eyes": ["obd"]}
    assert only(analysed("troubled sweep").answer, "nothing_to_register")["dataset"] == "eyes"


@pytest.mark.parametrize(
    ("study", "advice"),
    [
        ("clear winner", {"cite_patient_test", "cite_tukey"}),
        ("scores", {"cite_corrected_test", "cite_tukey"}),
        ("seeds", {"cite_nothing_for_seeds", "cite_tukey"}),
        ("constant runs", {"cite_nothing", "cite_permutation", "cite_tukey"}),
        ("no test part", {"cite_unless_chosen_on", "cite_patient_test"}),
        ("leaking patients", {"cite_nothing"}),
        ("one split of one dataset", {"cite_nothing", "cite_no_anova"}),
        ("registered model", set()),
    ],
)
def test_only_a_test_that_was_made_and_holds_is_recommended(study, advice):
    assert {code for code in codes(analysed(study).what_to_cite) if code.startswith("cite_")} == advice


def test_tukey_is_recommended_only_for_the_metrics_that_suit_it():
    advice = analysed("constant runs").what_to_cite
    assert only(advice, "cite_tukey")["metrics"] == ["root mean squared error"]
    assert only(advice, "cite_permutation")["metrics"] == ["kappa"]


def test_a_difference_that_rounds_to_zero_has_no_sign():
    written = [format_estimate(value, -0.06, 0.05, signed=True) for value in (-0.006, -0.004, 0.004, 0.006)]
    assert written == ["-0.01", "0.00", "0.00", "+0.01"]

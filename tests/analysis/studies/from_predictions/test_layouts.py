import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit, softmax
from sklearn.metrics import cohen_kappa_score, log_loss, roc_auc_score

import ordsweep
from analysis.errors import InputError
from analysis.report.summary import NOTES_FOR_THE_PAGE
from analysis.studies.from_predictions.reading import study_of_predictions
from analysis.studies.options import ReportOptions
from analysis.wording.findings import Finding

WORDS = ["none", "slight", "clear", "severe"]
LABELS = np.arange(40) % 4
SCORES = LABELS + np.random.default_rng(0).normal(0, 0.9, 40)
LOGITS = -((SCORES[:, None] - np.arange(4)) ** 2) / 3 + [0.9, 0, -0.2, 0.8]
PROBABILITIES = softmax(LOGITS, axis=1)
ABOVE = 1 - PROBABILITIES.cumsum(axis=1)[:, :-1]
MODES, COUNTS = LOGITS.argmax(axis=1), (ABOVE > 0.5).sum(axis=1)
IMAGES = pd.DataFrame({"image": [f"hip{n}" for n in range(40)], "label": LABELS})
IN_WORDS = IMAGES.assign(label=np.take(WORDS, LABELS))


def with_columns(values, names, images=IMAGES):
    """`names` is a list, or a prefix for numbers."""
    columns = [f"{names}{n}" for n in range(values.shape[1])] if isinstance(names, str) else names
    return images.assign(**dict(zip(columns, values.T, strict=True)))


def read(table, **options):
    if isinstance(table, pd.DataFrame):
        table.to_csv("t.csv", index=False)
    path = Path("t.csv" if isinstance(table, pd.DataFrame) else table)
    study = study_of_predictions(path, ReportOptions.parse({"per_image": True, **options}))
    assert all(map(str, study.notes))
    return study


def read_as_advised(table, **options):
    """Give the options of the first sentence of the refusal that has any with a value."""
    with pytest.raises(InputError) as refusal:
        read(table, **options)
    advice = re.search(r"( --[a-z-]+[ =]('.*?'|\S+))+", str(refusal.value))[0]
    words = shlex.split(re.sub(r"(--[a-z-]+)=", r"\1 ", advice.rstrip(".,")))
    advised = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    return read(table, **options, **advised)


def kappa(predicted, labels=LABELS):
    return cohen_kappa_score(labels, predicted, weights="quadratic")


def kappas(study):
    return study.runs.set_index("method").qwk.to_dict()


def assert_scores(study, predicted, probabilities=PROBABILITIES):
    (run,) = study.runs.itertuples()
    assert (run.qwk, run.log_loss) == pytest.approx((kappa(predicted), log_loss(LABELS, probabilities)))


def test_the_two_rules_differ_on_these_images():
    assert abs(kappa(MODES) - kappa(COUNTS)) > 0.01


ADVISED = {
    "label is the prediction": (with_columns(PROBABILITIES, "prob_").assign(true_grade=LABELS, label=MODES), MODES),
    "y_true": (with_columns(PROBABILITIES, "p_").assign(y_pred=COUNTS).rename(columns={"label": "y_true"}), COUNTS),
    "own rule": (with_columns(PROBABILITIES, "prob_").assign(FinalPrediction=COUNTS), COUNTS),
    "decision": (with_columns(PROBABILITIES, "prob_").assign(decision=COUNTS), COUNTS),
    "logits": (with_columns(LOGITS, "logit_"), MODES),
    "reversed logits": (with_columns(LOGITS, "Logit ").iloc[:, ::-1], MODES),
    "grades from 1": (with_columns(LOGITS, "logit_").assign(label=LABELS + 1), MODES),
    "other names": (with_columns(PROBABILITIES, ["c01", "c02", "c03", "c04"]), MODES),
    "above": (with_columns(ABOVE, "p_above_"), COUNTS),
    "at least": (with_columns(ABOVE, ["y>=1", "y>=2", "y>=3"]), COUNTS),
    "logits of cuts": (with_columns(logit(ABOVE), "cut_logit_"), COUNTS),
    "one cell": (IMAGES.assign(probabilities=PROBABILITIES.tolist()), MODES),
    "logits in one cell": (IMAGES.assign(logits=LOGITS.tolist()), MODES),
}


@pytest.mark.parametrize("layout", ADVISED)
def test_the_options_that_a_refusal_gives_read_the_layout(layout):
    table, predicted = ADVISED[layout]
    assert_scores(read_as_advised(table), predicted)


def test_an_ungradable_code_is_dropped_as_advised():
    table = pd.concat([IMAGES.assign(prediction=MODES), pd.DataFrame({"image": ["x"], "label": 9, "prediction": 0})])
    assert kappas(read_as_advised(table)) == pytest.approx({"model": kappa(MODES)})


@pytest.mark.parametrize("prefix", ["", "prob_", "P "])
def test_columns_may_be_named_after_the_classes_in_any_order(prefix):
    table = with_columns(PROBABILITIES, [prefix + word.title() for word in WORDS], IN_WORDS).sort_index(axis=1)
    assert_scores(read(table, classes=WORDS), MODES)


LISTS = [
    lambda row: str(np.array(row)),
    lambda row: repr(np.array(row, np.float32)),
    lambda row: str(list(np.array(row))),
    lambda row: f"tensor({row}, device='cuda:0', grad_fn=<SoftmaxBackward0>)",
    lambda row: f"c{tuple(row)}",
    lambda row: str([row]),
    lambda row: "|".join(f"{value:e}" for value in row),
    lambda row: "; ".join(map(str, row)).replace(".", ","),
    lambda row: str(row).replace(".", ","),
    lambda row: " ".join(map(str, row)).replace(".", ","),
    lambda row: ",".join(map(str, row)),
]


@pytest.mark.parametrize("write", LISTS)
def test_lists_are_read_as_programs_print_them(write):
    table = IMAGES.assign(out=list(map(write, PROBABILITIES.tolist())))
    np.testing.assert_allclose(
        read(table, probability_columns="out").parts[0].load().probabilities, PROBABILITIES, atol=1e-6
    )


def test_a_comma_in_brackets_separates_two_whole_numbers():
    labels, predicted = LABELS % 2, MODES % 2
    table = IMAGES.assign(label=labels, out=np.take(["[1,0]", "[0,1]"], predicted))
    assert kappas(read(table, probability_columns="out")) == pytest.approx({"model": kappa(predicted, labels)})


def test_numpy_wraps_a_long_list_over_several_lines():
    values = np.random.default_rng(0).dirichlet(np.ones(20), 40)
    study = read(IMAGES.assign(out=list(map(str, values))), probability_columns="out")
    np.testing.assert_allclose(study.parts[0].load().probabilities, values, atol=1e-7)


def test_parquet_has_lists_of_its_own():
    IMAGES.assign(logits=list(LOGITS.astype(np.float32))).to_parquet("t.parquet")
    assert_scores(read_as_advised("t.parquet"), MODES)


@settings(max_examples=15)
@given(
    st.integers(2, 12),
    st.integers(0, 3),
    st.sampled_from(["probabilities", "logits", "above", "above_logits"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_every_kind_of_output_gives_the_same_probabilities(n_classes, lowest, kind, in_one_cell, seed):
    probabilities, ranks = np.random.default_rng(seed).dirichlet(np.ones(n_classes), 40), np.arange(40) % n_classes
    above = 1 - probabilities.cumsum(axis=1)[:, :-1]
    values = {
        "probabilities": probabilities,
        "logits": np.log(probabilities) + 3,
        "above": above,
        "above_logits": logit(above),
    }[kind]
    table = IMAGES.assign(out=values.tolist()) if in_one_cell else with_columns(values, "v")
    study = read(table.assign(label=ranks + lowest), probability_columns=list(table.columns[2:]), output_kind=kind)
    answers = study.parts[0].load()
    np.testing.assert_allclose(answers.probabilities, probabilities, atol=1e-9)
    assert list(answers.labels) == list(ranks)
    assert list(answers.predicted) == list(
        (above > 0.5).sum(axis=1) if "above" in kind else probabilities.argmax(axis=1)
    )


def test_exceedances_that_rise_are_counted_as_they_are_and_rounded_ones_keep_their_ties():
    percents = (ABOVE * 10 + np.random.default_rng(1).normal(0, 2, ABOVE.shape)).round().clip(0, 10).astype(int) * 10
    study = read(with_columns(percents / 100, "a"), probability_columns="a0..a2", output_kind="above")
    of_classes = -np.diff(np.minimum.accumulate(percents, axis=1), prepend=100, append=0)
    assert study.runs.qwk.item() == pytest.approx(kappa((percents > 50).sum(axis=1)))
    assert study.runs.auc.item() == pytest.approx(roc_auc_score(LABELS, of_classes / 100, multi_class="ovr"))


def test_the_user_says_what_falling_rows_that_sum_to_one_are():
    values = -np.sort(-np.random.default_rng(0).dirichlet(np.ones(3), 40))
    table = with_columns(values, "v").assign(label=LABELS % 3)
    with pytest.raises(InputError, match=r"--output-kind probabilities.*--output-kind above"):
        read(table, probability_columns="v0..v2")
    for kind, expected in {"probabilities": [0] * 40, "above": list(values[:, 0] > 0.5)}.items():
        assert list(read(table, probability_columns="v0..v2", output_kind=kind).parts[0].load().predicted) == expected


def test_one_number_is_the_probability_of_the_higher_of_two_grades():
    table = IMAGES.assign(label=LABELS // 2, risk=ABOVE[:, 1])
    study = read_as_advised(table, probability_columns="risk")
    assert study.runs.auc.item() == pytest.approx(roc_auc_score(table.label, table.risk))


BY_MODEL = {"small_net": kappa(MODES), "large_net": kappa(COUNTS)}
WIDE = IMAGES.assign(small_net=MODES, large_net=COUNTS)


@pytest.mark.parametrize("table", [WIDE, WIDE.drop(columns="image").sort_values("label")])
def test_several_prediction_columns_are_several_methods(table):
    assert kappas(read_as_advised(table)) == pytest.approx(BY_MODEL)


def test_several_prediction_columns_get_nobodys_probabilities_and_keep_the_other_roles():
    table = with_columns(PROBABILITIES, "p_", WIDE).assign(model="resnet", patient=np.arange(40) // 2)
    table = pd.concat([table.assign(part="test"), table.assign(part="train", patient="x", small_net=0)])
    study = read(table, prediction_column="small_net,large_net", drop_labels=[3])
    kept = LABELS < 3
    assert study.runs.qwk.tolist() == pytest.approx([kappa(each[kept], LABELS[kept]) for each in (MODES, COUNTS)])
    assert set(study.runs.architecture) == {"resnet"} and "auc" not in study.metrics
    assert study.exclusions == {("t", "test"): {"the label is 3": 10}}


def write_folder(small, large):
    Path("files").mkdir(exist_ok=True)
    small.to_csv("files/small_net.csv.gz", index=False)
    large.to_csv("files/large_net.csv", sep=";", index=False)
    return "files"


def test_a_folder_has_a_method_for_each_file():
    write_folder(with_columns(PROBABILITIES, "p_"), IMAGES.assign(y_pred=COUNTS)[::-1])
    study = read("files")
    assert kappas(study) == pytest.approx(BY_MODEL) and study.metrics["auc"].not_for == ["large_net"]
    plain, by_rule = (ordsweep.report("files", per_image=True, metrics=["qwk"], rule=rule) for rule in (None, "median"))
    (pair,) = plain.tables["comparisons"].itertuples()
    assert abs(pair.difference) == pytest.approx(abs(kappa(MODES) - kappa(COUNTS))) and plain.folder != by_rule.folder


@pytest.mark.parametrize(
    ("large", "message"),
    [
        (IMAGES.assign(prediction=COUNTS)[1:], "row 2 of small_net.csv.gz: small_net was tested on the image 'hip0'"),
        (IMAGES.assign(prediction=COUNTS).drop(columns="image"), "large_net.csv has no column for the image"),
        (with_columns(PROBABILITIES, ["p_1", "p_2", "p_3", "p_4"]), "Give both the same columns"),
        (with_columns(PROBABILITIES, "p_").assign(pred_v2=COUNTS), "--prediction-column pred_v2"),
        (IMAGES, "large_net.csv: a table of predictions needs"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(large, message):
    with pytest.raises(InputError, match=message):
        read(write_folder(with_columns(PROBABILITIES, "p_"), large))


@pytest.mark.parametrize(
    "table",
    [
        IMAGES.assign(prediction=MODES, pred_tta=COUNTS),
        with_columns(PROBABILITIES, "p_").assign(pred_tta=SCORES),
        with_columns(PROBABILITIES, "p_").assign(pred_tta=np.take(WORDS, COUNTS)),
    ],
)
def test_a_column_that_may_hold_other_predictions_is_named_in_the_terminal(table):
    assert Finding("other_predictions_ignored", column="pred_tta") in read(table).notes
    assert "other_predictions_ignored" not in NOTES_FOR_THE_PAGE


FOUR, THREE = {"probability_columns": "v0..v3"}, {"probability_columns": "v0..v2"}
REFUSED = [
    (with_columns(LOGITS, "v"), FOUR, "--output-kind logits"),
    (with_columns(ABOVE, "v"), THREE, "--output-kind above"),
    (with_columns(PROBABILITIES, "v"), FOUR | {"output_kind": "logits"}, "give --output-kind probabilities"),
    (with_columns(PROBABILITIES, "v"), FOUR | {"output_kind": "above"}, "Give --output-kind probabilities"),
    (with_columns(ABOVE, "v"), THREE | {"output_kind": "above_logits"}, "give --output-kind above"),
    (with_columns(logit(ABOVE), "v"), THREE | {"output_kind": "above"}, "give --output-kind above_logits"),
    (with_columns(logit(ABOVE), "v"), THREE | {"output_kind": "logits"}, "(?s)label 3 has no.*above_logits"),
    (with_columns(1 - ABOVE, "v"), THREE | {"output_kind": "above"}, "subtract each from 1"),
    (with_columns(LOGITS, "v").assign(v1=np.inf), FOUR | {"output_kind": "logits"}, "infinite"),
    (with_columns(PROBABILITIES, "v").query("label > 0"), FOUR, r"--classes 0\.\.3 or --classes 1\.\.4"),
    (with_columns(PROBABILITIES, "v").assign(label=LABELS - 1), FOUR, "label -1 has no probability"),
    (with_columns(PROBABILITIES, WORDS, IN_WORDS), {"classes": WORDS, "probability_columns": sorted(WORDS)}, "orders"),
    (with_columns(np.eye(4)[LABELS], WORDS, IN_WORDS).assign(pred="none"), {"classes": WORDS}, "repeat the label"),
    (IMAGES.assign(v="[0.1 ... " + "0.2 " * 9999 + "]"), {"probability_columns": "v"}, r"(?s)^(?!.{900}).*not a list"),
    (
        IMAGES.assign(v=[[0.5, 0.5], *PROBABILITIES[1:].tolist()]),
        {"probability_columns": "v"},
        r"row 2: .*v\[2\] is missing",
    ),
    (with_columns(PROBABILITIES, "v", WIDE), FOUR | {"prediction_column": "small_net,large_net"}, "their folder"),
    (WIDE.assign(large_net=[None, *COUNTS[1:]]), {"prediction_column": "small_net,large_net"}, r"row 2 \(large_net\)"),
    (WIDE, {"prediction_column": "small_net", "output_kind": "logits"}, "--probability-columns"),
    (WIDE, {"prediction_column": "label"}, "two roles"),
    (
        IMAGES.assign(v=[[row, row] for row in LOGITS.tolist()]),
        {"probability_columns": "v", "output_kind": "logits"},
        "not a list",
    ),
    (
        with_columns(PROBABILITIES, "p_").assign(score=SCORES),
        {"prediction_column": "score", "rule": "rounded_mean"},
        "and not score",
    ),
]


@pytest.mark.parametrize(("table", "options", "message"), REFUSED)
def test_values_that_contradict_the_options_are_refused(table, options, message):
    with pytest.raises(InputError, match=message):
        read(table, **options)


@pytest.mark.parametrize("prefix", ["p_", "prob_"])
@pytest.mark.parametrize("classes", ["4,3,2,1", "-1,0,1,2", "0,0.5,1,2"])
def test_columns_follow_classes_that_are_named_by_numbers(prefix, classes):
    names = classes.split(",")
    table = with_columns(PROBABILITIES, [prefix + name for name in names]).assign(label=np.take(names, LABELS))
    assert_scores(read(table.sort_index(axis=1), classes=names), MODES)


def test_an_output_that_no_label_has_does_not_pass_silently_for_a_grade():
    table = with_columns(PROBABILITIES, "v").assign(label=np.where(LABELS == 3, 9, LABELS))
    assert read_as_advised(table, probability_columns="v0..v3", drop_labels=[9]).classes == {"t": list("0123")}
    notes = read(with_columns(PROBABILITIES, "p_"), drop_labels=[0]).notes
    assert Finding("dropped_labels_on_scale", grades=["0"]) in notes


def test_the_top_grade_may_have_no_image():
    table = with_columns(LOGITS, "v")[LABELS < 3]
    assert read(table, probability_columns="v0..v3", output_kind="logits").classes == {"t": list("0123")}


@pytest.mark.parametrize("are_votes", [True, False])
def test_columns_that_may_be_the_votes_of_raters_are_pointed_out(are_votes):
    values = np.eye(4)[LABELS] * 0.6 + 0.1 if are_votes else PROBABILITIES
    study = read(with_columns(values, WORDS, IN_WORDS).assign(prediction=np.take(WORDS, MODES)), classes=WORDS)
    assert (Finding("probabilities_may_be_votes", columns=WORDS) in study.notes) == are_votes


def test_columns_that_are_sorted_as_text_are_read_by_number_or_refused():
    values, labels = np.random.default_rng(0).dirichlet(np.ones(12), 40), np.arange(40) % 12
    table = with_columns(values, "p_").assign(label=labels).sort_index(axis=1)
    assert read(table).runs.log_loss.item() == pytest.approx(log_loss(labels, values))
    with pytest.raises(InputError, match=r"p_1,p_2,.*,p_11"):
        read(table, probability_columns=list(table.columns[2:]))


@pytest.mark.parametrize("order", [WORDS, sorted(WORDS), WORDS[::-1]])
def test_outputs_that_fit_another_order_of_the_classes_are_pointed_out(order):
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    values = softmax(-((random.normal(labels, 0.8)[:, None] - [WORDS.index(word) for word in order]) ** 2), axis=1)
    study = read(with_columns(values, "p_", pd.DataFrame({"label": np.take(WORDS, labels)})), classes=WORDS)
    found = [note for note in study.notes if note.code == "outputs_in_other_order"]
    assert found == ([] if order == WORDS else [Finding("outputs_in_other_order", method="model", grades=order)])


def test_two_copies_of_a_file_without_ids_are_not_twice_the_images():
    table = IMAGES.assign(prediction=MODES).drop(columns="image")
    write_folder(table, table)
    table.to_parquet("files/large_net.parquet")
    with pytest.raises(InputError, match=r"large_net\.csv and large_net\.parquet"):
        read("files")


def test_a_run_without_ids_may_be_divided_between_files():
    table = IMAGES.assign(prediction=MODES, method="net").drop(columns="image")
    assert kappas(read(write_folder(table[:18], table[18:]))) == pytest.approx({"net": kappa(MODES)})

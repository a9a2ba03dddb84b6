import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import ordsweep
from analysis.errors import InputError
from analysis.report.claims import any_leak
from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.stats.evidence import gather_evidence
from analysis.studies.from_predictions.columns import REPORT_COLUMNS
from analysis.studies.from_predictions.reading import study_of_predictions
from analysis.studies.from_scores.reading import study_of_scores
from analysis.studies.options import ReportOptions
from analysis.tables.csv_files import csv_text
from analysis.wording.findings import Finding

P = ["p_0", "p_1", "p_2", "p_3"]
WORDS = ["none", "mild", "moderate", "severe"]


def made_up_predictions(methods=("a", "b"), repeats=2, folds=3, seed=0):
    """Thirty patients with two eyes each. With one fold, the repeats are seeds on a fixed test set."""
    random, runs = np.random.default_rng(seed), []
    patient = np.repeat(np.arange(30), 2)
    label = random.permutation(np.arange(30) % 4)[patient]
    images = pd.DataFrame({"image": [f"i{n}" for n in range(60)], "group": [f"g{n}" for n in patient], "label": label})
    for repeat in range(repeats):
        fold_of = random.permutation(30)[patient] % folds
        for fold, method in itertools.product(range(folds), methods):
            run = images[fold_of == fold].assign(method=method, split=repeat * folds + fold)
            scores = run.label.to_numpy() + random.normal(0, 0.8, len(run))
            run[P] = softmax(-((scores[:, None] - np.arange(4)) ** 2) / 2, axis=1)
            runs.append(run.assign(prediction=run[P].to_numpy().argmax(axis=1)))
    return pd.concat(runs, ignore_index=True)


FOLDS, ONE_SPLIT = made_up_predictions(), made_up_predictions(repeats=1, folds=1).drop(columns="split")
ONE_MODEL = ONE_SPLIT[ONE_SPLIT.method == "a"].drop(columns="method")


def read(table, **options):
    Path("t.csv").write_text(csv_text(table))
    study = study_of_predictions(Path("t.csv"), ReportOptions.parse({"per_image": True, **options}))
    assert all(map(str, [*study.notes, *itertools.chain(*study.leaks.values())]))  # Each can be put into words.
    return study


def estimates(results, metrics=("qwk", "mae")):
    """Every score and difference, with its interval and its counts."""
    return np.array(
        [
            (estimate.value, *estimate.interval(), estimate.n_images, estimate.n_patients, estimate.n_splits)
            for evidence in gather_evidence(results.parts, metrics)
            for metric in metrics
            for _, estimate in sorted((evidence.level_scores(metric) | evidence.differences(metric)).items(), key=str)
        ]
    )


def assert_same(results, expected, metrics=("qwk", "mae")):
    np.testing.assert_allclose(estimates(results, metrics), estimates(expected, metrics), atol=1e-9)


def changed(table, row, **cells):
    """Change cells in the row that an editor numbers `row`."""
    table = table.astype(dict.fromkeys(cells, object))
    table.loc[row - 2, list(cells)] = list(cells.values())
    return table


def kappa(rows):
    return cohen_kappa_score(rows.label, rows.prediction, labels=range(4), weights="quadratic")


def test_one_model_gets_the_interval_of_leaving_out_each_patient():
    results = read(ONE_MODEL)
    changes = [kappa(ONE_MODEL) - kappa(ONE_MODEL[ONE_MODEL.group != group]) for group in ONE_MODEL.group.unique()]
    df = min(29, 2 * 30 * np.mean(np.square(changes)) ** 2 / np.var(np.square(changes)))
    interval = stats.t.interval(0.95, df, kappa(ONE_MODEL), np.linalg.norm(changes))
    np.testing.assert_allclose(estimates(results, ["qwk"]), [(kappa(ONE_MODEL), *interval, 60, 30, 1)])
    assert results.runs.auc.item() == pytest.approx(roc_auc_score(ONE_MODEL.label, ONE_MODEL[P], multi_class="ovr"))
    assert (results.test_share, results.repeats_are_seeds) == (None, False)


@pytest.mark.parametrize(
    ("table", "design", "test_share"),
    [(FOLDS, "folds", 1 / 3), (made_up_predictions(repeats=5, folds=1), "fixed", None)],
)
def test_each_run_is_scored_and_the_design_is_read_from_the_table(table, design, test_share):
    results = read(table)
    expected = table.groupby(["split", "method"])[["label", "prediction"]].apply(kappa)
    assert results.runs.set_index(["split", "method"]).qwk.to_dict() == pytest.approx(expected.to_dict())
    assert [evidence.design for evidence in gather_evidence(results.parts, [])] == [design]
    assert (results.test_share, results.repeats_are_seeds) == (pytest.approx(test_share), design == "fixed")


TRAINING = FOLDS.assign(image="t" + FOLDS.image, group="t" + FOLDS.group, prediction=0)
IN_WORDS = FOLDS.assign(label=np.take(WORDS, FOLDS.label), prediction=np.char.title(np.take(WORDS, FOLDS.prediction)))
FROM_ONE = FOLDS.assign(label=FOLDS.label + 1, prediction=FOLDS.prediction + 1)
REPEAT_AND_FOLD = FOLDS.assign(repeat=FOLDS.split // 3, fold=FOLDS.split % 3).drop(columns="split")
SPELLINGS = {
    "no prediction": (FOLDS.drop(columns="prediction"), {}),
    "no probabilities": (FOLDS.drop(columns=P), {}),
    "no image": (FOLDS.drop(columns="image").sample(frac=1, random_state=0).sort_values("method"), {}),
    "usual names": (FOLDS.rename(columns={"group": "Patient_ID", "method": "model", "image": "filename"}), {}),
    "named columns": (
        FOLDS.rename(columns={"group": "who", "method": "loss", "split": "round"}),
        {"group": "who", "compare": "loss", "split": "round"},
    ),
    "repeat and fold": (REPEAT_AND_FOLD, {}),
    "grades from 1": (FROM_ONE.drop(columns=P), {}),
    "p_1 to p_4": (FROM_ONE.drop(columns="prediction").rename(columns={f"p_{n}": f"p_{n + 1}" for n in range(4)}), {}),
    "grades from 1 with p_0": (FROM_ONE, {"classes": [1, 2, 3, 4]}),
    "probabilities out of order": (FOLDS.drop(columns="prediction").iloc[:, ::-1], {}),
    "prob0": (FOLDS.drop(columns="prediction").rename(columns=lambda name: name.replace("p_", "prob")), {}),
    "words": (IN_WORDS, {"classes": WORDS}),
    "p_mild": (
        IN_WORDS.drop(columns="prediction").rename(columns={f"p_{n}": f"p_{word}" for n, word in enumerate(WORDS)}),
        {"classes": WORDS},
    ),
    "scores": (FOLDS.drop(columns=P).assign(prediction=FOLDS.prediction * 1.2 - 0.3), {"rule": "rounded_mean"}),
    "no-break space": (changed(FOLDS.assign(method=FOLDS.method + " net"), 2, method="a\xa0net"), {}),
    "floats": (FOLDS.astype({"label": float, "prediction": float, "split": float}), {}),
    "other parts": (
        pd.concat([TRAINING.assign(part="Train"), FOLDS.assign(part="TEST"), TRAINING.assign(part="val")]),
        {},
    ),
    "the part in split": (
        pd.concat([REPEAT_AND_FOLD.assign(split="test"), REPEAT_AND_FOLD.assign(split="train", prediction=0)]),
        {"split": "repeat,fold"},
    ),
    "other columns": (FOLDS.assign(p53="high", p_value=0.5, note="a, b", stage="II"), {}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_ways_to_write_a_table_give_the_same_estimates(spelling):
    table, options = SPELLINGS[spelling]
    assert_same(read(table, **options), read(FOLDS))


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_the_order_of_the_rows_changes_nothing(seed):
    shuffled = FOLDS.sample(frac=1, random_state=seed).sort_values("method", kind="stable")
    assert_same(read(shuffled), read(FOLDS), ["qwk", "auc", "ms"])


def test_ids_are_text_and_belong_to_their_dataset_and_part():
    padded = ONE_MODEL.assign(group=[f"{n // 2:03}" for n in range(60)])
    other_images = ONE_MODEL.assign(label=3 - ONE_MODEL.label, image="=" + ONE_MODEL.image)
    tables = {
        ("x", "test"): padded,
        ("x", "clinic"): padded.assign(label=3 - padded.label, group=padded.group.str[1:]),
        ("=y", "test"): other_images,
    }
    results = read(pd.concat(table.assign(dataset=dataset, part=part) for (dataset, part), table in tables.items()))
    assert [(part.dataset, part.part) for part in results.parts] == list(tables)
    for part, table in zip(results.parts, tables.values(), strict=True):
        images = part.load()
        assert (list(images.ids), list(images.patients)) == (list(table.image), list(table.group))
        assert list(images.labels) == list(table.label)


def test_datasets_with_fewer_classes_and_methods_without_probabilities():
    binary = ONE_SPLIT.assign(label=ONE_SPLIT.label // 2, prediction=ONE_SPLIT.prediction // 2)
    binary[P] = np.column_stack([binary.p_0 + binary.p_1, binary.p_2 + binary.p_3, np.full((120, 2), np.nan)])
    table = pd.concat([ONE_SPLIT.assign(dataset="four"), binary.assign(dataset="two")], ignore_index=True)
    table.loc[table.method == "b", P] = np.nan
    results = read(table)
    graded = [part.load() for part in results.parts]
    assert [(run.n_classes, run.has_probabilities) for run in graded] == [(4, True), (4, False), (2, True), (2, False)]
    assert results.metrics["auc"].not_for == ["b"]


def test_the_given_prediction_counts_unless_a_rule_is_chosen():
    table = ONE_SPLIT.assign(prediction=1)
    table.loc[table.method == "b", P] = np.nan
    assert read(table).runs.qwk.tolist() == [0, 0]
    medians = (ONE_MODEL[P].cumsum(axis=1) < 0.5).sum(axis=1)
    results = read(table, rule="median")
    assert results.runs.qwk.tolist() == pytest.approx([kappa(ONE_MODEL.assign(prediction=medians)), 0])
    assert Finding("rule_lacks_probabilities", rule="median", methods=["b"]) in results.notes


def test_an_absent_grade_keeps_its_place():
    table = ONE_MODEL.drop(columns=P).replace({"label": {3: 4}, "prediction": {3: 4}})
    results = read(table)
    assert results.runs.mae.item() == pytest.approx(abs(table.label - table.prediction).mean())
    assert Finding("grades_absent", grades=["3"]) in results.notes
    assert_same(read(table, classes=[0, 1, 2, 4]), read(ONE_MODEL))


@settings(max_examples=20)
@given(st.integers(2, 40), st.integers(2, 6), st.integers(0, 1000))
def test_rounded_probabilities_are_accepted_as_they_are(n_classes, decimals, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(n_classes), 50).round(decimals)
    table = pd.DataFrame(probabilities).add_prefix("p_").assign(label=np.arange(50) % n_classes)
    np.testing.assert_array_equal(read(table).parts[0].load().probabilities, probabilities)


def test_without_ids_methods_are_matched_in_order():
    interleaved = ONE_SPLIT.sort_values(["image", "method"])
    assert_same(read(interleaved.drop(columns=["image", "group"])), read(ONE_SPLIT.drop(columns="group")))


def test_a_factor_that_is_not_compared_is_averaged_over():
    table = pd.concat([FOLDS.assign(loss="x"), FOLDS.assign(loss="y", prediction=3 - FOLDS.prediction)])
    expected = read(table.rename(columns={"method": "architecture", "loss": "method"}))
    assert_same(read(table, compare="loss"), expected)
    assert_same(read(table.rename(columns={"method": "net"}), compare="loss", factors=["net"]), expected)


def test_patients_that_were_lost_give_no_interval():
    (value, low, high, *_), *_ = estimates(read(ONE_MODEL.assign(group="")))
    assert value == pytest.approx(kappa(ONE_MODEL)) and np.isnan([low, high]).all()


@pytest.mark.parametrize(
    ("table", "note"),
    [
        (ONE_MODEL.drop(columns="group"), Finding("no_patient_column")),
        (REPEAT_AND_FOLD.drop(columns="fold"), Finding("one_model_assumed")),
        (FOLDS[(FOLDS.method == "a") | (FOLDS.split > 0)], Finding("splits_lack_methods", splits=6, methods=["b"])),
        (ONE_MODEL.assign(part="val"), Finding("validation_rows_scored", datasets=["t"])),
        (
            ONE_MODEL.assign(p_0=0.5, p_1=0.5, p_2=0, p_3=0),
            Finding("true_class_at_zero", rows=28, smallest=SMALLEST_PROBABILITY),
        ),
        (ONE_MODEL.assign(**dict.fromkeys(P, 0.25)).drop(columns="prediction"), Finding("modes_tied", rows=60)),
        (
            pd.concat([ONE_MODEL.assign(dataset="x"), ONE_MODEL.assign(dataset="y", group="")]),
            Finding("only_for_datasets", datasets=["y"], note=Finding("patient_column_empty")),
        ),
    ],
)
def test_a_doubt_is_noted(table, note):
    assert note in read(table).notes
    assert not read(FOLDS).notes


ANSWERS = ONE_MODEL.rename(columns={"label": "true_grade", "prediction": "label"})


def test_the_flags_that_refusals_name_give_the_right_answer():
    expected = read(ONE_MODEL)
    assert_same(read(ANSWERS, label_column="true_grade"), expected)
    assert_same(read(ONE_MODEL.rename(columns={"group": "mrn"}).assign(group="case"), group="mrn"), expected)
    assert_same(read(ONE_MODEL, group="none"), read(ONE_MODEL.drop(columns="group")))
    assert_same(read(ONE_MODEL.drop(columns="prediction").assign(pred_v2=1), rule="mode"), expected)
    assert read(ANSWERS, label_column="label").runs.qwk.item() == 1
    with pytest.raises(InputError, match="label may hold the model's own prediction"):
        read(ANSWERS.assign(label=1), label_column="true_grade")


@pytest.mark.parametrize("columns", [[], ["image"], ["image", "group", *P]])
def test_dropped_labels_are_counted_by_image(columns):
    is_coded = ONE_SPLIT.image.isin(["i3", "i8", "i9"])
    results = read(ONE_SPLIT.assign(label=ONE_SPLIT.label.mask(is_coded, 9)).drop(columns=columns), drop_labels=[9])
    assert results.runs.qwk.tolist() == pytest.approx([kappa(own) for _, own in ONE_SPLIT[~is_coded].groupby("method")])
    assert results.exclusions == {("t", "test"): {"the label is 9": 3}}


def test_a_models_own_prediction_is_scored_under_its_usual_names():
    own = ONE_MODEL.assign(prediction=ONE_MODEL.prediction.clip(1, 3))
    for name in ("predicted", "y_pred", "Predicted Label"):
        assert read(own.rename(columns={"prediction": name})).runs.qwk.item() == pytest.approx(kappa(own))


@pytest.mark.parametrize(
    ("table", "leak"),
    [
        (FOLDS.assign(group=FOLDS.group.str[:2]), Finding("leak_between_splits", patients=2)),
        (
            ONE_MODEL.assign(part=["train"] + ["test"] * 59),
            Finding("leak_from_training_rows", seen=1, scored=30, of_patients=True),
        ),
        (
            ONE_MODEL.assign(part=["train"] + ["val"] * 59),
            Finding("leak_from_training_rows", seen=1, scored=30, of_patients=True),
        ),
    ],
)
def test_scored_patients_who_were_trained_on_are_found(table, leak):
    assert list(read(table).leaks.values()) == [[leak]]
    assert not read(SPELLINGS["other parts"][0]).leaks


def test_without_a_test_part_every_scored_part_is_checked_against_training():
    training, new = ONE_MODEL.assign(part="train"), ONE_MODEL.assign(part="clinic", group="c" + ONE_MODEL.group)
    results = read(pd.concat([training, ONE_MODEL.assign(part="holdout", image="h" + ONE_MODEL.image), new]))
    leak = Finding("leak_from_training_rows", seen=30, scored=30, of_patients=True)
    assert results.leaks == {("t", "holdout"): [leak]} and any_leak(results) is not None
    assert not read(pd.concat([training, new.assign(part="test"), ONE_MODEL.assign(part="elsewhere")])).leaks


@pytest.mark.parametrize("rule", [None, "rounded_mean"])
@pytest.mark.parametrize("table", [ANSWERS, ANSWERS.assign(prediction=ANSWERS.label)])
def test_a_label_that_holds_the_prediction_is_refused_under_any_rule(table, rule):
    table = table.rename(columns={"true_grade": "doctor"})
    with pytest.raises(InputError, match="seems to hold the prediction"):
        read(table, rule=rule)
    assert read(table, label_column="label").runs.qwk.item() == 1


def test_a_reports_own_table_leaves_no_role_in_doubt():
    names = ["7", "007", *map(str, range(10, 68))]
    own = ONE_MODEL.assign(dataset="t", architecture="n", method="m", split=0, part="test", image=names, group=names)
    own = own.assign(label=own.prediction)[[*REPORT_COLUMNS, *P]]
    attributes = {"visit": ONE_MODEL.group, "fold": np.arange(60) % 3, "reference": 1, "stage": "train", "patient": 1}
    assert_same(read(own.assign(**attributes)), read(own.drop(columns="group"), label_column="label"))


def test_sides_arms_and_subgroups_are_not_taken_for_patients():
    sided = ONE_MODEL.assign(eye=["L", "R"] * 30)
    assert_same(read(sided), read(ONE_MODEL))
    assert_same(read(sided.drop(columns="group")), read(ONE_MODEL, group="none"))
    assert_same(read(sided.assign(patient_id=sided.group, group="case")), read(ONE_MODEL))
    assert_same(read(sided.assign(visit=np.arange(60) % 10), subgroups=["visit"]), read(ONE_MODEL))
    with pytest.raises(InputError, match=r"csv: mrn may name the patient.*--group mrn"):
        read(sided.rename(columns={"group": "mrn"}))


def test_a_long_scale_is_given_as_a_range():
    ages = pd.DataFrame({"label": [*range(20, 61), 75], "prediction": [*range(20, 61), 54]})
    with pytest.raises(InputError, match=r"--classes=20\.\.75"):
        read(ages)
    for classes in ("20..75", ["20..75"]):
        assert read(ages, classes=classes).runs.mae.item() == pytest.approx(21 / 42)


NO_IDS = ONE_SPLIT.drop(columns=["image", "group"])
SEEDS = made_up_predictions(["a"], repeats=5, folds=1)
REFUSED = {
    "row 5: the probabilities p_0 to p_3 sum to 1.03": changed(FOLDS, 5, p_0=0.28, p_1=0.25, p_2=0.25, p_3=0.25),
    "row 5: .* sum to 0.9901": changed(FOLDS, 5, p_0=0.2401, p_1=0.25, p_2=0.25, p_3=0.25),
    "(?s)240 rows cannot.*row 2: .* sum to 100.*237 more.*percentage": FOLDS.assign(**(FOLDS[P] * 100)),
    "row 5: .* sum to inf": changed(FOLDS, 5, p_0="inf"),
    "row 5: the probability p_1 is negative": changed(FOLDS, 5, p_0=1.1, p_1=-0.1, p_2=0, p_3=0),
    "row 5: the probability p_3 is missing": changed(FOLDS, 5, p_3=None),
    "row 5: the probability p_0 is missing": changed(FOLDS, 5, **dict.fromkeys(P)),
    "row 5: 'p_2' is '12%', not a plain number": changed(FOLDS, 5, p_2="12%"),
    "p_0, p_1, p_3, but each class needs one column": FOLDS.drop(columns="p_2"),
    "row 62: the image 'i0' has the label '4', but in row 2": changed(ONE_SPLIT.drop(columns=P), 62, label=4),
    "row 62: the image 'i0' has the group 'x', but in row 2 it has the group 'g0'": changed(ONE_SPLIT, 62, group="x"),
    "row 122: a has the image 'i0' twice, here and in row 2": pd.concat([ONE_SPLIT, ONE_SPLIT[:1]]),
    r"ignored columns \(epoch\)": pd.concat([ONE_SPLIT.assign(epoch=1), ONE_SPLIT.assign(epoch=2)]),
    "row 61: a was tested on the image 'i59', but b was not": ONE_SPLIT[:-1],
    "row 61: b was tested on the image 'i0', but a was not": ONE_SPLIT[1:],
    r"a \(split 0, from row 2\) and b .* share no split": ONE_SPLIT.assign(seed=np.repeat([0, 1], 60)),
    r"(?s)row 61: .*'i59', but a \(split 4\) was not.*nearly the same": SEEDS[:-1],
    "row 5: the label is missing": changed(FOLDS, 5, label="NA"),
    "row 5: the prediction is missing": changed(FOLDS, 5, prediction=None),
    "row 5: the group is missing": changed(FOLDS, 5, group="NA"),
    "row 5: the image is missing": changed(FOLDS, 5, image=""),
    "row 5: 'method' is empty": changed(FOLDS, 5, method=""),
    "(?s)row 5: the group is 1.23457E.11.*rounded": changed(FOLDS, 5, group="1.23457E+11"),
    "(?s)is not a number.*--classes": IN_WORDS,
    "(?s)row 5: the prediction 1.5 is not a whole number.*rounded_mean": changed(FOLDS, 5, prediction=1.5),
    "row 5: the label 1.5 is not a whole number": changed(FOLDS, 5, label=1.5),
    "(?s)label -1 .*--drop-labels=-1.*--classes=-1\\.\\.3": changed(ONE_MODEL.drop(columns=P), 5, label=-1),
    "(?s)row 5: the label 9 lies apart.*--drop-labels=9": changed(ONE_MODEL.drop(columns=P), 5, label=9),
    "row 5: the prediction 6 lies apart": changed(ONE_MODEL.drop(columns=P), 5, prediction=6),
    "(?s)the label 9 has no probability.*--drop-labels": changed(ONE_MODEL, 5, label=9),
    "0, 10, 20, 30, so most classes": ONE_MODEL.drop(columns=P).assign(
        label=10 * ONE_MODEL.label, prediction=10 * ONE_MODEL.prediction
    ),
    "0, 3, so half of the classes": pd.DataFrame({"label": [0, 3, 3], "prediction": [0, 0, 3]}),
    "label -2 lies apart": pd.DataFrame({"label": [-2, -1, 0, 1, 2], "prediction": 0}),
    "the label 4 has no probability: those are of the classes 0 to 3": FROM_ONE,
    "labels seem to be counted from 1, but the predictions of a from 0": FOLDS.drop(columns=P).assign(
        label=FOLDS.label + 1
    ),
    "labels seem to be counted from 0, but the predictions of b from 1": FOLDS.drop(columns=P).assign(
        prediction=FOLDS.prediction + (FOLDS.method == "b")
    ),
    "one grade only": ONE_MODEL.drop(columns=P).assign(label=1, prediction=1),
    "every row is of the training part": FOLDS.assign(part="train"),
    "unclear which rows are test results": changed(FOLDS, 5, split="train"),
    "which splits tested the same": FOLDS.drop(columns=["image", "group"]),
    "sorted by label": NO_IDS.sort_values("label"),
    "rows are in different orders": pd.concat([NO_IDS[:60], NO_IDS[60:][::-1]]),
    "a has 60 rows from row 2 on, but b has 59": NO_IDS[:-1],
    "row 120: the group 'g29' has different images or labels for b than for a": ONE_SPLIT.drop(columns="image")[:-1],
    "row 62: the group 'g0' has different": changed(ONE_SPLIT.drop(columns=["image", *P]), 62, label=4),
    "patient or subject_id may name the patient": FOLDS.drop(columns="group").assign(patient=1, subject_id=2),
    "mrn may name the patient.*--group mrn": ONE_MODEL.rename(columns={"group": "mrn"}),
    "patient_id or group may name the patient": ONE_MODEL.assign(patient_id=ONE_MODEL.group),
    "nhs_number may name the patient": ONE_MODEL.drop(columns="group").assign(nhs_number=np.arange(60) % 3),
    "mrn or group may name the patient": ONE_MODEL.assign(mrn=ONE_MODEL.group),
    "only case, control, which may be arms": ONE_MODEL.assign(group=["case", "control"] * 30),
    "'g0' and 'g00'": changed(ONE_MODEL, 3, group="g00"),
    "'g1' and 'g01'": pd.concat([ONE_MODEL.assign(part="test"), ONE_MODEL[:1].assign(part="train", group="g01")]),
    "--label-column true_grade": ANSWERS,
    "seems to hold the prediction": ANSWERS.rename(columns={"true_grade": "doctor"}),
    "use `ordsweep evaluate`": ANSWERS.drop(columns="true_grade").assign(rank=0, expected_rank=0.3, grade_low=0),
    "pred_v2 may hold the model's own prediction": ONE_MODEL.drop(columns="prediction").assign(pred_v2=1),
    "each of pred, y_pred could be": ONE_MODEL.rename(columns={"prediction": "pred"}).assign(y_pred=1),
    "needs the true grades, and either": FOLDS.drop(columns=["prediction", *P]),
    "(?s)unknown column 'label'.*--label-column": FOLDS.rename(columns={"label": "truth"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_table_that_could_be_misread_is_refused(message):
    with pytest.raises(InputError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_share": 0.2}, "--test-share does not apply"),
        ({"repeats": "seeds"}, "--repeats does not apply"),
        ({"lower_is_better": ["mae"]}, "--lower-is-better does not apply"),
        ({"rule": "cut_points"}, "must be fitted"),
        ({"rule": "median"}, "needs probabilities"),
        ({"classes": [0, 1, 2]}, "the label '3' is not in --classes"),
        ({"classes": [0, 1, 1, 2, 3]}, "only once"),
        ({"group": "image", "split": "image"}, "two roles"),
        ({"compare": "loss"}, "unknown column 'loss'"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused(options, message):
    FOLDS.drop(columns=P).to_csv("t.csv")
    with pytest.raises(InputError, match=message):
        ordsweep.report("t.csv", per_image=True, **options)


@pytest.mark.parametrize("table", [ONE_MODEL, ONE_SPLIT, FOLDS])
def test_predictions_are_not_mistaken_for_a_results_file(table):
    table.to_csv("t.csv")
    with pytest.raises(InputError, match="Add --per-image"):
        study_of_scores(Path("t.csv"), ReportOptions())

"""The patient-level statistics against a direct reading of their definition, which deletes patients one by one."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from analysis.errors import InputError
from analysis.scoring.metrics import METRICS, all_scores, scores_at_each_cut
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import keys_of
from analysis.stats.evidence import gather_evidence, measure
from analysis.studies.design import find_shortfall, read_design
from analysis.studies.parts import Part
from analysis.wording.findings import Finding

CLASSES = 4
WITH_CORNERS = ["ms", "gms", "mmae", "ece"]


def part_of(rows, architecture="net", method="a", split=0, dataset="eyes"):
    probabilities = rows.filter(like="p_").to_numpy() if "p_0" in rows else None
    graded = Predictions.given(rows.label.to_numpy(), rows.prediction.to_numpy(), CLASSES, probabilities)
    images = replace(graded, ids=rows.image.to_numpy(), patients=rows.group.to_numpy())
    return Part(dataset, architecture, method, split, "test", lambda: images)


def patients(random, n_patients, shares=(0.45, 0.3, 0.2, 0.05)):
    group = np.repeat(np.arange(n_patients), random.integers(1, 4, n_patients))
    label = random.choice(CLASSES, len(group), p=shares)
    return pd.DataFrame(
        {"image": [f"i{n}" for n in range(len(group))], "group": [f"g{g}" for g in group], "label": label}
    )


def answered(rows, random, noise=1.0):
    # Rounding makes ties, which the AUC must count as halves.
    score = np.round(rows.label.to_numpy() + random.normal(0, noise, len(rows)), 1)
    weights = np.exp(-((score[:, None] - np.arange(CLASSES)) ** 2))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    return rows.assign(
        prediction=probabilities.argmax(axis=1), **{f"p_{k}": probabilities[:, k] for k in range(CLASSES)}
    )


def study(random, design, architectures=("net",), methods="abc", repeats=2):
    everyone, runs = patients(random, 40), {}
    for repeat in range(repeats):
        fold_of = dict(zip(everyone.group.unique(), random.permutation(40) % 3, strict=True))
        for fold, architecture, method in itertools.product(range(3), architectures, methods):
            rows = everyone if design == "fixed" else everyone[everyone.group.map(fold_of) == fold]
            runs[architecture, method, 3 * repeat + fold] = answered(rows, random, random.uniform(0.6, 2.5))
    return runs


def evidence_of(runs, metrics=("mae",)):
    (evidence,) = gather_evidence([part_of(rows, *key) for key, rows in runs.items()], metrics)
    return evidence


def kappa(rows):
    return cohen_kappa_score(rows.label, rows.prediction, labels=range(CLASSES), weights="quadratic")


def by_definition(runs, signs, splits, architectures, resampled):
    """Return the mean, standard error and degrees of freedom of a signed sum of methods' mean absolute errors."""

    def d(split, without=None):
        return np.mean(
            [
                sum(
                    sign * (rows.label - rows.prediction)[rows.group != without].abs().mean()
                    for method, sign in signs.items()
                    for rows in [runs[architecture, method, split]]
                )
                for architecture in architectures
            ]
        )

    tested = sorted({g for split in splits for g in runs[architectures[0], next(iter(signs)), split].group})
    values = np.array([d(split) for split in splits])
    e = values - np.array([[d(split, g) for split in splits] for g in tested])
    n = len(splits)
    p, c = ((e.sum(axis=1) / n) ** 2).sum(), (e**2).sum() / n**2
    k = np.mean([kappa(runs[key]) for key in itertools.product(architectures, signs, splits)])
    a, b = p, values.var(ddof=1) / n
    if resampled:
        a, b = (1.5 + 2 * np.clip(0.55 - k, 0, 0.55)) * p, max(0, b - c)
    df_a, df_b = len(tested) - 1, n - 1
    if len(signs) == 1:  # An own score's degrees of freedom match the mean and variance of a chi-squared variable.
        df_a, df_b = (
            min(len(x) - 1, 2 * len(x) * np.mean(x**2) ** 2 / np.var(x**2))
            for x in (e.sum(axis=1), values - values.mean())
        )
    return values.mean(), np.sqrt(a + b), (a + b) ** 2 / (a**2 / df_a + b**2 / df_b)


def summary(estimate):
    return estimate.value, estimate.standard_error, estimate.df


@pytest.mark.parametrize("seed", range(4))
def test_influence_is_what_deleting_each_patient_changes(seed):
    random = np.random.default_rng(seed)
    rows = answered(patients(random, 14), random)
    if seed == 3:  # Deleting one patient leaves a model that has collapsed.
        rows["prediction"] = (rows.group == "g0").astype(int)
    names = [*(name for name in METRICS if name not in WITH_CORNERS), "sensitivity_from_1", "specificity_from_2"]

    def scores(rows):
        graded = part_of(rows).load()
        return pd.Series(all_scores(graded) | scores_at_each_cut(graded.confusion))[names]

    measured, groups = measure(part_of(rows), names), np.array(rows.group.unique(), dtype=object)
    expected = pd.DataFrame([scores(rows) - scores(rows[rows.group != g]) for g in groups[np.argsort(keys_of(groups))]])
    assert measured.values == pytest.approx(scores(rows).to_dict())
    pd.testing.assert_frame_equal(pd.DataFrame(measured.influence)[names], expected, atol=1e-10)


def test_the_auc_of_exceedances_is_the_one_that_runs_log():
    random = np.random.default_rng(0)
    labels, ids = random.integers(0, CLASSES, 50), np.arange(50)
    outputs = (labels[:, None] - np.arange(3) + random.normal(size=(50, 3))).astype(np.float32)
    graded = Predictions("exceedance", outputs, labels, ids, CLASSES).under("nearest_code")
    part = Part("eyes", "net", "obd", 0, "test", lambda: replace(graded, ids=ids, patients=ids))
    assert measure(part, METRICS).values == pytest.approx(all_scores(graded))


def test_the_bootstrap_agrees_with_drawing_whole_patients():
    random = np.random.default_rng(1)
    rows = answered(patients(random, 150, (0.3, 0.3, 0.2, 0.2)), random)
    rows = pd.concat([rows, rows.assign(image=rows.image + "-copy")], ignore_index=True)  # Copies add no evidence.
    members = list(rows.groupby("group").indices.values())
    draws = [rows.iloc[np.concatenate([members[g] for g in random.integers(0, 150, 150)])] for _ in range(500)]
    gradeds = [part_of(draw).load() for draw in draws]
    evidence = evidence_of({("net", "a", 0): rows}, WITH_CORNERS)
    for metric in WITH_CORNERS:
        expected = np.std([METRICS[metric].score(graded) for graded in gradeds])
        assert evidence.cell_scores(metric)["net", "a"].standard_error == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("design", ["folds", "fixed"])
def test_scores_and_differences_follow_the_definition(design):
    runs = study(np.random.default_rng(2), design, ("small", "large"), "ab")
    evidence, splits, both = evidence_of(runs), range(6), ["small", "large"]
    assert evidence.design == design
    for estimate, signs, architectures in [
        (evidence.differences("mae")["a", "b"], {"a": 1, "b": -1}, both),
        (evidence.level_scores("mae")["b"], {"b": 1}, both),
        (evidence.cell_scores("mae")["large", "a"], {"a": 1}, ["large"]),
    ]:
        assert summary(estimate) == pytest.approx(by_definition(runs, signs, splits, architectures, design == "folds"))
        assert (estimate.n_patients, estimate.shortfall) == (40, None)
        low, high = stats.t.interval(0.9, estimate.df, 0, estimate.standard_error)
        high *= 1.5 if len(signs) == 1 else 1  # A larger error is the worse side.
        assert estimate.interval(0.1) == pytest.approx((estimate.value + low, estimate.value + high))


def test_a_missing_run_costs_only_the_pairs_that_need_it():
    runs = study(np.random.default_rng(3), "folds")
    complete = evidence_of(runs).differences("mae")
    del runs["net", "b", 4]
    differences = evidence_of(runs).differences("mae")
    assert list(differences) == [("a", "b"), ("a", "c"), ("b", "c")]
    assert differences["a", "c"] == complete["a", "c"]
    assert summary(differences["b", "c"]) == pytest.approx(
        by_definition(runs, {"b": 1, "c": -1}, [0, 1, 2, 3, 5], ["net"], resampled=True)
    )
    assert differences["b", "c"].shortfall.code == "too_few_repeats"


def test_the_order_of_rows_changes_nothing():
    runs = study(np.random.default_rng(4), "folds", methods="ab")
    shuffled = {key: rows.sample(frac=1, random_state=len(key[1]) + key[2]) for key, rows in runs.items()}
    for metric in METRICS:
        first, second = (evidence_of(each, [metric]).differences(metric)["a", "b"] for each in (runs, shuffled))
        assert summary(first) == pytest.approx(summary(second), rel=1e-5, nan_ok=True)


def test_methods_with_the_same_answers_are_not_tested():
    runs = study(np.random.default_rng(5), "folds", methods="a")
    runs |= {("net", "twin", split): rows for (_, _, split), rows in runs.items()}
    for metric in METRICS:
        difference = evidence_of(runs, [metric]).differences(metric)["a", "twin"]
        assert difference.value == 0
        assert np.isnan(difference.interval()).all()


def test_methods_tested_on_different_images_are_refused():
    runs = study(np.random.default_rng(6), "folds", methods="ab")
    runs["net", "b", 1] = runs["net", "b", 1].iloc[1:]
    with pytest.raises(InputError, match="a and b were tested on different images or patients in split 1 of eyes"):
        evidence_of(runs)


@pytest.mark.parametrize(
    ("test_parts", "design", "shortfall"),
    [
        ([[1, 2]], "one_model", None),
        ([[1, 2]] * 4, "fixed", Finding("too_few_trainings", needed=5, found=4)),
        ([[1, 2]] * 5, "fixed", None),
        ([[n] for n in range(10)], "folds", Finding("too_few_repeats", needed=2, folds=10)),
        ([[1, 2], [3, 4]] * 5, "folds", Finding("too_few_repeats", needed=2, folds=2)),
        ([[1, 2], [3, 4], [1, 3], [2, 4]], "folds", None),
        ([[0, n] for n in range(1, 10)], "holdouts", Finding("too_few_holdouts", needed=10, found=9)),
        ([[0, n] for n in range(1, 11)], "holdouts", None),
    ],
)
def test_the_design_is_recognised_and_too_few_splits_support_no_claim(test_parts, design, shortfall):
    test_parts = [np.array(part) for part in test_parts]
    assert read_design(test_parts) == design
    assert find_shortfall(design, test_parts) == shortfall


def test_the_rule_for_stopping_reads_precision_and_always_stops_by_the_fifth_of_six_repeats():
    noisy = study(np.random.default_rng(7), "folds", methods="ab", repeats=5)
    first_two = {key: rows for key, rows in noisy.items() if key[2] < 6}
    assert not evidence_of(first_two).is_precise_enough("qwk", 2, 6)
    assert evidence_of(noisy).is_precise_enough("qwk", 5, 6)
    # If a method gives each image the same answer in every repeat, more repeats can teach nothing.
    answers = {m: pd.concat(noisy["net", m, fold] for fold in range(3)) for m in "ab"}
    steady = {key: answers[key[1]].loc[rows.index] for key, rows in first_two.items()}
    assert evidence_of(steady).is_precise_enough("mae", 2, 6)
    assert not evidence_of({key: rows for key, rows in steady.items() if key[2] < 3}).is_precise_enough("mae", 1, 6)

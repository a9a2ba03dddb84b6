"""What is fitted on some images keeps its word on new ones."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from analysis.clinical.fitting import advise, cases_of_cell, conformal_limit, fit_calibration, images_needed
from analysis.clinical.temperature import logits
from analysis.scoring.calibration import Calibration, mass_before_each_grade
from analysis.scoring.predictions import Predictions
from analysis.studies.options import Targets
from analysis.studies.parts import Part


def simulate(random, n, temperature=1.0):
    """Labels drawn from true probabilities in which the high grades are rare, and a network's distortion of those."""
    true_logits = -0.9 * (np.arange(4) - random.normal(0.3, 1.0, (n, 1))) ** 2
    labels = (special.softmax(true_logits, axis=1).cumsum(axis=1) < random.random((n, 1))).sum(axis=1)
    probabilities = special.softmax(true_logits * temperature, axis=1)
    return Predictions.given(labels, probabilities.argmax(axis=1), 4, probabilities)


def answers_of(calibration, graded):
    return calibration.answers(logits(graded), graded.kind, graded.predicted)


@pytest.mark.parametrize("target", [0.8, 0.9])
def test_every_grade_is_covered_and_the_sensitivity_is_reached_on_new_images(target):
    random, coverages, sensitivities = np.random.default_rng(2), [], []
    for _ in range(150):
        calibration = fit_calibration(simulate(random, 600, 2), np.arange(600), Targets("2", target, target), 2)
        _, low, high, _, refer = answers_of(calibration, new := simulate(random, 2000, 2))
        coverages.append([((low <= grade) & (grade <= high))[new.labels == grade].mean() for grade in range(4)])
        sensitivities.append(refer[new.labels >= 2].mean())
    assert all(target - 0.01 < coverage < target + 0.09 for coverage in np.mean(coverages, axis=0))
    assert target - 0.005 < np.mean(sensitivities) < target + 0.02


@pytest.mark.parametrize(("version", "expected"), [(3, [0, 1, 1, 1]), (2, [0, 0, 1, 0])])
def test_an_image_is_referred_by_its_grade_its_risk_or_its_looks(version, expected):
    calibration = Calibration(1, 0.9, [0.1] * 3, [9] * 3, 1, 0.9, cut_off=0.45, format_version=version)
    probabilities = np.array([[0.9, 0.1, 0], [0.6, 0.2, 0.2], [0.52, 0.48, 0], [1, 0, 0]])
    is_unfamiliar = np.array([False, False, False, True])
    answers = calibration.answers(np.log(probabilities + 1e-30), "distribution", np.array([0, 1, 0, 0]), is_unfamiliar)
    assert answers.refer.tolist() == expected
    assert (answers.low[3], answers.high[3]) == (0, 2 if version == 3 else 0)


def test_a_network_that_is_always_sure_still_refers_from_even_odds():
    labels = np.arange(200) % 2
    sure = Predictions.given(labels, labels, 2, np.where(np.eye(2)[labels], 0.9999, 0.0001))
    assert fit_calibration(sure, np.arange(200), Targets("1"), 1).cut_off == 0.5


def cross_validation(graded, n_folds=5, share=0.2):
    """The parts of a sweep whose networks all answer alike, with validation images among the other folds."""
    everything, random, parts = np.arange(len(graded.labels)), np.random.default_rng(0), []

    def loader(rows):
        return lambda: replace(graded.take(rows), ids=rows, patients=rows, patients_span_parts=True)

    for fold in range(n_folds):
        rest = random.permutation(everything[everything % n_folds != fold])
        test, validation = everything[fold::n_folds], rest[: int(share * len(rest))]
        parts.append(Part("d", "a", "m", fold, "test", loader(test), loader(validation)))
    cases = cases_of_cell([part.load_validation() for part in parts], 2)
    return [advise(part, part.load(), Targets("2"), 2, lambda: cases) for part in parts]


def test_thresholds_from_the_pooled_cases_of_a_cell_reach_the_sensitivity():
    random, reached, pooled = np.random.default_rng(0), [], []
    for _ in range(80):
        graded = simulate(random, 200)
        for fold, advice in enumerate(cross_validation(graded)):
            if np.isfinite(advice.cut_off).all():
                reached += list(advice.refer[graded.labels[fold::5] >= 2])
                pooled.append(advice.calibrations[0].is_pooled)
    assert len(pooled) > 350 and np.mean(pooled) > 0.7 and np.mean(reached) > 0.89


def test_a_pooled_threshold_owes_nothing_to_the_patients_whom_it_scores():
    graded = simulate(np.random.default_rng(0), 200)
    before = cross_validation(graded, share=0.1)
    graded.labels[::5] = 3
    after = cross_validation(graded, share=0.1)
    assert before[0].calibrations[0].is_pooled and before[0].calibrations == after[0].calibrations
    assert before[1].calibrations != after[1].calibrations


def test_there_is_no_threshold_from_many_images_of_too_few_patients():
    graded = simulate(np.random.default_rng(0), 600)
    for n_patients, has_threshold in ((8, False), (9, True)):
        patients = np.where(graded.labels >= 2, np.arange(600) % n_patients, np.arange(600) + 100)
        assert (fit_calibration(graded, patients, Targets("2"), 2).cut_off is not None) == has_threshold


@given(st.lists(st.floats(0.001, 1), min_size=2, max_size=9, unique=True))
def test_a_range_grows_as_a_plain_loop_grows_it(weights):
    probabilities = np.array(weights) / sum(weights)
    inside, expected = [int(probabilities.argmax())], np.zeros(len(weights))
    while neighbours := [k for k in (max(inside) + 1, min(inside) - 1) if 0 <= k < len(weights)]:
        expected[added := max(neighbours, key=probabilities.__getitem__)] = probabilities[inside].sum()
        inside.append(added)
    assert mass_before_each_grade(probabilities[None])[0] == pytest.approx(expected)


def test_a_limit_allows_for_the_next_image():
    assert [images_needed(share) for share in (0.8, 0.9, 0.95)] == [4, 9, 19]
    assert [conformal_limit(np.arange(1.0, n + 1), 0.9) for n in (9, 19, 20, 100)] == [9, 18, 19, 91]
    assert conformal_limit(np.repeat(np.arange(1.0, 16), 10), 0.9, n_patients=15) == 15


def test_a_patients_own_labels_have_no_say_in_their_cross_fitted_answers():
    simulated = simulate(np.random.default_rng(3), 300, temperature=4)
    probabilities, labels = simulated.probabilities, simulated.labels
    patients = (np.arange(300) // 15).astype(str)

    def advice_with(labels):
        graded = Predictions.given(labels, probabilities.argmax(axis=1), 4, probabilities)
        images = replace(graded, ids=np.arange(300).astype(str), patients=patients)
        return advise(Part("d", "a", "m", 0, "test", lambda: images), images, Targets("2"), 2)

    is_own = patients == "7"
    before, after = advice_with(labels), advice_with(np.where(is_own, 3 - labels, labels))
    for name in ("low", "high", "risk", "cut_off"):
        assert np.array_equal(getattr(before, name)[is_own], getattr(after, name)[is_own])
    assert not np.array_equal(before.risk[~is_own], after.risk[~is_own])


def test_asking_for_another_coverage_leaves_a_models_own_threshold():
    random = np.random.default_rng(0)
    own = fit_calibration(simulate(random, 300), np.arange(300), Targets(), 2)
    images = replace(simulate(random, 300, temperature=3), ids=np.arange(300), patients=np.arange(300))
    part = Part("d", "a", "m", 0, "test", lambda: images, calibration=own)
    for wider in advise(part, images, Targets("2", coverage=0.95), 2).calibrations:
        assert (wider.cut_off, wider.temperature) == (own.cut_off, own.temperature) and wider.limits != own.limits
    for other in advise(part, images, Targets("2", sensitivity=0.8), 2).calibrations:
        assert other.cut_off != own.cut_off and other.limits == own.limits

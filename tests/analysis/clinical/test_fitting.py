"""What is fitted on some images keeps its word on new ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from analysis.clinical.fitting import advise, conformal_limit, fit_calibration, fit_temperature, images_needed
from analysis.clinical.targets import Targets
from analysis.patients.scored_parts import GradedImages, ScoredPart
from analysis.scoring.calibration import mass_before_each_grade, with_temperature
from analysis.scoring.metrics import Graded


def simulate(random, n, temperature=1.0):
    """Labels drawn from true probabilities in which the high grades are rare, and a network's distortion of those."""
    logits = -0.9 * (np.arange(4) - random.normal(0.3, 1.0, (n, 1))) ** 2
    labels = (special.softmax(logits, axis=1).cumsum(axis=1) < random.random((n, 1))).sum(axis=1)
    return special.softmax(logits * temperature, axis=1), labels


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.5])
def test_a_known_temperature_is_recovered(temperature):
    fitted = fit_temperature(*simulate(np.random.default_rng(0), 20_000, temperature))
    assert fitted == pytest.approx(temperature, rel=0.04)


def test_the_temperature_is_the_one_that_torch_finds():
    import torch

    probabilities, labels = simulate(np.random.default_rng(1), 3000, 0.7)
    logits, temperature = torch.tensor(probabilities).log(), torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([temperature], line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := torch.nn.functional.cross_entropy(logits / temperature, torch.tensor(labels))).backward()
        return value

    optimizer.step(loss)
    assert fit_temperature(probabilities, labels) == pytest.approx(temperature.item(), rel=2e-3)


@pytest.mark.parametrize("target", [0.8, 0.9])
def test_every_grade_is_covered_and_the_sensitivity_is_reached_on_new_images(target):
    random, coverages, sensitivities = np.random.default_rng(2), [], []
    for _ in range(150):
        probabilities, labels = simulate(random, 600, 2)
        calibration = fit_calibration(probabilities, labels, np.arange(600), Targets("2", target, target), 2)
        probabilities, labels = simulate(random, 2000, 2)
        scaled = with_temperature(probabilities, calibration.temperature)
        low, high = calibration.ranges(scaled, probabilities.argmax(axis=1))
        coverages.append([((low <= grade) & (grade <= high))[labels == grade].mean() for grade in range(4)])
        sensitivities.append((calibration.referral_probabilities(scaled) >= calibration.cut_off)[labels >= 2].mean())
    assert all(target - 0.01 < coverage < target + 0.09 for coverage in np.mean(coverages, axis=0))
    assert target - 0.005 < np.mean(sensitivities) < target + 0.02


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


def test_a_patients_own_labels_have_no_say_in_their_cross_fitted_answers():
    probabilities, labels = simulate(np.random.default_rng(3), 300)
    patients = (np.arange(300) // 15).astype(str)

    def advice_with(labels):
        graded = Graded.from_answers(labels, probabilities.argmax(axis=1), 4, probabilities)
        images = GradedImages(np.arange(300).astype(str), patients, graded)
        return advise(ScoredPart("d", "a", "m", 0, "test", lambda: images), images, Targets("2"), 2)

    is_own = patients == "7"
    before, after = advice_with(labels), advice_with(np.where(is_own, 3 - labels, labels))
    for name in ("low", "high", "risk", "cut_off"):
        assert np.array_equal(getattr(before, name)[is_own], getattr(after, name)[is_own])
    assert not np.array_equal(before.risk[~is_own], after.risk[~is_own])


def test_asking_for_another_coverage_leaves_a_models_own_threshold():
    random = np.random.default_rng(0)
    own = fit_calibration(*simulate(random, 300), np.arange(300), Targets(), 2)
    new_images = *simulate(random, 300, temperature=3), np.arange(300)
    wider = fit_calibration(*new_images, Targets(coverage=0.95), 2, own)
    assert (wider.cut_off, wider.patient_cut_off) == (own.cut_off, own.patient_cut_off)
    assert wider.limits != own.limits
    assert fit_calibration(*new_images, Targets(sensitivity=0.8), 2, own).cut_off != own.cut_off

"""Temperature scaling agrees with independent fits, and makes no kind of output worse on new images."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special

from analysis.clinical.temperature import fit_temperature, logits
from analysis.scoring.calibration import logits_of, with_temperature
from analysis.scoring.predictions import Predictions

CUTS = np.array([-1, 0, 0.4, 2.5])


def draw(random, n):
    """Return five grades from a cumulative link model, with the true logits of its cuts and of its classes."""
    cuts = random.normal(0, 2.5, (n, 1)) - CUTS
    probabilities = -np.diff(special.expit(cuts), prepend=1, append=0)
    return (cuts > random.logistic(size=(n, 1))).sum(axis=1), cuts, np.log(probabilities)


def network(kind, values, labels):
    return Predictions(kind, values.astype(np.float32), labels, np.arange(len(labels)), 5).under("mode")


def table(probabilities, labels):
    return Predictions.given(labels, probabilities.argmax(axis=1), 5, probabilities)


def simulate(name, random, n, sharpness):
    labels, cuts, classes = draw(random, n)
    crossing = network("exceedance", sharpness * (cuts + random.normal(0, 0.4, cuts.shape)), labels)
    rounded = special.softmax(sharpness * classes, axis=1).round(2)
    return {
        "distribution": network("distribution", sharpness * classes, labels),
        "exceedance": crossing,
        "table of exceedances": table(crossing.probabilities, labels),
        "rounded table": table(rounded / rounded.sum(axis=1, keepdims=True), labels),
    }[name]


def scaled(graded, temperature):
    return with_temperature(logits(graded), graded.kind, temperature)


def scores(probabilities, labels):
    """Return the log loss and the ranked probability score."""
    errors = probabilities.cumsum(axis=1) - (labels[:, None] <= np.arange(5))
    return -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-7)).mean(), np.mean(errors**2)


@pytest.mark.parametrize("sharpness", [0.5, 2, 8, 30])
def test_a_known_temperature_is_recovered_and_clear_images_stay_clear(sharpness):
    labels, cuts, classes = draw(np.random.default_rng(0), 20_000)
    for kind, values in {"distribution": classes, "exceedance": cuts}.items():
        graded = network(kind, sharpness * values, labels)
        assert (fitted := fit_temperature(graded, len(labels))) == pytest.approx(sharpness, rel=0.04)
        assert scaled(graded, fitted) == pytest.approx(np.exp(classes), abs=0.02)
        assert scaled(graded, fitted)[:, 2:].sum(axis=1).min() < 1e-3


def test_the_temperature_of_a_distribution_is_the_one_that_torch_finds():
    import torch

    graded = simulate("distribution", np.random.default_rng(1), 3000, 4)
    values, temperature = torch.tensor(logits(graded)), torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([temperature], line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := torch.nn.functional.cross_entropy(values / temperature, torch.tensor(graded.labels))).backward()
        return value

    optimizer.step(loss)
    assert fit_temperature(graded, 3000) == pytest.approx(temperature.item(), rel=2e-3)


def test_the_temperature_of_exceedances_is_that_of_a_logistic_regression_on_the_cuts():
    graded = simulate("exceedance", np.random.default_rng(1), 3000, 3)
    is_above, falling = graded.labels[:, None] > np.arange(4), np.minimum.accumulate(logits(graded), axis=1)
    (slope,) = sm.Logit(is_above.ravel().astype(float), falling.ravel().astype(float)).fit(disp=False).params
    assert fit_temperature(graded, 3000) == pytest.approx(1 / slope, rel=5e-3)


@pytest.mark.parametrize("name", ["exceedance", "table of exceedances"])
def test_true_classes_with_a_probability_of_zero_do_not_ruin_the_slopes(name):
    random = np.random.default_rng(0)
    validation, new = simulate(name, random, 400, 1), simulate(name, random, 5000, 1)
    assert (validation.probabilities[np.arange(400), validation.labels] == 0).sum() >= 3
    risk = scaled(new, fit_temperature(validation, 400))[:, 2:].sum(axis=1)
    fit = sm.Logit((new.labels >= 2).astype(float), sm.add_constant(special.logit(risk))).fit(disp=False)
    assert fit.params[1] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["distribution", "exceedance", "table of exceedances", "rounded table"])
@pytest.mark.parametrize("n_images", [8, 40, 300])
@pytest.mark.parametrize("sharpness", [1, 3])
def test_no_kind_of_output_gets_worse_on_new_images(name, n_images, sharpness):
    random = np.random.default_rng(0)
    new = simulate(name, random, 3000, sharpness)
    fitted = [fit_temperature(simulate(name, random, n_images, sharpness), n_images) for _ in range(40)]
    after = np.mean([scores(scaled(new, temperature), new.labels) for temperature in fitted], axis=0)
    assert (after / scores(new.probabilities, new.labels) < (1.01 if sharpness == 1 else 1)).all()


def test_many_images_of_two_patients_are_no_reason_for_a_temperature():
    graded = simulate("distribution", np.random.default_rng(0), 1000, 1.5)
    assert fit_temperature(graded, 2) == 1 < fit_temperature(graded, 1000)


@pytest.mark.parametrize("name", ["distribution", "exceedance"])
def test_the_logits_can_be_recovered_from_the_probabilities(name):
    graded = simulate(name, np.random.default_rng(0), 200, 1)
    assert scaled(graded, 1) == pytest.approx(graded.probabilities)
    assert with_temperature(logits_of(graded.probabilities, name), name, 2) == pytest.approx(scaled(graded, 2))

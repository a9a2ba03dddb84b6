from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from analysis.metrics import Graded
from tests.support import packed, trial_for
from trainables import losses
from trainables.data.splits import Splitting
from trainables.fit import Training, fit
from trainables.methods import METHODS
from trainables.network import Network

QUICK = {"lr": 0.01, "batch_size": 16}


def test_a_trial_repeats_exactly_whatever_ran_before_it(small_dataset):
    trial = trial_for(small_dataset, "mobilenet_v3_large", "obd", max_epochs=2)  # with dropout
    first = fit(trial, small_dataset)
    fit(trial_for(small_dataset, "tiny_wide", "clm", split=3, max_epochs=1), small_dataset)
    second = fit(trial, small_dataset)
    assert first.epochs == second.epochs
    assert np.array_equal(first.test.outputs, second.test.outputs)


def test_early_stopping_restores_the_best_epoch(small_dataset):
    stopped = fit(trial_for(small_dataset, max_epochs=100, patience=3, **QUICK), small_dataset)
    assert stopped.best_epoch == 1 + np.argmin([epoch.val_loss for epoch in stopped.epochs])
    assert len(stopped.epochs) == stopped.best_epoch + 3
    cut_short = fit(trial_for(small_dataset, max_epochs=stopped.best_epoch, **QUICK), small_dataset)
    assert np.array_equal(stopped.test.outputs, cut_short.test.outputs)

    limit = len(stopped.epochs)
    at_the_limit = fit(trial_for(small_dataset, max_epochs=limit, patience=None, **QUICK), small_dataset)
    assert np.array_equal(stopped.test.outputs, at_the_limit.test.outputs)


def test_test_images_have_no_say_in_training(small_dataset):
    trial = trial_for(small_dataset, max_epochs=2, **QUICK)
    original = fit(trial, small_dataset)
    images = np.array(small_dataset.images)
    images[original.split.test] = 0
    blanked = fit(trial, replace(small_dataset, images=images))
    assert blanked.epochs == original.epochs
    assert not np.array_equal(blanked.test.outputs, original.test.outputs)


def test_the_stored_weights_give_the_stored_outputs(small_dataset):
    trial = trial_for(small_dataset, method="clm", max_epochs=3, **QUICK)
    outcome = fit(trial, small_dataset)
    network = Network(trial, 5).eval()
    network.load_state_dict(safetensors.torch.load(outcome.weights))
    outputs = network(torch.from_numpy(small_dataset.images[outcome.split.test]))
    np.testing.assert_allclose(outputs.detach(), outcome.test.outputs, atol=1e-5)


def test_a_diverged_trial_is_scored_with_its_best_weights_so_far(small_dataset, monkeypatch):
    healthy = fit(trial_for(small_dataset, max_epochs=2, **QUICK), small_dataset)
    seen = []

    def nan_from_the_third_epoch(*arguments):
        return losses.cross_entropy(*arguments) * (np.nan if len(seen) >= 2 else 1)

    monkeypatch.setitem(METHODS, "nominal", replace(METHODS["nominal"], loss=nan_from_the_third_epoch))
    diverged = fit(trial_for(small_dataset, max_epochs=9, **QUICK), small_dataset, on_epoch=seen.append)
    assert (diverged.diverged_at, diverged.epochs) == (3, healthy.epochs)
    assert np.array_equal(diverged.test.outputs, healthy.test.outputs)


def test_a_last_batch_of_one_image_is_dropped(small_dataset):
    n_train = len(Training(trial_for(small_dataset), small_dataset, torch.device("cpu")).split.train)
    outcome = fit(trial_for(small_dataset, "resnet18", max_epochs=1, batch_size=n_train - 1), small_dataset)
    assert len(outcome.epochs) == 1


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_summed_losses_carry_class_weights_that_add_up_to_one(small_dataset, reduction):
    trial = trial_for(small_dataset, reduction=reduction, class_weights="none", batch_size=500)
    training = Training(trial, small_dataset, torch.device("cpu"))
    rows, reference = training.split.train, Network(trial, 5)
    outputs = reference(torch.from_numpy(small_dataset.images[rows]))
    torch.nn.functional.nll_loss(outputs, torch.from_numpy(small_dataset.samples.labels[rows])).backward()
    training.run_epoch(1)
    scale = len(rows) / 5 if reduction == "sum" else 1
    torch.testing.assert_close(
        training.network.head.block.output.bias.grad, reference.head.block.output.bias.grad * scale
    )


def test_a_trial_without_a_test_part(small_dataset):
    outcome = fit(trial_for(small_dataset, splitting=Splitting(test=0), max_epochs=1), small_dataset)
    assert outcome.test is None
    assert len(outcome.split.train) + len(outcome.validation.labels) == 120


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    return packed({"format": "synthetic", "patients": 250}, cache=tmp_path_factory.mktemp("packed"))


@pytest.mark.parametrize("method", ["nominal", "qwk", "clm", "obd"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_method_learns_the_synthetic_grades(learnable, method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    trial = trial_for(learnable, method=method, max_epochs=10, patience=None, **QUICK)
    assert Graded(fit(trial, learnable, device).test, METHODS[method].rule).scores()["qwk"] > 0.6

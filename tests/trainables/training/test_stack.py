"""Heads that are trained in a stack, against the same heads trained alone."""

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import FROZEN_TINY, frozen_trial
from tests.variables import VARIABLES, planned, sweep_of, write_study
from trainables.methods.builtin import METHODS
from trainables.training.fit import fit, fit_in_stacks
from trainables.trial import Plugin

ALONE = {"learn_a", "learn_a_sigmoid", "gaussian_uncertainty", "ordinal_mixup", "rnc"}
PLUGIN = """
import random, numpy, torch, ordsweep

class Own(ordsweep.Head):
    def __init__(self, backbone, n_classes):
        super().__init__()
        self.block = backbone.block(n_classes)
    def forward(self, features):
        return self.block(features).log_softmax(dim=1)

def loss(outputs, labels, weights):
    each = -outputs.gather(1, labels[:, None])[:, 0]
    return {value}

METHODS = {{"own": ordsweep.Method(loss=loss, head={head})}}
"""


def group_of(trial, changes=({}, {}, {})):
    """Trials on three splits, whose training parts differ in size."""
    return [
        trial.model_copy(update={"split": split, "recipe": trial.recipe.model_copy(update=change)})
        for split, change in zip((0, 1, 2, 0, 1), changes, strict=False)
    ]


def assert_as_if_alone(trials, dataset):
    outcomes = {trial.id: outcome for trial, outcome in fit_in_stacks(trials, dataset)}
    assert len(outcomes) == len(trials)
    for trial in trials:
        stacked, alone = outcomes[trial.id], fit(trial, dataset)
        assert (stacked.best_epoch, stacked.diverged_at) == (alone.best_epoch, alone.diverged_at)
        for ours, theirs in zip(stacked.epochs, alone.epochs, strict=True):
            assert ours.as_row() == pytest.approx(theirs.as_row(), rel=1e-3, abs=1e-4, nan_ok=True)
        np.testing.assert_allclose(stacked.test.outputs, alone.test.outputs, rtol=1e-3, atol=1e-3)
        weights = (safetensors.torch.load(each.weights) for each in (stacked, alone))
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
    return [outcomes[trial.id] for trial in trials]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_trained_as_if_alone_or_else_left_out(small_dataset, method):
    trials = group_of(frozen_trial(small_dataset, method, max_epochs=2, batch_size=48), [{}, {"lr": 0.02}, {}])
    if method in ALONE:
        assert list(fit_in_stacks(trials, small_dataset)) == []
    else:
        assert_as_if_alone(trials, small_dataset)


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "sgd", "class_weights": "balanced", "warmup_epochs": 2},
        {"optimizer": "adam", "sampling": "balanced", "label_noise": 0.2, "lr_steps": [1]},
        {"entry": {"views": 2}, "batch_size": 200},
        {"sampling": "ogo_sp", "batch_size": 300},
    ],
)
def test_each_member_keeps_its_own_batches_rate_and_decay(small_dataset, recipe, monkeypatch):
    monkeypatch.setattr("trainables.training.stack.BYTES_PER_READ", 1)
    changes = [{}, {"lr": 0.01, "weight_decay": 0.5}, {"weight_decay": 0.02}, {"lr": 0.03}]
    trials = group_of(frozen_trial(small_dataset, "clm", **{"max_epochs": 3, "batch_size": 48} | recipe), changes)
    assert len({len(each.split.train) for each in assert_as_if_alone(trials, small_dataset)}) > 1


@pytest.mark.parametrize("method", ["nominal", {"name": "qwk_warm", "switch_epoch": 9}])
def test_members_stop_and_diverge_on_their_own(small_dataset, method):
    trial = frozen_trial(small_dataset, method, max_epochs=14, patience=1, batch_size=48, schedule="constant")
    trials = group_of(trial, [{"lr": 0.005}, {"lr": 1e30}, {"lr": 1}, {"lr": 0.5}, {}])
    outcomes = assert_as_if_alone(trials, small_dataset)
    assert [each.diverged_at for each in outcomes] == [None, 1, None, None, None]
    assert len({len(each.epochs) for each in outcomes}) >= 3


def test_a_trial_is_yielded_before_its_companions_finish(small_dataset):
    trials = group_of(frozen_trial(small_dataset, max_epochs=10**6, batch_size=48), [{}, {"lr": 1e30}, {}])
    assert next(fit_in_stacks(trials, small_dataset))[0] == trials[1]


def test_pooled_cases_with_variables_are_trained_as_if_alone():
    entry = FROZEN_TINY | {"variables": VARIABLES, "pool": "max"}
    (trial,), dataset = planned(sweep_of(write_study(n_cases=40, images_per_case=2), entry))
    # A weight decay above 1 changes the scale of the variables.
    assert_as_if_alone(group_of(trial, [{}, {}, {}, {"weight_decay": 3}]), dataset)


def plugin_trials(dataset, value, head='"softmax"'):
    plugin = Plugin(source=PLUGIN.format(value=value, head=head))
    trial = frozen_trial(dataset, max_epochs=2, batch_size=48)
    return group_of(trial.model_copy(update={"method": "own", "plugins": (plugin,)}))


def test_a_plugins_loss_that_ignores_the_weights_never_sees_padding(small_dataset):
    assert_as_if_alone(plugin_trials(small_dataset, "{'mean': each.mean(), 'spread': each.std()}"), small_dataset)


@pytest.mark.parametrize(
    "value",
    [
        "each[labels > 1].sum()",
        "each.sum() / each.max().item()",
        "each @ torch.rand(len(each))",
        "each.sum() * random.random()",
        "each.sum() * numpy.random.rand()",
        "each.sum() * numpy.random.default_rng().random()",
        "each.sum() + (outputs.square().sum() if outputs.requires_grad else 0)",
    ],
)
def test_a_plugins_loss_that_cannot_be_stacked_gives_no_outcome(small_dataset, value):
    trials = plugin_trials(small_dataset, value)
    with pytest.raises((RuntimeError, ValueError), match=r"vmap|cannot be stacked"):
        next(fit_in_stacks(trials, small_dataset))
    assert fit(trials[0], small_dataset).diverged_at is None


def test_a_plugins_head_is_left_out(small_dataset):
    assert list(fit_in_stacks(plugin_trials(small_dataset, "weights @ each", "Own"), small_dataset)) == []

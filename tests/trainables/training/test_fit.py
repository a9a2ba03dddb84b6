from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from analysis.scoring.metrics import all_scores
from tests.support import packed, saved_bytes, trial_for
from trainables.data.splits.split import Splitting
from trainables.methods import losses
from trainables.methods.builtin import METHODS
from trainables.recipe import Recipe
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import Checkpoint, DamagedCheckpoint
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.training.trainer import Trainer, epoch_order

QUICK = {"lr": 0.01, "batch_size": 16}


def test_a_trial_repeats_exactly_whatever_ran_before_it(small_dataset):
    trial = trial_for(small_dataset, "mobilenet_v3_large", "obd", max_epochs=2)  # This network has dropout.
    first = fit(trial, small_dataset)
    fit(trial_for(small_dataset, "tiny_wide", "clm", split=3, max_epochs=1), small_dataset)
    second = fit(trial, small_dataset)
    assert first.epochs == second.epochs
    assert np.array_equal(first.test.outputs, second.test.outputs)


@pytest.mark.parametrize(
    ("architecture", "method", "recipe"),
    [
        ("tiny", "clm", {"max_epochs": 12, "patience": 2, "monitor": "val_qwk", "augment": {"flip": "both"}}),
        ("tiny", "nominal", {"max_epochs": 4, "optimizer": "sgd", "schedule": "cosine", "sampling": "balanced"}),
        ("tiny", {"name": "qwk_warm", "switch_epoch": 4}, {"max_epochs": 7, "patience": 1}),
        ("tiny", "nominal", {"max_epochs": 3, "optimizer": "sgd", "precision": "float16"}),
        ("mobilenet_v3_large", "obd", {"max_epochs": 2}),  # This network has dropout.
    ],
)
def test_a_trial_that_goes_on_from_any_checkpoint_ends_exactly_the_same(small_dataset, architecture, method, recipe):
    trial, saved = trial_for(small_dataset, architecture, method, **QUICK, **recipe), []
    whole = fit(
        trial,
        small_dataset,
        checkpoint_is_due=lambda: True,
        on_checkpoint=lambda checkpoint: saved.append(saved_bytes(checkpoint)),
    )
    assert saved
    for content in saved:
        reported = []
        resumed = fit(trial, small_dataset, resume_from=Checkpoint.from_bytes(content), on_epoch=reported.append)
        assert (resumed.epochs, reported, resumed.best_epoch) == (whole.epochs, whole.epochs, whole.best_epoch)
        assert np.array_equal(resumed.test.outputs, whole.test.outputs)
    for damaged in (b"", saved[0][:100], saved[0][:-1]):
        with pytest.raises(DamagedCheckpoint):
            Checkpoint.from_bytes(damaged)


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
    vars(changed := replace(small_dataset))["images"] = images
    blanked = fit(trial, changed)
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
    n_train = len(Trainer(trial_for(small_dataset), small_dataset, LaneDevice()).split.train)
    outcome = fit(trial_for(small_dataset, "resnet18", max_epochs=1, batch_size=n_train - 1), small_dataset)
    assert len(outcome.epochs) == 1


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_summed_losses_carry_class_weights_that_add_up_to_one(small_dataset, reduction):
    trial = trial_for(small_dataset, reduction=reduction, class_weights="none", batch_size=500)
    trainer = Trainer(trial, small_dataset, LaneDevice())
    rows, reference = trainer.split.train, Network(trial, 5)
    outputs = reference(torch.from_numpy(small_dataset.images[rows]))
    torch.nn.functional.nll_loss(outputs, torch.from_numpy(small_dataset.samples.labels[rows])).backward()
    trainer.begin_stage(0)
    trainer.run_epoch(1)
    scale = len(rows) / 5 if reduction == "sum" else 1
    torch.testing.assert_close(
        trainer.network.head.block.output.bias.grad, reference.head.block.output.bias.grad * scale
    )


def test_a_trial_without_a_test_part(small_dataset):
    outcome = fit(trial_for(small_dataset, splitting=Splitting(test=0), max_epochs=1), small_dataset)
    assert outcome.test is None
    assert len(outcome.split.train) + len(outcome.validation.labels) == 120


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    return packed({"format": "synthetic", "patients": 250}, cache=tmp_path_factory.mktemp("packed"))


@pytest.mark.parametrize("method", ["nominal", "qwk", "clm", "obd"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_each_method_learns_the_synthetic_grades(learnable, method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    trial = trial_for(learnable, method=method, max_epochs=10, patience=None, **QUICK)
    assert all_scores(fit(trial, learnable, LaneDevice(device)).test.under(METHODS[method].default_rule))["qwk"] > 0.6


@pytest.mark.parametrize(("monitor", "best"), [("val_qwk", np.argmax), ("val_log_loss", np.argmin)])
def test_early_stopping_can_watch_a_metric(small_dataset, monitor, best):
    outcome = fit(trial_for(small_dataset, method="emd", monitor=monitor, patience=4, **QUICK), small_dataset)
    assert (
        outcome.best_epoch == 1 + best([getattr(epoch, monitor) for epoch in outcome.epochs]) == len(outcome.epochs) - 4
    )


def test_without_a_monitor_the_last_epoch_is_kept(small_dataset):
    outcome = fit(trial_for(small_dataset, monitor=None, patience=None, max_epochs=12, **QUICK), small_dataset)
    assert outcome.best_epoch == 12 != 1 + np.argmin([epoch.val_loss for epoch in outcome.epochs])


def test_a_warm_start_is_cross_entropy_until_its_set_epoch(small_dataset):
    recipe = {"max_epochs": 5, "patience": None, **QUICK}
    nominal = fit(trial_for(small_dataset, **recipe), small_dataset)
    warm = fit(trial_for(small_dataset, method={"name": "qwk_warm", "switch_epoch": 2}, **recipe), small_dataset)
    assert [epoch.stage for epoch in warm.epochs] == [1, 1, 2, 2, 2]
    same_loss = [a.val_loss == b.val_loss for a, b in zip(warm.epochs, nominal.epochs, strict=True)]
    assert same_loss == [True, True, False, False, False]
    assert warm.best_epoch > 2


def test_a_first_stage_that_stops_early_hands_over_to_the_second(small_dataset):
    nominal = fit(trial_for(small_dataset, patience=2, **QUICK), small_dataset)
    warm = fit(trial_for(small_dataset, method="qwk_warm", patience=2, **QUICK), small_dataset)
    assert [epoch.stage for epoch in warm.epochs].index(2) == len(nominal.epochs) < warm.best_epoch < 120


@pytest.mark.parametrize(
    ("recipe", "scheduler"),
    [
        ({"lr_steps": [1, 3]}, lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])),
        ({"schedule": "cosine"}, lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)),
    ],
)
def test_sgd_and_its_schedules_match_a_plain_loop(small_dataset, recipe, scheduler):
    settings = {"optimizer": "sgd", "lr": 0.1, "batch_size": 500, "max_epochs": 4, "weight_decay": 0.01}
    trial = trial_for(small_dataset, monitor=None, patience=None, class_weights="none", **settings, **recipe)
    outcome, network = fit(trial, small_dataset), Network(trial, 5)
    images, labels = (
        torch.from_numpy(a[outcome.split.train]) for a in (small_dataset.images, small_dataset.samples.labels)
    )
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.01)
    schedule = scheduler(optimizer)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(network(images), labels).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(
        safetensors.torch.load(outcome.weights), dict(network.state_dict()), atol=1e-4, rtol=1e-3
    )


def test_every_method_sees_the_same_augmented_batches(small_dataset):
    def first_layers_inputs(method):
        trial = trial_for(
            small_dataset, "mobilenet_v3_large", method, batch_size=50, augment={"rotate": 90, "crop": 16}
        )
        trainer, seen = Trainer(trial, small_dataset, LaneDevice()), []
        trainer.network.trunk.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        trainer.begin_stage(0)
        trainer.run_epoch(1)
        return torch.cat(seen)

    assert torch.equal(first_layers_inputs("nominal"), first_layers_inputs("obd"))


def test_balanced_sampling_draws_each_class_equally_often():
    labels = np.repeat([0, 1, 3], [8000, 900, 100])
    order = epoch_order(labels, Recipe(sampling="balanced"), torch.Generator().manual_seed(0))
    assert np.bincount(labels[order]) == pytest.approx([3000, 3000, 0, 3000], rel=0.05)

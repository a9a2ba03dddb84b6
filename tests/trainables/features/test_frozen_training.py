from dataclasses import replace

import numpy as np
import pytest
import torch

from analysis.scoring.metrics import all_scores
from tests.support import FROZEN_TINY, frozen_trial, packed, saved_bytes, trial_for
from trainables.data.splits.split import Splitting
from trainables.features.extraction import Extractor, feature_sets
from trainables.features.feature_set import Shard, open_features
from trainables.methods.builtin import METHODS
from trainables.plugins.library import load_method
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.training.trainer import Trainer
from trainables.weights.stored import StartingWeights, weights_file

needs_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS)
def test_the_defaults_train_every_method_on_features_of_any_scale(small_dataset, method, tmp_path):
    random, labels = np.random.default_rng(0), small_dataset.samples.labels
    features = (0.5 * labels[:, None] + random.normal(size=(len(labels), 48))) * 10 ** random.uniform(2, 3, 48) + 5000
    np.save(tmp_path / "features.npy", features.astype(np.float32))
    trial = trial_for(small_dataset, FROZEN_TINY, method)
    outcome = fit(trial, replace(small_dataset, find=lambda _: tmp_path / "features.npy"))
    assert all_scores(outcome.test.under(load_method(trial).default_rule))["qwk"] > 0.8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
@pytest.mark.parametrize("recipe", [{}, {"average_flips": "both", "standardize": True, "augment": {"crop": 20}}])
def test_the_head_joined_to_its_trunk_gives_the_outputs_that_it_gave_on_stored_features(small_dataset, recipe, device):
    trial = frozen_trial(small_dataset, "clm", **recipe)
    outcome = fit(trial, small_dataset, LaneDevice(device))
    assert len(outcome.weights) < 5000
    whole = Network.from_safetensors(outcome.weights).with_trunk(
        StartingWeights.load(small_dataset.find(weights_file(trial.weights)))
    )
    outputs = Network.from_safetensors(whole.to_safetensors())(
        torch.from_numpy(small_dataset.images[outcome.split.test])
    )
    assert np.allclose(outputs.detach(), outcome.test.outputs, atol=1e-4)


def test_changing_test_pixels_changes_nothing_that_was_fitted():
    random, outcomes = np.random.default_rng(0), []
    parts = {f"{part}_labels": np.repeat([0, 1, 2], [12, 6, 4]) for part in ("train", "val", "test")}
    parts |= {f"{part}_images": random.integers(0, 256, (22, 16, 16, 3), np.uint8) for part in ("train", "val", "test")}
    for name, test_images in [("a.npz", parts["test_images"]), ("b.npz", parts["test_images"] // 4)]:
        np.savez(name, **parts | {"test_images": test_images})
        dataset = packed({"format": "npz", "path": name})
        recipe = {"splitting": Splitting(official=True), "sampling": "ogo_sp", "monitor": "val_loss"}
        outcomes.append(fit(frozen_trial(dataset, entry={"views": 2}, **recipe), dataset))
    first, second = (Network.from_safetensors(outcome.weights).state_dict() for outcome in outcomes)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "neck.mean" in first and outcomes[0].epochs == outcomes[1].epochs
    assert not np.allclose(outcomes[0].test.outputs, outcomes[1].test.outputs)


def test_features_are_shared_by_whatever_does_not_change_them(small_dataset):
    def keys(entry=None, method="nominal", **recipe):
        return [
            each.key for each in feature_sets(trial_for(small_dataset, FROZEN_TINY | (entry or {}), method, **recipe))
        ]

    (plain,) = keys()
    assert keys(method="obd", split=3, lr=1, sampling="ogo_sp") == [plain]
    assert keys({"views": 3})[:3] == keys({"views": 2}) and keys({"views": 2}, augment={"rotate": 3})[0] == plain
    others = [keys({"name": "tiny"}), keys(precision="bfloat16"), keys(standardize=True), keys(average_flips="both")]
    others += [keys(augment={"crop": 8}), keys({"views": 2})[1:], keys({"views": 1}, augment={"rotate": 3})[1:]]
    assert len({plain, *(key for each in others for key in each)}) == 9


def test_training_draws_each_image_from_any_view_and_validation_uses_the_plain_one(small_dataset):
    trial = frozen_trial(small_dataset, entry={"views": 2})
    views = [open_features(small_dataset.find(each.file)) for each in feature_sets(trial)]
    place = {row.tobytes(): (view, image) for view, rows in enumerate(views) for image, row in enumerate(rows)}
    trainer, seen = Trainer(trial, small_dataset, LaneDevice()), {True: [], False: []}
    trainer.network.neck.register_forward_pre_hook(
        lambda network, inputs: seen[network.training].extend(place[row.tobytes()] for row in inputs[0].numpy())
    )
    trainer.begin_stage(0)
    trainer.run_epoch(1)
    assert sorted(image for _, image in seen[True]) == trainer.split.train.tolist()
    assert {view for view, _ in seen[True]} == {0, 1, 2}
    assert seen[False] == [(0, image) for image in trainer.split.validation]


def test_a_head_resumes_exactly(small_dataset):
    trial, saved = frozen_trial(small_dataset, entry={"views": 1}, sampling="ogo_sp"), []
    whole = fit(
        trial, small_dataset, checkpoint_is_due=lambda: True, on_checkpoint=lambda c: saved.append(saved_bytes(c))
    )
    resumed = fit(trial, small_dataset, resume_from=Checkpoint.from_bytes(saved[1]))
    assert np.array_equal(resumed.test.outputs, whole.test.outputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_joined_shards_are_the_features_of_the_whole(small_dataset, monkeypatch, device, precision, tolerance):
    monkeypatch.setattr("trainables.features.feature_set.MAX_ROWS_PER_SHARD", 50)
    (features,) = feature_sets(trial_for(small_dataset, FROZEN_TINY, precision=precision))
    shards, extractor = features.shards(120, small_dataset.size), Extractor(small_dataset.find, torch.device(device))
    assert [len(shard.rows) for shard in shards] == [50, 50, 20]
    joined = np.concatenate(list(map(extractor.compute, shards)))
    whole = Shard(features.model_copy(update={"precision": "float32"}), small_dataset.size, range(120))
    expected = Extractor(small_dataset.find, torch.device("cpu")).compute(whole)
    assert joined.dtype == np.float32 and np.abs(joined - expected).max() < tolerance * expected.max()
    assert precision == "float32" or not np.array_equal(joined, expected)

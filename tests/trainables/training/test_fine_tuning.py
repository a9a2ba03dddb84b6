import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch.nn import functional
from torchvision.transforms.v2 import functional as theirs

from tests.support import saved_bytes, trial_for
from trainables.networks.augmentation import change_colours
from trainables.networks.trunks import blocks_of
from trainables.recipe import Augmentation
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.training.trainer import Trainer

VIT = "timm/test_vit"  # It has no batch normalisation, so its gradients do not depend on how images are batched.


def trainer_for(dataset, architecture="tiny", **recipe):
    trainer = Trainer(trial_for(dataset, architecture, class_weights="none", **recipe), dataset, LaneDevice())
    trainer.begin_stage(0)
    return trainer


def test_steps_agree_with_a_plain_loop_of_adamw_clipping_and_averaging(small_dataset):
    settings = {"optimizer": "adamw", "lr": 0.003, "weight_decay": 3, "batch_size": 8, "trunk_lr_factor": 0.5}
    trainer = trainer_for(small_dataset, clip_norm=0.7, weight_averaging=0.25, **settings)
    plain = Network(trainer.trial, 5).train()
    groups = [
        {"params": [p for p in part.parameters() if (p.ndim > 1) == decayed], "lr": lr, "weight_decay": 3 * decayed}
        for part, lr in ((plain.trunk, 0.0015), (plain.head, 0.003))
        for decayed in (True, False)
    ]
    optimizer, average, lengths = torch.optim.AdamW(groups), copy.deepcopy(plain.state_dict()), []
    for step, rows in enumerate(np.arange(48).reshape(6, 8), 1):
        optimizer.zero_grad()
        labels = torch.from_numpy(small_dataset.samples.labels[rows])
        functional.nll_loss(plain(torch.from_numpy(small_dataset.images[rows])), labels).backward()
        lengths.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.7))
        optimizer.step()
        kept = min(0.25, step / (step + 9))
        average = {name: kept * average[name] + (1 - kept) * value for name, value in plain.state_dict().items()}
    assert max(lengths) > 0.7
    trainer.train_on(np.arange(48))
    torch.testing.assert_close(trainer.network.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)
    for name, value in trainer.validated_network.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, average[name], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulated_batches_make_the_steps_of_one_large_batch(small_dataset, reduction):
    settings = {"optimizer": "sgd", "lr": 0.01, "reduction": reduction}
    whole, in_parts = (
        trainer_for(small_dataset, VIT, **settings, **batches)
        for batches in ({"batch_size": 24}, {"batch_size": 8, "accumulate": 3})
    )
    before = whole.network.copy_weights()
    for trainer in (whole, in_parts):
        trainer.train_on(np.arange(35))  # The last step has batches of 8 and 3.
    torch.testing.assert_close(in_parts.network.state_dict(), whole.network.state_dict())
    assert (whole.network.head.block.output.bias - before["head.block.output.bias"]).abs().max() > 1e-3


def test_the_rate_rises_with_each_step_of_the_warm_up(small_dataset):
    trainer, rates = trainer_for(small_dataset, lr=0.1, warmup_epochs=1.5, batch_size=43), []
    assert len(trainer.split.train) == 86
    trainer.stepper.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    for epoch in (1, 2, 3):
        trainer.run_epoch(epoch)
    assert rates == pytest.approx([0.1 / 3, 0.2 / 3, 0.1, 0.1, 0.1, 0.1])
    assert trainer.trial.for_tuning(20).recipe.warmup_epochs == pytest.approx(0.15)


def test_each_block_has_a_lower_rate_than_the_next(small_dataset):
    trainer = trainer_for(small_dataset, VIT, lr=1, layer_decay=0.5, trunk_lr_factor=0.1)
    rate = {id(p): group["lr"] for group in trainer.stepper.optimizer.param_groups for p in group["params"]}
    rates = {name: rate[id(parameter)] for name, parameter in trainer.network.named_parameters()}
    assert len(trainer.network.trunk.blocks) == 6
    expected = {"head.block.output.weight": 1, "trunk.norm.bias": 0.05, "trunk.blocks.5.mlp.fc1.weight": 0.05}
    expected |= {"trunk.blocks.4.mlp.fc1.weight": 0.025, "trunk.pos_embed": 0.1 / 2**7}
    assert {name: rates[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: torchvision.models.resnet18(), 10),  # the stem, eight blocks and the classifier
        (lambda: timm.create_model("resnet18", num_classes=0), 9),
        (lambda: timm.create_model("vit_tiny_patch16_224", num_classes=0), 13),
        (lambda: torchvision.models.vit_b_32(), 14),
    ],
)
def test_every_parameter_is_in_one_block(build, count):
    with torch.device("meta"):
        network = build()
    blocks = blocks_of(network)
    assert len(blocks) == count
    assert sorted(id(p) for block in blocks for p in block) == sorted(map(id, network.parameters()))


def test_only_the_last_blocks_change_and_so_do_only_their_running_statistics(small_dataset):
    trial = trial_for(small_dataset, "resnet18", train_blocks=2, max_epochs=1, weight_decay=0.1)
    before, after = (
        Network(trial, 5).state_dict(),
        Network.from_safetensors(fit(trial, small_dataset).weights).state_dict(),
    )
    changed = {".".join(name.split(".")[:3]) for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"trunk.layer4.0", "trunk.layer4.1", "head.block.output"}


@pytest.mark.parametrize("architecture", ["tiny", "resnet18"])
def test_the_fine_tuning_recipe_resumes_exactly_and_keeps_the_averaged_weights(small_dataset, architecture):
    method = {"name": "qwk_warm", "switch_epoch": 1}
    trial = trial_for(
        small_dataset, architecture, method, recipe="finetune", max_epochs=3, monitor=None, train_blocks=2
    )
    saved = []
    whole = fit(
        trial, small_dataset, checkpoint_is_due=lambda: True, on_checkpoint=lambda c: saved.append(saved_bytes(c))
    )
    for checkpoint in map(Checkpoint.from_bytes, saved):
        assert np.array_equal(fit(trial, small_dataset, resume_from=checkpoint).test.outputs, whole.test.outputs)
        name = "head.block.output.weight"
        assert torch.equal(checkpoint.best.weights[name], checkpoint.state[f"average.{name}"])
        assert not torch.equal(checkpoint.best.weights[name], checkpoint.state[f"network.{name}"])


@pytest.mark.parametrize(("flips", "axes"), [("horizontal", [[2]]), ("vertical", [[1]]), ("both", [[1], [2], [1, 2]])])
def test_averaging_over_flips(flips, axes):
    averaging, plain = (
        Network(trial_for(None, method="obd", **keys), 5).eval() for keys in ({"average_flips": flips}, {})
    )
    images = torch.randint(0, 256, (3, 8, 12, 3), dtype=torch.uint8)
    expected = torch.stack([plain(images), *(plain(images.flip(each)) for each in axes)]).mean(dim=0)
    torch.testing.assert_close(averaging(images), expected)
    assert not torch.allclose(plain(images), expected)


def changed_colours(images, **settings):
    return change_colours(images, Augmentation(**settings), torch.Generator().manual_seed(0))


def test_each_image_gets_its_own_change_of_colour():
    images = 0.3 + 0.2 * torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)).expand(400, -1, -1, -1)
    torch.testing.assert_close(changed_colours(images), images)

    def chroma(pixels):
        return pixels.std(dim=1).mean(dim=(1, 2))

    for setting, measure, unchanged in [
        ("brightness", lambda pixels: pixels.mean(dim=(1, 2, 3)), lambda pixels: pixels / pixels[:, :1]),
        ("contrast", lambda pixels: pixels.std(dim=(1, 2, 3)), lambda pixels: pixels.mean(dim=(1, 2, 3))),
        ("saturation", chroma, lambda pixels: pixels.mean(dim=1)),
    ]:
        changed = changed_colours(images, **{setting: 0.4})
        factors = measure(changed) / measure(images)
        assert [factors.min(), factors.mean(), factors.max()] == pytest.approx([0.6, 1, 1.4], abs=0.03)
        torch.testing.assert_close(unchanged(changed), unchanged(images))


def test_a_turn_of_the_hue_is_close_to_torchvisions():
    images = torch.tensor([0.55, 0.45, 0.45]).view(1, 3, 1, 1).expand(50, -1, -1, -1)
    turns = 0.3 * (2 * torch.rand(4, 50, generator=torch.Generator().manual_seed(0)) - 1)[3]
    for ours, image, turn in zip(changed_colours(images, hue=0.3), images, turns, strict=True):
        expected = theirs.adjust_hue(image, float(turn))
        assert functional.cosine_similarity(ours - ours.mean(), expected - expected.mean(), dim=0) > 0.99

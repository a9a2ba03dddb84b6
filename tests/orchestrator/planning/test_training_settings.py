import pytest

import ordsweep
from orchestrator.planning.cells import resolve_cells
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import FROZEN_TINY, small_sweep, trial_for


def recipes(architectures, methods=("nominal",), **training):
    sweep = load_sweep(small_sweep(architectures=architectures, methods=list(methods), training=training))
    return [cell.trial.recipe for cell in resolve_cells(sweep)]


def test_a_named_recipe_is_the_same_trial_as_its_keys_written_out():
    named = trial_for(None, recipe="finetune")
    assert named.recipe.optimizer == "adamw"
    assert trial_for(None, **named.recipe.model_dump(exclude={"recipe"})).id == named.id
    assert trial_for(None, recipe=2022).id == trial_for(None, accumulate=1, warmup_epochs=0).id == trial_for(None).id


def test_single_keys_override_a_named_recipe_from_any_level():
    entry = {"name": "tiny", "training": {"recipe": "finetune"}}
    (plain,) = recipes([entry])
    (changed,) = recipes([entry], lr=0.5, augment={"rotate": 90}, weight_averaging=None, lr_steps=[3])
    augment = plain.augment.model_copy(update={"rotate": 90})
    differences = {"lr": 0.5, "augment": augment, "weight_averaging": None, "lr_steps": (3,), "lr_factor": 0.1}
    assert changed == plain.model_copy(update=differences | {"schedule": "step"})


def test_in_a_mixed_sweep_each_architecture_takes_the_shared_keys_that_apply_to_it():
    frozen, trained = recipes(
        [FROZEN_TINY, "tiny"], recipe="finetune", train_blocks=1, augment={"rotate": 5, "crop": 12}
    )
    assert frozen == recipes([FROZEN_TINY], augment={"crop": 12})[0]
    assert (trained.train_blocks, trained.augment.rotate, trained.optimizer) == (1, 5, "adamw")


def test_patience_brings_back_early_stopping_for_a_frozen_trunk():
    assert [recipe.monitor for recipe in recipes([FROZEN_TINY]) + recipes([FROZEN_TINY], patience=3)] == [
        None,
        "val_loss",
    ]


@pytest.mark.parametrize(
    ("architecture", "training", "message"),
    [
        (FROZEN_TINY, {"recipe": "finetune"}, "`recipe` would have no effect on tiny_wide"),
        (FROZEN_TINY | {"training": {"layer_decay": 0.5}}, {}, "`layer_decay` would have no effect"),
        (FROZEN_TINY, {"augment": {"flip": "both"}}, "Add `views: 4`"),
        (FROZEN_TINY | {"views": 2}, {"augment": None}, "need some change under `augment`"),
        (FROZEN_TINY, {"ogo_reach": 0.75}, "for `sampling: ogo_sp` only"),
        (FROZEN_TINY, {"sampling": "ogo_sp", "ogo_reach": 0.7}, "one of 0.65, 0.75, 0.85"),
        ({"name": "tiny", "frozen": True}, {}, "no published weights. Name a checkpoint"),
        ({"name": "tiny", "views": 2}, {}, "`views` are for `frozen: true`"),
        ("tiny", {"sampling": "ogo_sp"}, "needs `frozen: true`"),
        ("tiny", {"train_blocks": 4}, "has only 3"),
        ("tiny", {"warmup_epochs": 3, "max_epochs": 2}, "more than `max_epochs`"),
        ("tiny", {"recipe": "fine-tune"}, "finetune"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(architecture, training, message):
    with pytest.raises(ordsweep.InputError, match=message):
        recipes([architecture], **training)


def test_a_pretrained_transformer_is_fine_tuned_more_gently():
    entries = [{"name": name, "weights": "w.pt"} for name in ("tiny", "timm/test_vit")]
    convolutional, transformer = recipes(entries, recipe="finetune")
    assert transformer.trunk_lr_factor < convolutional.trunk_lr_factor / 10

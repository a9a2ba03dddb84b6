"""Check that a trial's trunk and augmentation can take a dataset's pictures or volumes."""

from analysis.errors import InputError
from trainables.data.preprocessing import Preprocessing
from trainables.plugins.dry_runs import try_backbone
from trainables.plugins.library import load_backbone
from trainables.recipe import Augmentation, input_size
from trainables.trial import NO_TRUNK, Trial


def check_trunk_input(trial: Trial, architecture: str, packed: Preprocessing) -> None:
    """Raise InputError if the trial cannot be trained on such images. `architecture` is its name in the sweep file."""
    if packed.features and trial.architecture != NO_TRUNK:
        raise InputError(f"it holds features, and {architecture} takes pixels. Write `architecture: {NO_TRUNK}`.")
    if trial.architecture == NO_TRUNK:
        if packed.features:
            return
        raise InputError(f"the architecture {NO_TRUNK} is for a dataset with `features: true`, and this one has pixels")
    backbone, augment = load_backbone(trial), trial.recipe.augment
    size: tuple[int, ...] = (packed.height, packed.width)
    if backbone.takes_volumes:
        if packed.depth is None:
            raise InputError(
                f"{architecture} is a 3D network, but this dataset holds no volumes. If its files are volumes, give it "
                "`size: [depth, height, width]`. Otherwise choose a 2D network."
            )
        size = (packed.depth, *size)
    if augment:
        _check_augmentation(augment, packed)
    try_backbone(backbone, architecture, input_size(size, augment))


def _check_augmentation(augment: Augmentation, packed: Preprocessing) -> None:
    height, width = augment.crop or (0, 0)
    if height > packed.height or width > packed.width:
        raise InputError(
            f"a crop of {height} x {width} pixels does not fit in images of {packed.height} x {packed.width}"
        )
    if packed.depth and (augment.saturation or augment.hue):
        raise InputError("its volumes are grey, so `saturation` and `hue` would have no effect. Remove them.")
    if augment.flip == "all" and not packed.depth:
        raise InputError("`flip: all` reverses the slices of volumes, and this dataset has none. Write `flip: both`.")

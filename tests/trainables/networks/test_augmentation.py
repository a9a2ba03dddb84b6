import pytest
import torch

from trainables.networks.augmentation import augment
from trainables.recipe import Augmentation

N = 300


def augmented(image, **settings):
    return augment(image.expand(N, 3, -1, -1), Augmentation(**settings), torch.Generator().manual_seed(0))[:, 0]


def times_each_occurs(images, candidates):
    matches = torch.stack([(images - candidate).abs().amax(dim=(1, 2)) < 1e-4 for candidate in candidates])
    assert matches.any(dim=0).all()
    return matches.sum(dim=1).tolist()


def test_crops_are_sharp_and_each_image_draws_its_own():
    image = torch.rand(6, 9)
    windows = [image[top : top + 5, left : left + 7] for top in range(2) for left in range(3)]
    assert times_each_occurs(augmented(image, crop=[5, 7]), windows) == pytest.approx([N / 6] * 6, rel=0.4)


@pytest.mark.parametrize(("flip", "shares"), [("none", [4, 0, 0, 0]), ("horizontal", [2, 2, 0, 0]), ("both", [1] * 4)])
def test_flips(flip, shares):
    image = torch.rand(6, 9)
    mirrored = [image, image.flip(1), image.flip(0), image.flip(0, 1)]
    assert times_each_occurs(augmented(image, flip=flip), mirrored) == pytest.approx(
        [N * s / 4 for s in shares], rel=0.3
    )


def where_a_spot_lands(**settings):
    """Augment an oblong image with a spot 10 pixels right of its centre. Return the spot's positions as x + iy."""
    coordinates = torch.complex(*torch.meshgrid(torch.arange(61.0) - 30, torch.arange(41.0) - 20, indexing="xy"))
    images = augmented(torch.exp(-((coordinates - 10).abs() ** 2) / 4), **settings)
    return (images * coordinates).sum(dim=(1, 2)) / images.sum(dim=(1, 2))


@pytest.mark.parametrize("degrees", [30, 180])
def test_a_rotation_covers_its_range_and_does_not_shear(degrees):
    spots = where_a_spot_lands(rotate=degrees)
    assert spots.abs().tolist() == pytest.approx([10] * N, abs=0.05)
    assert spots.angle().rad2deg().aminmax() == pytest.approx((-degrees, degrees), rel=0.05)


def test_shift_and_zoom_cover_their_ranges():
    shifted, zoomed = where_a_spot_lands(shift=0.1) - 10, where_a_spot_lands(zoom=0.2)
    assert (*shifted.real.aminmax(), *shifted.imag.aminmax()) == pytest.approx((-6.1, 6.1, -4.1, 4.1), rel=0.05)
    assert zoomed.real.aminmax() == pytest.approx((8, 12), rel=0.02)

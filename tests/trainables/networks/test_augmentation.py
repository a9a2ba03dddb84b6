import pytest
import torch
from scipy import ndimage

from trainables.networks.augmentation import augment, change_colours
from trainables.recipe import Augmentation
from trainables.world import Portion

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


def augmented_volumes(volumes, change=augment, seed=0, portion=None, **settings):
    """Change N x D x H x W grey volumes, by way of their flat slices."""
    slices, generator = volumes.flatten(0, 1)[:, None].expand(-1, 3, -1, -1), torch.Generator().manual_seed(seed)
    changed = change(slices, Augmentation(**settings), generator, portion, volumes.shape[1])
    assert changed.equal(changed[:, :1].expand_as(changed))
    return changed[:, 0].unflatten(0, volumes.shape[:2])


@pytest.mark.parametrize("seed", range(10))
def test_a_volume_gets_one_affine_transform_that_scipy_can_repeat(seed):
    """The transform is read off volumes that hold their own coordinates, which get the same draws."""
    torch.manual_seed(seed)
    size = torch.randint(9, 14, (3,)).tolist()
    settings = {"seed": seed, "rotate": 180, "zoom": 0.2, "shift": 0.1, "flip": "all", "crop": [8, 7]}
    ramps = torch.meshgrid(*(torch.arange(float(side)) for side in size), indexing="ij")
    sources = torch.stack([augmented_volumes(ramp.expand(3, *size), **settings) for ramp in ramps], dim=1).double()
    volumes = torch.rand(3, *size)
    for volume, actual, source in zip(volumes, augmented_volumes(volumes, **settings), sources, strict=True):
        z, y, x = middle = torch.tensor([size[0] // 2, 3, 3])
        neighbours = torch.stack([source[:, z + 1, y, x], source[:, z, y + 1, x], source[:, z, y, x + 1]], dim=1)
        matrix = neighbours - source[:, z, y, x, None]
        offset = source[:, z, y, x] - matrix @ middle.double()
        expected = ndimage.affine_transform(volume, matrix, offset.numpy(), actual.shape, order=1, mode="nearest")
        torch.testing.assert_close(actual, torch.from_numpy(expected), atol=1e-4, rtol=0)
        # It neither shears nor stretches one axis more than another.
        torch.testing.assert_close(matrix @ matrix.T, matrix[0, 0] ** 2 * torch.eye(3).double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flip", "shares"), [("both", [2] * 4 + [0] * 4), ("all", [1] * 8)])
def test_only_flip_all_reverses_the_slices(flip, shares):
    volume = torch.rand(4, 3, 5)
    mirrored = [volume.flip(axes).flatten(0, 1) for axes in ([], [1], [2], [1, 2], [0], [0, 1], [0, 2], [0, 1, 2])]
    found = augmented_volumes(volume.expand(N, 4, 3, 5), flip=flip).flatten(1, 2)
    assert times_each_occurs(found, mirrored) == pytest.approx([N * share / 8 for share in shares], rel=0.4)


def test_shift_and_zoom_cover_their_ranges_across_the_slices():
    ramp = torch.arange(21.0)[:, None, None].expand(N, 21, 2, 2) - 10
    assert augmented_volumes(ramp, shift=0.1)[:, 10].aminmax() == pytest.approx((-2.1, 2.1), rel=0.05)
    assert augmented_volumes(ramp, zoom=0.2)[:, 11].aminmax() == pytest.approx((1 / 1.2, 1 / 0.8), rel=0.02)


def test_contrast_turns_about_the_mean_of_the_whole_volume():
    volumes = torch.linspace(0.3, 0.7, 4)[:, None, None].expand(N, 4, 2, 2)  # No slice has any contrast of its own.
    factors = (augmented_volumes(volumes, change_colours, contrast=0.5) - 0.5) / (volumes - 0.5)
    assert factors.flatten(1).std(dim=1).max() < 1e-5
    assert factors.aminmax() == pytest.approx((0.5, 1.5), rel=0.05)


@pytest.mark.parametrize("change", [augment, change_colours])
def test_a_workers_volumes_change_as_in_the_whole_batch_and_must_be_whole(change):
    volumes, settings = torch.rand(5, 4, 6, 6), {"shift": 0.2, "flip": "all", "brightness": 0.3}
    own = augmented_volumes(volumes[2:], change, portion=Portion(8, 20, 20), **settings)
    torch.testing.assert_close(own, augmented_volumes(volumes, change, **settings)[2:])
    with pytest.raises(ValueError, match="whole volumes"):
        augmented_volumes(volumes[2:], change, portion=Portion(6, 18, 20), **settings)

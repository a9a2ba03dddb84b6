import gzip
import io
import logging
import tracemalloc
from itertools import permutations, product

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import encaps, uid
from scipy.spatial.transform import Rotation

from tests.dicom_files import dicom_bytes
from tests.volume_files import SPACING, frames_bytes, nifti_bytes, nifti_image, noise, series_bytes, slice_tags
from trainables.data import preprocessing
from trainables.data.preprocessing import Preprocessing, UnreadableImage
from trainables.data.volumes import prepare_volume, read_scan

VOXELS = noise()
GREY_LEVELS = (127.5, 255)  # the window that leaves 0 to 255 as they are
SECRET = "Zebedee^77123"


def prepared(content, size=(4, 8, 8), **settings):
    return prepare_volume(content, Preprocessing(*size[1:], depth=size[0], **settings), preprocessing)


def grey(content, size, **settings):
    return prepared(content, size, **settings).images[..., 0]


def edited_nifti(**fields):
    image = nifti_image(VOXELS).to_bytes()
    header = nibabel.Nifti1Header(image[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + image[348:]


def deflated(content):
    file = pydicom.dcmread(io.BytesIO(content))
    file.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    file.save_as(saved := io.BytesIO())
    return saved.getvalue()


def as_jpeg_2000(content):
    file = pydicom.dcmread(io.BytesIO(content))
    frames = [imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True) for frame in file.pixel_array]
    file.PixelData, file.file_meta.TransferSyntaxUID = encaps.encapsulate(frames), uid.JPEG2000Lossless
    file.save_as(saved := io.BytesIO())
    return saved.getvalue()


def npy_bytes(array):
    np.save(saved := io.BytesIO(), array)
    return saved.getvalue()


def scaled_nifti():
    image = nifti_image((2 * VOXELS + 200).astype(">u2"))
    image = nibabel.Nifti1Image(image.dataobj, image.affine, nibabel.Nifti1Header(endianness=">"), dtype=">u2")
    image.header.set_slope_inter(0.5, -100)
    return image.to_bytes()


def in_metres():
    image = nifti_image(VOXELS, np.array(SPACING) / 1000)
    image.header.set_xyzt_units("meter", "sec")
    return image.to_bytes()


def only_qform():
    image = nifti_image(VOXELS)
    image.set_qform(image.affine, 1)
    image.set_sform(None, 0)
    return image.to_bytes()


def sagittal_series():
    """Each slice has the head at its top and the front on its left."""
    tags = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "PixelSpacing": list(SPACING[:2])}
    slices = np.ascontiguousarray(VOXELS.transpose(2, 0, 1)[:, ::-1])
    return series_bytes(slices, lambda number: {"ImagePositionPatient": [number * SPACING[2], 0, 0]}, **tags)


SAME_VOLUME = {
    "nifti": lambda: nifti_image(VOXELS).to_bytes(),
    "nifti 2": lambda: nifti_image(VOXELS, kind=nibabel.Nifti2Image).to_bytes(),
    "floats": lambda: nifti_bytes(VOXELS.astype(np.float64)),
    "one moment": lambda: nifti_bytes(VOXELS[None]),
    "scaled and big-endian": scaled_nifti,
    "metres": in_metres,
    "qform": only_qform,
    "shuffled series": lambda: [series_bytes(VOXELS, InstanceNumber=1)[number] for number in (3, 0, 4, 2, 1)],
    "sagittal series": sagittal_series,
    "compressed series": lambda: series_bytes(VOXELS, compression=uid.RLELossless),
    "a rescaling for each slice": lambda: series_bytes(
        VOXELS + np.arange(5, dtype=np.int16)[:, None, None], lambda n: {"RescaleSlope": 1, "RescaleIntercept": -n}
    ),
    "a series for each slice": lambda: series_bytes(VOXELS, lambda n: {"SeriesInstanceUID": f"1.2.{n}"}),
    "series with contours": lambda: [*series_bytes(VOXELS), dicom_bytes(VOXELS[0], Modality="RTSTRUCT")],
    "series with a mask": lambda: [*series_bytes(VOXELS), frames_bytes(VOXELS % 2, Modality="SEG")],
    "series with a localiser": lambda: [
        dicom_bytes(VOXELS[:, 0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        *series_bytes(VOXELS, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"]),
    ],
    "a blank rescaling": lambda: [
        content.replace(b"7.75", b"    ") for content in series_bytes(VOXELS, RescaleSlope=7.75, RescaleIntercept=0)
    ],
    "frames": lambda: frames_bytes(VOXELS, [4, 2, 0, 1, 3], [0, -7, 3, 100, 5]),
    "compressed frames": lambda: as_jpeg_2000(frames_bytes(VOXELS, [1, 0, 4, 3, 2])),
    "deflated frames": lambda: deflated(frames_bytes(VOXELS, [4, 3, 2, 1, 0])),
}


@pytest.mark.parametrize("kind", SAME_VOLUME)
def test_every_kind_of_file_gives_the_same_volume(kind):
    content = SAME_VOLUME[kind]()
    scan = read_scan(content, preprocessing)
    assert np.array_equal(scan.voxels, VOXELS) and scan.spacing == pytest.approx(SPACING)
    for settings in ({}, {"spacing": (2, 1, 0.4)}):
        volume, expected = prepared(content, **settings), prepared(nifti_bytes(VOXELS), **settings)
        assert np.array_equal(volume.images, expected.images) and volume[1:3] == expected[1:3]
    assert volume.picture != prepared(nifti_bytes(VOXELS[::-1])).picture


@pytest.mark.parametrize("degrees", [(0, 0, 0), (20, -15, 10), (45, 0, 0)])
def test_all_48_orientations_give_the_same_voxels(degrees):
    affine = nifti_image(VOXELS).affine
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ affine[:3, :3]
    image = nibabel.Nifti1Image(VOXELS.T, affine)
    volumes = [
        prepared(image.as_reoriented(np.array([order, signs]).T).to_bytes(), spacing=(2, 1, 1), plane="own")
        for order, signs in product(permutations(range(3)), product((1, -1), repeat=3))
    ]
    assert len({(volume.picture, volume.images.tobytes()) for volume in volumes}) == 1
    assert 45 in degrees or volumes[0].picture == prepared(nifti_bytes(VOXELS)).picture


def test_the_real_series_are_read_like_their_twin_or_refused(real_data):
    def series(name):
        return [file.read_bytes() for file in (real_data / "series" / name).iterdir()]

    twin = real_data / "series/good.nii.gz"
    towards_right_front_head = nibabel.as_closest_canonical(nibabel.load(twin)).get_fdata()
    assert np.array_equal(read_scan(series("good"), preprocessing).voxels, towards_right_front_head[::-1, ::-1].T)
    assert np.array_equal(prepared(series("good"), (9, 64, 64)).images, prepared(twin.read_bytes(), (9, 64, 64)).images)
    for name, cause in (("gantry-tilt", "14 degrees"), ("mixed-orientation", "several orientations")):
        with pytest.raises(UnreadableImage, match=cause):
            prepared(series(name))
    frames = real_data / "dicom/emri_small.dcm"
    assert np.array_equal(read_scan(frames.read_bytes(), preprocessing).voxels, pydicom.dcmread(frames).pixel_array)


ROW_AND_COLUMN = {"axial": [1, 0, 0, 0, 1, 0], "coronal": [1, 0, 0, 0, 0, -1], "sagittal": [0, 1, 0, 0, 0, -1]}


def scanned_in(plane, thickness, degrees=0):
    """A series whose slices are stored as viewers show them, and run towards the head, the back or the left."""
    across = {"axial": [0, 0, 1], "coronal": [0, 1, 0], "sagittal": [1, 0, 0]}[plane]
    turn = Rotation.from_euler("xyz", [degrees] * 3, degrees=True).apply
    orientation = turn(np.reshape(ROW_AND_COLUMN[plane], (2, 3))).round(6).ravel().tolist()
    return series_bytes(
        VOXELS // 4,
        lambda number: {"ImagePositionPatient": (turn(across) * number * thickness).round(6).tolist()},
        ImageOrientationPatient=orientation,
    )


@pytest.mark.parametrize(("plane", "degrees"), list(product(ROW_AND_COLUMN, (0, 15))))
def test_thick_slices_are_kept_in_their_plane_and_refused_in_any_other(plane, degrees):
    thick, thin = scanned_in(plane, 4, degrees), scanned_in(plane, 1, degrees)
    for setting in (plane, "own"):
        volume = prepared(thick, VOXELS.shape, plane=setting, spacing=(4, *SPACING[1:]), window=GREY_LEVELS)
        assert np.array_equal(volume.images[..., 0], VOXELS // 4) and volume.share_cut == 0
    for other in (None, *ROW_AND_COLUMN):
        assert prepared(thin, plane=other).picture == volume.picture
        if (other or "axial") != plane:
            with pytest.raises(UnreadableImage, match=f"`plane: {plane}`"):
                prepared(thick, plane=other)
    assert np.array_equal(prepared(thin, plane="own").images, prepared(thin).images)


def changing_slice_2(**tags):
    return series_bytes(VOXELS, lambda number: tags if number == 2 else {}, PatientID=SECRET)


def with_wrong_checksum():
    content = nifti_bytes(VOXELS)
    return content[:-8] + bytes(4) + content[-4:]


BAD_VOLUMES = [
    ("lacks a slice.*after slice 2", lambda: series_bytes(VOXELS)[:2] + series_bytes(VOXELS)[3:]),
    ("unevenly", lambda: changing_slice_2(ImagePositionPatient=[-7, 20, 10])),
    ("in one place", lambda: 2 * series_bytes(VOXELS)),
    ("in one place", lambda: frames_bytes(VOXELS, [0, 1, 2, 0, 1, 2])),
    ("orientations", lambda: changing_slice_2(ImageOrientationPatient=[0, 1, 0, 0, 0, -1])),
    ("spacings", lambda: changing_slice_2(PixelSpacing=[1, 1])),
    ("several series", lambda: changing_slice_2(SeriesInstanceUID="1.2.5")),
    ("several series", lambda: changing_slice_2(PatientID="other")),
    ("sizes", lambda: [*series_bytes(VOXELS), dicom_bytes(VOXELS[0, :3], **slice_tags(5))]),
    ("ImagePositionPatient", lambda: changing_slice_2(ImagePositionPatient=None)),
    ("45 degrees", lambda: series_bytes(VOXELS, lambda n: {"ImagePositionPatient": [0, n, n]})),
    ("45 degrees", lambda: edited_nifti(srow_y=[0, -0.75, 2.5, 0])),
    ("single DICOM slice", lambda: series_bytes(VOXELS)[0]),
    ("no DICOM slices", list),
    ("film", lambda: dicom_bytes(VOXELS, FrameIncrementPointer=0x00181063)),
    ("colours", lambda: dicom_bytes(np.zeros((2, 4, 4, 3), np.uint8), "RGB")),
    ("colours", lambda: npy_bytes(np.zeros((8, 8, 3), np.uint8))),
    ("complex", lambda: nifti_bytes(VOXELS.astype(np.complex64))),
    ("fourth dimension", lambda: nifti_bytes(np.stack([VOXELS, VOXELS]))),
    ("fourth dimension", lambda: npy_bytes(np.stack([VOXELS, VOXELS]))),
    ("not a volume", lambda: nifti_bytes(VOXELS[0])),
    ("affine", lambda: edited_nifti(sform_code=0)),
    ("affine", lambda: edited_nifti(sform_code=0, qform_code=1, pixdim=[1, 1, 1, 0, 1, 1, 1, 1])),
    ("mirror", lambda: edited_nifti(qform_code=1, srow_x=[0.5, 0, 0, 0])),
    ("zero", lambda: edited_nifti(srow_z=[0, 0, 0, 0])),
    ("limit", lambda: edited_nifti(dim=[3, 1000, 1000, 1000, 1, 1, 1, 1])),
    ("limit", lambda: edited_nifti(vox_offset=2**30)),
    ("limit", lambda: deflated(dicom_bytes(VOXELS, NumberOfFrames=2000, Rows=512, Columns=512))),
    ("cut short", lambda: nifti_bytes(VOXELS)[:-50]),
    ("cut short", lambda: nifti_image(VOXELS).to_bytes()[:-2]),
    ("cut short", lambda: [*series_bytes(VOXELS)[:4], series_bytes(VOXELS)[4][:-9]]),
    ("damaged", with_wrong_checksum),
    ("known format", lambda: gzip.compress(b"some text")),
    ("empty", bytes),
]


@pytest.mark.parametrize(("cause", "content"), BAD_VOLUMES)
def test_a_bad_volume_is_refused_with_its_cause(cause, content):
    with pytest.raises(UnreadableImage, match=cause):
        prepared(content())


def test_a_damaged_file_is_read_or_refused_and_never_quoted(caplog, capfd, recwarn):
    random = np.random.default_rng(0)
    caplog.set_level(logging.DEBUG)
    for content in (edited_nifti(descrip=SECRET), frames_bytes(VOXELS, PatientID=SECRET), npy_bytes(VOXELS)):
        for _ in range(100):
            damaged = np.frombuffer(content, np.uint8).copy()
            damaged[random.integers(len(content) - VOXELS.nbytes, size=2)] = random.integers(256, size=2)
            try:
                assert prepared(damaged.tobytes(), spacing=random.choice([None, 1]) and SPACING).images.shape[0] == 4
            except UnreadableImage as error:
                assert "Zebedee" not in str(error) and error.__context__ is None
    assert not caplog.text and not any(capfd.readouterr()) and not [str(each.message) for each in recwarn]


def test_resampling_agrees_with_pillow_along_each_axis():
    random = np.random.default_rng(0)
    for _ in range(25):
        shape, size = random.integers(1, 30, (2, 3)).tolist()
        voxels = random.integers(0, 256, shape).astype(np.uint8)
        expected = voxels.astype(np.float32)
        for side in size:  # The first axis is resampled, and becomes the last.
            flat = Image.fromarray(expected.reshape(len(expected), -1))
            resized = np.asarray(flat.resize((flat.width, side), Image.Resampling.BILINEAR))
            expected = np.moveaxis(resized.reshape(side, *expected.shape[1:]), 0, 2)
        assert np.abs(grey(voxels, size, resize="stretch") - expected).max() < 0.501


def test_thin_slices_are_averaged_and_not_skipped():
    stripes = np.tile(np.array([0, 200], np.uint8)[:, None, None], (32, 4, 4))
    assert np.abs(grey(stripes, (4, 4, 4)).astype(int) - 100).max() <= 4


def test_spacing_centres_the_volume_and_cuts_or_fills_it():
    voxels = VOXELS // 4
    volume = prepared(nifti_bytes(voxels), (3, 10, 7), spacing=SPACING, window=GREY_LEVELS)
    assert np.array_equal(volume.images[..., 0], np.pad(voxels[1:4], [(0, 0), (2, 2), (0, 0)]))
    assert volume.share_cut == 0.4


def test_a_ball_has_the_same_size_whatever_the_scanners_grid():
    def ball(shape, spacing):
        places = np.meshgrid(*((np.arange(n) - (n - 1) / 2) * step for n, step in zip(shape, spacing, strict=True)))
        inside = np.linalg.norm(places, axis=0).swapaxes(0, 1) < 10
        return grey(nifti_bytes(np.where(inside, 1000, -1000).astype(np.int16), spacing), (16,) * 3, spacing=(2,) * 3)

    balls = ball((20, 50, 60), (1.25, 0.6, 0.5)) / 255, ball((70, 30, 30), (0.5, 0.9, 0.9)) / 255
    assert [8 * each.sum() for each in balls] == pytest.approx([4 / 3 * np.pi * 10**3] * 2, rel=0.02)
    assert np.abs(balls[0] - balls[1]).max() < 0.1


@pytest.mark.parametrize(("resize", "rows_filled", "share_cut"), [("pad", 4, 0), ("stretch", 8, 0), ("crop", 8, 0.5)])
def test_without_spacing_a_slice_is_resized_by_its_millimetres(resize, rows_filled, share_cut):
    content = nifti_bytes(np.full((3, 8, 8), 255, np.int16), (5, 1, 2))
    volume = prepared(content, resize=resize, window=GREY_LEVELS)
    assert (volume.images.sum(), volume.share_cut) == (4 * rows_filled * 8 * 3 * 255, share_cut)


def test_spacing_and_plane_need_a_file_that_gives_its_own():
    with pytest.raises(UnreadableImage, match="spacing"):
        prepared(VOXELS, spacing=SPACING)
    for content in (VOXELS, dicom_bytes(VOXELS, SpacingBetweenSlices=1, PixelSpacing=[1, 1])):
        with pytest.raises(UnreadableImage, match="plane"):
            prepared(content, plane="sagittal")
    for factor in (0.001, 1000):
        with pytest.raises(UnreadableImage, match="unit"):
            prepared(nifti_bytes(VOXELS, factor * np.array(SPACING)), spacing=SPACING)
    content = dicom_bytes(VOXELS, SpacingBetweenSlices=SPACING[0], PixelSpacing=list(SPACING[1:]))
    assert read_scan(content, preprocessing).spacing == pytest.approx(SPACING)


def test_the_window():
    def shown(values, **settings):
        return grey(np.array(values, np.float32)[None, None], (1, 1, len(values)), **settings).ravel().tolist()

    assert shown([-3024, -160, -60, 240, 3000, np.nan, np.inf], window=(40, 400)) == [0, 0, 64, 255, 255, 0, 0]
    assert shown([-1000, 200, 600]) == shown([-1000, 200, 600, -3024, 3071])[:3] == [0, 153, 204]
    assert shown([0, 20, 100]) == shown([0, 0.6, 3]) == shown([-50, -30, 50]) == [0, 51, 255]
    assert shown([-1000, -800, 0], own_range=True) == [0, 51, 255]
    assert shown([*range(2000), 10**6])[1000] in (127, 128)
    assert shown([0] * 2000 + [1])[-1] == 255
    assert shown([7, 7]) == shown([np.nan, np.nan]) == [0, 0]


def test_monochrome1_is_inverted_and_still_filled_with_black():
    content = series_bytes(VOXELS // 4, photometric="MONOCHROME1")
    inverted = grey(content, (5, 8, 7), spacing=SPACING, window=GREY_LEVELS)
    assert np.array_equal(inverted, np.pad(255 - VOXELS // 4, [(0, 0), (1, 1), (0, 0)]))


def test_an_array_of_bytes_is_shown_as_it_is():
    array = (VOXELS // 8).astype(np.uint8)
    for content in (array, npy_bytes(array), npy_bytes(np.asfortranarray(array))):
        assert np.array_equal(prepared(content, array.shape).images, np.stack([array] * 3, axis=3))


@pytest.mark.parametrize("write", [nifti_bytes, series_bytes])
def test_a_scan_takes_little_more_memory_than_its_voxels(write):
    voxels = np.tile(noise(shape=(1, 512, 512), lowest=-1000), (30, 1, 1))
    content = write(voxels)
    tracemalloc.start()
    prepared(content, (8, 64, 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.7 * voxels.nbytes

import logging
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import pixels, uid
from pydicom.data import get_testdata_file

import ordsweep
from analysis.errors import InputError
from tests.dicom_files import dicom_bytes, write_dicom
from tests.support import listed, packed, record_without_ray, small_sweep, write_image
from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare

FOLDER = {"format": "folder", "path": "scans", "size": 8}
STORED = np.array([[0, 1000, 1100, 1200, 4000]], dtype=np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [100.5, 0], "WindowWidth": [401, 50]}
SECRET = "Zebedee^77123"


def shown(content, shape=STORED.shape, **settings):
    return prepare(content, Preprocessing(*shape, **settings))


def item(**tags):
    holder = pydicom.Dataset()
    holder.update(tags)
    return holder


def table_of_bytes():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 8])
    table.add_new("LUTData", "OW", (np.arange(4096, dtype="<u2") // 16).tobytes())
    return table


@pytest.mark.parametrize(
    ("tags", "window", "expected"),
    [
        ({}, None, [0, 64, 70, 76, 255]),
        ({"photometric": "MONOCHROME1"}, None, [255, 191, 185, 178, 0]),
        ({"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, None, [255, 191, 185, 178, 0]),
        (CT, None, [0, 64, 128, 191, 255]),
        (CT | {"compression": uid.RLELossless}, None, [0, 64, 128, 191, 255]),
        (CT, (200.5, 201), [0, 0, 0, 128, 255]),
        (CT | {"RescaleSlope": -1, "RescaleIntercept": 1200}, None, [255, 191, 128, 64, 0]),
        (CT | {"VOILUTFunction": "SIGMOID"}, None, [0, 69, 127, 186, 255]),
        ({"RescaleSlope": None, "RescaleIntercept": None, "VOILUTFunction": ""}, None, [0, 64, 70, 76, 255]),
        ({"WindowCenter": 1100, "WindowWidth": 0.4}, None, [0, 0, 128, 255, 255]),
        ({"VOILUTSequence": [table_of_bytes()]}, None, [0, 62, 68, 75, 250]),
        (CT | {"WindowWidth": 0}, None, [0, 64, 70, 76, 255]),
        (
            {"SharedFunctionalGroupsSequence": [item(PixelValueTransformationSequence=[item(**CT)])]},
            (200.5, 201),
            [0, 0, 0, 128, 255],
        ),
    ],
)
def test_grey_values_by_the_standards_formulas(tags, window, expected):
    assert shown(dicom_bytes(STORED, **tags), window=window)[0, :, 0] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("compression", [None, uid.RLELossless, uid.JPEG2000Lossless])
def test_colour_comes_back_unchanged(compression):
    colours = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    assert (shown(dicom_bytes(colours, "RGB", compression), (40, 40)) == colours).all()


def by_pydicom(path):
    """pydicom's own transforms, stretched over the full range of brightness."""
    file = pydicom.dcmread(path)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(file.pixel_array, file)
    elif (values := file.pixel_array).ndim == 2:
        values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, file), file)
    return values.astype(float) * (-1 if file.PhotometricInterpretation == "MONOCHROME1" else 1)


def assert_matches_pydicom(path):
    expected = np.atleast_3d(by_pydicom(path))
    ours = shown(Path(path).read_bytes(), expected.shape[:2]).astype(float)
    assert np.ptp(ours) > 100
    assert np.abs(ours.min() + (expected - expected.min()) / np.ptp(expected) * np.ptp(ours) - ours).max() <= 1


@pytest.mark.parametrize("name", ["MR2_J2KI", "RG1_J2KI", "RG3_J2KI", "US1_J2KI", "mlut_18", "vlut_04"])
def test_real_files_match_pydicoms_transforms(real_data, name):
    assert_matches_pydicom(real_data / "dicom" / f"{name}.dcm")


@pytest.mark.parametrize(
    "name",
    [
        "CT_small",  # It also passes for a TIFF file.
        "MR_small_bigendian",
        "SC_rgb_jpeg_dcmtk",  # baseline JPEG in YBR
        "image_dfl",
        "examples_palette",
    ],
)
def test_the_usual_compressions_match_pydicoms_transforms(name):
    assert_matches_pydicom(get_testdata_file(f"{name}.dcm", download=False))


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("MR_small_jpeg_ls_lossless", "MR_small"),
        ("MR_small_jp2klossless", "MR_small"),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle"),  # lossless JPEG
    ],
)
def test_a_lossless_file_equals_its_plain_twin(name, plain):
    first, second = (Path(get_testdata_file(f"{each}.dcm", download=False)).read_bytes() for each in (name, plain))
    assert np.array_equal(shown(first, (64, 64)), shown(second, (64, 64)))


def test_several_frames_are_refused_by_the_files_name():
    write_dicom("scans/0/a.dcm"), write_dicom("scans/1/b.dcm")
    Path("scans/1/film.dcm").write_bytes(dicom_bytes(np.zeros((10, 4, 5), np.uint8)))
    with pytest.raises(InputError, match=r"1/film\.dcm: the image is a DICOM file of 10 frames"):
        packed(FOLDER)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_damaged_file_gives_away_no_tag(caplog, recwarn):
    whole = dicom_bytes(STORED, WindowCenter=1, WindowWidth=9, VOILUTFunction="ZEBEDEE", StudyInstanceUID=SECRET)
    caplog.clear(), recwarn.clear()
    with caplog.at_level(logging.DEBUG):
        for content in (whole, whole[:-3], whole[:200]):
            with pytest.raises(UnreadableImage) as refusal:
                shown(content)
            assert "zebedee" not in str(refusal.value).lower()
    assert (caplog.text, recwarn.list) == ("", [])


def test_a_mixed_folder_loads_without_its_dicom_files_unless_it_asks_for_them():
    write_image("scans/0/a.png"), write_image("scans/1/b.png")
    before = packed(FOLDER).fingerprint
    write_dicom("scans/0/a.dcm"), write_dicom("scans/1/1.2.840.7"), Path("scans/1/NOTES").write_text("none")
    assert packed(FOLDER).fingerprint == before
    assert sum("dicom: true" in reason for _, reason in listed(FOLDER).dropped) == 2
    assert packed(FOLDER | {"dicom": True}).samples.ids == ["0/a", "0/a.dcm", "1/1.2.840.7", "1/b"]


def test_a_table_prefers_other_images_and_skips_dicom_as_before():
    write_image("a.png"), write_image("b.png"), write_dicom("a.dcm"), write_dicom("c.dcm")
    table = {"format": "table", "path": "labels.csv", "size": 8, "skip_unreadable": True}
    Path("labels.csv").write_text("image,label\na,0\nb,1\nc,1")
    with_dicom = packed(table | {"skip_unreadable": False})
    assert with_dicom.samples.ids == packed(table | {"dicom": True}).samples.ids == ["a", "b", "c"]
    skipped = packed(table)
    Path("a.dcm").unlink(), Path("c.dcm").unlink()
    assert (skipped.samples.ids, skipped.fingerprint) == (["a", "b"], packed(table).fingerprint)


def test_patients_come_from_a_tag_even_far_into_the_file_and_a_missing_one_is_named():
    write_dicom("scans/0/a.dcm", PatientID="1"), write_dicom("scans/1/b.dcm", PatientID="2")
    write_dicom("scans/1/c.dcm", PatientID="1", RetrieveURL="x" * 70_000)
    a, b, c = listed(FOLDER | {"group_tag": "PatientID"}).samples.groups
    assert a == c != b
    write_dicom("scans/1/d.dcm")
    with pytest.raises(InputError, match=r"1/d\.dcm: it has no PatientID tag"):
        packed(FOLDER | {"group_tag": "PatientID"})


def test_a_study_of_dicom_files_stores_no_tag_and_its_model_sees_the_same_pixels(home, capfd):
    for patient in range(24):
        for view in "ab":
            tags = {"PatientID": f"{SECRET}{patient}", "PatientName": SECRET}
            write_dicom(f"scans/{patient % 2}/{patient}{view}.dcm", 2000 * (patient % 2), **tags)
    write_dicom("clinic/0/x", PatientID=f"{SECRET}0"), write_dicom("clinic/1/y", 2000, PatientID="another")
    clinic = {"format": "folder", "path": "clinic", "group_tag": "PatientID"}
    scans = FOLDER | {"group_tag": "PatientID", "window": [1500, 3000], "external": {"clinic": clinic}}
    training = {"max_epochs": 12, "lr": 0.01, "batch_size": 8, "patience": None}
    sweep = small_sweep(datasets={"scans": scans}, methods=["nominal"], splits={"count": 1}, training=training)
    described = ordsweep.data(sweep)["scans"]
    assert (described.groups, "it shares 1 group" in " ".join(described.warnings)) == (24, True)
    plan, _ = record_without_ray(sweep, home)
    (model,) = ordsweep.register("small")

    from analysis.results.runs import StoredSweep

    study = StoredSweep(home.client(), "small").graded(plan.rows[0], "mode")[1]
    ids = np.load(home.client().download_artifacts(model.run_id, "test_outputs.npz", "."))["ids"]
    answers = ordsweep.predict(model.uri, "scans").set_index("file").loc[[f"scans/{each}" for each in ids]]
    assert answers[["p_0", "p_1"]].to_numpy() == pytest.approx(study.probabilities, abs=1e-5)
    shutil.rmtree("scans"), shutil.rmtree("clinic")
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"pylibjpeg-openjpeg==" in stored
    assert b"zebedee" not in (stored + repr([described, capfd.readouterr()]).encode()).lower()

import io
import logging
import shutil
import sys
import tracemalloc
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import encaps, pixels, uid
from pydicom.data import get_testdata_file

import ordsweep
from analysis.errors import InputError
from tests.dicom_files import dicom_bytes, write_dicom
from tests.support import listed, packed, record_without_ray, small_sweep, write_image
from trainables.data.preprocessing import Preprocessing, UnreadableImage, decode, prepare

FOLDER = {"format": "folder", "path": "scans", "size": 8}
STORED = np.array([[0, 1000, 1100, 1200, 4000]], dtype=np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [100.5, 0], "WindowWidth": [401, 50]}
SECRET = "Zebedee^77123"


def shown(content, shape=STORED.shape, **settings):
    return prepare(content, Preprocessing(*shape, **{"exact_levels": True} | settings))


def item(**tags):
    holder = pydicom.Dataset()
    holder.update(tags)
    return holder


def table_of_bytes(declared_bits=8, used_bits=8):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, declared_bits])
    table.add_new("LUTData", "OW", (np.arange(4096) * 2**used_bits // 4096).astype("<u2").tobytes())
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
        ({"VOILUTSequence": [table_of_bytes(16, 12)]}, None, [0, 62, 68, 75, 249]),
        ({"VOILUTSequence": [table_of_bytes(12, 16)]}, None, [0, 62, 68, 75, 249]),
        ({"PixelPaddingValue": 4000}, None, [0, 212, 234, 255, 0]),
        ({"PixelPaddingValue": 0, "PixelPaddingRangeLimit": 1000}, None, [0, 0, 0, 9, 255]),
        ({"PixelPaddingValue": 0, "photometric": "MONOCHROME1"}, None, [0, 255, 246, 238, 0]),
        (CT | {"PixelPaddingValue": 4000}, None, [0, 64, 128, 191, 0]),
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


@pytest.mark.parametrize("compression", [None, uid.RLELossless])
def test_colour_comes_back_unchanged(compression):
    colours = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    assert (shown(dicom_bytes(colours, "RGB", compression), (40, 40)) == colours).all()
    frame = encaps.encapsulate([bytes(imagecodecs.jpeg2k_encode(colours, codecformat="j2k", mct=True))])
    content = rewritten(
        dicom_bytes(colours, "RGB"), uid.JPEG2000Lossless, PixelData=frame, PhotometricInterpretation="YBR_RCT"
    )
    assert (shown(content, (40, 40)) == colours).all()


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


def rewritten(content, syntax, **tags):
    file = pydicom.dcmread(io.BytesIO(content))
    file.update(tags)
    file.file_meta.TransferSyntaxUID = syntax
    copy = item(**{element.keyword: element.value for element in file})  # A file that was read keeps its byte order.
    copy.file_meta = file.file_meta
    copy.save_as(written := io.BytesIO(), enforce_file_format=True)
    return written.getvalue()


@pytest.mark.parametrize(
    ("syntax", "encode", "tolerance"),
    [
        (uid.JPEGExtended12Bit, lambda values: imagecodecs.jpeg8_encode(values, 100, bitspersample=12), 1),
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12), 0),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, 0),
        (uid.JPEG2000Lossless, lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k"), 0),
    ],
)
def test_twelve_compressed_bits_come_back_and_half_a_frame_is_refused(syntax, encode, tolerance):
    values = np.random.default_rng(0).integers(0, 4096, (32, 32), dtype=np.uint16)
    plain, frame = dicom_bytes(values, BitsStored=12), bytes(encode(values))
    whole, half = (rewritten(plain, syntax, PixelData=encaps.encapsulate([each])) for each in (frame, frame[:800]))
    assert np.abs(shown(whole, (32, 32)).astype(int) - shown(plain, (32, 32))).max() <= tolerance
    with pytest.raises(UnreadableImage, match="damaged"):
        shown(half, (32, 32))


def test_a_scan_header_may_give_0_for_the_last_coefficient():
    values = np.random.default_rng(0).integers(0, 4096, (32, 32), dtype=np.uint16)
    frame = bytearray(imagecodecs.jpeg8_encode(values, 100, bitspersample=12))
    last_coefficient = frame.index(b"\xff\xda") + 8
    assert frame[last_coefficient] == 63
    frame[last_coefficient] = 0
    plain = dicom_bytes(values, BitsStored=12, WindowCenter=2048, WindowWidth=4096)
    content = rewritten(plain, uid.JPEGExtended12Bit, PixelData=encaps.encapsulate([bytes(frame)]))
    assert shown(content, (32, 32))[..., 0] == pytest.approx(values * (255 / 4095), abs=1)


def test_a_real_12_bit_file_with_that_header_equals_its_corrected_twin():
    names = ("JPEG-lossy.dcm", "JPGExtended.dcm")
    first, second = (shown(Path(get_testdata_file(name, download=False)).read_bytes(), (1024, 256)) for name in names)
    assert np.array_equal(first, second) and np.ptp(first) == 255


@pytest.mark.parametrize(("photometric", "space"), [("YBR_FULL", "YCbCr"), ("YBR_FULL_422", "YCbCr"), ("RGB", "RGB")])
def test_a_12_bit_jpeg_keeps_its_colours(photometric, space):
    colours = np.random.default_rng(0).integers(0, 4096, (16, 16, 3), dtype=np.uint16)
    frame = imagecodecs.jpeg8_encode(
        colours, 100, bitspersample=12, subsampling="444", colorspace="RGB", outcolorspace=space
    )
    tags = {"PixelData": encaps.encapsulate([bytes(frame)]), "PhotometricInterpretation": photometric}
    content = rewritten(dicom_bytes(colours, "RGB", BitsStored=12), uid.JPEGExtended12Bit, **tags)
    assert shown(content, (16, 16)) == pytest.approx(colours * (255 / 4095), abs=1)


def test_deep_ybr_colours_in_lossless_jpeg_are_not_taken_for_rgb():
    colours = np.random.default_rng(0).integers(0, 4096, (16, 16, 3), dtype=np.uint16)
    frame = imagecodecs.jpeg8_encode(
        colours, lossless=True, bitspersample=12, colorspace="YCbCr", outcolorspace="YCbCr"
    )
    tags = {"PixelData": encaps.encapsulate([bytes(frame)]), "PhotometricInterpretation": "YBR_FULL"}
    with pytest.raises(UnreadableImage, match="not supported"):
        shown(rewritten(dicom_bytes(colours, "RGB", BitsStored=12), uid.JPEGLosslessSV1, **tags))


def test_a_progressive_jpeg_comes_back_and_is_refused_without_its_last_scan():
    values = np.random.default_rng(0).integers(0, 256, (32, 32), dtype=np.uint8)
    Image.fromarray(values).save(written := io.BytesIO(), "JPEG", quality=100, progressive=True)
    plain, frame = dicom_bytes(values, WindowCenter=128, WindowWidth=256), written.getvalue()
    whole, part = (
        rewritten(plain, uid.UID("1.2.840.10008.1.2.4.55"), PixelData=encaps.encapsulate([each]))
        for each in (frame, frame[: frame.rindex(b"\xff\xda")])
    )
    assert np.abs(shown(whole, (32, 32))[..., 0] - values.astype(int)).max() <= 1
    with pytest.raises(UnreadableImage, match="damaged"):
        shown(part, (32, 32))


def table_of(entries, first, bits):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    table.add_new("LUTData", *(("US", entries) if isinstance(entries, list) else ("OW", entries.tobytes())))
    return [table]


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_any_modality_table_gives_its_entries(bits, syntax):
    random = np.random.default_rng([bits, len(syntax)])
    order = "<" if syntax.is_little_endian else ">"
    for _ in range(12):
        length, first = 2 * int(random.integers(1, 300)), int(random.integers(-500, 500))
        entries = random.integers(0, 2**bits, length)
        stored = random.integers(max(first - 20, 0) if first >= 0 else first - 20, first + length + 20, (1, 50))
        expected = [entries[min(max(value - first, 0), length - 1)] * 255 / (2**bits - 1) for value in stored[0]]
        forms = [entries.tolist(), entries.astype(f"{order}u2")]
        forms += [entries.astype("u1")] if bits == 8 and order == "<" else []
        kind = "i2" if first < 0 else "u2"
        tags = {
            "ModalityLUTSequence": table_of(
                forms[random.integers(len(forms))], random.choice([first, first % 2**16]).item(), bits
            ),
            "PixelData": stored.astype(order + kind).tobytes(),
            "WindowCenter": 2 ** (bits - 1),
            "WindowWidth": 2**bits,
        }
        content = rewritten(dicom_bytes(stored.astype(kind)), syntax, **tags)
        for exact in (False, True):
            assert shown(content, (1, 50), exact_levels=exact)[0, :, 0] == pytest.approx(expected, abs=0.51)


@pytest.mark.parametrize(
    ("syntax", "declared_bits", "entries"),
    [
        (uid.ExplicitVRLittleEndian, 12, (np.arange(256) * 4095 // 255).astype("<u2")),
        (uid.ExplicitVRLittleEndian, 8, np.arange(256, dtype="<u2")),
        (uid.ExplicitVRLittleEndian, 16, np.arange(256, dtype="<u2")),
        (uid.ExplicitVRLittleEndian, 8, np.arange(256, dtype="u1")),
        (uid.ExplicitVRBigEndian, 16, (np.arange(256) * 256 + 128).astype(">u2")),
    ],
)
def test_a_palette_is_read_in_its_real_depth_and_byte_order(syntax, declared_bits, entries):
    tags = {}
    for colour, table in [("Red", entries), ("Green", entries[::-1]), ("Blue", entries * 0)]:
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, declared_bits]
        tags[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    content = rewritten(dicom_bytes(np.array([[0, 100, 200, 255]], np.uint8), "PALETTE COLOR"), syntax, **tags)
    assert shown(content, (1, 4))[0].tolist() == [[0, 255, 0], [100, 155, 0], [200, 55, 0], [255, 0, 0]]


def test_a_palette_of_bytes_may_have_an_odd_length():
    tags = {}
    for colour, table in [("Red", [10, 20, 255]), ("Green", [3, 2, 1]), ("Blue", [0, 99, 0])]:
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [3, 0, 8]
        tags[f"{colour}PaletteColorLookupTableData"] = bytes([*table, 0])
    content = dicom_bytes(np.array([[0, 1, 2, 3]], np.uint8), "PALETTE COLOR", **tags)
    assert shown(content, (1, 4))[0].tolist() == [[10, 3, 0], [20, 2, 99], [255, 1, 0], [255, 1, 0]]


@pytest.mark.parametrize(("tags", "pixels_change"), [({}, True), (CT, False)])
def test_padding_changes_the_fingerprint_only_if_it_changes_pixels(tags, pixels_change):
    content = dicom_bytes(np.array([[-2000, 1000, 1200]], np.int16), PixelPaddingValue=-2000, **tags)
    write_dicom("scans/0/a.dcm"), write_dicom("scans/1/b.dcm").write_bytes(content)
    assert packed(FOLDER).preprocessing.exact_levels == pixels_change
    assert (shown(content, (1, 3)) != shown(content, (1, 3), exact_levels=False)).any() == pixels_change


@pytest.mark.parametrize(("side", "message"), [(30_000, "more pixels than the limit"), (2, "far more than its image")])
def test_a_deflated_file_is_not_unpacked_beyond_the_limits(side, message, monkeypatch):
    monkeypatch.setattr("trainables.data.preprocessing.MAX_DICOM_TAG_BYTES", 2**16)
    file = pydicom.dcmread(io.BytesIO(dicom_bytes(np.zeros((4000, 4000), np.uint8), Rows=side, Columns=side)))
    file.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    file.save_as(content := io.BytesIO())
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableImage, match=message):
            shown(content.getvalue())
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("package", ["pydicom", "imagecodecs"])
def test_a_missing_package_is_named(package, monkeypatch):
    content = Path(get_testdata_file("MR_small_jpeg_ls_lossless.dcm", download=False)).read_bytes()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UnreadableImage, match=f"pip install {package}"):
        shown(content)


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
    clinic = {"format": "folder", "path": "clinic", "group_tag": "PatientID", "same_patients": True}
    scans = FOLDER | {"group_tag": "PatientID", "window": [1500, 3000], "external": {"clinic": clinic}}
    training = {"max_epochs": 12, "lr": 0.01, "batch_size": 8, "patience": None}
    sweep = small_sweep(datasets={"scans": scans}, methods=["nominal"], splits={"count": 1}, training=training)
    described = ordsweep.data(sweep)["scans"]
    plan, _ = record_without_ray(sweep, home)
    assert (described.groups, plan.datasets["scans"].external["clinic"].counts) == (24, [0, 1])
    (model,) = ordsweep.register("small")

    from analysis.stored.runs import StoredSweep

    study = StoredSweep(home.client(), "small").decided(plan.rows[0], "test_outputs.npz")
    rows = np.load(home.client().download_artifacts(model.run_id, "test_outputs.npz", "."))["ids"]
    ids = np.array(listed(FOLDER).samples.ids)[rows.astype(int)]
    answers = ordsweep.predict(model.uri, "scans").set_index("file").loc[[f"scans/{each}" for each in ids]]
    assert answers[["p_0", "p_1"]].to_numpy() == pytest.approx(study.probabilities, abs=1e-5)
    shutil.rmtree("scans"), shutil.rmtree("clinic")
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"pydicom==" in stored and b"imagecodecs==" in stored
    assert b"zebedee" not in (stored + repr([described, capfd.readouterr()]).encode()).lower()


@pytest.mark.parametrize(
    ("name", "kind", "intercept", "first", "length"),
    [
        ("VOILUTSequence", "u2", -1024, -1024, 4096),
        ("VOILUTSequence", "i2", 42048, 40000, 4096),
        ("ModalityLUTSequence", "i2", 0, -32768, 65536),
    ],
)
def test_a_table_starts_at_its_first_input_whatever_the_sign(name, kind, intercept, first, length):
    stored = (first - intercept + np.array([[0, 1, 2, 3]]) * (length - 1) // 3).astype(kind)
    tags = {name: table_of(np.linspace(0, 65535, length).astype("<u2"), first, 16)}
    tags |= {"RescaleSlope": 1, "RescaleIntercept": intercept} if intercept else {}
    content = rewritten(dicom_bytes(stored), uid.ImplicitVRLittleEndian, **tags)
    assert shown(content, (1, 4))[0, :, 0].tolist() == [0, 85, 170, 255]
    assert shown(content, (1, 4), exact_levels=False)[0, :, 0].tolist() != [0, 85, 170, 255]


def cells_in_a_file(cells, syntax, is_signed, **tags):
    """Return a file of these 16-bit cells, with a window over 12 bits. Its JPEG formats have 16 bits and no sign."""
    cells = np.array([cells]).astype(np.uint16)
    window = {"WindowCenter": 0 if is_signed else 2048, "WindowWidth": 4096}
    content = dicom_bytes(cells, compression=syntax if syntax == uid.RLELossless else None, **window)
    encoders = {
        uid.JPEGLSLossless: imagecodecs.jpegls_encode,
        uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k"),
        uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=16),
    }
    if syntax in encoders:
        tags["PixelData"] = encaps.encapsulate([bytes(encoders[syntax](cells))])
    return rewritten(content, syntax, **{"BitsStored": 12, "PixelRepresentation": int(is_signed)} | tags)


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    "syntax",
    [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.JPEGLosslessSV1],
)
def test_values_are_read_from_the_bits_that_end_at_the_high_bit(syntax, is_signed):
    values = np.array([0, 803, 3212, 4095]) - 2048 * is_signed
    bits = values % 4096
    layouts = [(bits, 11), (values, 11), (bits * 4, 13), (bits * 16, 15), (bits * 16 + 1, 15)]
    mislabelled = [(bits, 15), (values, 15), (values, 12), (values, 16), (values, None)]
    for cells, high_bit in layouts + mislabelled:
        content, effects = cells_in_a_file(cells, syntax, is_signed, HighBit=high_bit), set()
        now = np.asarray(decode(content, Preprocessing(1, 4, exact_levels=True), effects))
        assert now[0, :, 0].tolist() == [0, 50, 200, 255], (cells, high_bit)
        assert ("exact_levels" in effects) == (now != shown(content, (1, 4), exact_levels=False)).any()


@pytest.mark.parametrize(
    ("syntax", "tags"),
    [(uid.ExplicitVRLittleEndian, {"BitsStored": 16, "HighBit": 11}), (uid.JPEGLSLossless, {"HighBit": 11})],
)
def test_values_that_contradict_the_tags_for_their_bits_are_refused(syntax, tags):
    content = cells_in_a_file([0, 1, 4095, 9000], syntax, True, **tags)
    with pytest.raises(UnreadableImage, match="HighBit"):
        shown(content, (1, 4))
    assert shown(content, (1, 4), exact_levels=False).any()
    assert shown(rewritten(content, syntax, BitsStored=16, HighBit=15), (1, 4)).any()

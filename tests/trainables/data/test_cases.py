"""Files are joined into cases, and packed case after case. No case is divided, mixed up or used in part."""

import io
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from analysis.errors import InputError
from tests.dicom_files import write_dicom
from tests.support import listed, packed, write_image
from trainables.data.copies import duplicate_sets
from trainables.data.formats.builtin import FORMATS
from trainables.data.opening import open_cases
from trainables.data.packing import pack, without_rows
from trainables.data.patients import find_patients, name_patients
from trainables.data.preprocessing import Preprocessing, prepare
from trainables.data.samples import Hashes

SIZES = {"a": 3, "b": 1, "c": 2, "d": 2}
FEATURES = {"size": None, "features": True, "case_column": None}


def rows_of(sizes=SIZES, **columns):
    """Write the images of these cases, whose grades alternate, and return their table."""
    rows = [
        {"image": write_image(f"{case}{number}.png").name, "case": case, "label": position % 2}
        for position, (case, size) in enumerate(sizes.items())
        for number in range(size)
    ]
    return pd.DataFrame(rows).assign(**columns)


def saved(rows, **keys):
    rows.to_csv("labels.csv", index=False)
    return {"format": "table", "path": "labels.csv", "size": 8, "case_column": "case"} | keys


def slides(arrays, **keys):
    for number, array in enumerate(arrays):
        np.save(f"s{number}.npy", array)
    rows = pd.DataFrame({"image": [f"s{number}.npy" for number in range(len(arrays))]})
    return saved(rows.assign(label=rows.index % 2), **FEATURES | keys)


def tiles(*counts, width=5):
    random = np.random.default_rng(0)
    return [random.normal(size=(count, width)).astype(np.float32) for count in counts]


def pixels_of(*files):
    return [prepare(Path(f"{file}.png").read_bytes(), Preprocessing(8, 8)) for file in files]


def refusal(settings):
    with pytest.raises(InputError) as error:
        packed(settings)
    return str(error.value)


@pytest.mark.parametrize("seed", range(4))
def test_any_table_gives_each_case_its_own_images_and_worst_grade_whatever_the_order_of_rows(seed, monkeypatch):
    monkeypatch.setattr("trainables.data.packing.BYTES_MOVED_AT_ONCE", 100)
    random = np.random.default_rng(seed)
    rows = rows_of(dict.fromkeys("abcdefgh", 3)).sample(18, random_state=seed)
    rows["case"] = random.choice(list("pqrstuv"), len(rows))  # A case's files are not neighbours by name.
    rows["label"] = np.where(rows.case < "r", 0, random.integers(0, 3, len(rows)))
    dataset = packed(saved(rows, case_label="max"))
    assert packed(saved(rows[::-1], case_label="max")).fingerprint == dataset.fingerprint
    left_out = random.choice(len(dataset.samples), 2, replace=False).tolist()
    fewer = without_rows(dataset, left_out, Path("cache"))
    assert (dataset.samples.ids, len(fewer.samples)) == (sorted(set(rows.case)), len(dataset.samples) - 2)
    for each in (dataset, fewer):
        offsets = each.samples.offsets
        assert (each.folder / "images.uint8").stat().st_size == offsets[-1] * 8 * 8 * 3
        for row, case in enumerate(each.samples.ids):
            own = rows[rows.case == case]
            files = sorted(own.image.str.removesuffix(".png"))
            assert (each.samples.files[row], each.samples.labels[row]) == (files, own.label.max())
            assert np.array_equal(each.images[offsets[row] : offsets[row + 1]], pixels_of(*files))


def test_the_fingerprint_knows_which_images_make_a_case_and_single_images_have_no_such_fields():
    rows = rows_of()
    regrouped = rows.assign(case=list("aacbccdd"))
    assert packed(saved(rows)).fingerprint != packed(saved(regrouped)).fingerprint
    single = packed(saved(rows, case_column=None, group_column=None)).samples
    assert set(single.identity()) == {"ids", "labels", "n_classes", "groups", "parts", "digests"}


@pytest.mark.parametrize(
    "column, values, keys",
    [
        ("grade", [0, 0, 1, 1, 0, 0, 1, 1], {"label_column": "grade"}),
        ("patient", list("ppqrsstt"), {"group_column": "patient", "case_label": "max"}),
        ("part", ["train"] * 2 + ["test"] * 6, {"split_column": "part"}),
        ("fold", [1, 1, 2, 2, 1, 1, 2, 2], {"fold_column": "fold"}),
        ("site", list("xxyyyyyy"), {"attributes": ["site"]}),
    ],
)
def test_rows_of_one_case_must_agree(column, values, keys):
    message = refusal(saved(rows_of(**{column: values}), **keys))
    assert message.startswith("labels.csv, row 4: the case 'a'") and column in message and "row 2" in message


def test_a_name_that_patients_share_is_refused_until_the_patient_is_part_of_it():
    rows = rows_of(patient=list("ppppqqqq"), side=["left"] * 3 + ["right"] + ["left"] * 2 + ["right"] * 2)
    rows = rows.drop(columns="case").assign(sex=list("ffffmmmm"))
    assert "the case 'left' has the patient 'q'" in refusal(saved(rows, case_column="side", group_column="patient"))
    assert "group_column: patient" in refusal(saved(rows, case_column="side"))
    listing = listed(saved(rows, case_column=["patient", "side"], attributes=["sex"]))
    assert listing.attributes == {"sex": {"p/left": "f", "p/right": "f", "q/left": "m", "q/right": "m"}}
    assert listing.samples.groups == list("ppqq")
    unsure = rows.rename(columns={"patient": "pid"})
    assert "'pid' may name the patients" in refusal(saved(unsure, case_column=["pid", "side"]))


@pytest.mark.parametrize(
    "names, expected",
    [
        (["a", "a", "", "b", "c", "c", "d", "d"], "row 4: 'a2.png' has no case"),
        (["7", "7", "007", "b", "c", "c", "d", "d"], "'007' and '7'"),
        (["7", "7", "\uff17", "b", "c", "c", "d", "d"], "'7' and '\uff17'"),
        (["a", "a", "A", "b", "c", "c", "d", "d"], "'A' and 'a'"),
        (["1.2E+11"] * 3 + ["b", "c", "c", "d", "d"], "spreadsheet"),
    ],
)
def test_names_that_do_not_tell_the_cases_apart_are_refused(names, expected):
    assert expected in refusal(saved(rows_of(case=names)))


def test_one_image_cannot_be_in_two_cases():
    rows = rows_of()
    assert "has the case 'c' here" in refusal(saved(pd.concat([rows, rows[:1].assign(case="c")])))


def test_two_sites_that_number_their_patients_alike_are_not_joined():
    rows = rows_of(site=["north"] * 4 + ["south"] * 4, patient=[1, 1, 1, 2, 2, 2, 1, 1])
    for site, own in rows.groupby("site"):
        own.to_csv(f"{site}.csv", index=False)
    settings = {"format": "table", "tables": ["north.csv", "south.csv"], "case_label": "max"}
    assert "the case '1' has the table 'south.csv'" in refusal(settings | {"case_column": "patient"})
    samples = listed(settings | {"case_column": ["site", "patient"]}).samples
    assert (samples.sizes, samples.labels.tolist()) == ([3, 1, 2, 2], [0, 1, 1, 0])


def test_a_table_with_a_column_for_each_view_is_listed_once_for_each():
    rows_of({"a": 2, "b": 2})
    Path("wide.csv").write_text("knee,front,side,label\na,a0,a1,0\nb,b0,b1,1\n")
    tables = {view: {"path": "wide.csv", "image_column": view} for view in ("front", "side")}
    dataset = packed({"format": "table", "tables": tables, "case_column": "knee", "size": 8})
    assert dataset.samples.sizes == [2, 2] and np.array_equal(dataset.images, pixels_of("a0", "a1", "b0", "b1"))


def test_a_case_may_lie_in_two_shards_of_one_table():
    rows = rows_of().assign(image=lambda rows: [Path(name).read_bytes() for name in rows.image])
    Path("shards").mkdir()
    for number, own in enumerate([rows[:2], rows[2:]]):
        own.to_parquet(f"shards/train-0000{number}-of-00002.parquet", index=False)
    assert packed({"format": "table", "path": "shards", "size": 8, "case_column": "case"}).samples.sizes == [3, 1, 2, 2]


def test_an_entry_of_exclude_that_names_both_a_case_and_an_image_is_refused():
    rows = pd.DataFrame({"image": [f"{n}.png" for n in range(6)], "case": [1, 1, 2, 2, 7, 5]})
    rows["label"] = [0, 0, 1, 1, 0, 1]
    assert "'2' could be the case or the image '2.png'" in refusal(saved(rows, exclude=["2"]))
    assert listed(saved(rows, exclude=["2.png", "7", "5"])).samples.files == [["0", "1"], ["3"]]
    assert listed(slides(tiles(1, 1, 1), exclude=["s2"])).samples.ids == ["s0.npy", "s1.npy"]


def test_a_pattern_names_cases_alike_in_a_folder_and_in_its_archive():
    with zipfile.ZipFile("scans.zip", "w") as archive:
        for name in ["0/p1/L_1", "0/p1/L_2", "1/p1/R_1", "1/p2/L_1", "1/p2/L_2"]:
            archive.write(write_image(f"scans/{name}.png"))
    settings = {"format": "folder", "case_pattern": r"^\d/(\w+)/([LR])_", "group_pattern": r"^\d/(\w+)/"}
    for path in ("scans", "scans.zip"):
        samples = listed(settings | {"path": path}).samples
        assert (samples.ids, samples.sizes) == (["p1/L", "p1/R", "p2/L"], [2, 1, 2])
        assert (samples.groups, samples.labels.tolist()) == (["p1", "p1", "p2"], [0, 1, 1])


def test_dicom_tags_name_each_cases_patient_and_a_case_of_two_patients_is_refused():
    rows = rows_of().assign(image=lambda rows: rows.image.str.replace("png", "dcm"))
    for image, patient in zip(rows.image, "ppppqqrr", strict=True):
        write_dicom(image, PatientID=f"secret-{patient}")
    assert find_patients(packed(saved(rows)).samples).tolist() == [0, 0, 1, 2]
    Path("c0.dcm").write_bytes(Path("c0.dcm").read_bytes()[:200])
    assert packed(saved(rows, skip_unreadable=True)).samples.ids == ["a", "b", "d"]
    write_dicom("a1.dcm", PatientID="secret-r")
    assert "the case 'a' has the patient" in (message := refusal(saved(rows))) and "secret" not in message


def test_images_inside_parquet_make_cases_only_if_their_rows_are_consecutive():
    rows = rows_of().assign(image=lambda rows: [Path(name).read_bytes() for name in rows.image])
    settings = {"format": "table", "path": "a.parquet", "size": 8, "case_column": "case"}
    rows.to_parquet("a.parquet")
    assert np.array_equal(packed(settings).images[3:6], pixels_of("b0", "c0", "c1"))
    rows.iloc[[0, 3, 1, 2, 4, 5, 6, 7]].to_parquet("a.parquet")
    assert "consecutive" in refusal(settings)


@pytest.mark.parametrize("grade", ["", "ungradable"])
def test_a_case_is_never_graded_by_only_some_of_its_images(grade):
    rows = rows_of(label=[0, grade, 0, 1, 0, 0, grade, grade])
    listing = listed(saved(rows, case_label="max", drop_labels=[grade]))
    assert (listing.samples.ids, listing.problems, len(listing.dropped)) == (["b", "c"], [], 5)


def test_a_missing_grade_within_a_case_is_an_error_unless_its_row_is_excluded():
    rows = rows_of(label=[0, "", 0, 1, 0, 0, 1, 1])
    assert refusal(saved(rows)).startswith("labels.csv, row 3: it has no grade")
    assert packed(saved(rows, exclude=["a1", "d"])).samples.files == [["a0", "a2"], ["b0"], ["c0", "c1"]]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"no picture")])
@pytest.mark.parametrize("file, others", [("a1", ["a0", "a2"]), ("d1", ["d0"])])
def test_an_unreadable_image_takes_its_whole_case_out(damage, file, others):
    rows = rows_of()
    damage(Path(f"{file}.png"))
    assert f"{file}.png" in refusal(saved(rows))
    settings = saved(rows, skip_unreadable=True)
    dataset, unreadable, lost = pack(FORMATS["table"](**settings), listed(settings), Path("cache"))
    assert (len(unreadable), [where for where, _ in lost]) == (1, others)
    whole = packed(saved(rows[rows.case != file[0]]), Path("other cache"))
    assert dataset.fingerprint == whole.fingerprint
    assert (dataset.folder / "images.uint8").read_bytes() == (whole.folder / "images.uint8").read_bytes()


def test_one_shared_image_joins_patients_but_a_blank_one_does_not():
    rows = rows_of()
    for name in ("a0", "c0", "d0"):
        Image.new("RGB", (12, 10), "white").save(f"{name}.png")
    assert name_patients(packed(saved(rows)).samples).tolist() == list("abcd")
    Image.open("a1.png").save("d1.png", compress_level=0)
    shutil.copy("b0.png", "c1.png")
    samples = packed(saved(rows, duplicates="drop")).samples
    assert (name_patients(samples).tolist(), duplicate_sets(samples)) == (list("abba"), [])


def test_a_case_with_the_same_images_in_another_order_is_a_copy():
    rows = rows_of({"a": 2, "b": 1, "c": 2, "d": 3})
    shutil.copy("a0.png", "c1.png")
    shutil.copy("a1.png", "c0.png")
    dataset = packed(saved(rows, duplicates="drop"))
    assert np.array_equal(dataset.images, pixels_of("a0", "a1", "b0", "d0", "d1", "d2"))


def test_opening_cases_for_a_model_gives_their_files_and_the_hashes_that_packing_stores():
    settings = saved(rows_of())
    listing, samples = listed(settings), packed(settings).samples
    opened = open_cases(listing.samples, listing.find_images(), Preprocessing(99, 99), model_code={})
    cases = [list(files) for files in opened]
    assert [file.content for file in cases[2]] == [Path(name).read_bytes() for name in ("c0.png", "c1.png")]
    hashed = listing.samples.with_hashes([Hashes.of_case([file.hashes for file in files]) for files in cases])
    assert hashed.to_json() == samples.to_json()


def test_features_are_packed_as_they_are_and_only_whole_files_are_copies():
    arrays = tiles(3, 1, 4)
    arrays += [arrays[0][::-1].astype(np.float64), np.concatenate([arrays[1], arrays[2][:1]])]
    dataset = packed(slides(arrays))
    assert (dataset.samples.sizes, dataset.images.dtype) == ([3, 1, 4, 3, 2], np.float32)
    assert np.array_equal(dataset.images, np.concatenate(arrays))
    assert find_patients(dataset.samples).tolist() == [0, 1, 2, 0, 3]


def test_features_of_another_width_are_refused_by_name_even_with_skip_unreadable():
    message = refusal(slides([*tiles(2, 2), *tiles(2, width=7)], skip_unreadable=True))
    assert "s2.npy has 7 features" in message and " 5 " in message


def test_the_width_comes_from_the_first_readable_file():
    settings = slides(tiles(1, 2, 3), skip_unreadable=True)
    Path("s0.npy").write_bytes(b"nothing")
    assert packed(settings).images.shape == (5, 5)
    for name in ("s1.npy", "s2.npy"):
        Path(name).unlink()
    assert "s0.npy is not a file of features" in refusal(settings)


def test_volumes_that_share_blank_slices_stay_apart_and_a_case_may_have_several():
    random = np.random.default_rng(0)
    for number in range(4):
        voxels = np.pad(random.uniform(1, 2, (4, 4, 2)), [(0, 0), (0, 0), (2, 2)]).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"v{number}.nii")
    rows = pd.DataFrame({"image": [f"v{n}.nii" for n in range(4)], "case": list("aabc"), "label": [0, 0, 1, 1]})
    dataset = packed(saved(rows, size=[6, 4, 4]))
    assert (dataset.samples.sizes, dataset.images.shape) == ([12, 6, 6], (24, 4, 4, 3))
    assert not dataset.images[::6].any() and find_patients(dataset.samples).tolist() == [0, 1, 2]
    assert dataset.fingerprint != packed(saved(rows, size=[6, 4, 4], resize="crop")).fingerprint


def test_a_case_past_the_limits_is_refused(monkeypatch):
    rows = pd.DataFrame({"image": [f"absent{n}.png" for n in range(700)], "case": ["a"] * 699 + ["b"]})
    (problem,) = listed(saved(rows.assign(label=[0] * 699 + [1]), size=2048)).problems
    assert "the case 'a' has 699 images" in problem
    monkeypatch.setattr("trainables.data.source.MAX_IMAGES_IN_CASE", 3)
    assert packed(slides(tiles(3, 3))).samples.sizes == [3, 3]
    assert "has 4 images" in refusal(slides(tiles(3, 4)))


def test_memory_does_not_grow_with_the_number_of_cases_or_of_their_files():
    file = io.BytesIO()
    np.save(file, one := tiles(256, width=256)[0])
    for number in range(100):
        Path(f"s{number}.npy").write_bytes(file.getvalue())
    rows = pd.DataFrame({"image": [f"s{n}.npy" for n in range(100)], "case": ["big"] * 50 + [*map(str, range(50))]})
    settings = saved(rows.assign(label=[0] * 50 + [1] * 50), size=None, features=True)
    listing = listed(settings)
    tracemalloc.start()
    try:
        pack(FORMATS["table"](**settings), listing, Path("cache"))
        assert tracemalloc.get_traced_memory()[1] < 30 * one.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"features": True, "size": 8}, "Remove `size`"),
        ({"spacing": [1, 1, 1], "size": 8}, "`spacing` is for volumes"),
        ({"spacing": [1, 0, 1], "size": [8, 8, 8]}, "greater than 0"),
        ({"size": [8, 8, 8, 8]}, "at most 3"),
        ({"size": [8, 8, 8], "fundus": "crop"}, "Remove `fundus`"),
        ({"case_column": "case", "case_pattern": "."}, "not both"),
        ({"case_pattern": "("}, "not a valid regular expression"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(keys, expected):
    with pytest.raises(ValueError, match=expected):
        FORMATS["table"](format="table", path="labels.csv", **keys)


def test_case_label_without_cases_is_refused():
    settings = saved(rows_of(), case_column=None, group_column=None, case_label="max")
    assert "`case_label` needs" in refusal(settings)

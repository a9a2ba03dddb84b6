import shutil
from pathlib import Path

import numpy as np
import pytest

from analysis.errors import InputError
from orchestrator.planning.datasets import DatasetPreparation
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import listed, packed, small_sweep, write_image
from tests.volume_files import nifti_bytes, noise, write_volume
from trainables.data.files.folders import LocalFolder
from trainables.data.formats import image_files
from trainables.data.formats.volume_files import list_files

SIZE = {"size": [5, 6, 7], "resize": "stretch", "window": [127.5, 255]}
TABLE = {"format": "table", "path": "labels.csv", "images": "scans"} | SIZE
FOLDER = {"format": "folder", "path": "scans"} | SIZE
NPZ = {"format": "npz", "path": "scans.npz"}
VOLUMES = [noise(seed) // 4 for seed in range(4)]


def write_table(*names):
    Path("labels.csv").write_text("image,label\n" + "".join(f"{name},{row % 2}\n" for row, name in enumerate(names)))


def volumes_of(dataset):
    return dataset.images[..., 0].reshape(-1, 5, 6, 7)


def test_a_table_names_files_and_the_folders_of_series():
    for name, voxels in zip(["a.nii.gz", "b.dcm", "c", "d/study.one/1.2.840.5"], VOLUMES, strict=True):
        write_volume(f"scans/{name}", voxels)
    write_image("scans/a.png")
    for other in ("DICOMDIR", "VERSION", "notes.txt"):
        Path("scans/c", other).write_text("no slice")
    write_table("A", "b", "c/", "d")
    assert np.array_equal(volumes_of(packed(TABLE | {"group_tag": None})), VOLUMES)

    write_volume("scans/d/study.one/scout", VOLUMES[0])
    with pytest.raises(InputError, match=r"row 5.*could be d/study\.one/1\.2\.840\.5, d/study\.one/scout"):
        packed(TABLE | {"group_tag": None})


def test_a_folder_of_classes_holds_volumes_of_any_kind_also_in_an_archive():
    for name, voxels in zip(["0/a.nii.gz", "0/b", "1/c.dcm", "1/d.dcm"], VOLUMES, strict=True):
        write_volume(f"scans/{name}", voxels)
    Path("scans/0/LICENSE").write_text("no slice")
    assert [where for where, _ in listed(FOLDER).dropped] == ["0/LICENSE"]
    for folder, names in (("scans/0", ["a.nii.gz", "b"]), ("scans/0/b", [""])):
        assert list_files(LocalFolder(Path(folder)), "volume")[0] == names
    dataset = packed(FOLDER)
    assert dataset.samples.labels.tolist() == [0, 0, 1, 1] and np.array_equal(volumes_of(dataset), VOLUMES)
    assert packed(FOLDER | {"path": shutil.make_archive("all", "zip", ".", "scans")}).fingerprint == dataset.fingerprint


def test_a_series_is_known_by_its_content_and_refused_by_name(monkeypatch):
    for name, voxels in zip("abc", VOLUMES, strict=False):
        write_volume(f"scans/{name}", voxels)
    write_table(*"abc")
    fingerprint = packed(TABLE).fingerprint
    Path("scans/c/IM7").rename("scans/c/renamed.dcm")
    assert packed(TABLE).fingerprint == fingerprint
    Path("scans/c/renamed.dcm").write_text("lost")
    with pytest.raises(InputError, match=r"row 4: c holds renamed\.dcm"):
        packed(TABLE)
    Path("scans/c/renamed.dcm").unlink()
    with pytest.raises(InputError, match="row 4: c lacks a slice"):
        packed(TABLE)
    assert packed(TABLE | {"skip_unreadable": True}).samples.ids == ["a", "b"]
    monkeypatch.setattr(image_files, "MAX_SERIES_BYTES", 100)
    with pytest.raises(InputError, match="a is larger than the limit"):
        packed(TABLE, Path("other cache"))


def test_the_tags_of_series_name_their_patients():
    for name, voxels, patient in zip(["a", "b.dcm", "c", "d"], VOLUMES, ["x07", "x7", "y", "z"], strict=True):
        write_volume(f"scans/{name}", voxels, PatientID=patient)
    Path("scans/a/ABOUT").write_text("no slice")
    write_table(*"abcd")
    groups = listed(TABLE).samples.groups
    assert groups[0] == groups[1] and len(set(groups)) == 3 and all(name.startswith("patient-") for name in groups)


def test_arrays_are_volumes_only_where_there_are_no_scans():
    for name, voxels in zip(["0/a", "1/b"], VOLUMES, strict=False):
        np.save(write_image(f"scans/{name}.png").with_suffix(".npy"), voxels)
    write_table("a", "b")
    for settings in (TABLE, FOLDER):
        assert np.array_equal(volumes_of(packed(settings)), VOLUMES[:2])
    write_volume("scans/0/a.dcm", VOLUMES[2])
    write_volume("scans/1/b.nii.gz", VOLUMES[3])
    for settings in (TABLE, FOLDER):
        assert np.array_equal(volumes_of(packed(settings)), VOLUMES[2:])


def test_masks_beside_their_scans_are_not_taken_for_cases():
    for grade in range(2):
        scan = noise(grade, (10, 10, 10))
        write_volume(f"scans/{grade}/{grade}.nii.gz", scan)
        write_volume(f"scans/{grade}/{grade}_mask.nii.gz", scan // 400)
    with pytest.raises(InputError, match=r"as masks do.*0_mask"):
        packed(FOLDER | {"skip_unreadable": True})
    for left_out in (["*_mask*"], ["0/0.nii.gz", "1/1.nii.gz"]):
        assert len(packed(FOLDER | {"exclude": left_out}).samples) == 2


def test_a_series_and_its_nifti_file_are_copies():
    for name, voxels in zip(["0/a", "0/b.nii.gz", "1/c"], [VOLUMES[0], VOLUMES[0], VOLUMES[1]], strict=True):
        write_volume(f"scans/{name}", voxels)
    assert len(packed(FOLDER | {"duplicates": "drop"}).samples) == 2


def test_a_study_has_one_default_window_which_its_models_keep():
    def stored(path, **external):
        sets = {key: {"format": "folder", "path": path} for key, path in external.items()}
        settings = {"format": "folder", "path": path, "size": [5, 6, 7], "skip_unreadable": True, "external": sets}
        preparation = DatasetPreparation(load_sweep(small_sweep(datasets={"scans": settings})), Path("cache"))
        preparation.pack()
        return preparation.datasets["scans"].stored().preprocessing

    for number in range(20):
        write_volume(f"all/lungs/{number % 2}/{number}.nii.gz", noise(number, lowest=-1000))
        write_volume(f"all/knees/{number % 2}/k{number}.nii.gz", noise(number))
    chosen = [(each.get("window"), each.get("own_range")) for each in map(stored, ("all/lungs", "all/knees"))]
    assert chosen == [([0, 2000], None), (None, True)]
    with pytest.raises(InputError, match=r"external set other.*`window"):
        stored("all/lungs", other="all/knees")
    write_volume("all/lungs/1/liver.nii.gz", noise())
    with pytest.raises(InputError, match=r"liver.*`window"):
        stored("all/lungs")


def test_the_plane_reaches_the_packed_slices_the_external_sets_and_the_stored_plan():
    for number in range(40):
        file = write_volume(f"{'scans' if number < 36 else 'other'}/{number % 2}/{number}.nii.gz", VOLUMES[0])
        file.write_bytes(nifti_bytes(noise(number, (6, 7, 5)) // 4, (0.5, 0.5, 4)))
    with pytest.raises(InputError, match=r"0\.nii\.gz.*thick sagittal.*`plane: sagittal`"):
        packed(FOLDER)
    settings = FOLDER | {"plane": "sagittal"}
    assert np.array_equal(volumes_of(packed(settings))[0, 2], noise(0, (6, 7, 5))[::-1, :, 2] // 4)
    settings["external"] = {"other": {"format": "folder", "path": "other"}}
    preparation = DatasetPreparation(load_sweep(small_sweep(datasets={"scans": settings})), Path("cache"))
    preparation.pack()
    assert preparation.datasets["scans"].stored().preprocessing["plane"] == "sagittal"


@pytest.mark.parametrize("settings", [TABLE, FOLDER])
def test_volumes_that_are_read_as_pictures_point_to_size(settings):
    write_table(*(write_volume(f"scans/{grade}/a.nii.gz", noise(grade)).relative_to("scans") for grade in range(2)))
    with pytest.raises(InputError, match=r"size: \[depth"):
        packed(settings | {"size": 8})


def test_files_of_features_are_found_beside_their_thumbnails():
    for grade in range(2):
        np.save(write_image(f"scans/{grade}/slide{grade}.jpg").with_suffix(".npy"), np.full((3 + grade, 16), 0.5))
    write_table("slide0", "slide1")
    for settings in (TABLE, FOLDER):
        keys = {key: value for key, value in settings.items() if key not in SIZE}
        assert packed(keys | {"features": True}).samples.sizes == [3, 4]


@pytest.mark.parametrize(
    "array", [np.uint8(VOLUMES), np.uint8(VOLUMES)[..., None], np.asfortranarray(VOLUMES), np.float32(VOLUMES)]
)
def test_arrays_of_volumes_need_no_size(array):
    labels = np.array([[0], [1]])
    np.savez("scans.npz", train_images=array[:2], train_labels=labels, test_images=array[2:], test_labels=labels)
    dataset = packed(NPZ if array.dtype == np.uint8 else NPZ | {"window": SIZE["window"]})
    assert dataset.samples.sizes == [5] * 4 and np.array_equal(volumes_of(dataset), VOLUMES)


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 8, 8), None), ((8, 8, 8), 8), ((8, 8, 3), [8, 8, 3]), ((8, 8, 8, 3), [8, 8, 8])]
)
def test_channels_are_never_taken_for_slices(shape, size):
    np.savez("scans.npz", images=np.zeros((2, *shape), np.uint8), labels=[0, 1])
    with pytest.raises(InputError, match="has shape"):
        listed(NPZ | {"size": size})

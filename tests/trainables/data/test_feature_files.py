import io
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml

import ordsweep
from analysis.errors import InputError
from tests.cases import one_tells_features
from tests.support import CHECKOUT, files_holding, packed, record_without_ray, write_image
from trainables.data.feature_files import open_features, read_features
from trainables.data.preprocessing import Preprocessing

TILES = np.random.default_rng(0).normal(size=(5, 12)).astype(np.float16).astype(np.float32)
COORDS = np.arange(10).reshape(5, 2)


def hdf5(fill):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        fill(file)
    return buffer.getvalue()


def trident(rows, encoder="uni_v1"):
    """Trident and CLAM both write an array that can grow, with a chunk for each row."""

    def fill(file):
        array = file.create_dataset(
            "features", data=rows, maxshape=(None, *rows.shape[1:]), chunks=(1, *rows.shape[1:])
        )
        array.attrs.update(name="Jane Doe", encoder=encoder)
        file["coords"] = COORDS

    return hdf5(fill)


def stamp(rows, extractor="ctranspath"):
    def fill(file):
        file.update(coords=COORDS.astype(np.float32), feats=rows.astype(np.float16))
        file.attrs.update(extractor=extractor, feat_type="tile")

    return hdf5(fill)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def pt(saved, **options):
    torch.save(saved, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def rezipped(content, change=lambda member: member, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)))
    return buffer.getvalue()


WRITERS = {
    "Trident's .h5": trident,
    "STAMP's .h5": stamp,
    "a compressed .h5": lambda rows: hdf5(lambda file: file.create_dataset("feats", data=rows, compression="gzip")),
    "CLAM's .pt": lambda rows: pt(torch.from_numpy(rows)),
    "CLAM's .pt before torch 1.6": lambda rows: pt(torch.from_numpy(rows), _use_new_zipfile_serialization=False),
    "Trident's .pt": pt,
    "Trident's .pt under NumPy 1": lambda rows: rezipped(pt(rows), lambda part: part.replace(b"._core.", b".core.")),
    "a dictionary": lambda rows: pt({"coords": COORDS, "features": torch.tensor(rows, requires_grad=True)}),
    "a batch of one": lambda rows: pt(torch.from_numpy(rows)[None].half()),
    ".npy": npy,
    ".npy by column, big-endian": lambda rows: npy(np.asfortranarray(rows.astype(">f8"))),
    "an array": lambda rows: rows.astype(np.float64),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_layout_gives_the_numbers_that_were_saved(write):
    random = np.random.default_rng(1)
    for shape in [(1, 7), (7, 1), *random.integers(1, 40, (4, 2))]:
        tiles = random.normal(size=shape).astype(np.float16).astype(np.float32)
        rows = read_features(write(tiles), Preprocessing(1, 1, features=shape[1]))
        assert rows.dtype == np.float32 and rows.flags.c_contiguous
        assert np.array_equal(rows, tiles)


def test_one_vector_for_a_whole_slide_is_one_tile():
    assert np.array_equal(open_features(trident(TILES[0])).rows, TILES[:1])


def test_bfloat16_is_read():
    assert open_features(pt(torch.tensor([[1.5, -3.0]], dtype=torch.bfloat16))).rows.tolist() == [[1.5, -3.0]]


@pytest.mark.parametrize("write", [trident, stamp])
def test_features_of_another_width_or_extractor_are_refused(write):
    settings = Preprocessing(1, 1, features=12, extractor=open_features(write(TILES, "uni")).extractor)
    assert "uni" not in str(settings)
    for content in (write(TILES, "uni"), write(TILES, np.bytes_("uni")), write(TILES, "None"), npy(TILES)):
        read_features(content, settings)
    with pytest.raises(ValueError, match="another extractor"):
        read_features(write(TILES, "resnet50"), settings)
    with pytest.raises(ValueError, match="has 11 features for each tile, but 12"):
        read_features(write(TILES[:, 1:], "uni"), settings)


def half_written(file, **options):
    file.create_dataset("features", (5, 12), "f4", chunks=(1, 12), **options)[:3] = TILES[:3]


REFUSED = {
    "is empty": [b""],
    "no HDF5": [b"1,2\n3,4", pickle.dumps(TILES)],
    "has no tiles": [trident(TILES[:0]), pt(np.empty(0, np.float32)), npy(TILES[:0])],
    "not tiles x features": [npy(np.stack([TILES, TILES])), npy(np.float32(1))],
    "in 1 of its 2 tiles": [npy(np.array([[0, each], [0, 0]])) for each in (np.nan, np.inf, 1e300)],
    "whole numbers": [npy(COORDS), pt(torch.from_numpy(COORDS)), trident(COORDS)],
    "text or objects": [npy(np.array({"features": TILES})), npy(np.array(["a"]))],
    "cuts the tiles": [hdf5(lambda file: file.update(coords=COORDS))],
    "no array named": [hdf5(lambda file: file.update({"Jane Doe": TILES})), pt({"Jane Doe": TILES})],
    "both": [hdf5(lambda file: file.update(features=TILES, feats=TILES))],
    "never written": [hdf5(half_written), hdf5(lambda file: half_written(file, compression="gzip"))],
    "more data": [npy(TILES) + npy(TILES)],
    "neither a tensor": [pt([torch.zeros(3)])],
    "compressed": [rezipped(pt(TILES), compression=zipfile.ZIP_DEFLATED)],
    "The limits are": [
        hdf5(lambda file: file.create_dataset("features", (10**9, 768), "f4", chunks=(1, 768))),
        pt(torch.zeros(1, dtype=torch.float16).expand(400_000, 16_000)),
        npy(np.zeros(20_000)),
    ],
    "a link or a group": [
        hdf5(lambda file: file.update(features=h5py.ExternalLink("other.h5", "features"))),
        hdf5(lambda file: file.create_dataset("features", (5, 12), "f4", external=[("other.raw", 0, 240)])),
        hdf5(lambda file: file.create_group("features")),
    ],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_not_one_slides_features_is_refused(reason):
    for content in REFUSED[reason]:
        with pytest.raises(ValueError, match=reason) as refusal:
            open_features(content)
        assert "Jane" not in str(refusal.value)


@pytest.mark.parametrize("write", [trident, stamp, npy, pt, WRITERS["CLAM's .pt before torch 1.6"]])
def test_a_file_that_is_cut_short_is_refused(write):
    content = write(TILES)
    for length in np.linspace(1, len(content) - 1, 20, dtype=int):
        with pytest.raises(ValueError, match=r"^is "):
            open_features(content[:length])


def test_no_code_in_a_file_is_run():
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    objects = np.array([MakesFolder()])
    for content in (pt(MakesFolder()), pt(objects), npy(objects), pt(objects, _use_new_zipfile_serialization=False)):
        with pytest.raises(ValueError, match="objects"):
            open_features(content)
    assert not Path("made").exists()


def test_threads_can_read_together_and_leave_torch_as_strict_as_it_was():
    allowed = set(torch.serialization.get_safe_globals())
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(each.rows, TILES) for each in pool.map(open_features, [pt(TILES)] * 64))
    assert set(torch.serialization.get_safe_globals()) == allowed


def slides(*contents, **keys):
    for number, content in enumerate(contents):
        Path(f"{number}.h5").write_bytes(content)
    Path("slides.csv").write_text("image,label\n" + "".join(f"{n},{n % 2}\n" for n in range(len(contents))))
    return {"format": "table", "path": "slides.csv", "features": True} | keys


def test_a_slide_without_tissue_can_be_skipped_but_not_one_from_another_extractor():
    contents = [trident(TILES[:0]), trident(TILES), trident(TILES + 1)]
    with pytest.raises(InputError, match=r"0\.h5 has no tiles"):
        packed(slides(*contents))
    assert np.array_equal(packed(slides(*contents, skip_unreadable=True)).images, np.concatenate([TILES, TILES + 1]))
    with pytest.raises(InputError, match=r"3\.h5 says .* another extractor"):
        packed(slides(*contents, trident(TILES + 2, "resnet50"), skip_unreadable=True))


def test_extractors_are_compared_even_if_the_first_file_names_none():
    contents = [trident(TILES, "None"), trident(TILES + 1), trident(TILES + 2, "None")]
    assert packed(slides(*contents)).preprocessing.extractor == open_features(contents[1]).extractor
    with pytest.raises(InputError, match="'1' and '3' name different extractors"):
        packed(slides(*contents, trident(TILES + 3, "resnet50"), skip_unreadable=True))


def test_a_row_may_name_the_slides_own_file():
    settings = slides(trident(TILES), trident(TILES + 1))
    Path("1.ndpi.npy").write_bytes(npy(TILES + 2))
    Path("slides.csv").write_text("image,label\n0.svs,0\n1.ndpi,1\n")
    assert np.array_equal(packed(settings).images, np.concatenate([TILES, TILES + 2]))


def test_files_of_features_have_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr("trainables.data.files.folders.MAX_FILE_BYTES", 100)
    settings = slides(stamp(TILES), stamp(TILES + 1))
    assert packed(settings).samples.sizes == [5, 5]
    monkeypatch.setattr("trainables.data.files.folders.MAX_FEATURES_BYTES", 100)
    with pytest.raises(InputError, match="larger than the limit"):
        packed(settings, Path("other cache"))


@pytest.mark.long
def test_the_guides_sweep_learns_from_stamps_files(home):
    section = (CHECKOUT / "docs/cases.md").read_text().split("## Features of slides")[1]
    sweep = yaml.safe_load(section.split("```")[1].removeprefix("yaml")) | {"methods": ["obd"], "splits": {"count": 1}}
    cases, labels, _ = one_tells_features(n_cases=160, n_images=6, n_features=8, step=4)
    (folder := Path("features_uni_v1")).mkdir()
    for number, tiles in enumerate(cases):
        (folder / f"biopsy.{number}.h5").write_bytes(stamp(tiles, "secret-extractor"))
        write_image(folder / f"biopsy.{number}.jpg")
    rows = [f"biopsy.{number},p{number // 2},{label}" for number, label in enumerate(labels)]
    Path("slides.csv").write_text("\n".join(["slide,patient,isup", *rows]))
    record_without_ray(sweep, home)
    runs = ordsweep.report("biopsies", home=home.folder).tables["runs"]
    assert len(runs) == 2 and runs.qwk.min() > 0.6
    assert not files_holding("secret-extractor", home.folder)

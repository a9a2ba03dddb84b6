import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from analysis.errors import InputError
from analysis.tables.read import read_table
from tests.support import listed, packed, single_images, write_image

WORDS = ["none", "mild", "severe"]
TABLE = {"format": "table", "size": 8}


def write_shard(path, numbers, name="h{}.png", names=None, labels=None, **columns):
    """Image n has the grade n % 3. `name=None` writes plain bytes, and `names` are as Hugging Face stores them."""
    cells = [write_image(f"plain/{n % 3}/h{n}.png").read_bytes() for n in numbers]
    if name is not None:
        cells = [{"bytes": cell, "path": name.format(n)} for n, cell in zip(numbers, cells, strict=True)]
    labels = labels or [names.index(WORDS[n % 3]) if names else n % 3 for n in numbers]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": cells, "label": labels, **columns}, metadata=metadata), path, row_group_size=4)


def label_of_each_picture(dataset):
    return dict(zip(dataset.samples.pictures, dataset.samples.labels.tolist(), strict=True))


def as_in_class_folders():
    return label_of_each_picture(packed({"format": "folder", "path": "plain", "size": 8}))


@pytest.mark.parametrize(
    ("name", "first_id"), [("h{}.png", "h0"), ("same.png", "row_2"), ("", "row_2"), (None, "row_2")]
)
def test_images_inside_parquet_are_those_of_the_files(name, first_id):
    write_shard("train.parquet", range(9), name)
    dataset = packed(TABLE | {"path": "train.parquet"})
    assert label_of_each_picture(dataset) == as_in_class_folders()
    assert (dataset.samples.counts.tolist(), dataset.samples.ids[0]) == ([3, 3, 3], first_id)


@pytest.mark.parametrize("seed", range(3))
def test_each_image_keeps_its_label_and_part_however_the_shards_are_cut(seed):
    random = np.random.default_rng(seed)
    shards = np.split(random.permutation(30), sorted(random.choice(range(1, 30), 2, replace=False)))
    withheld = set(random.choice(30, 6).tolist())
    for file, numbers in zip(
        ["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], shards, strict=True
    ):
        labels = [-1 if n in withheld else sorted(WORDS).index(WORDS[n % 3]) for n in numbers]
        write_shard(f"hub/data/{file}.parquet", numbers.tolist(), names=sorted(WORDS), labels=labels)
    dataset = packed(TABLE | {"path": "hub", "classes": WORDS})
    assert label_of_each_picture(dataset).items() <= as_in_class_folders().items()
    parts = {
        int(each.rpartition("/h")[2]): part
        for each, part in zip(dataset.samples.ids, dataset.samples.parts, strict=True)
    }
    assert parts == {n: "test" if n in shards[0] else "train" for n in set(range(30)) - withheld}


def test_the_numbers_of_named_classes_do_not_order_them():
    write_shard("a.parquet", range(6), names=sorted(WORDS))
    with pytest.raises(InputError, match=r"words \(none, mild, severe\)"):
        listed(TABLE | {"path": "a.parquet"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train-00000-of-00002"], "1 files for the 2 shards"),
        (["full/train-00000-of-00001", "small/train-00000-of-00001"], "several folders"),
        (["train-00000-of-00001", "extra-00000-of-00001"], "part_names"),
        (["knees-train", "knees-test"], "part_names"),
        (["trainset", "testset"], "part_names"),
    ],
)
def test_shards_that_are_not_one_whole_dataset_are_refused(files, message):
    for file in files:
        write_shard(f"hub/{file}.parquet", range(3))
    with pytest.raises(InputError, match=message):
        packed(TABLE | {"path": "hub"})
    if message == "part_names":
        words = {"extra": "test", "knees-train": "train", "knees-test": "test", "trainset": "train", "testset": "test"}
        assert packed(TABLE | {"path": "hub", "part_names": words}).samples.parts == ["test"] * 3 + ["train"] * 3


def test_a_damaged_or_absent_image_is_named_by_its_row_and_cells_may_only_point_to_files():
    good = [write_image(f"h{n}.png").read_bytes() for n in range(2)]
    pq.write_table(pa.table({"image": [None, b"junk" * 10**5, *good], "label": [0, 1, 0, 1]}), "a.parquet")
    with pytest.raises(InputError, match=r"(?s)row 2.*row 3") as refusal:
        packed(TABLE | {"path": "a.parquet"})
    assert len(str(refusal.value)) < 500
    cells = pa.array([{"path": f"h{n}.png"} for n in range(2)], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    pq.write_table(pa.table({"image": cells, "label": [0, 1]}), "b.parquet")
    pointing, skipping = (
        packed(TABLE | {"path": "b.parquet"}),
        packed(TABLE | {"path": "a.parquet", "skip_unreadable": True}),
    )
    assert label_of_each_picture(pointing) == label_of_each_picture(skipping)


def write_metadata(part, numbers):
    lines = [json.dumps({"file_name": write_image(f"hub/{part}/h{n}.png").name, "label": n % 3}) for n in numbers]
    Path(f"hub/{part}/metadata.jsonl").write_text("\r\n".join(lines), "utf-8-sig")


def test_metadata_files_are_read_alone_or_for_each_part():
    write_metadata("train", range(9))
    write_metadata("test", range(3))
    assert packed(TABLE | {"path": "hub/train/metadata.jsonl"}).samples.labels.tolist() == [0, 1, 2] * 3
    assert packed(TABLE | {"path": "hub"}).samples.parts == ["test"] * 3 + ["train"] * 9


def test_json_lines_may_differ_in_their_keys_and_a_broken_one_is_named():
    table = read_table(b'{"a": "007", "b": null}\n\n{"c": [1, 2], "a": 2.5}\n', ["a", "c"], name="t")
    assert table.to_dict("index") == {1: {"a": "007", "b": "", "c": ""}, 3: {"a": "2.5", "b": "", "c": "[1, 2]"}}
    with pytest.raises(InputError, match="row 2"):
        read_table(b'{"a": 1}\n{"a": ', ["a"], name="t")
    with pytest.raises(InputError, match="JSON Lines"):
        read_table(b'[\n  {\n "a": 1}]', ["a"], name="t")


@pytest.mark.parametrize("path", ["shards", "shards/test-00000-of-00001.parquet", "hub", "hub/test/metadata.jsonl"])
def test_evaluate_reads_these_layouts(path):
    from orchestrator.models.labelled_sets import read_labelled

    write_metadata("test", range(6))
    write_shard("shards/test-00000-of-00001.parquet", range(6), names=sorted(WORDS))
    (found,) = read_labelled(path, None, single_images(WORDS if "shards" in path else list("012")), Path("cache")).sets
    assert found.samples.labels.tolist() == [0, 1, 2] * 2
    assert [image.read()[1] for image in found.images.iterate()] == [
        Path(f"hub/test/h{n}.png").read_bytes() for n in range(6)
    ]


@pytest.mark.parametrize("row", ["{},0", "c,{}"])
def test_a_message_shows_only_a_piece_of_a_huge_cell(row):
    Path("labels.csv").write_text("image,label\na,0\nb,1\n" + row.format("x" * 10**6))
    with pytest.raises(InputError) as refusal:
        packed(TABLE | {"path": "labels.csv"})
    assert 0 < len(re.findall("x", str(refusal.value))) < 200


def write_plain_table(path, names, numbers=range(6)):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    columns = {"image": [write_image(f"h{n}.png").name for n in numbers], "label": [n % 3 for n in numbers]}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path)
    return TABLE | {"path": path}


@pytest.mark.parametrize("path", ["a.parquet", "a.pq"])
@pytest.mark.parametrize("keys", [{}, {"classes": WORDS}, {"classes": ["low", "medium", "high"]}, {"bins": [1]}])
def test_numbers_that_follow_the_alphabet_need_their_order_stated(path, keys):
    table = write_plain_table(path, sorted(WORDS))
    with pytest.raises(InputError, match="0 is mild") as refusal:
        listed(table | keys)
    by_name, by_number = map(json.loads, re.findall("`classes: (.*?)`", str(refusal.value)))
    if keys.get("classes") == WORDS:
        assert listed(table | {"classes": by_name}).samples.labels.tolist() == [1, 0, 2] * 2
    settled = packed(table | {"classes": by_number})
    assert settled.fingerprint == packed(write_plain_table(path, WORDS)).fingerprint


@pytest.mark.parametrize(
    ("names", "classes", "is_refused"),
    [
        (["grade 0", "grade 1", "grade 2"], None, False),
        (["1", "10", "2"], None, True),
        (["0", "10", "2"], "0..10", True),
        (["1", "2", "3"], None, False),
        (["a", "b", "c"], ["a", "b", "c"], False),
        (["severe", "mild", "none"], WORDS, True),
    ],
)
def test_numbers_are_kept_if_their_names_agree(names, classes, is_refused):
    table = write_plain_table("a.parquet", names) | {"classes": classes}
    if is_refused:
        with pytest.raises(InputError, match="order"):
            listed(table)
    else:
        assert listed(table).samples.labels.tolist() == [0, 1, 2] * 2


def test_the_names_are_heeded_in_a_zipped_table_and_bins_do_not_cut_their_codes():
    write_plain_table("a.parquet", sorted(WORDS))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.parquet")
    with pytest.raises(InputError, match="0 is mild"):
        listed(TABLE | {"path": "a.zip"})
    with pytest.raises(InputError, match="0 is 1"):
        listed(write_plain_table("a.parquet", ["1", "2", "3"]) | {"bins": [2]})


@pytest.mark.parametrize("classes", [WORDS, list("012")])
def test_a_models_classes_do_not_vouch_for_numbers_that_follow_the_alphabet(classes):
    from analysis.studies.model_options import LabelOptions
    from orchestrator.models.labelled_sets import read_labelled

    write_plain_table("a.parquet", sorted(WORDS))
    with pytest.raises(InputError, match="0 is mild"):
        read_labelled("a.parquet", LabelOptions(), single_images(classes), Path("cache"))
    (found,) = read_labelled("a.parquet", LabelOptions(classes=list("102")), single_images(classes), Path("cache")).sets
    assert found.samples.labels.tolist() == [1, 0, 2] * 2


def test_tables_must_number_their_classes_alike():
    write_plain_table("a.parquet", WORDS)
    write_plain_table("b.parquet", sorted(WORDS), range(6, 9))
    with pytest.raises(InputError, match="differently"):
        listed(TABLE | {"tables": ["a.parquet", "b.parquet"], "classes": [0, 1, 2]})


def test_a_dataset_uploaded_as_one_part_may_name_its_parts_in_a_column():
    write_shard("hub/train-00000-of-00001.parquet", range(6), split=["train"] * 3 + ["test"] * 3)
    assert "split_column: split" in listed(TABLE | {"path": "hub"}).keys_for_parts


def test_the_image_column_is_found_among_empty_columns_and_masks():
    good, masks = ([write_image(f"{kind}{n}.png").read_bytes() for n in range(2)] for kind in "hm")
    columns = {"": [None] * 2, "note": [None] * 2, "mask": masks, "Image": good, "other": masks, "label": [0, 1]}
    pq.write_table(pa.table(columns), "a.parquet")
    assert [image.read()[1] for image in listed(TABLE | {"path": "a.parquet"}).find_images().iterate()] == good


@pytest.mark.parametrize("keys", [{}, {"group_tag": None}, {"group_column": "who"}])
def test_dicom_inside_parquet_needs_a_word_on_its_patients(keys):
    cells = [bytes(128) + b"DICM" + bytes([n]) for n in range(2)]
    pq.write_table(pa.table({"image": cells, "label": [0, 1], "who": ["a", "b"]}), "a.parquet")
    table = TABLE | {"path": "a.parquet", "skip_unreadable": True}
    with pytest.raises(InputError, match="not read from their tags"):
        packed(table | keys)
    settled = listed(table | {"group_tag": None, "group_column": "who"})
    assert [image.read()[1] for image in settled.find_images().iterate()] == cells

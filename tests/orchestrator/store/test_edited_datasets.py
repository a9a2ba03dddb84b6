"""After an edit, only new images are decoded and computed, and the result is that of a new home."""

import io
import os
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.store.features import FeatureStore, WantedFeatures, wanted_features
from orchestrator.store.home import Home
from orchestrator.store.storage import S3Storage, cached_key, shard_key
from tests.released.record import FOLDER
from tests.support import FROZEN_TINY, packed, trial_for, write_image
from tests.volume_files import noise, write_volume
from trainables.data import opening
from trainables.features.extraction import Extractor, feature_sets, trunk_size
from trainables.features.feature_set import Shard, to_bytes

CPU = torch.device("cpu")


class Study:
    """A table of files, in which each file's content is a seed."""

    def __init__(self, home, are_volumes=False, are_cases=False, trunk="tiny", **settings):
        self.home, self.are_volumes, self.are_cases = home, are_volumes, are_cases
        self.entry = FROZEN_TINY | {"name": trunk, "views": 1}
        self.settings = {"format": "table", "path": "labels.csv", "size": [4, 8, 8] if are_volumes else 8} | settings
        if are_cases:
            self.settings |= {"case_column": "case", "case_label": "max"}
        self.files = {f"f{number}": (number, number % 2) for number in range(8)}  # the seed and the label, by name

    def pack(self, cache=None):
        shutil.rmtree("scans", ignore_errors=True)
        rows = ["image,label" + ",case" * self.are_cases]
        for name, (seed, label) in self.files.items():
            if self.are_volumes:
                path = write_volume(f"scans/{name}.nii.gz", noise(seed))
            else:
                path = write_image(f"scans/{name}.png", seed)
            rows.append(f"{path},{label}" + f",c{int(name[1:]) // 2}" * self.are_cases)
        Path("labels.csv").write_text("\n".join(rows))
        return packed(self.settings, cache or self.home.datasets)

    def wanted(self, dataset):
        trial = trial_for(dataset, self.entry, augment={"rotate": 20, "brightness": 0.3})
        size, depth = trunk_size(trial, dataset.preprocessing), dataset.preprocessing.depth
        n_rows = len(dataset.images) // (depth if len(size) == 3 else 1)
        return [WantedFeatures(each, n_rows, size, depth) for each in feature_sets(trial)]

    def compute(self, *datasets, home=None):
        """Store the features, and check them against the trunk's own. Return how many files each set computed."""
        home, extractor = home or self.home, Extractor(datasets[0].find, CPU)
        store, needs = FeatureStore(home), [wanted for each in datasets for wanted in self.wanted(each)]
        missing = list(map(store.missing_shards, needs))
        for shard in (shard for shards in missing for shard in shards):
            home.storage.put(shard_key(shard.id), io.BytesIO(to_bytes(extractor.compute(shard))))
        for wanted in reversed(needs):
            assert store.finish(wanted)
            stored = np.load(io.BytesIO(home.storage.read(cached_key(wanted.features.file))))
            whole = Shard(wanted.features, wanted.size, range(wanted.n_images), wanted.depth)
            np.testing.assert_allclose(stored, extractor.compute(whole), atol=1e-5)
        assert home.storage.keys("checkpoints/") == []
        rows_per_file = needs[0].n_images // datasets[0].samples.n_files
        return [sum(len(shard.rows) for shard in shards) // rows_per_file for shards in missing]

    def add(self, name="f00", seed=100):
        self.files[name] = seed, 0
        return self.pack()


@pytest.fixture
def decoded(monkeypatch):
    digests, open_file = [], opening.open_file
    monkeypatch.setattr(opening, "open_file", lambda digest, *rest: digests.append(digest) or open_file(digest, *rest))
    return digests


@pytest.mark.parametrize(
    "kind",
    [{}, {"are_cases": True}, {"are_volumes": True}, {"are_volumes": True, "are_cases": True, "trunk": "tiny_3d"}],
    ids=str,
)
def test_random_edits_cost_only_the_new_files_and_give_what_a_new_home_does(kind, decoded, monkeypatch):
    monkeypatch.setattr("trainables.features.feature_set.MAX_ROWS_PER_SHARD", 2)
    study, chance, seen = Study(Home(), **kind), random.Random(str(kind)), set()
    unused = iter(chance.sample(range(8, 100), 90))
    for step in range(4):
        seeds = {seed for seed, _ in study.files.values()}
        decoded.clear()
        dataset = study.pack()
        assert [len(decoded), *study.compute(dataset)] == [len(seeds - seen)] * 3
        fresh = study.pack(Path(f"fresh {step}"))
        assert (dataset.fingerprint, dataset.samples.to_json()) == (fresh.fingerprint, fresh.samples.to_json())
        assert np.array_equal(dataset.images, fresh.images)

        seen |= seeds
        files = study.files
        relabelled, renamed, removed, changed = chance.sample(sorted(files), 4)
        files[relabelled] = files[relabelled][0], 1 - files[relabelled][1]
        files[f"f{next(unused)}"] = files.pop(renamed)
        del files[removed]
        if step:
            files[changed] = next(unused), 1
            files |= {f"f{next(unused)}": (next(unused), 0) for _ in range(chance.randint(1, 3))}


def test_datasets_that_are_asked_for_together_compute_a_shared_image_once():
    study = Study(Home())
    assert study.compute(study.pack(), study.add()) == [8, 8, 1, 1]


def test_the_same_bytes_in_another_shape_are_other_images():
    study = Study(Home())
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8 * 16 * 3), dtype=np.uint8)
    for shape in ((8, 16), (16, 8)):
        np.savez("d.npz", images=pixels.reshape(8, *shape, 3), labels=np.arange(8) % 2)
        assert study.compute(packed({"format": "npz", "path": "d.npz"}, study.home.datasets)) == [8, 8]


def overwrite_start(path):
    with path.open("r+b") as file:
        file.write(b"\xff" * 30)


@pytest.mark.parametrize(
    ("pattern", "damage", "n_decoded", "n_computed"),
    [
        ("*/*.notes", overwrite_start, 2, 1),
        ("*/*.notes", lambda path: os.truncate(path, 10), 9, 1),
        ("*/images.uint8", overwrite_start, 2, 2),
        ("*/images.uint8", lambda path: os.truncate(path, 200), 8, 9),
        ("features/*/*.npy", lambda path: os.truncate(path, 200), 1, 9),
        ("*/dataset.json", lambda path: path.with_name("hashes-v1.npy").write_text("nonsense"), 1, 1),
    ],
)
def test_what_is_damaged_is_not_copied(pattern, damage, n_decoded, n_computed, decoded):
    study = Study(Home())
    study.compute(study.pack())
    for path in list(study.home.datasets.glob(pattern)):
        damage(path)
    decoded.clear()
    dataset = study.add()
    assert [len(decoded), *study.compute(dataset)] == [n_decoded, n_computed, n_computed]
    assert np.array_equal(dataset.images, study.pack(Path("fresh")).images)


def test_other_settings_or_another_decoder_decode_everything(decoded, monkeypatch):
    Study(Home()).pack()
    Study(Home(), resize="stretch").pack()
    monkeypatch.setattr("trainables.data.decoded_files._code_version", lambda: ["later"])
    Study(Home()).pack()
    assert len(decoded) == 24


def test_files_are_found_behind_a_dropped_copy_and_an_unreadable_case(decoded):
    study = Study(Home(), are_cases=True, duplicates="drop", skip_unreadable=True)
    study.files |= {"f2": (0, 0), "f3": (1, 1), "f8": (8, 0), "f9": (9, 0)}
    study.pack(Path("elsewhere"))
    Path("scans/f5.png").write_text("no picture")
    assert packed(study.settings, study.home.datasets).samples.ids == ["c0", "c3", "c4"]
    decoded.clear()
    assert study.pack().samples.ids == ["c0", "c2", "c3", "c4"] and len(decoded) == 2


@pytest.mark.long
def test_a_head_node_copies_features_with_nothing_on_its_own_disk(aws):
    aws.client("s3").create_bucket(Bucket="bucket")
    study, bucket = Study(Home()), S3Storage("s3://bucket/study", "us-east-1")
    for dataset, n_computed in [(study.pack(), 8), (study.add(), 1)]:
        for name in ("images.uint8", "dataset.json"):
            bucket.upload_cached(study.home.datasets, f"{dataset.fingerprint}/{name}")
        assert study.compute(dataset, home=Home("head", bucket=bucket)) == [n_computed] * 2
    assert not Path("head/datasets").exists()


def test_features_of_release_0_2_0_are_copied():
    with tarfile.open(FOLDER / "0.2.0/frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    home, table = Home(), Path("eyes/labels.csv")
    stored = [np.load(file) for file in home.datasets.glob("features/v1/*.npy")]
    heading, _, *rows = table.read_text().splitlines()
    table.write_text("\n".join([heading, *rows]))
    plan = prepare(ordsweep.load_sweep("sweep.yaml"), home.datasets).plan
    (wanted,) = wanted_features(plan.trials[0].trial, *plan.datasets.values(), external=())
    assert FeatureStore(home).finish(wanted)
    assert np.array_equal(np.load(home.datasets / wanted.features.file), max(stored, key=len)[1:])

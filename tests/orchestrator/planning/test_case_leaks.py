"""One image that two cases share is a leak, within a dataset and between it and an external set."""

import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest

from analysis.errors import InputError
from orchestrator.planning.datasets import DatasetPreparation
from orchestrator.planning.plan import prepare
from orchestrator.planning.safe_splits import SHARES_AN_IMAGE
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import PackedImages
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import small_sweep, write_image
from trainables.training.network import Network


def table(name, files, **columns):
    """A case for each list of files, with alternating grades."""
    cases = pd.DataFrame({"image": files, "case": [f"{name}-{n:02}" for n in range(len(files))]}).assign(**columns)
    cases.assign(label=cases.index % 2).explode("image").to_csv(f"{name}.csv", index=False)
    return {"format": "table", "path": f"{name}.csv", "case_column": "case"}


def pictures(name="secret", n=20, **columns):
    files = [[write_image(f"{name}{case}{view}.png").name for view in "ab"] for case in range(n)]
    return table(name, files, **columns)


def features(name, width):
    for case in range(8):
        np.save(f"{name}{case}.npy", np.random.default_rng(list(f"{name}{case}".encode())).normal(size=(3, width)))
    return table(name, [[f"{name}{case}.npy"] for case in range(8)])


def prepared(dataset, cache=Path("cache"), **splits):
    sweep = load_sweep(small_sweep(datasets={"d": dataset}, splits=splits or {"count": 1}))
    (preparation := DatasetPreparation(sweep, cache)).pack()
    return preparation.datasets["d"]


@pytest.fixture
def leaky():
    """Cases 16 to 19 are tested. One of the two images of case 16 is also in case 0."""
    dataset = pictures(part=["train"] * 12 + ["val"] * 4 + ["test"] * 4) | {"split_column": "part", "size": 8}
    shutil.copy("secret0a.png", "secret16b.png")
    return dataset


def test_a_case_that_shares_one_image_with_a_scored_case_is_not_trained_on(leaky):
    dataset = prepared(leaky, official=True)
    stored = dataset.stored()
    assert dataset.splits()[0].train.tolist() == list(range(1, 12))
    assert (stored.taken_out_of_training, stored.duplicate_leak) == ({SHARES_AN_IMAGE: 1}, 0)
    assert (sum(stored.counts), stored.n_images, stored.groups) == (20, 40, 19)
    assert "secret-00 = secret-16" in dataset.findings()[0] and "secret" not in stored.model_dump_json()
    for split in prepared(leaky, official=False, folds=4).splits():
        assert (0 in split.test, 0 in split.train) == (16 in split.test, 16 in split.train)


def test_a_leak_of_one_image_that_the_user_keeps_is_measured(leaky):
    assert prepared(leaky, official=True, grouped=False).stored().duplicate_leak == 1 / 4


def test_an_external_case_with_one_of_the_datasets_images_is_not_scored():
    settings = pictures() | {"size": 8, "external": {"clinic": pictures("other", 4)}}
    before = np.array(prepared(settings).external["clinic"].packed.images)
    shutil.copy("secret3a.png", "other1b.png")
    external = prepared(settings).external["clinic"]
    assert [where for where, _ in external.dropped] == ["other1a", "other1b"]
    assert external.stored_facts()["exclusions"] == {external.dropped[0].reason: 2}
    assert np.array_equal(external.packed.images, before[[0, 1, 4, 5, 6, 7]])


def test_without_patients_an_external_case_of_the_same_name_may_be_the_same_case():
    settings, clinic = pictures() | {"size": 8}, pictures("other", 4, case=["secret-7", "x", "y", "z"])
    with pytest.raises(InputError, match="same_patients"):
        prepared(settings | {"external": {"clinic": clinic}})
    for same, n_scored in ((True, 3), (False, 4)):
        dataset = prepared(settings | {"external": {"clinic": clinic | {"same_patients": same}}})
        assert len(dataset.external["clinic"].samples) == n_scored


def test_an_external_set_must_be_of_its_datasets_kind():
    cases, single = pictures(n=4), pictures("other", 4) | {"case_column": None, "group_column": None}
    slides = features("slide", 5) | {"features": True}
    assert prepared(slides | {"external": {"clinic": features("alike", 5)}}).external["clinic"].samples.sizes == [3] * 8
    for dataset, external, expected in [
        (cases, single, "its dataset grades cases"),
        (single, cases, "its dataset grades single images"),
        (slides, features("wider", 6), "have 6 features .* have 5"),
        (slides, cases, "No file of features"),
        (cases | {"size": [2, 8, 8]}, features("slide", 5), "slide0"),
    ]:
        with pytest.raises(InputError, match=f"(?s)external set clinic: .*{expected}"):
            prepared(dataset | {"external": {"clinic": external}})


def test_an_external_set_must_join_its_slides_if_its_dataset_does():
    slides = features("slide", 5) | {"features": True}
    table("slide", [[f"slide{case}.npy", f"slide{case + 4}.npy"] for case in range(4)])
    clinic = features("other", 5)
    with pytest.raises(InputError, match="its dataset grades cases"):
        prepared(slides | {"external": {"clinic": clinic | {"case_column": None, "group_column": None}}})
    (caution,) = prepared(slides | {"external": {"clinic": clinic}}).external["clinic"].cautions()
    assert caution.startswith("8 of its 8 cases")


def test_an_extractor_that_only_later_files_name_is_stored_and_compared_with_an_external_sets():
    def named(name, extractor):
        for case in range(12):
            with h5py.File(f"{name}{case}.h5", "w") as file:
                file["feats"] = np.random.default_rng(list(f"{name}{case}".encode())).normal(size=(3, 5))
                file.attrs.update({"extractor": extractor} if case else {})
        return table(name, [[f"{name}{case}.h5"] for case in range(12)])

    slides = named("slide", "uni") | {"features": True}
    assert prepared(slides | {"external": {"clinic": named("same", "uni")}}).stored().preprocessing["extractor"]
    with pytest.raises(InputError, match=r"external set clinic: .* another extractor"):
        prepared(slides | {"external": {"clinic": named("other", "resnet50")}})


def test_a_trunk_that_has_seen_a_file_or_the_name_of_a_scored_case_is_refused():
    def planned(dataset, **keys):
        sweep = small_sweep(datasets={"d": dataset | {"size": 8}}, architectures=[{"name": "tiny", **keys}])
        return prepare(load_sweep(sweep | {"splits": {"folds": 2}}), Path("cache"))

    trial = planned(pictures(n=12)).plan.trials[0].trial
    Path("own.safetensors").write_bytes(Network(trial, 2, (8, 8)).to_safetensors())
    assert planned(pictures("other", 12), weights="own.safetensors").n_trials
    other_views = pictures("view", 12, case=[f"secret-{n}" for n in range(12)])
    with pytest.raises(InputError, match="with the names of 6 whom"):
        planned(other_views, weights="own.safetensors")
    assert planned(other_views, weights="own.safetensors", weights_unseen=True).n_trials
    half_seen = table("half", [[f"secret{n}a.png", f"other{n}b.png"] for n in range(12)])
    with pytest.raises(InputError, match="on 6 of the cases"):
        planned(half_seen, weights="own.safetensors", weights_unseen=True)


def test_a_caution_counts_the_volumes_of_which_spacing_cuts_much_away():
    for case, depth in enumerate([4, 4, 5, 8, 4, 16]):
        voxels = np.random.default_rng(case).uniform(size=(4, 4, depth)).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"v{case}.nii")
    settings = table("secret", [[f"v{case}.nii"] for case in range(6)]) | {"size": [4, 4, 4]}
    assert prepared(settings).cut_volumes() == []
    caution = prepared(settings | {"spacing": [1, 1, 1]}).cautions()[0]
    assert "2 of its 6 cases" in caution and "75%" in caution


def test_a_home_shows_a_case_by_its_own_images():
    home = Home("home")
    packed = prepared(pictures(n=4) | {"size": 8}, home.datasets).packed
    picture = PackedImages.find(home, packed.fingerprint).picture_of("secret-02")
    assert np.array_equal([picture[:, :8], picture[:, -8:]], packed.images[4:6])

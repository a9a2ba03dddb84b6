"""`pool`, `images_per_case` and the architecture `none` in a sweep file."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from analysis.errors import InputError
from orchestrator.planning.plan import prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.features import wanted_features
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import FROZEN_TINY, small_sweep

PICTURES = {"format": "synthetic", "patients": 30, "size": 8}
VOLUMES = PICTURES | {"size": [4, 8, 8]}
SLIDES = {"format": "table", "path": "slides.csv", "features": True}


@pytest.fixture(autouse=True)
def slides():
    for number in range(20):
        np.save(f"{number}.npy", np.random.default_rng(number).normal(size=(2 + number, 5)).astype(np.float32))
    Path("slides.csv").write_text("image,label\n" + "".join(f"{n}.npy,{n % 2}\n" for n in range(20)))


def prepared(datasets, architectures, **changes):
    sweep = small_sweep(datasets={f"set{n}": each for n, each in enumerate(datasets)}, architectures=architectures)
    return prepare(load_sweep(sweep | {"methods": ["nominal"], "splits": {"count": 1}} | changes), Path("cache"))


def test_poolings_get_their_own_names_and_trials_also_when_tuned():
    entries = [
        "none",
        {"architecture": "none", "pool": "worst"},
        {"name": "top", "architecture": "none", "pool": "max"},
    ]
    plan = prepared([SLIDES], entries, tune={"training": {"lr": [0.1, 0.01]}}).plan
    expected = {("none", "mean"), ("none (worst)", "worst"), ("top", "max")}
    for trials in (plan.trials, resolve_plan(plan, None).to_tune):
        assert {(each.row.architecture, each.trial.pool) for each in trials} == expected
        assert all(each.trial.frozen and not each.trial.weights for each in trials)


def test_the_mean_is_in_a_trial_only_where_there_is_something_to_pool():
    written, unwritten = (
        prepared([PICTURES, VOLUMES], [entry]).plan for entry in ({"name": "tiny", "pool": "mean"}, "tiny")
    )
    assert [each.trial.pool for each in written.trials] == [None, "mean"]
    assert written.trials == unwritten.trials


@pytest.mark.parametrize(("name", "rows_per_case"), [("tiny", 4), ("tiny_3d", 1)])
def test_a_frozen_trunk_gives_a_row_for_each_slice_or_volume(name, rows_per_case):
    for count in (20, 6):
        volumes = np.random.default_rng(count).integers(0, 256, (count, 4, 8, 8), np.uint8)
        np.savez(f"{count}.npz", images=volumes, labels=np.arange(count) % 2)
    own, other = ({"format": "npz", "path": f"{count}.npz"} for count in (20, 6))
    plan = prepared([own | {"size": [4, 8, 8], "external": {"other": other}}], [FROZEN_TINY | {"name": name}]).plan
    dataset = plan.datasets["set0"]
    wanted = wanted_features(plan.trials[0].trial, dataset, [dataset.external["other"].fingerprint])
    assert [each.n_images for each in wanted] == [20 * rows_per_case, 6 * rows_per_case]


def test_thinning_is_stated_only_where_it_happens():
    rows = [f"{case}-{view}.png,{case % 2},{case}" for case in range(20) for view in range(2 + (case < 3))]
    for number, row in enumerate(rows):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (8, 8), np.uint8)).save(row.split(",")[0])
    Path("views.csv").write_text("\n".join(["image,label,eye", *rows]))
    entries = ["tiny", {"name": "thin", "architecture": "tiny", "training": {"images_per_case": 2}}, FROZEN_TINY]
    plan = prepared([{"format": "table", "path": "views.csv", "case_column": "eye", "size": 8}], entries).plan
    (caution,) = [each for each in plan.cautions if "images_per_case" in each]
    assert "thin trains on at most 2 images" in caution and "3 cases" in caution


@pytest.mark.parametrize(
    ("datasets", "entries", "training", "message"),
    [
        ([VOLUMES, PICTURES], [{"name": "tiny", "pool": "max"}], {}, "set1.*each case is one image"),
        ([VOLUMES], [{"name": "tiny_3d", "pool": "worst"}], {}, "each case is one volume"),
        ([VOLUMES], ["tiny", {"architecture": "tiny", "pool": "mean"}], {}, "differ only in their names"),
        ([VOLUMES], [{"name": "tiny", "pool": "median"}], {}, "attention"),
        ([PICTURES], ["tiny"], {"images_per_case": 4}, "`images_per_case` would have no effect"),
        ([VOLUMES], ["tiny"], {"images_per_case": 2}, "one volume, which is never cut"),
        ([VOLUMES], [FROZEN_TINY], {"images_per_case": 4}, "`images_per_case` would have no effect"),
        ([PICTURES], ["none"], {}, "features: true"),
        ([SLIDES], ["tiny"], {}, "architecture: none"),
        ([SLIDES], [{"name": "none", "frozen": False}], {}, "no trunk"),
        ([SLIDES], [{"name": "none", "views": 2}], {}, "Remove `views`"),
        ([SLIDES], [{"name": "none", "resources": {"workers": 2}}], {}, "`workers`"),
        ([SLIDES], ["none"], {"augment": {"crop": 4}, "standardize": True}, "`standardize` and `augment`.*no trunk"),
        ([SLIDES], [{"name": "none", "pool": "worst"}], {"sampling": "ogo_sp"}, "one fixed row"),
    ],
)
def test_what_cannot_work_or_would_count_runs_twice_is_refused(datasets, entries, training, message):
    with pytest.raises(InputError, match=message):
        prepared(datasets, entries, training=training)

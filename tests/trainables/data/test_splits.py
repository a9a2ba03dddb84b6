import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from trainables.data.samples import Samples
from trainables.data.splits.split import Splitting
from trainables.data.splits.splitter import Splitter


def samples_of(labels, groups=None, **other_columns):
    names = None if groups is None else [f"g{group}" for group in groups]
    return Samples([f"i{row}" for row in range(len(labels))], np.array(labels), max(labels) + 1, names, **other_columns)


def parts_of(samples, number=0, **settings):
    split = Splitter(samples, Splitting(**settings)).split(number)
    return [split.train, split.validation, split.test]


@st.composite
def grouped_samples(draw):
    """Draw samples whose groups range from all equal in size to a few huge ones among many small ones.

    Most of a group's images have the same class.
    """
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    n_groups, n_classes = draw(st.integers(60, 300)), draw(st.integers(2, 8))
    sizes = np.ceil(random.lognormal(1, draw(st.sampled_from([0, 0.7, 1.5])), n_groups)).astype(int)
    groups = np.repeat(np.arange(n_groups), sizes)
    usual_class = np.concatenate([np.arange(5 * n_classes) % n_classes, random.geometric(0.4, n_groups) - 1])[groups]
    has_random_class = (random.random(len(groups)) < draw(st.sampled_from([0, 0.3]))) & (groups >= 5 * n_classes)
    labels = np.where(has_random_class, random.integers(0, n_classes, len(groups)), usual_class % n_classes)
    return samples_of(labels.tolist(), groups)


@given(grouped_samples(), st.integers(0, 50), st.sampled_from([0.1, 0.2, 0.5]), st.booleans())
def test_parts_are_disjoint_complete_and_hold_every_class(samples, number, test, grouped):
    split_parts = parts_of(samples, number, test=test, grouped=grouped)
    assert sorted(np.concatenate(split_parts)) == list(range(len(samples)))
    assert all(set(samples.labels[part]) == set(samples.labels) for part in split_parts)


@given(grouped_samples(), st.integers(0, 50))
def test_no_group_crosses_parts(samples, number):
    groups = [{samples.groups[row] for row in part} for part in parts_of(samples, number)]
    assert sum(map(len, groups)) == len(set(samples.groups))


@given(grouped_samples(), st.integers(0, 50))
def test_class_counts_are_within_the_stated_tolerance(samples, number):
    _, validation, test = parts_of(samples, number)
    for label, total in enumerate(samples.counts):
        largest_group = np.unique(np.array(samples.groups)[samples.labels == label], return_counts=True)[1].max()
        for part, share in ((test, 0.2), (validation, 0.08)):
            assert abs((samples.labels[part] == label).sum() - share * total) <= largest_group + 0.005 * total + 1


@given(st.lists(st.integers(15, 400), min_size=2, max_size=8))
def test_without_groups_each_class_is_within_one_image_of_its_share(counts):
    samples = samples_of(np.repeat(np.arange(len(counts)), counts).tolist())
    _, validation, test = (np.bincount(samples.labels[part]) for part in parts_of(samples))
    assert (abs(test - 0.2 * samples.counts) < 1).all()
    assert (abs(validation - 0.1 * (samples.counts - test)) < 1).all()


@given(grouped_samples(), st.randoms(use_true_random=True), st.booleans())
def test_the_order_of_rows_does_not_change_a_split(samples, random, grouped):
    shuffled = samples.take(random.sample(range(len(samples)), len(samples)))
    for ours, theirs in zip(parts_of(samples, grouped=grouped), parts_of(shuffled, grouped=grouped), strict=True):
        assert {samples.ids[row] for row in ours} == {shuffled.ids[row] for row in theirs}


def test_a_split_depends_on_its_seed_and_number_and_not_on_earlier_splits():
    samples = samples_of([0, 1, 2] * 50)
    splitter = Splitter(samples, Splitting())
    test_parts = [tuple(splitter.split(number).test) for number in range(6)]
    assert len({*test_parts, tuple(parts_of(samples, seed=1)[2])}) == 7
    assert tuple(parts_of(samples, 5)[2]) == test_parts[5]


def test_every_image_is_equally_likely_to_be_a_test_image():
    splitter = Splitter(samples_of([0] * 30 + [1] * 10, np.arange(40) // 2), Splitting())
    times = np.bincount(np.concatenate([splitter.split(number).test for number in range(1000)]))
    assert abs(times / 1000 - 0.2).max() < 0.045


def test_the_test_part_has_the_size_used_by_barbero_gomez_et_al_2022():
    labels = np.repeat(np.arange(5), [65343, 6205, 13153, 2087, 1914])
    assert len(parts_of(samples_of(labels.tolist()))[2]) == 17_741


def test_identical_images_stay_together_and_join_their_groups():
    digests = [str(row % 100) for row in range(120)]
    samples = samples_of([0, 1] * 60, np.arange(120) // 2, digests=digests)
    for number in range(20):
        split_parts = parts_of(samples, number)
        assert sum(len({digests[row] for row in part}) for part in split_parts) == 100
        assert sum(len({samples.groups[row] for row in part}) for part in split_parts) == 60


def test_a_class_of_three_gives_one_image_to_each_part():
    samples = samples_of([0] * 50 + [1] * 3)
    assert [(samples.labels[part] == 1).sum() for part in parts_of(samples)] == [1, 1, 1]


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(InputError, match="class 'rare' has 6 images in 2 groups: too small to split"):
        Splitter(samples_of([0] * 30 + [1] * 6, np.arange(36) // 3), Splitting(), ["common", "rare"])


def test_class_shares_hold_with_very_unequal_groups():
    """The data resembles Adience: 170 albums, from one photo to a tenth of all, each with a few of eight classes."""
    random = np.random.default_rng(0)
    sizes = np.ceil(random.lognormal(3.5, 1.5, 170)).astype(int)
    sizes[0] = sizes.sum() // 9
    labels = np.concatenate([random.choice(8, size, p=random.dirichlet([0.3] * 8)) for size in sizes])
    samples = samples_of(labels.tolist(), np.repeat(np.arange(170), sizes))
    tests = [parts_of(samples, number)[2] for number in range(30)]
    assert len({tuple(test) for test in tests}) == 30
    for test in tests:
        assert len(test) / len(samples) == pytest.approx(0.2, abs=0.02)
        assert np.bincount(labels[test]) / len(test) == pytest.approx(samples.counts / len(samples), abs=0.02)


def test_official_parts_are_the_same_for_every_repeat():
    samples = samples_of([0, 1] * 6, parts=["train"] * 6 + ["validation"] * 2 + ["test"] * 4)
    for number in (0, 3):
        assert [list(part) for part in parts_of(samples, number, official=True)] == [
            [*range(6)],
            [6, 7],
            [8, 9, 10, 11],
        ]
    assert [len(part) for part in parts_of(samples, official=True, test=0)] == [6, 2, 0]


def test_a_source_without_a_validation_part_gives_whole_groups_of_its_training_part():
    samples = samples_of([0, 0, 1, 1] * 15, np.arange(60) // 2, parts=["train"] * 40 + ["test"] * 20)
    train, validation, test = parts_of(samples, official=True)
    assert (sorted([*train, *validation]), list(test)) == (list(range(40)), list(range(40, 60)))
    assert (len(validation), len(set(validation // 2))) == (4, 2)


@pytest.mark.parametrize(
    ("named", "message"),
    [(None, "names its own parts"), (["train"] * 4, "no test part"), (["train", "test"] * 2, "no image of class '1'")],
)
def test_official_parts_that_cannot_work_are_refused(named, message):
    with pytest.raises(InputError, match=message):
        parts_of(samples_of([0, 1, 0, 1], parts=named), official=True)


def test_folds_need_images_outside_the_official_test_part():
    with pytest.raises(InputError, match="none is left for training"):
        Splitter(samples_of([0, 1, 0, 1], parts=["test"] * 4), Splitting(official=True, folds=2))


def test_few_groups_still_give_many_different_test_parts():
    samples = samples_of(np.random.default_rng(0).integers(0, 4, 600).tolist(), np.arange(600) // 40)
    tests = [parts_of(samples, number)[2] for number in range(30)]
    assert len({tuple(test) for test in tests}) >= 25
    assert len(set(np.concatenate(tests) // 40)) == 15


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        ({}, "5dcc0d17aa26"),
        ({"grouped": False, "seed": 3}, "dc0cc5bb4353"),
        ({"rounds_evenly": True, "test": 0}, "c23eb63aad2f"),
        ({"tuning_part": 0.3}, "8dea90e0ff5b"),
        ({"official": True, "drops_leaks": True}, "004649eaf602"),
        ({"official": True, "folds": 3}, "5da285e39d18"),
        ({"folds": 3, "drops_leaks": True}, "974a88e408dd"),
    ],
)
def test_splits_never_change(settings, digest):
    """Stored runs are matched to splits by number, so a changed split would mix up the results of a resumed sweep."""
    rows = np.arange(240)
    groups = [str(row * row % 211) for row in rows]
    parts = ["test" if row % 7 == 0 else "train" for row in rows]
    own_folds = [str(row % 11 % 3) for row in rows] if {"folds", "drops_leaks"} <= settings.keys() else None
    samples = Samples(list(map(str, rows)), rows % 13 // 4, 4, groups, parts, folds=own_folds)
    splitter = Splitter(samples, Splitting(**settings))
    splits = [*map(splitter.split, range(4)), splitter.for_tuning(0)]
    text = str([[part.tolist() for part in vars(split).values()] for split in splits])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == digest

import hashlib
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from tests.trainables.data.test_splits import grouped_samples, samples_of
from trainables.data.splits.split import Splitting
from trainables.data.splits.splitter import Splitter

AGES = samples_of(np.repeat(range(100), 8).tolist())


def splits_of(samples, repeats=1, folds=5, **settings):
    return list(map(Splitter(samples, Splitting(folds=folds, **settings)).split, range(folds * repeats)))


def groups_in(samples, rows):
    return {samples.groups[row] for row in rows}


def patients(n_patients=90, n_classes=5, sizes=(2, 6)):
    """Make patients whose images are within one class of each other. Only arithmetic is used, and no generator."""
    groups = np.repeat(range(n_patients), sizes[0] + np.arange(n_patients) * 7 % (sizes[1] - sizes[0]))
    labels = np.clip(groups * 3 % 11 % n_classes + np.arange(len(groups)) ** 2 % 7 % 3 - 1, 0, n_classes - 1)
    return samples_of(labels.tolist(), groups)


@given(grouped_samples(), st.integers(2, 5), st.integers(0, 50))
def test_each_repeat_tests_every_image_once_and_keeps_groups_whole(samples, folds, seed):
    splits = splits_of(samples, 2, folds, seed=seed)
    largest_group = np.unique(samples.groups, return_counts=True)[1].max()
    for repeat in (splits[:folds], splits[folds:]):
        assert sorted(np.concatenate([split.test for split in repeat])) == list(range(len(samples)))
        assert np.ptp([len(split.test) for split in repeat]) <= largest_group
    for split in splits:
        parts = vars(split).values()
        assert sorted(np.concatenate(list(parts))) == list(range(len(samples)))
        assert sum(len(groups_in(samples, part)) for part in parts) == len(set(samples.groups))
        assert set(samples.labels[split.train]) == set(samples.labels[split.test]) == set(samples.labels)
        assert len(split.validation)


@given(st.lists(st.integers(7, 200), min_size=2, max_size=12), st.integers(2, 7))
def test_single_images_are_dealt_to_within_one_in_every_class_and_in_all(counts, folds):
    samples = samples_of(np.repeat(range(len(counts)), counts).tolist())
    table = np.array([np.bincount(samples.labels[split.test]) for split in splits_of(samples, folds=folds)])
    assert np.ptp(table, axis=0).max() <= 1 and np.ptp(table.sum(axis=1)) <= 1


@pytest.mark.parametrize("tuning_part", [None, 0.3])
def test_many_small_classes_lean_neither_way_and_validation_keeps_its_share(tuning_part):
    splits = splits_of(AGES, 4, tuning_part=tuning_part)
    tested = 800 * (1 - (tuning_part or 0))
    assert {(len(split.test), len(split.validation)) for split in splits} == {(tested / 5, round(0.08 * tested))}
    assert [AGES.labels[split.test].mean() for split in splits] == pytest.approx([49.5] * 20, abs=0.75)
    assert [AGES.labels[split.validation].mean() for split in splits] == pytest.approx([49.5] * 20, abs=2)
    assert np.mean([AGES.labels[split.validation].mean() for split in splits]) == pytest.approx(49.5, abs=0.5)


def test_a_few_rare_classes_are_all_in_validation():
    samples = samples_of(np.repeat(range(5), [219, 21, 45, 9, 6]).tolist())
    for split in splits_of(samples, 4):
        assert set(samples.labels[split.validation]) == set(range(5)) and 24 <= len(split.validation) <= 26


def test_training_keeps_a_class_that_has_only_one_image_outside_the_fold():
    samples = samples_of([0] * 20 + [1] * 2)
    assert all(1 in samples.labels[split.train] for split in splits_of(samples, 20, folds=2, validation=0.5))
    with pytest.raises(InputError, match="too few to spare a validation part"):
        splits_of(samples_of([0, 0, 1, 1]), folds=2)


@pytest.mark.parametrize("samples", [patients(), patients(60, 8, (5, 65))], ids=["patients", "all mixes differ"])
def test_repeats_give_patients_new_company(samples):
    n_patients, together = len(set(samples.groups)), {}
    for split in splits_of(samples, 20):
        for pair in combinations(sorted(groups_in(samples, split.test)), 2):
            together[pair] = together.get(pair, 0) + 1
    # By chance alone, two patients would share a fold in about 4 of 20 repeats, and 99% would do so at least once.
    assert max(together.values()) <= 15
    assert len(together) > 0.85 * n_patients * (n_patients - 1) / 2


def named(samples, splits):
    return [[sorted(samples.ids[row] for row in part) for part in vars(split).values()] for split in splits]


def test_folds_depend_on_the_seed_but_not_on_the_order_of_rows_or_of_calls():
    samples = patients()
    expected = named(samples, splits_of(samples, 2))
    shuffled = samples.take(np.random.default_rng(0).permutation(len(samples)).tolist())
    backwards = map(Splitter(shuffled, Splitting(folds=5)).split, reversed(range(10)))
    assert named(shuffled, backwards) == expected[::-1]
    assert named(samples, splits_of(samples, 2, seed=1)) != expected


@pytest.mark.parametrize(
    ("samples", "settings", "digest"),
    [
        (AGES, {}, "ad483fe3d3b0"),
        (patients(), {}, "c576be061413"),
        (patients(60, 8, (5, 65)), {"seed": 3}, "d84fb5947c21"),
        (patients(), {"tuning_part": 0.2}, "cf0ccaf16189"),
    ],
)
def test_folds_never_change(samples, settings, digest):
    """Stored runs are matched to splits by number, so a changed fold would mix up the results of a resumed sweep."""
    assert hashlib.sha256(str(named(samples, splits_of(samples, 2, **settings))).encode()).hexdigest()[:12] == digest


def test_more_folds_than_a_class_has_patients_is_refused_by_name():
    samples = samples_of([0] * 20 + [1] * 8, np.arange(28) // 2)
    with pytest.raises(InputError, match="class 'severe' has 8 images in 4 groups: too few for 5 folds"):
        Splitter(samples, Splitting(folds=5), ["mild", "severe"])
    assert any(
        groups_in(samples, split.train) & groups_in(samples, split.test) for split in splits_of(samples, grouped=False)
    )


def test_groups_that_cannot_give_every_training_part_every_class_are_refused():
    # Each of three patients has two of three classes. Whichever two share a fold take a whole class with them.
    with pytest.raises(InputError, match=r"all of class '.' falls into one fold"):
        splits_of(samples_of([0, 1, 1, 2, 2, 0], np.arange(6) // 2), folds=2)


def test_copies_of_an_image_stay_in_one_fold():
    samples = samples_of([0, 0, 1, 1] * 20, digests=[str(row // 2) for row in range(80)])
    assert all(set(split.test) == set(split.test ^ 1) for split in splits_of(samples, 2))


def test_the_tuning_part_is_always_trained_on_and_the_rest_is_tested_once():
    samples = patients()
    splitter = Splitter(samples, Splitting(folds=5, tuning_part=0.2))
    tuning = np.union1d(splitter.for_tuning(3).train, splitter.for_tuning(0).validation)
    splits = list(map(splitter.split, range(5)))
    assert sorted(np.concatenate([tuning, *(split.test for split in splits)])) == list(range(len(samples)))
    assert all(set(tuning) <= set(split.train) for split in splits)


@pytest.mark.parametrize("second_part", ["train", "validation"])
def test_with_an_official_split_the_folds_take_turns_at_validation(second_part):
    parts = ["train"] * 60 + [second_part] * 20 + ["test"] * 20
    samples = samples_of([0, 1, 2, 3] * 25, np.arange(100) // 2, parts=parts)
    splits = splits_of(samples, 2, official=True)
    for split in splits:
        assert split.test.tolist() == list(range(80, 100))
        assert sorted([*split.train, *split.validation]) == list(range(80))
    for repeat in (splits[:5], splits[5:]):
        assert sorted(np.concatenate([split.validation for split in repeat])) == list(range(80))
    tuning = Splitter(samples, Splitting(folds=5, official=True)).for_tuning(7)
    assert (sorted([*tuning.train, *tuning.validation]), len(tuning.test)) == (list(range(80)), 0)
    assert (tuning.validation.tolist() == list(range(60, 80))) == (second_part == "validation")
    other_test_labels = replace(samples, labels=np.concatenate([samples.labels[:80], [0] * 20]))
    assert named(samples, splits_of(other_test_labels, 2, official=True)) == named(samples, splits)


def test_own_folds_are_used_as_they_are_in_numerical_order_with_new_validation_parts():
    samples = samples_of([0] * 60 + [1] * 60, np.arange(120) // 2, folds=["10", "9", "11"] * 40)
    splits = splits_of(samples, 2, folds=3)
    assert [split.test.tolist() for split in splits] == [list(range(first, 120, 3)) for first in (1, 0, 2)] * 2
    for split in splits:
        assert sorted(np.concatenate(list(vars(split).values()))) == list(range(120))
        assert not groups_in(samples, split.train) & groups_in(samples, split.validation)
    assert splits[0].validation.tolist() != splits[3].validation.tolist()


def test_own_folds_of_an_official_training_part():
    samples = samples_of([0, 0, 1, 1] * 6, parts=["train"] * 20 + ["test"] * 4, folds=["a", "b"] * 10 + [""] * 4)
    first, second = splits_of(samples, folds=2, official=True)
    assert first.validation.tolist() == second.train.tolist() == list(range(0, 20, 2))
    with pytest.raises(InputError, match=r"test part have no fold \(i20"):
        splits_of(samples, folds=2)


@pytest.mark.parametrize(
    ("labels", "folds", "message"),
    [
        ([0, 1] * 6, None, "names its own folds, but the sweep does not use cross-validation"),
        ([0, 1] * 6, 5, "names 3 folds of its own .* `folds: 5`"),
        ([0, 0, 1] * 4, 3, "all of class '1' falls into one fold"),
    ],
)
def test_own_folds_that_cannot_work_are_refused(labels, folds, message):
    with pytest.raises(InputError, match=message):
        Splitter(samples_of(labels, folds=["a", "b", "c"] * 4), Splitting(folds=folds))

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from analysis.errors import InputError
from analysis.tables.scale import Scale
from tests.support import write_image, write_npz
from trainables.data.external import read_external
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.builtin import FORMATS
from trainables.data.reading import read_on_scale, read_source
from trainables.data.source import OtherClasses

WORDS = ["none", "mild", "moderate", "severe"]


def table(name, grades, **keys):
    Path(name).write_text("image,label\n" + "".join(f"{row:03}.png,{grade}\n" for row, grade in enumerate(grades)))
    return FORMATS["table"](format="table", path=name, **keys)


def read(parent, external):
    resolver = PathResolver(Path.cwd(), Path("cache"))
    return read_external(parent, read_source(parent, resolver), external, resolver)


def ranks(parents_grades, parents_keys, grades, keys):
    _, listing = read(table("a.csv", parents_grades, **parents_keys), table("b.csv", grades, **keys))
    assert not listing.problems
    return listing.samples.labels.tolist()


@settings(max_examples=50)
@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=6).filter(lambda chosen: len(set(chosen)) > 1),
    st.integers(-3, 3),
    st.sampled_from(["numbers", "words", "named numbers", "named numbers, repeated", "measurements"]),
)
def test_whichever_classes_are_missing_a_grade_has_the_rank_that_it_has_in_the_parent(chosen, lowest, kind):
    assume((lowest, kind) != (-1, "numbers"))  # Without names, a lone -1 is refused as a code for ungradable.
    grades = {"words": WORDS, "measurements": [5, 15, 25, 35]}.get(kind, range(lowest, lowest + 4))
    keys = {"numbers": {}, "measurements": {"bins": [10, 20, 30]}}.get(kind, {"classes": WORDS})
    assert ranks(grades, keys, [grades[rank] for rank in chosen], keys if "repeated" in kind else {}) == chosen


@pytest.mark.parametrize(
    ("parent", "grades", "keys", "expected"),
    [
        (([0, 1, 2, 3], {"classes": WORDS}), ["Severe", "mild"], {}, [3, 1]),
        (([0, 1, 2, 3], {"classes": WORDS}), [1, 2, 3, 4], {"classes": WORDS}, [0, 1, 2, 3]),
        (([0, 1, 2, 3], {"classes": WORDS}), [2, "None", 1], {}, [2, 1]),  # Among numbers, "None" is an empty cell.
        ((WORDS, {"classes": WORDS}), [7, 8], {"classes": ["moderate", "severe"]}, [2, 3]),
        ((WORDS, {"classes": WORDS}), [0.5, 0.1], {"classes": ["mild", "severe"], "bins": [0.3]}, [3, 1]),
        (([0, 1, 2, 9], {"drop_labels": [9]}), [9, "2.0", 1], {}, [2, 1]),
        (([0, 1, 2], {}), [2, "blurred", 1], {"drop_labels": ["blurred"]}, [2, 1]),
        (([5, 15, 25], {"bins": [10, 20]}), [5, 25, 999], {"drop_labels": []}, [0, 2, 2]),
        (([5, 15, 25], {"bins": [10, 20]}), [12, 22], {"bins": [10, 20]}, [1, 2]),
        (([5, 15, 25], {"bins": [10, 20], "classes": WORDS[:3]}), ["moderate", "mild"], {}, [2, 1]),
    ],
)
def test_a_set_may_write_its_grades_in_its_own_way(parent, grades, keys, expected):
    assert ranks(*parent, grades, keys) == expected


@pytest.mark.parametrize(
    ("parent", "grades", "keys", "message"),
    [
        (([5, 15, 25], {"bins": [10, 20]}), [5, 25, 999], {}, r"`drop_labels: \[999\]`"),
        (([5, 15, 25], {"bins": [10, 20], "drop_labels": []}), [5, 25, 999], {}, r"`drop_labels: \[999\]`"),
        (([5, 15, 25], {"bins": [10, 20], "drop_labels": [-1]}), [5, 25, 999], {}, r"`drop_labels: \[-1, 999\]`"),
        (([0, 1, 2], {}), [1, 2, 3, 4], {}, "lacks: '3', '4'. The dataset's classes are 0, 1, 2"),
        (([0, 1, 2, 3], {"classes": WORDS}), [1, 2, 3, 4], {}, "lacks: '4'.*numbered from 0"),
        ((WORDS, {"classes": WORDS}), [0, 1, 2, 3], {}, "give it `classes` with the name of each number"),
        ((WORDS, {"classes": WORDS}), ["mild", "awful"], {"classes": ["mild", "awful"]}, "lacks: 'awful'"),
        ((WORDS, {"classes": WORDS}), WORDS, {"classes": WORDS[::-1]}, "not in the same order"),
        (([5, 15, 25], {"bins": [10, 20]}), [5, 25], {"bins": [15]}, "lacks: '15 or more', 'under 15'"),
        (([5, 15, 25], {"bins": [10, 20], "classes": [1, 2, 3]}), [1, 2, 3], {}, "`classes` or `bins` of its own"),
    ],
)
def test_other_classes_are_refused_by_name(parent, grades, keys, message):
    with pytest.raises(InputError, match=message):
        ranks(*parent, grades, keys)


def test_a_set_of_another_format_gets_the_size_that_its_parent_has_by_default():
    for name in ("1/a.png", "2/b.png"):
        write_image(Path("clinic", name))
    parent = FORMATS["npz"](format="npz", path=str(write_npz("a.npz", side=9)), resize="pad", bits=12)
    source, listing = read(parent, FORMATS["folder"](format="folder", path="clinic"))
    assert source.preprocessing(listing) == parent.preprocessing(
        read_source(parent, PathResolver(Path.cwd(), Path("cache")))
    )
    assert (source.size, listing.classes) == ((9, 9), ["0", "1", "2"])
    np.testing.assert_array_equal(listing.samples.counts, [0, 1, 1])


def test_a_source_is_read_on_a_given_scale_by_name_and_never_by_position():
    resolver, scale = PathResolver(Path.cwd(), Path("cache")), Scale.named(["1", "2", "3"], drop_labels=["9"])
    assert read_on_scale(table("a.csv", [3, "2.0", 9, ""]), resolver, scale).samples.labels.tolist() == [2, 1]
    with pytest.raises(OtherClasses) as refusal:
        read_on_scale(table("a.csv", [0, 1, 2, "None"]), resolver, scale)
    assert refusal.value.grades == ["0", "None"]


def test_only_the_classes_that_have_images_must_be_among_other_classes():
    listing = read_source(table("a.csv", ["severe", "mild"], classes=WORDS), PathResolver(Path.cwd(), Path("cache")))
    assert listing.with_classes(["Mild", "bad", "Severe"]).samples.counts.tolist() == [1, 0, 1]
    with pytest.raises(OtherClasses) as refusal:
        listing.with_classes(WORDS[:3])
    assert refusal.value.grades == ["severe"]

from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

from tests.support import listed, packed
from trainables.data.external import read_external
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.synthetic import Synthetic


def test_the_classes_are_imbalanced_and_a_patients_eyes_mostly_agree():
    samples = packed({"format": "synthetic", "patients": 300}).samples
    assert set(Counter(samples.groups).values()) == {2}
    assert samples.counts[0] > 3 * samples.counts[4] > 0
    assert 0.8 < np.corrcoef(samples.labels[::2], samples.labels[1::2])[0, 1] < 0.97


def test_the_same_settings_draw_the_same_images(small_dataset):
    again, other = (packed({"format": "synthetic", "patients": 60, "seed": seed}) for seed in (0, 1))
    assert again.fingerprint == small_dataset.fingerprint != other.fingerprint
    assert np.array_equal(again.images, small_dataset.images)


def test_an_excluded_image_leaves_the_others_as_they_are():
    settings = {"format": "synthetic", "patients": 5}
    whole, fewer = packed(settings), packed(settings | {"exclude": ["000000_*"]})
    assert fewer.samples.ids == whole.samples.ids[2:] and (fewer.images == whole.images[2:]).all()


@pytest.mark.parametrize("pattern", ["00001*", "*3_*", "0000?9_*", "00000[0-4]*", "[0]00019_*"])
def test_a_pattern_excludes_all_that_it_fits_wherever_its_wildcards_are(pattern):
    settings = {"format": "synthetic", "patients": 20}
    whole, fewer = (listed(settings | {"exclude": exclude}).samples.ids for exclude in ([], [pattern]))
    assert fewer == [name for name in whole if not fnmatchcase(name, pattern)] != whole


def test_nodules_grow_with_their_grade():
    dataset = packed({"format": "synthetic", "patients": 30, "size": [4, 8, 8]})
    assert dataset.samples.sizes == [4] * 60
    assert np.corrcoef(dataset.images.reshape(60, -1).mean(axis=1), dataset.samples.labels)[0, 1] > 0.7


def test_an_external_set_of_drawn_nodules_is_drawn_as_nodules():
    settings = {"format": "synthetic", "patients": 9, "size": [4, 8, 8]}
    parent, external = listed(settings), Synthetic(format="synthetic", patients=7, seed=1)
    _, listing = read_external(Synthetic(**settings), parent, external, PathResolver(Path.cwd(), Path("cache")))
    assert (listing.classes, listing.samples.sizes) == (parent.classes, [4] * 14)

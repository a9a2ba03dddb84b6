import io
import os

import numpy as np
import pytest

from orchestrator.store.features import FeatureStore, WantedFeatures
from orchestrator.store.storage import cached_key, shard_key
from trainables.features.feature_set import FeatureSet, open_features, to_bytes

UNSET = dict.fromkeys(["plugin", "augment", "average_flips"])
FEATURES = FeatureSet(
    fingerprint="f", architecture="tiny", weights="w", precision="float32", standardize=False, view=0, **UNSET
)
WANTED = WantedFeatures(FEATURES, n_images=10, size=(1024, 1024))
SHARDS = FEATURES.shards(10, WANTED.size)
VALUES = np.arange(10 * 16, dtype=np.float32).reshape(10, 16)


@pytest.mark.parametrize("n_bytes_left", [0, 100, 128, 128 + 64])
def test_a_shard_or_a_finished_file_that_is_cut_short_is_computed_again(home, n_bytes_left):
    store, finished = FeatureStore(home), home.storage.folder / cached_key(FEATURES.file)

    def compute_missing():
        for shard in (missing := store.missing_shards(WANTED)):
            home.storage.put(shard_key(shard.id), io.BytesIO(to_bytes(VALUES[shard.rows])))
        return missing

    assert len(compute_missing()) == 3
    os.truncate(home.storage.folder / shard_key(SHARDS[1].id), n_bytes_left)
    assert compute_missing() == [SHARDS[1]]
    store.finish(WANTED)
    assert compute_missing() == []
    os.truncate(finished, n_bytes_left)
    assert compute_missing() == SHARDS
    store.finish(WANTED)
    assert np.array_equal(open_features(finished), VALUES)

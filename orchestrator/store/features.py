"""Keep track of which features are stored, and make each set from the rows of other sets and from new shards."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from analysis.stored.external_scores import ExternalRecord
from analysis.stored.plan import StoredDataset
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import image_hashes, packed_sizes
from orchestrator.store.storage import cached_key, shard_folder, shard_key
from trainables.data.preprocessing import Preprocessing
from trainables.features.extraction import feature_sets, trunk_size
from trainables.features.feature_set import FOLDER, HEADER_BYTES, FeatureSet, Shard, is_whole, join_rows
from trainables.trial import Trial


class WantedFeatures(NamedTuple):
    """A set of features that some trial needs, and the dataset that it is for."""

    features: FeatureSet
    n_images: int  # A volume counts as one if the trunk takes it whole.
    size: tuple[int, ...]
    depth: int | None = None


def wanted_features(
    trial: Trial, dataset: StoredDataset, external: Iterable[str], trains: bool = True
) -> Iterator[WantedFeatures]:
    """Yield what a trial needs to train, if it does, and to score the external sets with these records' ids."""
    needed = feature_sets(trial) if trains else []
    needed += [features for each in external for features in feature_sets(trial, ExternalRecord(each).fingerprint)]
    n_images = {each.fingerprint: each.n_images or sum(each.counts) for each in dataset.sets}
    for features in needed:
        preprocessing = Preprocessing(**dataset.preprocessing)
        size = trunk_size(trial, preprocessing)
        n_rows = n_images[features.fingerprint] // math.prod(size[:-2])
        yield WantedFeatures(features, n_rows, size, preprocessing.depth)


class _Making(NamedTuple):
    """Where a set's rows come from: the sets of other datasets, and after them its own shards."""

    lenders: list[FeatureSet]
    shards: list[Shard]
    places: np.ndarray  # for each row, the number of its lender or -1, and its row there


class FeatureStore:
    """The features in a home's storage. Every method is safe to call again, and from two drivers at once.

    An image that another packed dataset has too is copied from that dataset's set, if the same trunk has made one. That
    may be a set which this object was asked about earlier, and which is not yet finished.
    """

    def __init__(self, home: Home) -> None:
        self._home, self._storage = home, home.storage
        self._begun: dict[str, tuple[WantedFeatures, Sequence[str]]] = {}  # by key, with the lenders' fingerprints
        self._match = cache(self._match_images)  # All views and trunks share the answer.

    def missing_shards(self, wanted: WantedFeatures) -> list[Shard]:
        """List the shards that still have to be computed. A damaged file counts as missing, and is written over."""
        return [] if self._is_finished(wanted) else self._missing(wanted, self._making(wanted).shards)

    def finish(self, wanted: WantedFeatures) -> bool:
        """Write the finished file unless a row is missing, and then delete the shards. Return whether it exists."""
        if not self._is_finished(wanted):
            making = self._making(wanted)
            unfinished = (self._begun[each.key][0] for each in making.lenders if each.key in self._begun)
            if self._missing(wanted, making.shards) or not all(map(self.finish, unfinished)):
                return False
            keys = [*(cached_key(each.file) for each in making.lenders), *(shard_key(s.id) for s in making.shards)]
            places = making.places.copy()
            for number, shard in enumerate(making.shards, len(making.lenders)):
                places[list(shard.rows)] = [(number, row) for row in range(len(shard.rows))]
            try:
                with self._storage.on_disk(keys) as files:
                    self._storage.put_chunks(cached_key(wanted.features.file), join_rows(files, places))
            except FileNotFoundError:
                if not self._is_finished(wanted):  # Otherwise another driver has finished it, and deleted the shards.
                    raise
        for key in self._storage.keys(shard_folder(wanted.features.key)):
            if key.endswith(".npy"):  # Another driver's worker may be writing a draft, which is left alone.
                self._storage.delete(key)
        return True

    def _making(self, wanted: WantedFeatures) -> _Making:
        """Lenders are chosen once, and then only dropped. So the shards stay the same, and no sets wait in a ring."""
        features, sizes = wanted.features, self._storage.sizes(cached_key(FOLDER))

        def can_lend(fingerprint: str) -> bool:
            if (other := features.of_dataset(fingerprint)) == features:
                return False
            if other.key in self._begun:
                return self._begun[other.key][0].size == wanted.size
            return self._is_whole(cached_key(other.file), sizes, self._packed[fingerprint] // row_bytes)

        def is_begun(fingerprint: str) -> bool:
            return features.of_dataset(fingerprint).key in self._begun

        row_bytes = 3 * math.prod(wanted.size)
        _, candidates = self._begun.get(features.key) or (wanted, sorted(self._packed, key=is_begun))
        self._begun[features.key] = wanted, (chosen := tuple(filter(can_lend, candidates)))
        lenders, places, own_rows = self._match(features.fingerprint, wanted.n_images, chosen)
        shards = features.shards(own_rows, wanted.size, wanted.depth)
        return _Making(list(map(features.of_dataset, lenders)), shards, places)

    def _match_images(
        self, fingerprint: str, n_rows: int, others: Sequence[str]
    ) -> tuple[list[str], np.ndarray, int | tuple[int, ...]]:
        """Return the datasets that have some of this one's images, `_Making.places`, and the rows that none has."""
        lenders: list[str] = []
        places = np.full((n_rows, 2), -1, np.int32)
        own = image_hashes(self._home, fingerprint) if others else np.empty(0)
        for other in others:
            lacking = np.flatnonzero(places[:, 0] < 0)
            if len(own) and len(lacking) and len(theirs := image_hashes(self._home, other)):
                which, row_within = np.divmod(lacking, rows_each := n_rows // len(own))  # A volume's slices are rows.
                order = theirs.argsort()
                there = order[theirs.searchsorted(own[which], sorter=order).clip(max=len(theirs) - 1)]
                if (same := theirs[there] == own[which]).any():
                    places[lacking[same], 0] = len(lenders)
                    places[lacking[same], 1] = (there * rows_each + row_within)[same]
                    lenders.append(other)
        return lenders, places, tuple(np.flatnonzero(places[:, 0] < 0).tolist()) if lenders else n_rows

    @cached_property
    def _packed(self) -> dict[str, int]:
        return packed_sizes(self._home)

    def _missing(self, wanted: WantedFeatures, shards: list[Shard]) -> list[Shard]:
        sizes = self._storage.sizes(shard_folder(wanted.features.key))
        return [shard for shard in shards if not self._is_whole(shard_key(shard.id), sizes, len(shard.rows))]

    def _is_finished(self, wanted: WantedFeatures) -> bool:
        sizes = self._storage.sizes(cached_key(FOLDER))
        return self._is_whole(cached_key(wanted.features.file), sizes, wanted.n_images)

    def _is_whole(self, key: str, sizes: dict[str, int], n_rows: int) -> bool:
        if sizes.get(key, 0) < HEADER_BYTES:
            return False
        header = self._storage.get_range(key, 0, HEADER_BYTES)  # It is empty if another driver has just deleted it.
        return bool(header) and is_whole(header, sizes[key], n_rows)

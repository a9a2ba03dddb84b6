import itertools

import networkx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from trainables.features.oversampling import oversample, path_edges
from trainables.recipe import OGO_BETA_SHAPES
from trainables.training.stored_features import FeatureRows


def points(counts, seed=0):
    labels = np.repeat(np.arange(len(counts)), counts)
    return (np.random.default_rng(seed).normal(size=(len(labels), 3)) + 0.8 * labels[:, None]).astype("f4"), labels


def by_definition(features, labels, label, k):
    """The edges on the shortest paths, from plain loops and networkx."""
    distance = np.linalg.norm(features[:, None] - features, axis=2)

    def is_near(a, b):
        rivals = [row for row in np.flatnonzero(labels == labels[b]) if row != a]
        return b in sorted(rivals, key=lambda row: distance[a, row])[:k]

    sides = [side for side in (label - 1, label + 1) if side in labels]
    steps = {(sides[0], label), (label, label), *((label, side) for side in sides[1:])}
    graph = networkx.DiGraph()
    for a, b in itertools.permutations(range(len(labels)), 2):
        if (labels[a], labels[b]) in steps and is_near(a, b) and is_near(b, a):
            graph.add_edge(a, b, weight=distance[a, b])
    last = sides[1] if len(sides) == 2 else label
    return {
        frozenset(edge)
        for source in graph
        if labels[source] == sides[0]
        for target, path in networkx.single_source_dijkstra_path(graph, source).items()
        if labels[target] == last
        for edge in itertools.pairwise(path)
    }


@pytest.mark.parametrize(("label", "seed"), list(itertools.product(range(3), range(3))))
def test_the_edges_are_those_on_the_shortest_paths(label, seed, monkeypatch):
    monkeypatch.setattr("trainables.features.oversampling.SOURCES_PER_SEARCH", 2)
    features, labels = points([25, 20, 15], seed)
    adjacent = [np.flatnonzero(labels == side) for side in (label - 1, label + 1) if side in labels]
    edges = path_edges(features, np.flatnonzero(labels == label), adjacent, 3)
    expected = by_definition(features, labels, label, 3)
    assert len(edges) == len(expected) > 5 and set(map(frozenset, edges.tolist())) == expected
    assert set(labels[edges[:, 0]]) == {label}


@pytest.mark.parametrize("reach", OGO_BETA_SHAPES)
def test_points_are_uniform_within_a_class_and_stay_near_their_own_class_otherwise(reach):
    features, labels = points([6000, 30, 30])
    start, end, share = oversample(features, labels, 5, reach, np.random.default_rng(0))
    within, across = share[labels[start] == labels[end]], share[labels[start] != labels[end]]
    assert stats.kstest(within, "uniform").pvalue > 0.001
    assert [np.mean(across < 0.5), np.mean(across < reach)] == pytest.approx([0.75, 0.9], abs=0.02)


@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=5).filter(lambda counts: np.count_nonzero(counts) > 1),
    st.booleans(),
)
def test_every_class_with_images_becomes_as_large_as_the_largest(counts, all_alike):
    features, labels = points(counts)
    features *= not all_alike
    made_up = oversample(features, labels, 5, 0.75, np.random.default_rng(0))
    rows = FeatureRows([features, -features], labels, made_up)
    first_view = np.arange(rows.rows_per_view)
    assert np.bincount(rows.labels[first_view], minlength=len(counts)).tolist() == [
        max(counts) * (n > 0) for n in counts
    ]
    share = made_up.share[:, None]
    expected = np.concatenate([features, (1 - share) * features[made_up.start] + share * features[made_up.end]])
    assert np.allclose(rows[np.arange(len(rows.labels))], np.concatenate([expected, -expected]), atol=1e-5)

"""OGO-SP, which makes up feature vectors for the rare classes along the shortest paths through each class.

The method is that of Pérez-Ortiz et al. (2015), with the beta distribution of Barbero-Gómez et al. (2021).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from trainables.recipe import OGO_BETA_SHAPES

MAX_IMAGES = 50_000  # Finding neighbours and paths takes time in proportion to the square of their number.
SOURCES_PER_SEARCH = 256
SHORTEST_EDGE = 1e-9  # A sparse graph would read the distance between two identical images as no edge.


class MadeUp(NamedTuple):
    """Made-up points.

    Each has the class of the row `start`, and lies `share` of the way from there to the row `end`.
    """

    start: np.ndarray
    end: np.ndarray
    share: np.ndarray


def oversample(
    features: np.ndarray, labels: np.ndarray, neighbours: int, reach: float, random: np.random.Generator
) -> MadeUp:
    """Make up as many points as bring every class that has images to the size of the largest."""
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    largest, drawn = max(map(len, members)), [np.empty((0, 2), dtype=np.int64)]
    for position, own in enumerate(members):
        if len(own) < largest:
            adjacent = members[max(position - 1, 0) : position] + members[position + 1 : position + 2]
            drawn.append(random.choice(path_edges(features, own, adjacent, neighbours), largest - len(own)))
    start, end = np.concatenate(drawn).T
    within, across = random.random(len(start)), random.beta(*OGO_BETA_SHAPES[reach], len(start))
    return MadeUp(start, end, np.where(labels[start] == labels[end], within, across).astype(np.float32))


def path_edges(features: np.ndarray, own: np.ndarray, adjacent: list[np.ndarray], neighbours: int) -> np.ndarray:
    """Return the edges on the shortest paths through one class, as pairs of rows whose first is in that class.

    `own` holds the class's rows, and `adjacent` those of the one or two classes beside it. The paths lead from the
    first of those to the second, or for an end class to each of its own points. If there is no path, every edge is
    returned.
    """
    inner = _mutual_neighbours(features, own, own, neighbours)
    entering, *leaving = (_mutual_neighbours(features, own, other, neighbours) for other in adjacent)
    # The edges to other classes point one way, so that no path takes a short cut through those classes.
    directed = np.concatenate([entering[:, ::-1], inner, *leaving])
    lengths = np.linalg.norm(features[directed[:, 0]] - features[directed[:, 1]], axis=1) + SHORTEST_EDGE
    graph = sparse.csr_array((lengths, directed.T.astype(np.int32)), shape=(len(features),) * 2)
    sources, targets = np.unique(entering[:, 1]), np.unique(leaving[0][:, 1]) if leaving else own
    on_paths = [
        _edges_on_paths(graph, sources[first : first + SOURCES_PER_SEARCH], targets)
        for first in range(0, len(sources), SOURCES_PER_SEARCH)
    ]
    edges = kept if len(kept := np.concatenate(on_paths)) else directed
    starts_inside = np.isin(edges[:, 0], own)
    is_inner = starts_inside & np.isin(edges[:, 1], own)
    oriented = np.where(starts_inside[:, None], edges, edges[:, ::-1])
    return np.unique(np.where(is_inner[:, None], np.sort(edges, axis=1), oriented), axis=0)


def _mutual_neighbours(features: np.ndarray, these: np.ndarray, those: np.ndarray, neighbours: int) -> np.ndarray:
    """Return each pair of a row in `these` and a row in `those` that are both among the other's nearest neighbours."""
    is_same_class = these is those
    if is_same_class and len(these) == 1:
        return np.empty((0, 2), dtype=np.int64)

    def nearest(queries: np.ndarray, candidates: np.ndarray) -> sparse.csr_matrix:
        from sklearn.neighbors import NearestNeighbors  # It takes a second, which most workers need not spend.

        search = NearestNeighbors(n_neighbors=min(neighbours, len(candidates) - is_same_class), algorithm="brute")
        # Without queries, scikit-learn does not count a point as its own neighbour.
        return search.fit(features[candidates]).kneighbors_graph(None if is_same_class else features[queries])

    first, second = nearest(these, those).multiply(nearest(those, these).T).nonzero()
    return np.column_stack([these[first], those[second]])


def _edges_on_paths(graph: sparse.csr_array, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the edges of the shortest path from each source to each target that it can reach."""
    previous = dijkstra(graph, indices=sources, return_predecessors=True)[1]
    is_on_path = np.zeros(previous.shape, dtype=bool)
    source, node = (each.ravel() for each in np.meshgrid(np.arange(len(sources)), targets))
    while len(node):  # All the paths are walked backwards together, each until it meets one that has been walked.
        is_new = (previous[source, node] >= 0) & ~is_on_path[source, node]
        source, node = source[is_new], node[is_new]
        is_on_path[source, node] = True
        node = previous[source, node]
    return np.unique(np.column_stack([previous[is_on_path], is_on_path.nonzero()[1]]), axis=0)

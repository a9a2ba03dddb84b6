"""Present a frozen trial's stored features as one array, in the place of a dataset's images."""

import numpy as np

from trainables.features.oversampling import MadeUp


class FeatureRows:
    """Stored views and made-up points, which are read only when they are asked for.

    The first rows are the dataset's images, and the made-up points follow them. Each further view repeats that
    numbering, `rows_per_view` later.
    """

    def __init__(self, views: list[np.ndarray], labels: np.ndarray, made_up: MadeUp | None = None) -> None:
        self._views, self._made_up = views, made_up
        own_labels = labels if made_up is None else np.concatenate([labels, labels[made_up.start]])
        self.rows_per_view, self.labels = len(own_labels), np.tile(own_labels, len(views))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if len(self._views) == 1:
            return self._read(self._views[0], rows)
        view_of_row, rows = np.divmod(rows, self.rows_per_view)
        features = np.empty((len(rows), self._views[0].shape[1]), dtype=np.float32)
        for view in np.unique(view_of_row):
            features[view_of_row == view] = self._read(self._views[view], rows[view_of_row == view])
        return features

    def _read(self, view: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self._made_up is None:
            return view[rows]
        is_made_up = rows >= len(view)
        start, end, share = (column[rows[is_made_up] - len(view)] for column in self._made_up)
        features = view[np.where(is_made_up, 0, rows)]
        features[is_made_up] = view[start] + share[:, None] * (view[end] - view[start])
        return features

"""Translate between the names of images and patients, which stay with the packed dataset, and the runs' numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analysis.scoring.predictions import Predictions, number_patients
from analysis.stored.plan import StoredAttributes, StoredDataset, StoredExternal


@dataclass(frozen=True)
class Names:
    """The id and the patient of each row of a packed dataset, and the attributes of its images."""

    images: np.ndarray
    patients: np.ndarray
    attributes: StoredAttributes

    def numbered(self, predictions: Predictions) -> Predictions:
        """Return the predictions in today's form. Those of releases 0.1.0 and 0.2.0 hold names."""
        if not predictions.has_names:
            return predictions
        rows = self.rows_of(predictions.ids)
        return replace(predictions, ids=rows, patients=self._patient_numbers[rows])

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        return np.array([self._row_of[image] for image in ids], dtype=np.int64)

    @cached_property
    def attributes_by_row(self) -> dict[str, np.ndarray]:
        return self.attributes.of_images(self.images)

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return {image: row for row, image in enumerate(self.images)}

    @cached_property
    def _patient_numbers(self) -> np.ndarray:
        return number_patients(self.patients)


# Such a function returns None if the packed dataset is not at hand.
FindNames = Callable[[StoredDataset | StoredExternal], Names | None]

"""Read the outputs that a run has saved. They number their images and patients, whose names stay with the dataset."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from analysis.errors import InputError
from analysis.scoring.predictions import Predictions, number_patients
from analysis.stored.plan import StoredAttributes, StoredDataset, StoredExternal

if TYPE_CHECKING:  # `evaluate` needs only the names, and MLflow takes seconds to import.
    from mlflow.entities import Run

    from analysis.stored.run_store import RunStore

VALIDATION_FILE, TEST_FILE = "validation_outputs.npz", "test_outputs.npz"
VALIDATION_PREFIX, TEST_PREFIX = "best_epoch_val_", "test_"  # These start the names of the metrics of those outputs.


def own_files(run: "Run") -> dict[str, str]:
    """Name a finished run's outputs on its validation part and on any test part, by the prefix of their metrics."""
    test = {TEST_PREFIX: TEST_FILE} if TEST_PREFIX + "qwk" in run.data.metrics else {}
    return {VALIDATION_PREFIX: VALIDATION_FILE, **test}


class DamagedOutputs(InputError):
    """A file of saved outputs is certainly gone, or cannot be parsed. Its run is set aside, and `clean` deletes it."""


def load_outputs(client: "RunStore", run: "Run", file_name: str, title: str = "") -> Predictions:
    from analysis.stored.run_store import NoSuchArtifact

    problem = f"cannot read the saved outputs of {title or run.info.run_name}"

    def damaged(cause: Exception) -> DamagedOutputs:
        return DamagedOutputs(
            f"{problem}: {file_name} is damaged or gone ({cause}). Run the sweep again, which makes it anew."
        )

    def parse(file: Path) -> Predictions:
        try:
            return Predictions.load(file)
        except (InputError, MemoryError, ImportError):
            raise
        except Exception as error:  # Damage can make zipfile, zlib and NumPy raise nearly anything.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise damaged(error) from None

    try:
        with client.reading(run.info.artifact_uri, file_name) as file:
            return parse(file)
    except NoSuchArtifact as error:
        raise damaged(error) from None
    except OSError as error:
        raise InputError(f"{problem}: {error}") from None


@dataclass(frozen=True)
class Names:
    """The id and the patient of each row of a packed dataset, and the attributes of its images."""

    images: np.ndarray
    patients: np.ndarray
    attributes: StoredAttributes

    @cached_property
    def attributes_by_row(self) -> dict[str, np.ndarray]:
        return self.attributes.of_images(self.images)

    @cached_property
    def ratings_by_row(self) -> np.ndarray:
        return self.attributes.ratings_of(self.images)

    @cached_property
    def row_of_image(self) -> dict[str, int]:
        return {image: row for row, image in enumerate(self.images)}

    @cached_property
    def patient_numbers(self) -> np.ndarray:
        return number_patients(self.patients)


# Such a function returns None if the packed dataset is not at hand.
FindNames = Callable[[StoredDataset | StoredExternal], Names | None]

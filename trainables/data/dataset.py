"""A packed dataset is a folder with two files: all the pixels as raw uint8, and a description in JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import InputError, require_known_format
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Samples
from trainables.data.units import name_units

FORMAT_VERSION = 2  # Version 2 adds the dataset's own folds, and the settings `window` and `deep_colour`.
DESCRIPTION_FILE = "dataset.json"
IMAGES_FILE = "images.uint8"


@dataclass(frozen=True)
class Dataset:
    """A packed dataset that is open for reading. Row i of `images` is the image of row i of `samples`."""

    folder: Path
    fingerprint: str
    samples: Samples
    preprocessing: Preprocessing
    images: np.ndarray  # memory-mapped uint8, N x height x width x 3

    @cached_property
    def unit_names(self) -> np.ndarray:
        """Return the patient of each image, as the report's intervals count patients."""
        return name_units(self.samples)

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / DESCRIPTION_FILE).read_bytes())
            require_known_format(stored["format_version"], FORMAT_VERSION, f"The packed dataset {folder}")
            samples = Samples.from_json(stored["samples"])
            preprocessing = Preprocessing(**stored["preprocessing"])
            shape = (len(samples), preprocessing.height, preprocessing.width, 3)
            images = np.memmap(folder / IMAGES_FILE, dtype=np.uint8, mode="r", shape=shape)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The packed dataset {folder} is damaged ({error}). Delete that folder, and it will be packed again."
            ) from error
        return cls(folder, stored["fingerprint"], samples, preprocessing, images)


def format_version_for(samples: Samples, preprocessing: Preprocessing) -> int:
    """Return the lowest version that can hold this dataset, so that an upgrade does not pack every dataset again."""
    return FORMAT_VERSION if samples.folds or preprocessing.window or preprocessing.deep_colour else 1


def write_description(folder: Path, fingerprint: str, samples: Samples, preprocessing: Preprocessing) -> None:
    description = {
        "format_version": format_version_for(samples, preprocessing),
        "fingerprint": fingerprint,
        "preprocessing": preprocessing.to_json(),
        "samples": samples.to_json(),
    }
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description))

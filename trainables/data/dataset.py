"""A packed dataset is a folder with two files: all the pixels as raw uint8, and a description in JSON."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import InputError, require_known_format
from trainables.data.patients import name_patients
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Samples

# Version 2 adds the dataset's own folds, and the settings `window` and `deep_colour`. Version 3 adds the hashes of the
# pictures, `has_dicom` and the setting `exact_levels`.
FORMAT_VERSION = 3
DESCRIPTION_FILE = "dataset.json"
IMAGES_FILE = "images.uint8"
# Starting weights and features are kept among the packed datasets. Such a function takes a path relative to the folder
# of packed datasets, and returns where that file is on this machine.
FindFile = Callable[[str], Path]


class DamagedDataset(InputError):
    """A packed dataset's files are missing or cut short."""


@dataclass(frozen=True)
class Dataset:
    """A packed dataset that is open for reading. `images` holds the images of each row of `samples` in turn."""

    folder: Path
    fingerprint: str
    samples: Samples
    preprocessing: Preprocessing  # as it is hashed; `Source.preprocessing` says how to prepare further images
    find: FindFile
    has_dicom: bool | None = None  # whether any image was a DICOM file; None if an earlier release packed them

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.height, self.preprocessing.width

    @cached_property
    def images(self) -> np.ndarray:
        """Return the memory-mapped images, each of `preprocessing.image_shape`. A frozen trunk's head needs none."""
        path = self.find(f"{self.folder.name}/{IMAGES_FILE}")
        with _explaining_damage(path.parent):
            shape = (self.samples.offsets[-1], *self.preprocessing.image_shape)
            return np.memmap(path, self.preprocessing.image_type, mode="r", shape=shape)

    @cached_property
    def patients(self) -> np.ndarray:
        """Return the patient of each image, as the report's intervals count patients."""
        return name_patients(self.samples)

    @classmethod
    def open(cls, folder: Path, find: FindFile | None = None) -> Self:
        """Open the dataset in `folder`. With `find`, its pixels are looked for only when they are first needed."""
        with _explaining_damage(folder):
            stored = json.loads((folder / DESCRIPTION_FILE).read_bytes())
            require_known_format(stored["format_version"], FORMAT_VERSION, f"The packed dataset {folder}")
            samples = Samples.from_json(stored["samples"])
            preprocessing = Preprocessing(**stored["preprocessing"])
            finder = find or folder.absolute().parent.joinpath
            dataset = cls(folder, stored["fingerprint"], samples, preprocessing, finder, stored.get("has_dicom"))
        if find is None:
            _ = dataset.images  # This finds out now whether they are damaged.
        return dataset


@contextmanager
def _explaining_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedDataset(
            f"The packed dataset {folder} is damaged ({error}). Delete that folder, and it will be packed again."
        ) from error


def write_description(
    folder: Path, fingerprint: str, samples: Samples, preprocessing: Preprocessing, has_dicom: bool
) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "fingerprint": fingerprint,
        "preprocessing": preprocessing.to_json(),
        "has_dicom": has_dicom,
        "samples": samples.to_json(),
    }
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description))

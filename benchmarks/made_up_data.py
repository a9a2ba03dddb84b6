"""A small packed dataset for the benchmarks that must run without any data."""

from pathlib import Path

import numpy as np

from trainables.data.dataset import Dataset
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.builtin import FORMATS
from trainables.data.packing import pack

IMAGES_PER_CLASS = 24


def made_up_dataset(folder: Path, side: int, n_classes: int) -> Dataset:
    """Pack noisy images that brighten with their class."""
    labels = np.arange(n_classes * IMAGES_PER_CLASS) % n_classes
    noise = np.random.default_rng(0).integers(0, 100, (len(labels), side, side, 3), dtype=np.uint8)
    brightness = (labels * 150 // n_classes).astype(np.uint8)
    np.savez(path := folder / f"{side}-{n_classes}.npz", images=noise + brightness[:, None, None, None], labels=labels)
    source = FORMATS["npz"](format="npz", path=str(path))
    return pack(source, source.read(PathResolver(folder, folder)), folder).dataset

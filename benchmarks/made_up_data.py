"""A small packed dataset and trials on it, for the benchmarks that must run without any data."""

from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.planning.cells import resolve_cells
from orchestrator.planning.starting_weights import store_starting_weights
from orchestrator.sweep.sweep_file import load_sweep
from trainables.data.dataset import Dataset
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.builtin import FORMATS
from trainables.data.packing import pack
from trainables.data.reading import read_source
from trainables.trial import Trial

IMAGES_PER_CLASS = 24


def made_up_dataset(folder: Path, side: int, n_classes: int) -> Dataset:
    """Pack noisy images that brighten with their class."""
    labels = np.arange(n_classes * IMAGES_PER_CLASS) % n_classes
    noise = np.random.default_rng(0).integers(0, 100, (len(labels), side, side, 3), dtype=np.uint8)
    brightness = (labels * 150 // n_classes).astype(np.uint8)
    np.savez(path := folder / f"{side}-{n_classes}.npz", images=noise + brightness[:, None, None, None], labels=labels)
    source = FORMATS["npz"](format="npz", path=str(path))
    return pack(source, read_source(source, PathResolver(folder, folder)), folder).dataset


def made_up_trial(dataset: Dataset, architecture: str | dict[str, Any], training: dict[str, Any]) -> Trial:
    """Return the trial that a sweep with this entry and these settings would train with cross-entropy."""
    entries = {"architectures": [architecture], "methods": ["nominal"], "training": training}
    sweep = load_sweep({"name": "made-up", "datasets": {"unread": {"format": "synthetic"}}, **entries})
    (cell,) = resolve_cells(sweep, store_starting_weights(sweep, dataset.folder.parent))
    return cell.trial.model_copy(update={"fingerprint": dataset.fingerprint})

"""Small packed datasets and trials on them, for the benchmarks that must run without any data."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.planning.cells import resolve_cells
from orchestrator.planning.starting_weights import store_starting_weights
from orchestrator.sweep.sweep_file import load_sweep
from trainables.data.dataset import Dataset
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.builtin import FORMATS
from trainables.data.packing import pack
from trainables.data.reading import read_source
from trainables.trial import Trial

CASES_PER_CLASS = 24


def made_up_dataset(folder: Path, side: int, n_classes: int) -> Dataset:
    """Pack noisy images that brighten with their class."""
    images, labels = _noisy_arrays((side, side, 3), n_classes)
    np.savez(path := folder / f"{side}-{n_classes}.npz", images=images, labels=labels)
    return _packed(folder, format="npz", path=str(path))


def made_up_volumes(folder: Path, side: int, n_classes: int) -> Dataset:
    volumes, labels = _noisy_arrays(size := (8, side, side), n_classes)
    np.savez(path := folder / "volumes.npz", images=volumes, labels=labels)
    return _packed(folder, format="npz", path=str(path), size=size)


def made_up_cases(folder: Path, side: int, n_classes: int) -> Dataset:
    """Pack cases of three pictures. A few have two, so that only some batches have the size that is compiled for."""
    pictures = folder / "pictures"
    for case, (views, label) in enumerate(zip(*_noisy_arrays((3, side, side), n_classes), strict=True)):
        (pictures / str(label)).mkdir(parents=True, exist_ok=True)
        for number, view in enumerate(views[: 3 if case % 19 else 2]):
            Image.fromarray(view).save(pictures / str(label) / f"{case:03d}-{number}.png")
    return _packed(folder, format="folder", path=str(pictures), size=side, case_pattern=r"^(\d+)-")


def _noisy_arrays(shape: tuple[int, int, int], n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.arange(n_classes * CASES_PER_CLASS) % n_classes
    noise = np.random.default_rng(0).integers(0, 100, (len(labels), *shape), dtype=np.uint8)
    brightness = (labels * 150 // n_classes).astype(np.uint8)
    return noise + brightness[:, None, None, None], labels


def _packed(folder: Path, **settings: Any) -> Dataset:
    source = FORMATS[settings["format"]](**settings)
    return pack(source, read_source(source, PathResolver(folder, folder)), folder).dataset


def made_up_trial(dataset: Dataset, architecture: str | dict[str, Any], training: dict[str, Any]) -> Trial:
    """Return the trial that a sweep with this entry and these settings would train with cross-entropy."""
    entries = {"architectures": [architecture], "methods": ["nominal"], "training": training}
    sweep = load_sweep({"name": "made-up", "datasets": {"unread": {"format": "synthetic"}}, **entries})
    (cell,) = resolve_cells(sweep, store_starting_weights(sweep, dataset.folder.parent))
    pool = cell.trial.pool or ("mean" if dataset.samples.sizes else None)
    return cell.trial.model_copy(update={"fingerprint": dataset.fingerprint, "pool": pool})

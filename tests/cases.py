"""Packed datasets whose cases have several images, made straight from arrays."""

from pathlib import Path

import numpy as np

from trainables.data.dataset import IMAGES_FILE, Dataset, write_description
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Samples
from trainables.settings import content_hash


def packed_cases(cases, labels, depth=None, cache=Path("cache")):
    """Each case is n x features of float32, or n x height x width x 3 of uint8."""
    images = np.concatenate(cases)
    fingerprint = content_hash([images.shape, float(images.ravel()[::7].sum()), images[0].tolist(), depth])
    (folder := cache / fingerprint).mkdir(parents=True, exist_ok=True)
    images.tofile(folder / IMAGES_FILE)
    ids, sizes = [f"case{row:04}" for row in range(len(cases))], [len(case) for case in cases]
    samples = Samples(ids, np.array(labels), int(max(labels)) + 1, sizes=sizes, files=[[name] for name in ids])
    height, width, features = (1, 1, images.shape[1]) if images.ndim == 2 else (*images.shape[1:3], None)
    write_description(folder, fingerprint, samples, Preprocessing(height, width, depth=depth, features=features), False)
    return Dataset.open(folder)


def one_tells_features(n_cases=300, n_images=20, n_features=32, step=2.5, seed=0):
    """Return cases of noise in which one image is `step` further in one direction for each grade, and its place."""
    random = np.random.default_rng(seed)
    labels, places = np.arange(n_cases) % 4, random.integers(n_images, size=n_cases)
    cases, direction = random.normal(size=(n_cases, n_images, n_features)), random.normal(size=n_features)
    cases[np.arange(n_cases), places] += step * labels[:, None] * direction / np.linalg.norm(direction)
    return (cases + 3).astype(np.float32), labels, places


def one_tells_pictures(n_cases=200, n_images=20, side=8, seed=0):
    """Return cases of pictures of any redness, in which one is redder with each grade, and its place."""
    random = np.random.default_rng(seed)
    labels, places = np.arange(n_cases) % 4, random.integers(n_images, size=n_cases)
    cases = random.normal(70, 15, (n_cases, n_images, 1, 1, 3)) + random.normal(
        0, 10, (n_cases, n_images, side, side, 3)
    )
    cases[np.arange(n_cases), places, ..., 0] += 45 * labels[:, None, None]
    return cases.clip(0, 255).astype(np.uint8), labels, places

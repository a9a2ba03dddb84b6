"""Record which images a model has seen, so that an evaluation can leave them out.

An image is known by a hash of its content. A renamed copy is therefore recognised, and a model holds no name of a file
or of a patient.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from analysis.errors import InputError
from analysis.results.stored_plan import StoredDataset
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import find_samples
from trainables.data.samples import PARTS
from trainables.data.splits import Splitter
from trainables.trial import Trial

SEEN_IMAGES_FILE = "seen_images.npz"


def image_hash(digest: str) -> int:
    """Turn an image's digest into a 64-bit number. Some digests name their image, so they are hashed once more."""
    return int.from_bytes(hashlib.sha256(digest.encode()).digest()[:8])


@dataclass(frozen=True)
class SeenImages:
    """The hashes of the images that had a part in making one model."""

    train: frozenset[int]
    validation: frozenset[int]  # These chose its epoch, its settings and the run itself, or calibrated it.
    # These are its split's test images, unless the test set is official. Other splits may have had them as validation
    # images, which helped to choose its architecture and method.
    in_other_splits: frozenset[int]

    @classmethod
    def of_trials(cls, trials: list[Trial], home: Home) -> Self | None:
        """Make the splits of a model's trials again from the packed dataset.

        Return None if the home no longer has it.
        """
        if (samples := find_samples(home, trials[0].fingerprint)) is None or (digests := samples.digests) is None:
            return None

        def hashes(rows: Iterable[int]) -> frozenset[int]:
            return frozenset(image_hash(digests[row]) for row in rows)

        splitter, is_official = Splitter(samples, trials[0].splitting), trials[0].splitting.official
        splits = [splitter.split(trial.split) for trial in trials]
        train, validation, test = (hashes(row for split in splits for row in vars(split)[part]) for part in PARTS)
        if len(trials) > 1:  # An ensemble's members train on each other's validation and test images.
            validation, test = validation - train, test - train - validation
        return cls(train, validation, frozenset() if is_official else test)

    @classmethod
    def read(cls, model: Path) -> Self | None:
        """Read the hashes in a model's folder. Return None if it has none, as is so for the models of release 0.1.0."""
        try:
            with np.load(model / "artifacts" / SEEN_IMAGES_FILE, allow_pickle=False) as stored:
                return cls(**{part: frozenset(hashes.tolist()) for part, hashes in stored.items()})
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
            raise InputError(f"the model's file artifacts/{SEEN_IMAGES_FILE} is damaged ({error})") from None

    def save(self, path: Path) -> None:
        arrays = {part: np.array(sorted(hashes), dtype=np.uint64) for part, hashes in vars(self).items()}
        np.savez(path, **arrays)  # type: ignore[arg-type]


def scored_hashes(dataset: StoredDataset, trials: list[Trial], home: Home) -> frozenset[int]:
    """Return the hashes of these trials' test images and of the dataset's external sets."""
    digests: list[str] = []
    for fingerprint in (dataset.fingerprint, *(each.fingerprint for each in dataset.external.values())):
        if (samples := find_samples(home, fingerprint)) is None or samples.digests is None:
            raise InputError("the study's test images cannot be recognised. Run `ordsweep data` to pack them again.")
        if fingerprint == dataset.fingerprint:
            splitter = Splitter(samples, trials[0].splitting)
            digests += [samples.digests[row] for trial in trials for row in splitter.split(trial.split).test]
        else:
            digests += samples.digests
    return frozenset(map(image_hash, digests))

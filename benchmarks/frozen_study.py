"""Time a study of frozen heads on stored features of RetinaMNIST, with its start, tracking and report.

Run: python benchmarks/frozen_study.py [plain] [tuned] [--against COMMIT]

`plain` is beside a bare PyTorch loop over the same heads on one core. `tuned` adds three candidates in each fold, and
is beside an earlier commit. retinamnist.npz must be in the folder that ORDSWEEP_TEST_DATA names.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from waiting import Version, compare

from trainables.methods.builtin import LATER_METHODS, METHODS
from trainables.networks.backbones import Backbone

NAMES, N_SPLITS, EPOCHS = [name for name in METHODS if name not in LATER_METHODS], 10, 60
FILE = Path(os.environ["ORDSWEEP_TEST_DATA"], "retinamnist.npz").absolute()
STUDY = {
    "name": "study",
    "datasets": {"retina": {"format": "npz", "path": str(FILE)}},
    "architectures": [{"name": "resnet18", "architecture": "timm/resnet18.a1_in1k", "frozen": True}],
    "methods": NAMES,
    "splits": {"folds": 5, "repeats": N_SPLITS // 5, "official": False},
}


def with_features(version: Version, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    first = {"name": "features", "methods": ["nominal"], "splits": {"count": 1, "official": False}}
    version.run(STUDY | first | {"training": {"max_epochs": 1}}, folder)
    return folder


def bare_seconds(features: np.ndarray) -> float:
    """Train every head on as many images as a fold has. Nothing is validated, tested or saved, and torch is warm."""
    with np.load(FILE) as arrays:
        labels = torch.from_numpy(np.concatenate([arrays[f"{part}_labels"] for part in ("train", "val", "test")]))
    labels, n_training = labels.ravel().long(), round(0.72 * len(labels))
    scaled = torch.from_numpy(
        (features - features.mean(0)) / (features.std(0) + 1e-6) / features.shape[1] ** 0.5
    ).float()
    backbone = Backbone(trunk=torch.nn.Identity, features=features.shape[1])
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])
    started = time.perf_counter()
    for method in [METHODS[name] for name in NAMES] * N_SPLITS:
        parameters, rows = method.resolved({}, EPOCHS), torch.randperm(len(labels))[:n_training]
        head, losses = method.build_head(backbone, 5, parameters), method.build_losses(parameters)
        optimizer = torch.optim.AdamW(head.parameters(), 0.1, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
        for epoch in range(EPOCHS):
            loss = losses[0] if epoch < parameters.get("switch_epoch", EPOCHS) else losses[1]
            for batch in rows[torch.randperm(n_training)].split(64):
                optimizer.zero_grad()
                loss(head(scaled[batch]), labels[batch], torch.full((len(batch),), 1 / len(batch))).backward()
                optimizer.step()
            schedule.step()
    return time.perf_counter() - started


def plain(versions: list[Version], scratch: Path) -> None:
    folder = with_features(versions[-1], scratch)
    seconds, _ = versions[-1].run(STUDY, folder)
    bare = bare_seconds(np.load(max(folder.glob("home/datasets/features/*/*.npy"), key=os.path.getsize)))
    print(f"{len(NAMES)} methods x {N_SPLITS} folds: {seconds:.0f} s, or {seconds / bare:.2f} of the bare {bare:.0f} s")


def tuned(versions: list[Version], scratch: Path) -> None:
    sweep = STUDY | {"tune": {"training": {"lr": [0.03, 0.1, 0.3]}, "candidates": 3}}
    for version in versions:
        print(f"{version.name}: {version.run(sweep, with_features(version, scratch))[0]:.0f} s", flush=True)


if __name__ == "__main__":
    compare([plain, tuned], __doc__)

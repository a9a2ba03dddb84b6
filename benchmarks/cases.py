"""Measure cases of several images: kappa on real data, the speed of attention on slides, and memory.

Run: python benchmarks/cases.py [--home DIR] real|speed|memory [OPTIONS]

`real` reads the folder that ORDSWEEP_TEST_DATA names. Made-up files, packed datasets, features and finished trials stay
in the home, so a part that is interrupted goes on where it was.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import get_args

import nibabel
import numpy as np
import pandas as pd
import psutil
import torch
from hardware import hardware
from torch import nn

from orchestrator.environment import set_environment

set_environment()  # The imports below load MLflow.
# ruff: noqa: E402

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home
from trainables.data.dataset import IMAGES_FILE, Dataset
from trainables.data.splits.split import Split
from trainables.networks.pooling import ATTENTION_WIDTH
from trainables.training.allocator import ALLOCATOR_SETTINGS
from trainables.training.fit import fit
from trainables.trial import Pool, Trial

DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
# The first two share their trials, and differ only in the decision rule.
METHODS = ["nominal", {"name": "nominal, rounded mean", "method": "nominal", "rule": "rounded_mean"}]
METHODS += ["obd", "clm", "corn", "regression"]
# These are the best kappas of a short script that had the same features, a softmax head and five folds.
TARGET_KAPPAS = {"deepdrid": 0.864, "lidc": 0.633}
N_GRADES = 4


def real_dataset(name: str, options: argparse.Namespace) -> dict:
    """Return the entry of a dataset. Its table is written into the home, cut down to `options.patients`."""
    folder = Path(os.environ["ORDSWEEP_TEST_DATA"], name)
    if name == "deepdrid":
        parts = [pd.read_csv(folder / f"{part}.csv").assign(part=part) for part in ("train", "val")]
        rows = pd.concat(parts).rename(columns={"patient_id": "patient", "patient_DR_Level": "label"})
        rows["image"] = rows.part + "/" + rows.img_path
        keys = {"images": str(folder), "case_column": "patient", "size": options.photograph_side}
    else:
        rows = pd.read_csv(folder / "labels.csv").rename(columns={"malignancy": "label"})
        size = [options.slices, options.slice_side, options.slice_side]
        keys = {"images": str(folder / "volumes"), "size": size, "window": [-300, 1400]}
        keys |= {"spacing": options.spacing} if options.spacing else {}
    kept = rows.patient.drop_duplicates().sample(frac=1, random_state=0)[: options.patients]
    rows[rows.patient.isin(kept)][["image", "label", "patient"]].to_csv(
        path := options.home / f"{name}.csv", index=False
    )
    return {"format": "table", "path": str(path), "group_column": "patient", **keys}


def real(options: argparse.Namespace) -> None:
    """Compare the poolings and a few methods, untuned and frozen, on DeepDRiD's patients and LIDC's nodules."""
    for name in options.datasets:
        sweep = {
            "name": name,
            "datasets": {name: real_dataset(name, options)},
            "architectures": [
                {"name": pool, "architecture": options.trunk, "frozen": True, "pool": pool} for pool in get_args(Pool)
            ],
            "methods": options.methods or METHODS,
            "splits": {"folds": options.folds, "repeats": options.repeats, "official": False},
        }
        kappas = ordsweep.run(sweep, home=options.home).report.tables["estimates"].query("metric == 'qwk'")
        print(f"\nKappa on {name}:\n{kappas.pivot_table('value', 'method', 'architecture').round(3).to_string()}")
        best = kappas.loc[kappas.value.idxmax()]
        print(
            f"The best of these {len(kappas)} is {best.architecture} with {best.method}: {best.value:.3f} "
            f"({best.low:.3f} to {best.high:.3f}). The target is {TARGET_KAPPAS[name]}.",
            flush=True,
        )


def made_up_files(folder: Path, count: int, extension: str, write: Callable[[int, Path], None]) -> dict:
    """Write the files that are still missing, and return the entry of a dataset of the first `count`."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number}{extension}" for number in range(count)]
    for number, name in enumerate(names):
        if not (folder / name).exists():
            write(number, draft := folder / f"draft{extension}")
            draft.rename(folder / name)
    table = folder.with_name(f"{folder.name}-{count}.csv")
    pd.DataFrame({"image": names, "label": np.arange(count) % N_GRADES}).to_csv(table, index=False)
    return {"format": "table", "path": str(table), "images": str(folder)}


def made_up_slides(options: argparse.Namespace, count: int, precision: str) -> dict:
    """Make tensors of noise, as CLAM saves features. One tile in twenty is shifted by the grade."""

    def write(number: int, path: Path) -> None:
        tiles = torch.randn(options.tiles, options.width, generator=torch.Generator().manual_seed(number))
        tiles[::20, :16] += number % N_GRADES
        torch.save(tiles.to(getattr(torch, precision)), path)

    folder = options.home / f"slides-{options.tiles}x{options.width}-{precision}"
    return made_up_files(folder, count, ".pt", write) | {"features": True}


def made_up_scans(options: argparse.Namespace, count: int) -> dict:
    """Make CT volumes of air around a box, whose density is different in each."""
    depth, side = options.depth, options.side

    def write(number: int, path: Path) -> None:
        voxels = np.full((side, side, depth), -1000, np.int16, order="F")
        voxels[side // 4 : -side // 4, side // 4 : -side // 4] = number
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.7, 0.7, 1, 1])), path)

    folder = options.home / f"scans-{depth}x{side}"
    return made_up_files(folder, count, ".nii.gz", write) | {"size": [32, 64, 64], "window": [-300, 1400]}


def attention_sweep(dataset: dict, n_epochs: int) -> dict:
    return {
        "name": "made-up",
        "datasets": {"made-up": dataset},
        "architectures": [{"name": "none" if "features" in dataset else "tiny", "pool": "attention"}],
        "methods": ["nominal"],
        "splits": {"count": 1},
        "training": {"max_epochs": n_epochs, "patience": None},
    }


class PlainAttention(nn.Module):
    """The gated attention of Ilse et al. (2018) for one slide, of the same width as ordsweep's, and a linear head."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.values, self.gates = nn.Linear(n_features, ATTENTION_WIDTH), nn.Linear(n_features, ATTENTION_WIDTH)
        self.score, self.head = nn.Linear(ATTENTION_WIDTH, 1), nn.Linear(n_features, N_GRADES)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        shares = self.score(self.values(tiles).tanh() * self.gates(tiles).sigmoid()).softmax(dim=0)
        return self.head(shares.T @ tiles)


def plain_epochs(files: list[Path], dataset: Dataset, split: Split, n_epochs: int) -> tuple[list[float], float]:
    """Train and validate one file at a time. Return each epoch's seconds, and the share of them spent loading."""
    network, labels = PlainAttention(dataset.images.shape[1]), torch.from_numpy(dataset.samples.labels)
    optimizer, random = torch.optim.AdamW(network.parameters()), np.random.default_rng(0)
    times, loading = [time.perf_counter()], 0.0

    def loss_of(row: int) -> torch.Tensor:
        nonlocal loading
        started = time.perf_counter()
        tiles = torch.load(files[row])
        loading += time.perf_counter() - started
        return nn.functional.cross_entropy(network(tiles), labels[row : row + 1])

    for _ in range(n_epochs):
        for row in random.permutation(split.train):
            optimizer.zero_grad()
            loss_of(row).backward()
            optimizer.step()
        with torch.no_grad():
            sum(loss_of(row).item() for row in split.validation)
        times.append(time.perf_counter())
    return np.diff(times).tolist(), loading / (times[-1] - times[0])


def ordsweep_epochs(trial: Trial, dataset: Dataset) -> tuple[list[float], float, Split]:
    """Train as a lane does. Return the seconds of each epoch but the first, those of the whole trial, and its split."""
    ends: list[float] = []
    outcome = fit(trial, dataset, on_epoch=lambda _: ends.append(time.perf_counter()))
    return np.diff(ends).tolist(), outcome.seconds, outcome.split


def compare_speeds(trial: Trial, slides: Path, n_threads: int, options: argparse.Namespace) -> str:
    torch.set_num_threads(n_threads)
    dataset = Dataset.open(Home(options.home).datasets / trial.fingerprint)
    files = [(slides / name).with_suffix(".pt") for name in dataset.samples.ids]
    our_seconds, plain_seconds = [], []
    for _ in range(options.rounds):
        seconds, trial_seconds, split = ordsweep_epochs(trial, dataset)
        our_seconds += seconds
        seconds, share_loading = plain_epochs(files, dataset, split, options.epochs)
        plain_seconds += seconds[1:]
    n_slides = len(split.train) + len(split.validation)
    ours, plain = n_slides / median(our_seconds), n_slides / median(plain_seconds)
    return (
        f"  Threads: {n_threads}. Plain loop {plain:.0f}, ordsweep {ours:.0f}: {ours / plain:.2f} times as fast "
        f"(target 2). The plain loop spends {share_loading:.0%} of its time loading. Beside its epochs, ordsweep's "
        f"trial takes {trial_seconds - options.epochs * median(our_seconds):.1f} s."
    )


def speed(options: argparse.Namespace) -> None:
    """Compare the slides a second of ordsweep's training with those of a plain loop that loads one file at a time.

    Both have the same network, slides, threads and allocator, and find their files in the system's cache. They take
    turns, and the first epoch of each turn is not counted.
    """
    entry, home = made_up_slides(options, options.slides, "float32"), Home(options.home)
    started = time.perf_counter()
    trial = prepare(ordsweep.load_sweep(attention_sweep(entry, options.epochs)), home.datasets).plan.trials[0].trial
    print(f"Planning, with packing unless the home had done it: {time.perf_counter() - started:.1f} s")
    print(f"{options.slides:,} slides of {options.tiles:,} x {options.width}, slides a second in the median epoch:")
    os.environ.update(ALLOCATOR_SETTINGS)  # A lane has them, and they are read only when a process starts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as lane:
        for n_threads in options.threads:
            print(lane.submit(compare_speeds, trial, Path(entry["images"]), n_threads, options).result(), flush=True)


def peak_megabytes(verb: str, sweep: Path, home: Path) -> tuple[float, float]:
    """Run an ordsweep command. Return the most memory of its processes together, without and with mapped files.

    The system takes back the pages of a mapped file whenever it needs them, so only the first figure limits a dataset.
    """
    own_peak, whole_peak = 0, 0
    with tempfile.TemporaryFile("w+") as log:
        arguments, environment = [sys.executable, "-m", "orchestrator", verb, sweep], {"ORDSWEEP_HOME": str(home)}
        command = psutil.Popen(arguments, env=os.environ | environment, stdout=log, stderr=log)
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [each.memory_info() for each in (command, *command.children(recursive=True))]
                own_peak = max(own_peak, sum(size.rss - size.shared for size in sizes))
                whole_peak = max(whole_peak, sum(size.rss for size in sizes))
            time.sleep(0.1)
        if command.returncode:
            log.seek(0)
            sys.exit(log.read())
    return own_peak / 1e6, whole_peak / 1e6


def memory(options: argparse.Namespace) -> None:
    """Measure `ordsweep data` and `ordsweep run` on few and on many slides, and likewise on CT volumes."""
    # In float16, as STAMP saves them, the slides take half the disk. They are packed as float32 all the same.
    datasets = {f"{count:,} slides": made_up_slides(options, count, "float16") for count in options.slides}
    datasets |= {f"{count:,} volumes": made_up_scans(options, count) for count in options.volumes}
    home = options.home / "memory"
    for title, dataset in datasets.items():
        shutil.rmtree(home, ignore_errors=True)  # Work that is already done would take no memory.
        (sweep := options.home / "memory.yaml").write_text(json.dumps(attention_sweep(dataset, n_epochs=1)))
        for command in ("data", "run"):
            started = time.perf_counter()
            own, whole = peak_megabytes(command, sweep, home)
            packed = sum(file.stat().st_size for file in home.rglob(IMAGES_FILE)) / 1e6
            print(
                f"{title} ({packed:,.0f} MB packed), `{command}`: {own:,.0f} MB at most, or {whole:,.0f} MB with "
                f"mapped files, in {time.perf_counter() - started:.0f} s",
                flush=True,
            )
    shutil.rmtree(home, ignore_errors=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--home", type=Path)
    parts = parser.add_subparsers(required=True)

    def add_part(part: Callable[[argparse.Namespace], None], **defaults: int | str | list) -> argparse.ArgumentParser:
        own = parts.add_parser(part.__name__, description=part.__doc__)
        own.set_defaults(part=part)
        for name, default in defaults.items():
            kind = {"type": type(default[0]), "nargs": "*"} if isinstance(default, list) else {"type": type(default)}
            own.add_argument(f"--{name.replace('_', '-')}", default=default, help="default: %(default)s", **kind)
        return own

    sizes = {"photograph_side": 448, "slices": 8, "slice_side": 112}
    of_real = add_part(real, datasets=list(TARGET_KAPPAS), trunk=DINOV2, folds=5, repeats=2, **sizes)
    of_real.add_argument("--methods", nargs="+")
    of_real.add_argument("--patients", type=int, help="how many to keep; default: all")
    of_real.add_argument("--spacing", type=float, nargs=3, help="millimetres; by default each nodule fills the size")
    add_part(speed, slides=500, tiles=2000, width=768, epochs=4, rounds=2, threads=sorted({1, os.cpu_count() or 1}))
    add_part(memory, slides=[500, 5000], tiles=2000, width=768, volumes=[20, 200], depth=300, side=512)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        options.home = (options.home or Path(scratch)).absolute()
        options.home.mkdir(parents=True, exist_ok=True)
        options.part(options)


if __name__ == "__main__":
    main()

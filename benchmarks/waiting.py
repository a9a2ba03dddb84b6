"""Measure how long a user waits, beside an earlier commit of ordsweep.

Run: python benchmarks/waiting.py [start] [trial] [resnet] [rounds] [rerun] [report] [--against COMMIT]

It needs a clone with the project's history. `resnet` needs retinamnist.npz in the folder that ORDSWEEP_TEST_DATA names.
"""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import joblib
import numpy as np
from hardware import hardware

CHECKOUT = Path(__file__).parent.parent
LAST_RELEASE = "6ee53f5"
TINY = {
    "name": "waiting",
    "datasets": {"drawn": {"format": "synthetic", "patients": 60, "size": 16}},
    "architectures": ["tiny"],
    "methods": ["nominal", "qwk", "clm", "obd"],
    "splits": {"count": 2},
    "training": {"max_epochs": 1},
}
# This loss notes when it first sees real images, which have five classes. The dry run has four.
MARKING_PLUGIN = """
import pathlib, ordsweep

def marking(outputs, labels, weights):
    if outputs.shape[1] == 5 and not pathlib.Path({mark!r}).exists():
        pathlib.Path({mark!r}).touch()
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {{"marking": ordsweep.Method(loss=marking)}}
"""


class Version(NamedTuple):
    name: str
    code: Path

    def run(self, sweep: dict, folder: Path) -> tuple[float, str]:
        """Run the sweep with its home in `folder`. Return the seconds that it took, and its progress messages."""
        (folder / "sweep.yaml").write_text(json.dumps(sweep))
        return self.command(folder, "run", "sweep.yaml")

    def command(self, folder: Path, *arguments: str) -> tuple[float, str]:
        command, started = [sys.executable, "-m", "orchestrator", *arguments], time.monotonic()
        environment = os.environ | {"PYTHONPATH": str(self.code), "ORDSWEEP_HOME": "home"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return time.monotonic() - started, done.stderr


def start(versions: list[Version], scratch: Path) -> None:
    seconds: dict[str, list[float]] = {version.name: [] for version in versions}
    for version in versions * 3:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "marking.py").write_text(MARKING_PLUGIN.format(mark=str(folder / "mark")))
        started = time.time()
        version.run(TINY | {"plugins": ["marking.py"], "methods": ["marking"]}, folder)
        seconds[version.name].append((folder / "mark").stat().st_mtime - started)
    for name, times in seconds.items():
        print(f"{name}: {median(times):.1f} s from `run` to the first epoch, in a new home")


def trial(versions: list[Version], scratch: Path) -> None:
    """Time the middle 200 of 240 trials of one epoch, by the ends that the store records."""
    seconds: dict[str, list[float]] = {version.name: [] for version in versions}
    for version in versions * 3:
        version.run(TINY | {"splits": {"count": 60}}, folder := Path(tempfile.mkdtemp(dir=scratch)))
        with closing(sqlite3.connect(folder / "home/mlflow.db")) as store:
            ends = [end for (end,) in store.execute("SELECT end_time FROM runs ORDER BY end_time")]
        seconds[version.name].append((ends[220] - ends[20]) / 1000 / 200)
    for name, times in seconds.items():
        print(f"{name}: {median(times):.3f} s for one more short trial, tracking included")


def bare_epochs_per_second(images: np.ndarray, labels: np.ndarray) -> float:
    """Time a plain loop on all cores, with its images in memory and the same parts as a trial. It starts warm."""
    import torch
    import torchvision

    torch.set_num_threads(joblib.cpu_count())
    pixels, grades = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255, torch.from_numpy(labels).long()
    n_training, n_validation = round(0.72 * len(images)), round(0.08 * len(images))
    network = torchvision.models.resnet18(num_classes=5)
    optimizer, times = torch.optim.Adam(network.parameters(), 1e-4), []
    for _ in range(6):
        started = time.perf_counter()
        network.train()
        for batch in torch.randperm(n_training).split(72):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(pixels[batch]), grades[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            network.eval()(pixels[-n_validation:])
        times.append(time.perf_counter() - started)
    return 1 / median(times[1:])


def resnet(versions: list[Version], scratch: Path) -> None:
    """Run this version twice. Each run is compared with the bare loop's mean speed just before and just after it."""
    file = Path(os.environ["ORDSWEEP_TEST_DATA"], "retinamnist.npz").absolute()
    with np.load(file) as arrays:
        images, labels = (
            np.concatenate([arrays[f"{part}_{kind}"] for part in ("train", "val", "test")])
            for kind in ("images", "labels")
        )
    sweep = TINY | {
        "datasets": {"retina": {"format": "npz", "path": str(file)}},
        "splits": TINY["splits"] | {"official": False},
        "architectures": ["resnet18"],
        "training": {"max_epochs": 15, "patience": None},
    }
    speeds = [bare_epochs_per_second(images, labels.ravel())]
    for version in versions[-1:] * 2:
        seconds, _ = version.run(sweep, Path(tempfile.mkdtemp(dir=scratch)))
        speeds.append(bare_epochs_per_second(images, labels.ravel()))
        ratio = 8 * 15 / seconds / (bare := mean(speeds[-2:]))
        print(f"{version.name}: {seconds:.0f} s, or {ratio:.2f} times the bare loop's {bare:.2f} epochs a second")


def rounds(versions: list[Version], scratch: Path) -> None:
    tune = {"training": {"lr": {"log": [1e-4, 1e-1]}}, "candidates": 9, "halving": True}
    sweep = TINY | {"methods": ["nominal"], "splits": {"count": 1}, "training": {"max_epochs": 9}, "tune": tune}
    for version in versions:
        seconds, said = version.run(sweep, folder := Path(tempfile.mkdtemp(dir=scratch)))
        said = "".join(log.read_text() for log in folder.glob("**/logs/*.log")) or said
        n_rounds, n_starts = said.count("Training up to"), said.count("Starting Ray")
        print(f"{version.name}: {seconds:.0f} s for {n_rounds} rounds, with {n_starts} starts of Ray")


def rerun(versions: list[Version], scratch: Path) -> None:
    """The earlier version trains the trials. Each version's first rerun in a copy of that home is timed apart."""
    sweep, trained = TINY | {"splits": {"count": 500}}, Path(tempfile.mkdtemp(dir=scratch))
    versions[0].run(sweep, trained)
    for version in versions:
        folder = Path(shutil.copytree(trained, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True))
        first, *later = (version.run(sweep, folder)[0] for _ in range(4))
        print(f"{version.name}: {median(later):.1f} s for a rerun of 2,000 trials, and {first:.1f} s the first time")


def report(versions: list[Version], scratch: Path) -> None:
    """The earlier version trains 300 trials. Each version then reports on a copy of that home."""
    sweep, trained = TINY | {"splits": {"count": 75}}, Path(tempfile.mkdtemp(dir=scratch))
    versions[0].run(sweep, trained)
    for version in versions:
        folder = Path(shutil.copytree(trained, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True))
        shutil.rmtree(folder / "home/reports")
        fresh, *later = (version.command(folder, "report", sweep["name"])[0] for _ in range(4))
        print(f"{version.name}: {median(later):.1f} s for `report` on 300 unchanged runs, and {fresh:.1f} s afresh")


def compare(functions: list[Callable[[list[Version], Path], None]], description: str | None) -> None:
    """Run the parts that the command line names. Each gets the earlier version and this one, and a scratch folder."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", default=LAST_RELEASE, metavar="COMMIT")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        (earlier := Path(scratch, "earlier")).mkdir()
        archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", options.against])
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", earlier], check=True)
        for name in options.parts:
            print(f"\n== {name} ==", flush=True)
            parts[name]([Version(options.against, earlier), Version("now", CHECKOUT)], Path(scratch))


if __name__ == "__main__":
    compare([start, trial, resnet, rounds, rerun, report], __doc__)

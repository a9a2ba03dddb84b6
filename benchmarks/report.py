"""Time and memory of `ordsweep report`. Run: python benchmarks/report.py PATH/TO/results.xlsx"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from hardware import hardware

REPEATS = 3


def measure(title: str, table: Path, *options: str) -> None:
    seconds, megabytes = [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as out:
            command = [Path(sys.executable).with_name("ordsweep"), "report", table, "--out", out, *options]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit(f"the report of {table} failed")
            seconds.append(time.perf_counter() - started)
            megabytes.append(usage.ru_maxrss / 1024)
    print(f"{title}: {median(seconds):.1f} s, {median(megabytes):.0f} MB")


def ten_times(paper: Path, path: Path) -> Path:
    runs = pd.read_excel(paper)
    pd.concat(runs.assign(partition=runs.partition + 30 * copy) for copy in range(10)).to_excel(path, index=False)
    return path


def many_datasets(path: Path) -> Path:
    random = np.random.default_rng(0)
    runs = pd.DataFrame(itertools.product(range(50), range(10), range(30)), columns=["dataset", "method", "split"])
    cell = random.normal(0, 0.02, (50, 10)) + random.uniform(0.3, 0.7, (50, 1)) + 0.005 * np.arange(10)
    for metric in ("qwk", "auc", "rmse", "spearman", "ccr", "ms", "gms"):
        runs[metric] = cell[runs.dataset, runs.method] + random.normal(0, 0.02, len(runs))
    runs.assign(dataset="data" + runs.dataset.astype(str), method="m" + runs.method.astype(str)).to_csv(
        path, index=False
    )
    return path


if __name__ == "__main__":
    paper = Path(sys.argv[1])
    print(f"{hardware()}; the whole command, median of {REPEATS}")
    with tempfile.TemporaryDirectory() as scratch:
        measure("The 960 runs of Barbero-Gómez et al. (2022) (target under 20 s)", paper)
        measure("Ten times the runs (target at most ten times that)", ten_times(paper, Path(scratch, "ten.xlsx")))
        wide = many_datasets(Path(scratch, "wide.csv"))
        measure("50 datasets x 10 methods x 30 splits, 7 metrics (target under 60 s)", wide, "--test-share", "0.2")

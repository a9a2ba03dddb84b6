"""Time and memory of `ordsweep report --per-image` on a large study. Run: python benchmarks/per_image.py

The study has the size of Kaggle's diabetic retinopathy data: 88,702 images of 44,351 patients in five grades. Eight
made-up methods are each tested in two repeats of five-fold cross-validation.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from hardware import hardware
from scipy.special import softmax

PATIENTS, METHODS, FOLDS, REPEATS = 44_351, 8, 5, 2
SHARES = [0.73, 0.07, 0.15, 0.03, 0.02]


def write_study(path: Path, n_patients: int) -> Path:
    random, ranks = np.random.default_rng(0), np.arange(len(SHARES))
    patient_of = np.repeat(np.arange(n_patients), 2)
    labels = random.choice(ranks, n_patients, p=SHARES)[patient_of]
    groups = pa.array(patient_of).cast(pa.string())
    images = pa.array(f"{patient}_{eye}" for patient in range(n_patients) for eye in ("left", "right"))
    appearance = labels + random.normal(0, 0.5, n_patients)[patient_of]
    with path.open("wb") as file:
        for split in range(FOLDS * REPEATS):
            if split % FOLDS == 0:
                fold_of = random.permutation(n_patients)[patient_of] % FOLDS
            tested = np.flatnonzero(fold_of == split % FOLDS)
            for method in range(METHODS):
                scores = appearance[tested] + random.normal(0, 0.5 + 0.01 * method, len(tested))
                probabilities = softmax(-((scores[:, None] - ranks) ** 2), axis=1).astype(np.float32)
                run = {
                    "method": pa.repeat(f"method {method}", len(tested)),
                    "split": pa.repeat(split, len(tested)),
                    "image": images.take(tested),
                    "group": groups.take(tested),
                    "label": labels[tested],
                    "prediction": probabilities.argmax(axis=1),
                    **{f"p_{rank}": probabilities[:, rank] for rank in ranks},
                }
                pyarrow.csv.write_csv(pa.table(run), file, pyarrow.csv.WriteOptions(include_header=not file.tell()))
    return path


def measure(title: str, n_patients: int) -> tuple[float, float]:
    """Print and return the seconds on the clock, and those of processor time, that the whole command takes."""
    with tempfile.TemporaryDirectory() as scratch:
        table = write_study(Path(scratch, "study.csv"), n_patients)
        command = [
            Path(sys.executable).with_name("ordsweep"),
            "report",
            table,
            "--per-image",
            "--out",
            f"{scratch}/out",
        ]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("the report failed")
        seconds, processor_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        print(
            f"{title}, {2 * n_patients * METHODS * REPEATS:,} rows, {table.stat().st_size / 2**20:,.0f} MB of CSV: "
            f"{seconds:.0f} s, {processor_seconds:.0f} s of processor time, {usage.ru_maxrss / 1024:,.0f} MB of memory",
            flush=True,
        )
    return seconds, processor_seconds


if __name__ == "__main__":
    print(f"{hardware()}; the whole command, once")
    once = measure("88,702 images (target under 120 s and 2 GB)", PATIENTS)
    tenfold = measure("Ten times the images", 10 * PATIENTS)
    clock, processor = np.divide(tenfold, once)
    print(f"That is {clock:.1f} times as long, and {processor:.1f} times the processor time (target at most about 12)")

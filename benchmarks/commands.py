"""Time every command that runs on one machine, and its Python function, on a small and a ten times larger input.

Run: python benchmarks/commands.py [--sizes 1 10] [--only WORD ...] [--cpu]

Each is timed once, in a home that has seen only the steps above it. A command's time includes starting Python and its
imports. A function's has only those that the first call of its kind makes. The titles give the small input. Growth is
that of the function, or else of the command, and 10 is in step with the input.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from hardware import hardware
from per_image import write_study
from PIL import Image

import ordsweep

MODEL, GRADES = "models:/study-images/1", 4
RATED = {"format": "table", "path": "labels.csv", "group_column": "patient", "attributes": ["site"]}
DATASETS = {
    "folders": {"format": "folder", "path": "pictures", "size": 32},
    "raters": RATED | {"images": "pictures", "size": 32, "raters": ["a", "b"], "label_column": "label"},
    "cases": RATED | {"images": "pictures", "size": 16, "case_column": "patient", "case_label": "max"},
    "npz": {"format": "npz", "path": "arrays.npz"},
    "dicom": {"format": "folder", "path": "dicom", "size": 32},
    "volumes": {"format": "folder", "path": "volumes", "size": [8, 16, 16]},
    "rows": RATED | {"path": "rows.csv", "images": "empty", "raters": ["a", "b"], "label_column": "label"},
}
# The title, the command, and its function. Where only one is given, the other does not exist or would add nothing.
STEPS: list[tuple[str, str | None, Callable[[], object] | None]] = [
    ("init", "init", None),
    ("list", "list", None),
    (
        "data, 5,000 rows, labels only",
        "data rows.yaml --labels-only",
        lambda: ordsweep.data("rows.yaml", labels_only=True),
    ),
    ("data, 300 pictures in folders", "data folders.yaml", lambda: ordsweep.data("folders.yaml")),
    ("data, the same with raters", None, lambda: ordsweep.data("raters.yaml")),
    ("data, the same as cases", None, lambda: ordsweep.data("cases.yaml")),
    ("data, 3,000 arrays", None, lambda: ordsweep.data("npz.yaml")),
    ("data, 100 DICOM files", None, lambda: ordsweep.data("dicom.yaml")),
    ("data, 60 NIfTI volumes", None, lambda: ordsweep.data("volumes.yaml")),
    ("plan, 1,200 trials, varied and tuned", "plan large.yaml", lambda: ordsweep.plan("large.yaml")),
    ("plan, 3,000 packed arrays", None, lambda: ordsweep.plan("npz.yaml")),
    ("run --debug, 300 pictures", "run folders.yaml --debug clm", lambda: ordsweep.run("folders.yaml", debug="clm")),
    ("run, 8 trials, varied", "run study.yaml", lambda: ordsweep.run("study.yaml")),
    ("status", "status study", lambda: ordsweep.status("study")),
    ("stop, when nothing runs", "stop study", lambda: ordsweep.stop("study")),
    ("sweeps", "sweeps", lambda: ordsweep.sweeps()),
    ("ui, until it listens", "ui", None),
    ("report, with other options", "report study --refer-from 2", lambda: ordsweep.report("study", refer_from="2")),
    ("report, 400 scores", "report scores.csv --test-share 0.2", lambda: ordsweep.report("scores.csv", test_share=0.2)),
    ("report, 9,600 predictions", None, lambda: ordsweep.report("predictions.csv", per_image=True)),
    ("bundle", "bundle study", lambda: ordsweep.bundle("study", out="bundle")),
    ("register", "register study", lambda: ordsweep.register("study")),
    ("promote", "promote study-images 1", lambda: ordsweep.promote("study-images", 1)),
    ("predict, 100 pictures", f"predict {MODEL} new", lambda: ordsweep.predict(MODEL, "new")),
    ("explain, 1 picture", f"explain {MODEL} few", lambda: ordsweep.explain(MODEL, "few", out="explained")),
    ("evaluate, 100 pictures", f"evaluate {MODEL} new", lambda: ordsweep.evaluate(MODEL, "new")),
    ("export", f"export {MODEL}", lambda: ordsweep.export(MODEL, out="exported")),
    ("rename", "rename study old", lambda: ordsweep.rename("study", "old")),
    ("delete", "delete old --yes", lambda: ordsweep.delete("old")),
    ("clean", "clean --yes", lambda: ordsweep.clean()),
]


def write_inputs(size: int) -> None:
    random = np.random.default_rng(size)

    def graded(folder: str, count: int, ending: str, *shape: int) -> Iterable[tuple[Path, np.ndarray]]:
        for number in range(count * size):
            (path := Path(folder, str(grade := number // 2 % GRADES), f"{number}{ending}")).parent.mkdir(
                0o700, True, True
            )
            coarse = random.integers(0, 130, [side // 8 for side in shape]) + 40 * grade
            yield path, np.kron(coarse, np.ones([8] * len(shape))).astype(np.uint8)

    def write_table(name: str, heading: str, rows: Iterable[Iterable[object]]) -> None:
        with Path(name).open("w") as file:
            csv.writer(file).writerows([heading.split(), *rows])

    for folder, count in (("pictures", 300), ("new", 100), ("few", 1)):
        for path, pixels in graded(folder, count, ".jpg", 256, 256):
            Image.fromarray(pixels).convert("RGB").save(path)
    for path, voxels in graded("volumes", 60, ".nii.gz", 64, 64, 32):
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    for path, pixels in graded("dicom", 100, ".dcm", 256, 256):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, pydicom.uid.generate_uid()
        file.PatientID = f"P{int(path.stem) // 2}"
        file.set_pixel_data(pixels, "MONOCHROME2", 8)
        file.save_as(path, enforce_file_format=True)
    for path, _ in graded("empty", 5000, ".jpg", 8):  # Only the names of these are read.
        path.write_bytes(b"x")
    images = random.integers(0, 255, (3000 * size, 28, 28, 3), dtype=np.uint8)
    np.savez("arrays.npz", images=images, labels=random.integers(0, GRADES, len(images)))
    for name, count in (("fixed.csv", 300), ("labels.csv", 300 * size), ("rows.csv", 5000 * size)):
        grades = np.arange(count)[:, None] // 2 % GRADES + random.integers(-1, 2, (count, 3)) * [0, 1, 1]
        rows = (
            [f"{row}.jpg", f"P{row // 2}", f"site {row // 2 % 3}", *each] for row, each in enumerate(grades.clip(0, 3))
        )
        write_table(name, "image patient site label a b", rows)
    runs = itertools.product("abcd", "vwxyz", range(20 * size))
    write_table("scores.csv", "dataset method split qwk", ([*run, random.uniform(0.5, 0.7)] for run in runs))
    write_study(Path("predictions.csv"), 300 * size)

    base = {"architectures": ["tiny"], "methods": ["nominal", "clm"], "training": {"max_epochs": 1}}
    sweeps = {name: {"datasets": {name: dataset}} for name, dataset in DATASETS.items()}
    sweeps["study"] = {
        "datasets": {"images": DATASETS["raters"] | {"path": "fixed.csv"}},  # Only the trials multiply.
        "splits": {"count": 2 * size},
        "vary": {"train_share": [0.5, 1]},
    }
    sweeps["large"] = sweeps["study"] | {
        "methods": ["nominal", "clm", "qwk", "obd", "coral"],
        "splits": {"folds": 10, "repeats": 4 * size},
        "vary": {"train_share": [0.5, 1], "augment.rotate": [0, 10, 20]},
        "tune": {"training": {"lr": [1e-4, 1e-3, 1e-2]}},
    }
    for name, sweep in sweeps.items():
        Path(f"{name}.yaml").write_text(json.dumps(base | sweep | {"name": name}))


def run_command(line: str) -> None:
    command = [sys.executable, "-m", "orchestrator", *line.split()]
    environment = os.environ | {"ORDSWEEP_HOME": "home-of-commands"}
    if line != "ui":
        if (done := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
            sys.exit(done.stdout + done.stderr)
        return None
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command += ["--port", str(address[1])]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                return server.terminate()
            time.sleep(0.1)
    sys.exit("the UI did not start")


def call(function: Callable[[], object]) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        function()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the steps whose titles start so")
    parser.add_argument("--cpu", action="store_true", help="measure processor time, for a machine that is busy")
    options = parser.parse_args()
    clock = (lambda: sum(os.times()[:4])) if options.cpu else time.perf_counter

    def timed(how: Callable, what: object, folder: Path) -> float | None:
        with contextlib.chdir(folder):
            started = clock()
            return what and (how(what) or clock() - started)

    os.environ["ORDSWEEP_HOME"] = "home-of-functions"
    for name in ordsweep.__all__:
        getattr(ordsweep, name)
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (folders := [Path(scratch, str(size)) for size in options.sizes]):
            folder.mkdir()
            timed(write_inputs, int(folder.name), folder)
        headings = [f"{way} x{size}" for way in ("command", "function") for size in options.sizes]
        print(f"{hardware()}; seconds\n{'':<38}" + "".join(f"{each:>14}" for each in [*headings, "growth"]))
        for title, line, function in (step for step in STEPS if step[0].startswith(tuple(options.only))):
            row = [timed(*way, folder) for way in ((run_command, line), (call, function)) for folder in folders]
            measured = row[-len(folders) :] if function else row[: len(folders)]
            row.append(measured[-1] / max(measured[0], 0.01))
            print(f"{title:<38}" + "".join(f"{'' if each is None else f'{each:.2f}':>14}" for each in row), flush=True)


if __name__ == "__main__":
    main()

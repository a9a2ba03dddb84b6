"""Time a frozen sweep after an edit of its dataset, beside the same sweep with everything packed and computed again.

Run: python benchmarks/edits.py [--images 1500]

It needs BRACOL in the folder that ORDSWEEP_TEST_DATA names. The trunk has random weights, which take the same time.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hardware import hardware
from waiting import CHECKOUT, TINY, Version


def features_in(folder: Path) -> np.ndarray:
    return np.load(max(folder.glob("home/datasets/features/*/*.npy"), key=os.path.getmtime))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1500, help="how many there are once a fifth has been added")
    n_images, data = parser.parse_args().images, Path(os.environ["ORDSWEEP_TEST_DATA"], "bracol").absolute()
    table = pd.read_csv(data / "dataset-full.csv").sample(n_images, random_state=0)
    corrected = table.copy()
    corrected.loc[table.index[0], "severity"] = (table.severity.iloc[0] + 1) % 5
    files = {"path": "labels.csv", "images": str(data / "leaf"), "size": [128, 256]}
    sweep = TINY | {
        "datasets": {"bracol": {"format": "table", "image_column": "id", "label_column": "severity", **files}},
        "architectures": [{"name": "resnet18", "frozen": True, "pretrained": False}],
        "methods": ["nominal"],
    }

    def run(labels: pd.DataFrame, folder: Path) -> float:
        labels.to_csv(folder / "labels.csv", index=False)
        return Version("now", CHECKOUT).run(sweep, folder)[0]

    print(hardware())
    n_added = n_images // 5
    edits = {f"{n_added:,} images added to {n_images - n_added:,}": table, "one label corrected": corrected}
    with tempfile.TemporaryDirectory() as scratch:
        (kept := Path(scratch, "kept")).mkdir()
        run(table[n_added:], kept)
        for number, (name, labels) in enumerate(edits.items()):
            # The baseline has the same store and starting weights, but no packed images and no features.
            ignored = shutil.ignore_patterns("features", "images.uint8", "*.notes")
            again = Path(shutil.copytree(kept, Path(scratch, str(number)), ignore=ignored))
            baseline, seconds = run(labels, again), run(labels, kept)
            np.testing.assert_allclose(features_in(kept), features_in(again), rtol=1e-3, atol=1e-3)
            print(f"{name}: `run` takes {seconds:.1f} s, and {baseline:.1f} s with everything computed again")


if __name__ == "__main__":
    main()

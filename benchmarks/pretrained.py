"""Measure what frozen features and fine-tuning give on real images, and how fast.

Run: python benchmarks/pretrained.py [bracol] [oversampling] [labels] [finetune] [memory] [--home DIR]

The data are in the folder that ORDSWEEP_TEST_DATA names. Each part runs real sweeps in the home, so a later part reuses
the features of an earlier one. Times are valid only in a new home.
"""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import timm
import torch
from hardware import hardware
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from orchestrator.environment import set_environment

set_environment()  # The imports below load MLflow.
# ruff: noqa: E402

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.store.features import FeatureStore, WantedFeatures
from orchestrator.store.home import Home
from orchestrator.store.storage import shard_key
from trainables.data.dataset import IMAGES_FILE, Dataset
from trainables.features.extraction import Extractor, feature_sets
from trainables.features.feature_set import Shard, to_bytes
from trainables.trial import Trial

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
FROZEN = [{"name": "dinov2", "architecture": f"timm/{DINOV2}", "frozen": True}]
FIVE_FOLDS, TEN_FOLDS = {"folds": 5}, {"folds": 5, "repeats": 2}


def datasets(name: str, size: object = None) -> dict[str, dict]:
    data = Path(os.environ["ORDSWEEP_TEST_DATA"])
    if name == "bracol":
        files = {"path": f"{data}/bracol/dataset-full.csv", "images": f"{data}/bracol/leaf", "size": size or [154, 308]}
        return {name: {"format": "table", "image_column": "id", "label_column": "severity", **files}}
    tables = {
        part: {
            "path": f"{data}/idrid/2. Groundtruths/{letter}. IDRiD_Disease Grading_{part.title()} Labels.csv",
            "images": f"{data}/idrid/1. Original Images/{letter}. {part.title()} Set",
        }
        for letter, part in (("a", "training"), ("b", "testing"))
    }
    columns = {"image_column": "Image name", "label_column": "Retinopathy grade"}
    return {name: {"format": "table", "tables": tables, "fundus": "crop", "size": 448, "resize": "crop", **columns}}


def frozen_sweep(name: str, dataset: str, methods: list, splits: dict) -> dict:
    return {"name": name, "datasets": datasets(dataset), "architectures": FROZEN, "methods": methods, "splits": splits}


def stock_epoch_seconds(dataset: Dataset, n_images: int) -> float:
    """Time one epoch of the usual linear probe, which runs the trunk on all cores. It is spared decoding the JPEGs."""
    trunk = timm.create_model(DINOV2, pretrained=True, num_classes=0, img_size=dataset.size).eval()
    head = torch.nn.Linear(2 * trunk.num_features, dataset.samples.n_classes)
    optimizer = torch.optim.AdamW(head.parameters())
    mean, std = (torch.tensor(trunk.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    images = torch.from_numpy(np.array(dataset.images[:n_images])).permute(0, 3, 1, 2).contiguous()
    pairs = torch.utils.data.TensorDataset(images, torch.from_numpy(dataset.samples.labels[:n_images]))
    started = time.perf_counter()
    for pixels, labels in torch.utils.data.DataLoader(pairs, batch_size=64, shuffle=True):
        with torch.no_grad():
            tokens = trunk.forward_features((pixels / 255 - mean) / std)
        optimizer.zero_grad()
        outputs = head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
        torch.nn.functional.cross_entropy(outputs, labels).backward()
        optimizer.step()
    return time.perf_counter() - started


def extraction_speed(trial: Trial, dataset: Dataset, n_images: int = 384) -> float:
    """Return the images a second of a worker that has started and has all the cores, as the stock loop does."""
    extractor, (features,) = Extractor(dataset.find, torch.device("cpu")), feature_sets(trial)
    extractor.compute(Shard(features, dataset.size, range(1)))
    started = time.perf_counter()
    extractor.compute(Shard(features, dataset.size, range(n_images)))
    return n_images / (time.perf_counter() - started)


def bracol(home: Home) -> None:
    first = frozen_sweep("bracol-features", "bracol", ["nominal"], {"count": 1})
    trial = prepare(ordsweep.load_sweep(first), home.datasets).plan.trials[0].trial
    dataset, started = Dataset.open(home.datasets / trial.fingerprint), time.time()
    ordsweep.run(first, home=home.folder)
    n_images, features_seconds = (
        len(dataset.samples),
        dataset.find(feature_sets(trial)[0].file).stat().st_mtime - started,
    )

    n_in_epoch = round(0.8 * n_images)  # the training and validation parts
    stock_seconds = stock_epoch_seconds(dataset, n_in_epoch)
    print(
        f"Features: {extraction_speed(trial, dataset):.1f} images a second, against {n_in_epoch / stock_seconds:.1f} "
        f"for the stock loop. From the start of `run` to the finished file: {n_images / features_seconds:.1f}."
    )


def oversampling(home: Home) -> None:
    methods = [
        {"name": f"{method} {sampling}", "method": method, "training": {"sampling": sampling}}
        for method in ("nominal", "obd")
        for sampling in ("shuffle", "balanced", "ogo_sp")
    ]
    sweep = frozen_sweep("oversampling", "bracol", methods, TEN_FOLDS | {"official": False})
    ordsweep.run(sweep | {"datasets": datasets("bracol") | datasets("idrid")}, home=home.folder)
    report = ordsweep.report("oversampling", metrics=["qwk", "ccr", "balanced_accuracy"], home=home.folder)
    answers = pd.read_csv(report.folder / "predictions.csv").eval("right = label == prediction")
    print("Sensitivity for each grade:")
    print(answers.pivot_table("right", ["dataset", "method"], "label").round(3).to_string())
    print(report.tables["estimates"].pivot_table("value", ["dataset", "method"], "metric").round(3).to_string())
    pairs = report.tables["comparisons"]
    print(pairs[pairs.a.str[:3] == pairs.b.str[:3]].round(3).to_string(), flush=True)


def labels(home: Home) -> None:
    """Move 5% of BRACOL's labels by two grades, and count how many of the images that the report flags are those."""
    leaves, random = datasets("bracol")["bracol"], np.random.default_rng(0)
    table = pd.read_csv(leaves["path"])
    moved = random.choice(table.index, len(table) // 20, replace=False)
    grades = table.severity[moved]
    table.loc[moved, "severity"] += np.where(
        grades == 2, random.choice([-2, 2], len(moved)), np.where(grades < 2, 2, -2)
    )
    table.to_csv(path := home.folder / "moved-labels.csv", index=False)
    sweep = frozen_sweep("labels", "bracol", ["nominal", "obd", "clm"], FIVE_FOLDS)
    report = ordsweep.run(sweep | {"datasets": {"bracol": leaves | {"path": str(path)}}}, home=home.folder).report
    flagged = report.tables["suspect_labels"].image.astype(int)
    print(f"Of {len(flagged)} flagged images, {flagged.isin(table.id[moved]).sum()} are among the {len(moved)} moved.")


def finetune(home: Home) -> None:
    sweep = {
        "name": "finetune",
        "datasets": datasets("bracol", [64, 128]),
        "architectures": [
            {"name": "pretrained", "architecture": "resnet18", "pretrained": True},
            {"name": "random", "architecture": "resnet18"},
        ],
        "methods": ["obd"],
        "splits": {"folds": 3},
        "training": {"recipe": "finetune", "precision": "bfloat16"},
    }
    report = ordsweep.run(sweep, home=home.folder).report
    print(report.tables["runs"][["architecture", "split", "qwk", "ccr", "seconds"]].round(3).to_string())
    print(report.tables["estimates"].query("metric in ('qwk', 'ccr')").round(3).to_string())
    # One repeat supports no claim about new trainings, so this interval is only about new leaves.
    answers = pd.read_csv(report.folder / "predictions.csv")
    table = answers.pivot(index=["image", "label"], columns="architecture", values="prediction").reset_index()

    def lead(labels: np.ndarray, pretrained: np.ndarray, random: np.ndarray) -> float:
        kappas = [cohen_kappa_score(labels, each, weights="quadratic") for each in (pretrained, random)]
        return kappas[0] - kappas[1]

    columns = (table.label, table.pretrained, table.random)
    low, high = stats.bootstrap(
        columns, lead, paired=True, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    print(f"The lead in kappa is {lead(*columns):.3f}, and a bootstrap of the leaves gives {low:.3f} to {high:.3f}.")


def memory(home: Home) -> None:
    """Compute and join ResNet18's features of blank 8 x 8 images in this process, as a worker and the driver do."""
    sweep = frozen_sweep("memory", "bracol", ["nominal"], {"count": 1})
    sweep |= {"datasets": {"blank": {"format": "synthetic"}}, "architectures": [{"name": "resnet18", "frozen": True}]}
    (template,) = feature_sets(prepare(ordsweep.load_sweep(sweep), home.datasets).plan.trials[0].trial)
    extractor, store = Extractor(home.datasets.joinpath, torch.device("cpu")), FeatureStore(home)
    for n_images in (100_000, 1_000_000):
        wanted = WantedFeatures(template.model_copy(update={"fingerprint": f"blank-{n_images}"}), n_images, (8, 8))
        (folder := home.datasets / wanted.features.fingerprint).mkdir(exist_ok=True)
        with (folder / IMAGES_FILE).open("wb") as file:
            file.truncate(n_images * 8 * 8 * 3)
        sizes, done = [], threading.Event()
        threading.Thread(target=watch_memory, args=(sizes, done)).start()
        for shard in store.missing_shards(wanted):
            home.storage.put_chunks(shard_key(shard.id), [to_bytes(extractor.compute(shard))])
        store.finish(wanted)
        done.set()
        stored = (home.datasets / wanted.features.file).stat().st_size
        print(f"{n_images:,} images: {stored / 1e6:,.0f} MB of features, {max(sizes) / 1e6:,.0f} MB of memory at most")


def watch_memory(sizes: list[int], done: threading.Event) -> None:
    while not done.wait(0.02):
        sizes.append(psutil.Process().memory_info().rss)


def main() -> None:
    parts = {part.__name__: part for part in (bracol, oversampling, labels, finetune, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--home", type=Path)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            print(f"\n== {name} ==", flush=True)
            parts[name](Home(options.home or scratch))


if __name__ == "__main__":
    main()

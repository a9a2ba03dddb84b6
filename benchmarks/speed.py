"""Training images a second over the whole machine: ordsweep against the ordinary way.

Run: python benchmarks/speed.py [--only TEXT] [--rounds N] [--retinamnist FILE] [--compile]
It needs torch, torchvision and NumPy, and no installation of ordsweep. With a GPU it measures that instead.

The baseline is a stock torchvision network with ImageFolder, DataLoader and default Adam, on all cores. Its files are
already at the training size. ordsweep runs one lane on each core, as it does by default.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from hardware import hardware
from PIL import Image
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parent.parent))
from trainables.methods.heads import Softmax
from trainables.networks import cpu_rewrites
from trainables.networks.backbones import BACKBONES
from trainables.networks.pipeline import Pipeline
from trainables.training.allocator import ALLOCATOR_SETTINGS
from trainables.training.batches import DeviceDatasets
from trainables.training.stepping import Stepper

ARCHITECTURES = ["resnet18", "mobilenet_v3_large", "shufflenet_v2_x2_0", "vgg11"]
BATCH, CLASSES, LR, ROUND_SECONDS = 72, 5, 1e-4, 2.0
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
IMAGES = BATCH * (16 if DEVICE == "cpu" else 100)
Step = Callable[[], object]


class Case(NamedTuple):
    architecture: str
    side: int
    precision: str = "float32"
    compile: bool = False

    def __str__(self) -> str:
        return f"{self.architecture} {self.side} px {self.precision}{' compiled' * self.compile}"


def write_data(folder: Path, side: int, retinamnist: Path | None) -> None:
    """The same images as class folders and as a packed array. Their content does not affect the speed."""
    if retinamnist and side == 28:
        with np.load(retinamnist) as arrays:
            images = np.concatenate([arrays["train_images"], arrays["test_images"]])[:IMAGES]
    else:
        coarse = np.random.default_rng(0).integers(0, 256, (IMAGES, 8, 8, 3), dtype=np.uint8)
        images = np.stack([Image.fromarray(each).resize((side, side)) for each in coarse])
    for number, image in enumerate(images):
        (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(number % CLASSES) / f"{number}.{'png' if side < 64 else 'jpg'}")
    np.save(folder / "packed.npy", images)


def baseline(case: Case, folder: Path) -> Step:
    torch.set_num_threads(CORES)
    network = torchvision.models.get_model(case.architecture, num_classes=CLASSES).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), LR)
    workers = CORES // 4 if DEVICE == "cpu" else CORES  # on few cores, loader processes only crowd the training
    loader = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(str(folder), torchvision.transforms.ToTensor()),
        batch_size=BATCH,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=DEVICE == "cuda",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        functional.cross_entropy(network(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()

    return step


def lane(case: Case, folder: Path) -> Step:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    backbone, images = BACKBONES[case.architecture], np.load(folder / "packed.npy", mmap_mode="r")
    network = Pipeline(backbone.trunk(), Softmax(backbone, CLASSES), precision=case.precision).to(DEVICE)
    if DEVICE == "cpu":
        cpu_rewrites.rewrite_for_cpu(network, (case.side, case.side))
    network.compiled_batch_size = BATCH if case.compile else None
    stepper = Stepper(network, [{"params": list(network.parameters())}], LR, momentum=None)
    feed = DeviceDatasets(DEVICE).of("", images, np.arange(len(images)) % CLASSES)
    orders = (np.random.default_rng(epoch).permutation(len(images)) for epoch in itertools.count())
    batches = itertools.chain.from_iterable(feed.batches(order, BATCH) for order in orders)
    return lambda: stepper.run([next(batches)], functional.nll_loss, None)


def matrix_product(kind: str, threads: int) -> Step:
    """Of 2048 x 2048. oneDNN, which does the convolutions, can be much faster than the BLAS."""
    torch.set_num_threads(threads)
    square = torch.randn(2048, 2048, device=DEVICE, dtype=torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "oneDNN":
        rows = square.view(8, 16, 16, 2048).permute(0, 3, 1, 2)
        return lambda: functional.conv2d(rows, square[..., None, None])
    return lambda: square @ square


def serve(connection: Connection) -> None:
    """Builds what it is sent, and answers each None with one round's steps a second."""
    step: Any = None
    for order in iter(connection.recv, "end"):
        if order is not None:
            step = None  # frees the last network first
            step = order[0](*order[1:])
        started, steps = time.perf_counter(), 0
        while steps < 1 or time.perf_counter() - started < (ROUND_SECONDS if order is None else 0.3):
            step()
            steps += 1
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        connection.send(steps / (time.perf_counter() - started))


def start(count: int, environment: dict[str, str]) -> list[Connection]:
    os.environ.update(environment)
    pipes = [multiprocessing.Pipe() for _ in range(count)]
    for _, theirs in pipes:
        multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,)).start()
    for name in environment:
        del os.environ[name]
    return [ours for ours, _ in pipes]


def ask(workers: list[Connection], order: object = None) -> float:
    for worker in workers:
        worker.send(order)
    return sum(worker.recv() for worker in workers)


def operations_per_image(case: Case) -> float:
    """Of the stock network's convolutions and linear layers: forward, and twice that backward."""
    with torch.device("meta"):
        network, products = torchvision.models.get_model(case.architecture, num_classes=CLASSES).eval(), []
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.register_forward_hook(lambda it, _, out: products.append(out.numel() * it.weight[0].numel()))
        network(torch.zeros(1, 3, case.side, case.side))
    return 2 * (3 * sum(products) - products[0])  # the images need no gradient


def cases(compiled: bool) -> Iterator[Case]:
    if DEVICE == "cuda":
        for precision, compile_it in itertools.product(["float32", "bfloat16", "float16"], {False, compiled}):
            yield Case("resnet18", 128, precision, compile_it)
    else:
        yield Case("resnet18", 28)
        yield from (Case(architecture, side) for side in (32, 128) for architecture in ARCHITECTURES)


def measure(options: argparse.Namespace, ordinary: list[Connection], lanes: list[Connection], scratch: Path) -> None:
    peaks = {}
    for kind in ["BLAS", "oneDNN" if DEVICE == "cpu" else "bfloat16"]:
        ask(lanes, (matrix_product, kind, 1))
        peaks[kind] = max(ask(lanes) for _ in range(2)) * 2 * 2048**3
    print("Matrix products:", ", ".join(f"{kind} {peak / 1e9:,.0f} GFLOP/s" for kind, peak in peaks.items()))
    print(f"{'':42}{'baseline':>10}{'ordsweep':>10}{'ratio':>7}{'of peak':>9}")
    ratios: dict[int, list[float]] = {}
    for case in (each for each in cases(options.compile) if options.only in str(each)):
        if not (folder := scratch / str(case.side)).exists():
            write_data(folder, case.side, options.retinamnist)
        ask(ordinary, (baseline, case, folder))
        ask(lanes, (lane, case, folder))
        rounds = [(BATCH * ask(ordinary), BATCH * ask(lanes)) for _ in range(options.rounds)]
        theirs, ours = map(median, zip(*rounds, strict=True))
        share = ours * operations_per_image(case) / max(peaks.values())
        print(f"{case!s:42}{theirs:>10,.1f}{ours:>10,.1f}{ours / theirs:>7.2f}{share:>9.0%}", flush=True)
        ratios.setdefault(case.side, []).append(ours / theirs)
    for side, found in ratios.items():
        if DEVICE == "cpu" and len(found) == len(ARCHITECTURES):
            print(f"Geometric mean at {side} px: {geometric_mean(found):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--retinamnist", type=Path, help="its real images for the case at 28 px")
    parser.add_argument("--compile", action="store_true", help="on a GPU, also with torch.compile")
    given = parser.parse_args()
    print(
        hardware(), f"torch {torch.__version__}", *[torch.cuda.get_device_name()] if DEVICE == "cuda" else [], sep=", "
    )
    processes = start(1, {}), start(CORES, ALLOCATOR_SETTINGS) if DEVICE == "cpu" else start(1, {})
    try:
        with tempfile.TemporaryDirectory() as temporary:
            measure(given, *processes, Path(temporary))
    finally:
        for child in multiprocessing.active_children():
            child.terminate()

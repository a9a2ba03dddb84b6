"""Compare the training speed of ordsweep and of an ordinary PyTorch loop, in images a second on the whole machine.

Run: python benchmarks/speed.py [--only TEXT] [--rounds N] [--retinamnist FILE] [--compile]
It needs torch, torchvision and NumPy, but no installation of ordsweep. If there is a GPU, it measures the GPU.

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
        return f"{self.architecture} {self.side} px {self.precision}{' compiled' if self.compile else ''}"


def write_data(folder: Path, side: int, retinamnist: Path | None) -> None:
    """Write the same images as class folders and as a packed array. Their content does not affect the speed."""
    if retinamnist and side == 28:
        with np.load(retinamnist) as arrays:
            images = np.concatenate([arrays["train_images"], arrays["test_images"]])[:IMAGES]
    else:
        coarse = np.random.default_rng(0).integers(0, 256, (IMAGES, 8, 8, 3), dtype=np.uint8)
        images = np.stack([Image.fromarray(image).resize((side, side)) for image in coarse])
    for number, image in enumerate(images):
        (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(number % CLASSES) / f"{number}.{'png' if side < 64 else 'jpg'}")
    np.save(folder / "packed.npy", images)


def make_baseline_step(case: Case, folder: Path) -> Step:
    """Return a function that trains on one batch as an ordinary PyTorch loop would."""
    torch.set_num_threads(CORES)
    network = torchvision.models.get_model(case.architecture, num_classes=CLASSES).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), LR)
    workers = CORES // 4 if DEVICE == "cpu" else CORES  # On few cores, loader processes only slow the training down.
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


def make_lane_step(case: Case, folder: Path) -> Step:
    """Return a function that trains on one batch as one of ordsweep's lanes does."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    backbone, images = BACKBONES[case.architecture], np.load(folder / "packed.npy", mmap_mode="r")
    network = Pipeline(backbone.trunk(), Softmax(backbone, CLASSES), precision=case.precision).to(DEVICE)
    if DEVICE == "cpu":
        cpu_rewrites.rewrite_for_cpu(network, (case.side, case.side))
    network.compiled_batch_size = BATCH if case.compile else None
    stepper = Stepper(network, [{"params": list(network.parameters())}], LR, momentum=None)
    source = DeviceDatasets(DEVICE).batch_source("", images, np.arange(len(images)) % CLASSES)
    orders = (np.random.default_rng(epoch).permutation(len(images)) for epoch in itertools.count())
    batches = itertools.chain.from_iterable(source.batches(order, BATCH) for order in orders)
    return lambda: stepper.run([next(batches)], functional.nll_loss, None)


def serve(connection: Connection) -> None:
    """Run a worker process, which answers each request with the steps a second that it then measured.

    A request is either a function with its arguments, which makes a new step to warm up, or None to time one round.
    """
    step: Any = None
    for request in iter(connection.recv, "end"):
        if request is not None:
            step = None  # This frees the previous network before the next is built.
            step = request[0](*request[1:])
        started, steps = time.perf_counter(), 0
        while steps < 1 or time.perf_counter() - started < (ROUND_SECONDS if request is None else 0.3):
            step()
            steps += 1
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        connection.send(steps / (time.perf_counter() - started))


def start_workers(count: int, environment: dict[str, str]) -> list[Connection]:
    os.environ.update(environment)
    pipes = [multiprocessing.Pipe() for _ in range(count)]
    for _, worker_end in pipes:
        multiprocessing.get_context("spawn").Process(target=serve, args=(worker_end,)).start()
    for name in environment:
        del os.environ[name]
    return [parent_end for parent_end, _ in pipes]


def ask(workers: list[Connection], request: object = None) -> float:
    """Send all the workers the same request, and return their total steps a second."""
    for worker in workers:
        worker.send(request)
    return sum(worker.recv() for worker in workers)


def cases(compiled: bool) -> Iterator[Case]:
    if DEVICE == "cuda":
        for precision, compile_it in itertools.product(["float32", "bfloat16", "float16"], {False, compiled}):
            yield Case("resnet18", 128, precision, compile_it)
    else:
        yield Case("resnet18", 28)
        yield from (Case(architecture, side) for side in (32, 128) for architecture in ARCHITECTURES)


def measure(options: argparse.Namespace, ordinary: list[Connection], lanes: list[Connection], scratch: Path) -> None:
    print(f"{'':42}{'baseline':>10}{'ordsweep':>10}{'ratio':>7}")
    ratios: dict[int, list[float]] = {}
    for case in (case for case in cases(options.compile) if options.only in str(case)):
        if not (folder := scratch / str(case.side)).exists():
            write_data(folder, case.side, options.retinamnist)
        ask(ordinary, (make_baseline_step, case, folder))
        ask(lanes, (make_lane_step, case, folder))
        rounds = [(BATCH * ask(ordinary), BATCH * ask(lanes)) for _ in range(options.rounds)]
        baseline_speed, lane_speed = map(median, zip(*rounds, strict=True))
        ratio = lane_speed / baseline_speed
        print(f"{case!s:42}{baseline_speed:>10,.1f}{lane_speed:>10,.1f}{ratio:>7.2f}", flush=True)
        ratios.setdefault(case.side, []).append(ratio)
    for side, side_ratios in ratios.items():
        if DEVICE == "cpu" and len(side_ratios) == len(ARCHITECTURES):
            print(f"Geometric mean at {side} px: {geometric_mean(side_ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the cases whose names contain this text")
    parser.add_argument("--rounds", type=int, default=3, help="how many timed rounds to take the median of")
    parser.add_argument("--retinamnist", type=Path, help="retinamnist.npz, to use real images for the case at 28 px")
    parser.add_argument("--compile", action="store_true", help="on a GPU, also measure with torch.compile")
    arguments = parser.parse_args()
    print(
        hardware(), f"torch {torch.__version__}", *[torch.cuda.get_device_name()] if DEVICE == "cuda" else [], sep=", "
    )
    processes = (
        start_workers(1, {}),
        start_workers(CORES, ALLOCATOR_SETTINGS) if DEVICE == "cpu" else start_workers(1, {}),
    )
    try:
        with tempfile.TemporaryDirectory() as temporary:
            measure(arguments, *processes, Path(temporary))
    finally:
        for child in multiprocessing.active_children():
            child.terminate()

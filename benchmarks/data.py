"""Measure the speed and memory use of packing, and the speed of splitting. Run: python benchmarks/data.py"""

import io
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from hardware import hardware
from PIL import Image, ImageDraw, ImageFilter

from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.class_folders import ClassFolders
from trainables.data.packing import pack
from trainables.data.reading import read_source
from trainables.data.samples import Samples
from trainables.data.splits.split import Splitting
from trainables.data.splits.splitter import Splitter

REPEATS = 5
SIDE = 128


def make_photograph(width: int, height: int) -> bytes:
    """Return a JPEG of a textured disc on black, with sensor noise.

    At 3,000 x 2,000 pixels, the file is about as large as a real photograph of the retina.
    """
    random = np.random.default_rng(0)
    texture = Image.fromarray(random.integers(40, 220, (height // 20, width // 20, 3), dtype=np.uint8))
    smooth = np.asarray(texture.resize((width, height), Image.Resampling.BICUBIC).filter(ImageFilter.BLUR))
    disc = Image.new("1", (width, height))
    ImageDraw.Draw(disc).circle((width / 2, height / 2), 0.55 * height, 1)
    pixels = (smooth + random.normal(0, 3, (height, width, 1))).clip(0, 255) * np.asarray(disc)[..., None]
    buffer = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_images(folder: Path, content: bytes, count: int) -> None:
    """Write copies of a JPEG into two class folders. Each ends in other bytes, so that none is a duplicate."""
    for label in "01":
        (folder / label).mkdir(parents=True)
    for number in range(count):
        (folder / str(number % 2) / f"{number}.jpg").write_bytes(content + str(number).encode())


def time_packing(folder: Path) -> float:
    """Return the seconds taken to list, hash, decode, resize and write a folder's images into an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        source = ClassFolders(format="folder", path=str(folder), size=(SIDE, SIDE))
        pack(source, read_source(source, PathResolver(folder, Path(cache))), Path(cache))
        return time.perf_counter() - started


def time_plain_loop(folder: Path) -> float:
    """Return the seconds that a simple Pillow loop takes to decode and resize the same images."""
    started = time.perf_counter()
    for path in sorted(folder.rglob("*.jpg")):
        np.asarray(Image.open(path).resize((SIDE, SIDE)))
    return time.perf_counter() - started


def print_packing_speed(scratch: Path, count: int = 100) -> None:
    content = make_photograph(3000, 2000)
    write_images(scratch / "large", content, count)
    alternating_times = [(time_plain_loop(scratch / "large"), time_packing(scratch / "large")) for _ in range(REPEATS)]
    plain, ours = (count / median(seconds) for seconds in zip(*alternating_times, strict=True))
    print(f"3,000 x 2,000 JPEGs of {len(content) / 1e6:.1f} MB to {SIDE} px, images a second, median of {REPEATS}:")
    print(f"  plain Pillow loop {plain:.0f}, ordsweep {ours:.0f}: {ours / plain:.1f} times as fast (target 5)")


def peak_megabytes_of_packing(folder: Path) -> float:
    time_packing(folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_packing_memory(scratch: Path) -> None:
    print("Peak memory of a process that packs:")
    for count in (5_000, 50_000):
        write_images(scratch / str(count), make_photograph(160, 160), count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh_process:
            peak = fresh_process.submit(peak_megabytes_of_packing, scratch / str(count)).result()
        print(f"  {count:,} images ({count * SIDE * SIDE * 3 / 2**20:,.0f} MB of pixels): {peak:.0f} MB")


def print_split_speed() -> None:
    """Time the splitting of made-up labels with the size and class shares of Kaggle's retinopathy dataset."""
    random = np.random.default_rng(0)
    shares = np.array([65343, 6205, 13153, 2087, 1914]) / 88702
    labels = random.choice(5, 44351, p=shares).repeat(2)
    labels = np.where(random.random(88702) < 0.15, random.choice(5, 88702, p=shares), labels)
    samples = Samples([str(row) for row in range(88702)], labels, 5, [str(row // 2) for row in range(88702)])
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        splitter = Splitter(samples, Splitting())
        for number in range(30):
            splitter.split(number)
        times.append(time.perf_counter() - started)
    print(f"30 grouped splits of 88,702 rows in 44,351 groups: {median(times):.2f} s (target under 10)")


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        print_packing_memory(Path(folder))
        print_packing_speed(Path(folder))
    print_split_speed()

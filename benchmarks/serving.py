"""Time a served ONNX model beside the same network in a plain torch loop, alone and beside a busy process.

Run: python benchmarks/serving.py [ARCHITECTURE ...] [--seconds S] [--keep FOLDER]

Both get the same JPEG files. The served model gets them as base64 text through `mlflow.pyfunc`, and also gives ranges,
referral and the warning. Neither side includes HTTP.
"""

import argparse
import base64
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from hardware import hardware
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))

from orchestrator.environment import set_environment

SIDE, CLASSES = 224, ["none", "mild", "moderate", "severe"]


def photograph(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(coarse).resize((640, 480), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def write_untrained_model(folder: Path, architecture: str) -> None:
    """Write the model as `register` would, and export it. Training would not change its speed."""
    import ordsweep
    from analysis.scoring.appearance import Appearance
    from analysis.scoring.calibration import Calibration
    from orchestrator.models.description import CARD_FILE, ModelDescription
    from orchestrator.models.model_folder import write_model
    from tests.support import trial_for
    from trainables.data.preprocessing import Preprocessing, prepare
    from trainables.training.network import Network

    settings = Preprocessing(SIDE, SIDE, "stretch")
    description = ModelDescription(
        classes=CLASSES,
        kind="distribution",
        rule="mode",
        cuts=None,
        preprocessing=settings.to_json(),
        appearance=Appearance.fit(prepare(photograph(seed), settings) for seed in range(40)),
        calibration=Calibration(1.0, 0.9, [0.9] * 4, [50] * 4, 2, 0.9, 0.3, format_version=3),
    )
    network = Network(trial_for(None, architecture, "nominal", 0), len(CLASSES), (SIDE, SIDE))
    write_model(folder / "torch", network.to_safetensors(), description)
    (folder / "torch" / CARD_FILE).touch()
    ordsweep.export(folder / "torch", out=folder / "onnx", onnx=True)


def plain_loop(folder: Path) -> Callable[[list[bytes]], list[str]]:
    import torch

    from orchestrator.models.description import read_weights
    from trainables.training.ensemble import load_model

    network = load_model(read_weights(folder / "torch"))

    def pixels(file: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(file))
        image.draft(None, (SIDE, SIDE))  # The served model also decodes a JPEG at a reduced size.
        return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))

    @torch.inference_mode()
    def grade(files: list[bytes]) -> list[str]:
        return [CLASSES[rank] for rank in network(torch.from_numpy(np.stack(list(map(pixels, files))))).argmax(dim=1)]

    return grade


def median_seconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """The calls take three turns each, so that both meet the same machine."""
    times: list[list[float]] = [[] for _ in calls]
    for call, own in list(zip(calls, times, strict=True)) * 3:
        end = time.perf_counter() + seconds / 3
        while (started := time.perf_counter()) < end:
            call()
            own.append(time.perf_counter() - started)
    return list(map(median, times))


def compare(folder: Path, seconds: float) -> None:
    import pandas as pd
    from mlflow.pyfunc import load_model

    model, loop = load_model(str(folder / "onnx")), plain_loop(folder)

    def served(texts: list[str]) -> list[str]:
        return model.predict(pd.DataFrame({"image": texts})).label.tolist()

    for count in (1, 32):
        files = [photograph(seed) for seed in range(count)]
        calls = [partial(loop, files), partial(served, [base64.b64encode(file).decode() for file in files])]
        assert calls[0]() == calls[1]()
        for company, program in {"alone": "", "beside a busy process": "while True: pass"}.items():
            with subprocess.Popen([sys.executable, "-c", program]) as neighbour:
                try:
                    plain, onnx = median_seconds(calls, seconds)
                finally:
                    neighbour.kill()
            print(
                f"{count:2} at a time, {company}: torch {1000 * plain / count:.1f} ms an image, "
                f"served ONNX {1000 * onnx / count:.1f} ms, {plain / onnx:.2f} times as fast",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", default=["resnet18", "timm/vit_tiny_patch16_224"])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each side of each line")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the exported models for the next run")
    options = parser.parse_args()
    set_environment()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for architecture in options.architectures:
            print(f"\n== {architecture} ==", flush=True)
            if not (folder := Path(options.keep or scratch, architecture)).exists():
                write_untrained_model(folder, architecture)
            compare(folder, options.seconds)


if __name__ == "__main__":
    main()

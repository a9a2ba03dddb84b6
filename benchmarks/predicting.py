"""Time `ordsweep predict` from a cold start, beside plain torch scripts that grade the same files with a ResNet18.

Run: python benchmarks/predicting.py [NUMBER_OF_IMAGES ...] [--repeats N]

It needs the folder bracol in the folder that ORDSWEEP_TEST_DATA names. The weights are random, which changes no time.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from hardware import hardware
from waiting import CHECKOUT, Version

URI = "models:/leaves-bracol@champion"
SAVE_WEIGHTS = "import torch, torchvision; torch.save(torchvision.models.resnet18(num_classes=5).state_dict(), 'w.pt')"
SCRIPT = """
import sys
import torch, torchvision
from PIL import Image
from torchvision import transforms

network = torchvision.models.resnet18(num_classes=5)
network.load_state_dict(torch.load("w.pt"))
network.eval()
prepare = transforms.Compose(
    [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
)
files = sys.argv[1:]

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return len(files)

    def __getitem__(self, index):
        return prepare(Image.open(files[index]).convert("RGB"))

batches = torch.utils.data.DataLoader(Files(), 32, num_workers=2) if files[1:] else [Files()[0][None]]
with torch.inference_mode():
    for batch in batches:
        print(network(batch).softmax(dim=1).tolist())
"""


def run(folder: Path, *arguments: str) -> tuple[float, float]:
    """Run a new Python, and return its seconds on the clock and on the processors."""
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "ORDSWEEP_HOME": "home"}
    used, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def make_models(folder: Path, bracol: Path) -> None:
    """Register and export a model that has seen every tenth leaf, and save the script's weights."""
    (folder / "labels.csv").write_text("\n".join((bracol / "dataset-full.csv").read_text().splitlines()[::10]))
    table = {"format": "table", "path": "labels.csv", "image_column": "id", "label_column": "severity"}
    sweep = {
        "name": "leaves",
        "datasets": {"bracol": table | {"images": str(bracol / "leaf"), "size": 224, "resize": "stretch"}},
        "architectures": [{"name": "resnet18", "frozen": True, "pretrained": False}],
        "methods": ["nominal"],
        "splits": {"count": 1, "validation": 0.3},
    }
    Version("now", CHECKOUT).run(sweep, folder)
    run(folder, "-m", "orchestrator", "register", "leaves", "--alias", "champion")
    run(folder, "-m", "orchestrator", "export", URI, "--out", "exported")
    run(folder, "-c", SAVE_WEIGHTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[1, 100, 1000])
    parser.add_argument("--repeats", type=int, default=5, help="for one image; more images are timed once")
    options, bracol = parser.parse_args(), Path(os.environ["ORDSWEEP_TEST_DATA"], "bracol").absolute()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        make_models(folder := Path(scratch), bracol)
        for count in options.counts:
            files = [str(file) for file in sorted(bracol.glob("leaf/*.jpg"))[:count]]
            commands = {"the script": ["-c", SCRIPT], "registered": ["-m", "orchestrator", "predict", URI]}
            if count == 1:
                commands["exported"] = ["-m", "orchestrator", "predict", "exported"]
            rounds = [
                [run(folder, *command, *files) for command in commands.values()]
                for _ in range(options.repeats if count == 1 else 1)
            ]
            for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
                seconds, cpu_seconds = map(median, zip(*times, strict=True))
                print(f"{count:,} to grade, {name}: {seconds:.2f} s, and {cpu_seconds:.2f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main()

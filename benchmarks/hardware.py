"""The line that every benchmark prints first.

Run: python benchmarks/hardware.py cuda|cpu
This also describes the GPU and the libraries. With `cuda` it fails unless torch can compute on a GPU.
"""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

LIBRARIES = ["torch", "torchvision", "timm", "numpy", "scikit-learn", "pytest"]


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def nvidia_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return "not found"


def describe_machine(device: str) -> None:
    print(hardware(), platform.platform(), sep=", ")
    try:
        print(", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES))
    except metadata.PackageNotFoundError as error:
        sys.exit(f"This Python has no {error.name}. The check needs {', '.join(LIBRARIES)}.")
    import torch  # The benchmarks of memory import this module, and must not load torch with it.

    print(f"NVIDIA driver: {nvidia_driver()}. torch was built for CUDA {torch.version.cuda}.")
    if device == "cpu":
        return
    try:
        (torch.ones(2, device=device) + 1).sum().item()
    except (RuntimeError, AssertionError) as error:  # A torch that was built without CUDA raises the second.
        sys.exit(
            f"There is no GPU that this torch can use: {error}\n"
            "`make gpu-check DEVICE=cpu` rehearses the check without one."
        )
    gpu = torch.cuda.get_device_properties(device)
    print(
        f"GPU: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}, "
        f"cuDNN {torch.backends.cudnn.version()}. The check uses the first of {torch.cuda.device_count()}."
    )


if __name__ == "__main__":
    describe_machine(sys.argv[1])

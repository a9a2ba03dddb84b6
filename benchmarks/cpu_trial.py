"""Train on the CPU while the GPUs are visible, and fail if that opens one of them.

Run: python benchmarks/cpu_trial.py
"""

import ctypes
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from made_up_data import made_up_dataset, made_up_trial

from trainables.training.fit import fit


def has_opened_a_gpu() -> bool:
    """The driver is asked too, because a process can get a CUDA context without torch's knowing."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    if torch.cuda.device_count():
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    return torch.cuda.is_initialized() or bool(is_active.value)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"Visible GPUs: {torch.cuda.device_count()}.")
    with tempfile.TemporaryDirectory() as temporary:
        dataset = made_up_dataset(Path(temporary), side=16, n_classes=5)
        fit(made_up_trial(dataset, "tiny", {"recipe": "finetune", "optimizer": "sgd", "max_epochs": 1}), dataset)
        if has_opened_a_gpu():
            sys.exit("A trial on the CPU opened a GPU.")
        print("A trial with SGD left CUDA uninitialised.")
        # In some releases torch's own Adam opens a GPU. A lane prevents that by hiding them, which the sweep checks.
        fit(made_up_trial(dataset, "tiny", {"max_epochs": 1}), dataset)
        print("Adam opens a GPU that a lane has not hidden." if has_opened_a_gpu() else "So did a trial with Adam.")

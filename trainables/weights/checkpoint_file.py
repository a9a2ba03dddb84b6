"""Read a user's own checkpoint into a flat dictionary of tensors, without running any code that it may hold."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from analysis.errors import InputError

SAVING_ADVICE = "Save only the tensors, with `torch.save(model.state_dict(), FILE)` or as a .safetensors file."


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the file. One inside nested dictionaries is named by its keys, joined with dots."""
    if not path.is_file():
        raise InputError("this is a folder. Name the file that holds the weights." if path.exists() else "no such file")
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            # Many training scripts save their command-line arguments beside the weights. Those hold no code.
            with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises many types of error.
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"it holds the Python object {named[1]}, and loading that could run code. {SAVING_ADVICE}"
            ) from None
        raise InputError(
            f"it cannot be read as a file of weights ({type(error).__name__}). It may be cut short, or in another "
            f"format. {SAVING_ADVICE}"
        ) from error
    if not (tensors := dict(_named_tensors(content, ""))):
        raise InputError(f"it holds no dictionary of tensors. {SAVING_ADVICE}")
    return tensors


def _named_tensors(content: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _named_tensors(value, f"{prefix}{key}.")

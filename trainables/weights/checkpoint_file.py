"""Read a user's own checkpoint into a flat dictionary of tensors, without running any code that it may hold."""

import argparse
import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from analysis.errors import InputError
from trainables.recipe import input_size
from trainables.trial import Trial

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


class OwnFile(NamedTuple):
    """What a file of weights that ordsweep saved says about them."""

    trial: Trial
    input_size: tuple[int, int] | None  # Release 0.1.0 did not record it.


def describe_own_file(path: Path) -> OwnFile | None:
    """Return the description in a readable checkpoint, or None if ordsweep did not save it. No plugin in it is run."""
    if path.suffix.lower() != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if not {"trial", "n_classes", "format_version"} <= metadata.keys():
        return None
    if "members" in metadata:
        raise InputError("it holds an ensemble. Name the weights of one of its runs.")
    trial, size = Trial.model_validate_json(metadata["trial"]), json.loads(metadata.get("size", "null"))
    return OwnFile(trial, size and input_size(tuple(size), trial.recipe.augment))


def _named_tensors(content: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _named_tensors(value, f"{prefix}{key}.")

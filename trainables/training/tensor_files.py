"""Helpers for the safetensors files that hold checkpoints and weights."""

import json
import struct

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def metadata_of(content: bytes) -> dict[str, str]:
    """Return the metadata of a safetensors file, which starts with its header's length and then its JSON header."""
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length])["__metadata__"]


def copy_for_saving(tensors: Tensors) -> Tensors:
    """Return contiguous copies on the CPU. safetensors refuses tensors that share memory or are not contiguous."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with the prefix, with the prefix removed from their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

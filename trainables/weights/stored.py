"""The file that holds a trunk's starting weights, and building a trunk from it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from analysis.errors import InputError, require_known_format
from trainables.data.files.atomic import atomic_write
from trainables.networks.backbones import Backbone
from trainables.networks.trunks import JoinedTokens, adapt_to_size

FORMAT_VERSION = 1
TRUNK_PREFIX, NORMALISATION_KEY = "trunk.", "normalisation"
Normalisation = Sequence[Sequence[float]]  # the three channels' means, and their standard deviations


def weights_file(digest: str) -> str:
    """Return the path of a file of starting weights, relative to the folder of packed datasets."""
    return f"weights/{digest}.safetensors"


class StartingWeights(NamedTuple):
    """A trunk's state dict, or the part that a plugin loads, and the normalisation with which it was trained."""

    state: dict[str, Tensor]
    normalisation: Normalisation | None

    def store(self, cache: Path) -> str:
        """Write the weights into `cache`, unless they are there and whole. Return the hash of their content."""
        if not is_stored(digest := self._digest(), cache):
            tensors = {name: tensor.clone() for name, tensor in self._tensors().items()}
            (path := cache / weights_file(digest)).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as draft:
                draft.write_bytes(safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION)}))
        return digest

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {TRUNK_PREFIX + name: tensor.detach().contiguous() for name, tensor in self.state.items()}
        return tensors | ({} if self.normalisation is None else {NORMALISATION_KEY: torch.tensor(self.normalisation)})

    def _digest(self) -> str:
        """Hash the tensors and not the file, whose layout may change with the version of safetensors."""
        content = hashlib.sha256()
        for name, tensor in sorted(self._tensors().items()):
            content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            content.update(tensor.flatten().view(torch.uint8).numpy().data)
        return content.hexdigest()[:16]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                require_known_format(int(file.metadata()["format_version"]), FORMAT_VERSION, f"The file {path}")
            tensors = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it, and run the sweep again.") from error
        normalisation = tensors.pop(NORMALISATION_KEY).tolist() if NORMALISATION_KEY in tensors else None
        return cls({name.removeprefix(TRUNK_PREFIX): tensor for name, tensor in tensors.items()}, normalisation)


def is_stored(digest: str, cache: Path) -> bool:
    """Return whether `cache` has the weights with this hash, undamaged."""
    try:
        return StartingWeights.load(cache / weights_file(digest))._digest() == digest
    except (InputError, OSError, ValueError, KeyError, TypeError):
        return False


class Trunk(NamedTuple):
    """A trunk that has been built, and the normalisation of the pixels that it expects."""

    module: nn.Module
    normalisation: Normalisation | None


def build_trunk(
    backbone: Backbone, size: tuple[int, ...] | None, weights: StartingWeights | None, frozen: bool = False
) -> Trunk:
    """Build a trunk for images or volumes of this size, from these weights or else from random ones."""
    module = backbone.trunk()
    if weights is not None:
        module.load_state_dict(module.state_dict() | weights.state)
    if size is not None:
        adapt_to_size(module, size)
    return Trunk(
        JoinedTokens(module) if frozen and JoinedTokens.can_wrap(module) else module,
        backbone.normalisation if weights is None else weights.normalisation,
    )

"""Fetch, check and store the weights from which a sweep's architectures start, before anything is trained."""

from pathlib import Path
from typing import NamedTuple

import torch

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from orchestrator.console import say
from orchestrator.sweep.schema import ArchitectureEntry, Sweep
from trainables.data.files.atomic import atomic_write
from trainables.settings import content_hash
from trainables.weights import published
from trainables.weights.checkpoint_file import read_checkpoint
from trainables.weights.matching import NAMES_SHOWN, match_to_trunk
from trainables.weights.stored import NORMALISATION_KEY, TRUNK_PREFIX, Normalisation, StartingWeights, weights_file


class StoredWeights(NamedTuple):
    digests: dict[str, str]  # the hash of each architecture's weights by its entry's name, if it starts from any
    warnings: list[str]


def store_starting_weights(sweep: Sweep, cache: Path) -> StoredWeights:
    """Put each architecture's starting weights into `cache`. Raise InputError if any cannot be had, or do not fit."""
    stored, problems = StoredWeights({}, []), []
    for entry in sweep.architectures:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                if entry.weights is not None:
                    weights, warnings = _from_file(sweep, entry, sweep.folder / Path(entry.weights).expanduser())
                    stored.digests[entry.name] = weights.store(cache)
                    stored.warnings.extend(f"architecture {entry.name}: {warning}" for warning in warnings)
                elif entry.pretrained:
                    stored.digests[entry.name] = _store_published(sweep, entry.architecture, cache)
                elif entry.frozen:  # The trunk is kept as it is built, for example by a plugin that loads weights.
                    backbone = sweep.library.backbone(entry.architecture)
                    weights = StartingWeights(backbone.trunk().state_dict(), backbone.normalisation)
                    stored.digests[entry.name] = weights.store(cache)
        except InputError as error:
            problems.append(f"architecture {entry.name}: {error}")
    raise_if_problems(problems)
    return stored


def _store_published(sweep: Sweep, architecture: str, cache: Path) -> str:
    """Download the weights the first time. After that this home needs no network, and keeps to the same weights."""
    record = cache / "index" / f"weights-{content_hash(architecture)}.txt"
    if record.exists() and (cache / weights_file(digest := record.read_text())).exists():
        return digest
    say(f"Fetching the published weights of {architecture}")
    try:
        tensors = published.download(architecture)
    except Exception as error:  # The clients that download weights raise many types of error.
        raise InputError(
            f"its weights are in no cache on this machine, and could not be downloaded ({type(error).__name__}: "
            f"{str(error).partition(chr(10))[0][:200]}). Run `ordsweep plan` once with a connection to the internet. "
            "Or download the file on another machine, and name it with `weights: FILE`."
        ) from error
    state = match_to_trunk(tensors, sweep.library.backbone(architecture).trunk()).state
    digest = StartingWeights(state, published.usual_normalisation(architecture)).store(cache)
    record.parent.mkdir(exist_ok=True)
    with atomic_write(record) as draft:
        draft.write_text(digest)
    return digest


def _from_file(sweep: Sweep, entry: ArchitectureEntry, path: Path) -> tuple[StartingWeights, list[str]]:
    """Read a user's checkpoint. Return its weights, and a warning if it holds tensors that the trunk does not use."""
    backbone = sweep.library.backbone(entry.architecture)
    try:
        tensors = read_checkpoint(path)
        state, prefix, unused = match_to_trunk(tensors, backbone.trunk())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    normalisation: Normalisation | None
    if prefix.startswith(TRUNK_PREFIX) and any(name.startswith("head.block") for name in unused):
        # ordsweep saved this file, so it says how its pixels were normalised.
        normalisation = tensors[NORMALISATION_KEY].flatten(1).tolist() if NORMALISATION_KEY in tensors else None
        unused = [name for name in unused if name != NORMALISATION_KEY]
    elif sweep.library.plugin_that_added("BACKBONES", entry.architecture):
        normalisation = backbone.normalisation
    else:
        normalisation = published.usual_normalisation(entry.architecture)
    warning = (
        f"the trunk was taken from {f'the keys {prefix}* of ' if prefix else ''}{path.name}, leaving "
        f"{pluralize(len(unused), 'key')} unused ({abbreviate_list(unused, NAMES_SHOWN)})."
    )
    return StartingWeights(state, normalisation), [warning] if unused else []

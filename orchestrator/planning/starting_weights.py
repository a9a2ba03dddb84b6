"""Fetch, check and store the weights from which a sweep's architectures start, before anything is trained."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from orchestrator.console import say
from orchestrator.planning.datasets import SweepDataset
from orchestrator.sweep.schema import ArchitectureEntry, Sweep
from trainables.data.dataset import Dataset
from trainables.data.files.atomic import atomic_write
from trainables.data.splits import Splitter
from trainables.networks.transformers import adapt_to_size, built_size
from trainables.settings import content_hash
from trainables.weights import published
from trainables.weights.checkpoint_file import describe_own_file, read_checkpoint
from trainables.weights.matching import NAMES_SHOWN, match_to_trunk
from trainables.weights.stored import NORMALISATION_KEY, StartingWeights, weights_file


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
                    weights, warnings = _from_file(sweep, entry, _path_of(sweep, entry))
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
    trunk = backbone.trunk()
    try:
        tensors, own = read_checkpoint(path), describe_own_file(path)
        usual_size = built_size(trunk)
        if own and own.input_size:  # A transformer's position embeddings were saved for that size.
            adapt_to_size(trunk, own.input_size)
        state, prefix, unused = match_to_trunk(tensors, trunk)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if own:
        trunk.load_state_dict(state)
        if usual_size:
            adapt_to_size(trunk, usual_size)
        saved = tensors.get(NORMALISATION_KEY)
        return StartingWeights(trunk.state_dict(), None if saved is None else saved.flatten(1).tolist()), []
    is_from_plugin = sweep.library.plugin_that_added("BACKBONES", entry.architecture)
    normalisation = backbone.normalisation if is_from_plugin else published.usual_normalisation(entry.architecture)
    if normalisation is not None:
        means, deviations = (abbreviate_list(f"{value:.3g}" for value in each) for each in normalisation)
        say(f"{path.name} is given pixels that are normalised by the means {means} and the deviations {deviations}")
    warning = (
        f"the trunk was taken from {f'the keys {prefix}* of ' if prefix else ''}{path.name}, leaving "
        f"{pluralize(len(unused), 'key')} unused ({abbreviate_list(unused, NAMES_SHOWN)})."
    )
    return StartingWeights(state, normalisation), [warning] if unused else []


def check_unseen(sweep: Sweep, datasets: Collection[SweepDataset], cache: Path) -> list[str]:
    """Refuse a trunk that ordsweep trained on images which this sweep scores.

    Return a warning where that is unknown.
    """
    warnings, problems = [], []
    for entry in sweep.architectures:
        own = describe_own_file(_path_of(sweep, entry)) if entry.weights else None
        if own is None or own.trial.frozen:
            continue
        if not (cache / own.trial.fingerprint).is_dir():
            warnings.append(
                f"architecture {entry.name}: its weights were trained by ordsweep on a dataset that is not in this "
                f"home. If this sweep scores any of those images, its results will be too good."
            )
            continue
        samples = Dataset.open(cache / own.trial.fingerprint).samples
        split = Splitter(samples, own.trial.splitting).split(own.trial.split)
        seen = set(samples.take([*split.train, *split.validation]).digests or ())
        for dataset in datasets:
            rows = {row for each in dataset.splits() for row in (each.test if len(each.test) else each.validation)}
            scored = [dataset.samples.take(list(rows)), *(each.samples for each in dataset.external.values())]
            if n_seen := sum(digest in seen for each in scored for digest in each.digests or ()):
                problems.append(
                    f"architecture {entry.name}: its weights were trained or chosen on {n_seen:,} of the images that "
                    f"this sweep scores in {dataset.name}, so the results would be too good. Use an official split in "
                    "both sweeps, or weights from other images."
                )
    raise_if_problems(problems)
    return warnings


def _path_of(sweep: Sweep, entry: ArchitectureEntry) -> Path:
    return sweep.folder / Path(entry.weights or "").expanduser()

"""List the files in a home or on S3 that sweeps share, and that none of them uses now. All can be made again."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mlflow.entities import Experiment

from analysis.stored.plan import StoredPlan
from analysis.stored.run_store import RunStore
from orchestrator.models.seen_images import SEEN_IMAGES_FILE
from orchestrator.store.home import Home, as_file_name
from orchestrator.store.namesakes import claims_of_others, inputs_of
from orchestrator.store.packed_datasets import PULLED_FOLDER
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.store.storage import LocalStorage, S3Storage, cached_key
from orchestrator.store.sweep_artifacts import address_of
from orchestrator.tidying.items import Item, path_item
from trainables.data.dataset import DESCRIPTION_FILE
from trainables.training.weights_header import read_trial


def unused_files(home: Home, plans: list[StoredPlan], sweeps: list[Experiment]) -> list[Item]:
    """Call this only while no other command uses the home. `plans` holds the latest plan of each of the `sweeps`."""
    needed = _inputs_in_use(home, LocalStorage(home.folder), plans, sweeps)
    checkpoints, pulled = home.folder / "checkpoints", home.folder / PULLED_FOLDER / "datasets"
    in_use = {folder / path for folder in (home.datasets, pulled) for path in needed}
    in_use |= {checkpoints / "@features" / path.stem for path in in_use}
    drafts = [
        *home.datasets.glob("*.partial"),
        *home.datasets.glob("*/*.partial"),
        *home.datasets.glob("features/*/*.partial"),
    ]
    packs = [file.parent for file in home.datasets.glob(f"*/{DESCRIPTION_FILE}") if file.parent not in drafts]
    features = [*home.datasets.glob("features/*/*.npy"), *checkpoints.glob("@features/*")]
    candidates = {
        "packed datasets that no sweep uses": packs,
        "pulled descriptions of datasets that no sweep uses": list(pulled.glob("*")),
        # An entry of the index names the images that were left out.
        "entries in the index of packed datasets": [
            entry for entry in home.datasets.glob("index/*.json") if not _mentions_any(entry, needed)
        ],
        "downloaded datasets that no sweep names": [
            file
            for file in home.datasets.glob("downloads/*")
            if file.suffix not in (".lock", ".partial") and not _is_named_in(file, plans)
        ],
        "features that no sweep uses": features,
        "starting weights that no sweep uses": list(home.datasets.glob("weights/*.safetensors")),
        "files that an interrupted command left half written": drafts,
    }
    unused = {
        what: [path for path in paths if path not in in_use and _is_named_by_a_hash(path)]
        for what, paths in candidates.items()
    }
    unused["attributes and columns that no sweep uses"] = [
        path
        for folder in (home.datasets, pulled)
        for path in [*folder.glob("*/attributes-*.json"), *folder.glob("*/columns-*.json")]
        if path.parent in in_use and path not in in_use
    ]
    unused["contact sheets, which `ordsweep data` draws again"] = [
        path for path in home.datasets.glob("contact-sheets/*.png") if re.search(r"-[0-9a-f]{8}$", path.stem)
    ]
    # The folder @features has an empty name.
    names = {"", *(as_file_name(each.name) for each in sweeps)}
    names |= {as_file_name(claim.sweep) for claim in claims_of_others(LocalStorage(home.folder), sweeps)}
    unused["folders of checkpoints that belong to no sweep"] = [
        folder
        for folder in checkpoints.glob("*")
        if folder.name.partition("@")[0] not in names and _holds_only_checkpoints(folder)
    ]
    return [path_item(what, path) for what, paths in unused.items() for path in sorted(paths)]


def unused_copies_on_s3(home: Home, plans: list[StoredPlan], sweeps: list[Experiment]) -> list[Item]:
    """List what `unused_files` does, but on S3, together with the plans of jobs that have ended."""
    # Without a store, or in a copy of a home, the bucket's folder may be another home's.
    is_its_own = home.has_store and not any(map(home.original_of, sweeps))
    if not (isinstance(bucket := home.storage, S3Storage) and is_its_own):
        return []
    in_use = {cached_key(path) for path in _inputs_in_use(home, bucket, plans, sweeps)}
    copies = {
        key: size
        for key, size in bucket.sizes(cached_key("")).items()
        if re.match(r"datasets/(weights/|features/\w+/)?[0-9a-f]{16,}\b", key)
        and key not in in_use
        and (key.rpartition("/")[0] not in in_use or re.search("/(attributes|columns)-", key))
    }
    jobs = {key: size for key, size in bucket.sizes("jobs/").items() if _is_named_by_a_hash(Path(key))}
    kinds = {"files on S3 of datasets, features and weights that no sweep uses": copies, "submitted plans on S3": jobs}
    return [
        Item(what, f"{bucket.address}/{key}", size, partial(bucket.delete, key))
        for what, sizes in kinds.items()
        for key, size in sizes.items()
    ]


def _inputs_in_use(
    home: Home, place: LocalStorage | S3Storage, plans: list[StoredPlan], sweeps: list[Experiment]
) -> set[str]:
    of_models = _datasets_of_models(home.client(), sweeps) if home.has_store else ()
    return set(of_models).union(*map(inputs_of, plans), *(claim.uses for claim in claims_of_others(place, sweeps)))


def _mentions_any(index_entry: Path, fingerprints: set[str]) -> bool:
    return not fingerprints.isdisjoint(re.findall(r"[0-9a-f]{16,}", index_entry.read_text(errors="replace")))


def _is_named_in(download: Path, plans: list[StoredPlan]) -> bool:
    """Whether a sweep mentions the first word of the file's name, as its path or the name of a public dataset does."""
    word = re.split(r"[\W_]", download.name.partition("-")[2])[0].lower()
    return any(word in json.dumps(plan.settings, ensure_ascii=False).lower() for plan in plans)


def _datasets_of_models(client: RunStore, sweeps: list[Experiment]) -> Iterator[str]:
    """Yield the fingerprints of the packed datasets from which `evaluate` learns what a model has seen.

    A model of release 0.1.0 needs one even after its sweep has been deleted. Any other needs it only for its patients'
    names. Those are kept for a version with an alias, so that it can be compared with the next, while its sweep exists.
    """
    of_sweeps = tuple(f"{each.artifact_location}/" for each in sweeps if each.lifecycle_stage == "active")
    in_use = {
        (each.name, str(number)) for each in client.search_registered_models() for number in each.aliases.values()
    }
    for version in client.search_model_versions():
        if "trial_id" not in version.tags:
            continue  # ordsweep did not register it.
        address = address_of(client, version)
        files = {Path(path).name: path for path in client.files(address, "artifacts")}
        is_in_use = (version.name, str(version.version)) in in_use and address.startswith(of_sweeps)
        if WEIGHTS_FILE in files and (is_in_use or SEEN_IMAGES_FILE not in files):
            with client.reading(address, files[WEIGHTS_FILE]) as weights:
                yield read_trial(weights.read_bytes()).fingerprint


def _is_named_by_a_hash(path: Path) -> bool:
    """Tell ordsweep's files from a user's. The home can be a project's own folder, with `datasets` of its own."""
    return re.match(r"[0-9a-f]{16,}\b", path.name) is not None


def _holds_only_checkpoints(folder: Path) -> bool:
    files = list(folder.iterdir()) if folder.is_dir() else []
    return bool(files) and all(_is_named_by_a_hash(file) and ".safetensors" in file.name for file in files)

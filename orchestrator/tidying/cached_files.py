"""List the files in a home's folder that sweeps share, and that none of them uses now. All can be made again."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient

from analysis.results import runs
from analysis.results.stored_plan import StoredPlan
from orchestrator.registry.seen_images import SEEN_IMAGES_FILE
from orchestrator.store.home import Home, as_file_name
from orchestrator.store.model_files import address_of
from orchestrator.store.run_files import WEIGHTS_FILE
from orchestrator.tidying.items import Item, path_item
from trainables.data.dataset import DESCRIPTION_FILE
from trainables.training.network import read_trial


def unused_files(home: Home, plans: list[StoredPlan]) -> list[Item]:
    """Call this only while no other command uses the home. `plans` holds the latest plan of every sweep."""
    datasets = [dataset for plan in plans for dataset in plan.datasets.values()]
    fingerprints = {dataset.fingerprint for dataset in datasets}
    fingerprints |= {external.fingerprint for dataset in datasets for external in dataset.external.values()}
    in_use = {home.datasets / path for plan in plans for path in plan.cached_files}
    in_use |= {home.datasets / fingerprint for fingerprint in fingerprints.union(_datasets_of_models(home.client()))}
    checkpoints = home.folder / "checkpoints"
    in_use |= {checkpoints / "@features" / path.stem for path in in_use}
    names = {"", *(as_file_name(plan.name) for plan in plans)}  # The folder @features has an empty name.
    drafts = [
        *home.datasets.glob("*.partial"),
        *home.datasets.glob("*/*.partial"),
        *home.datasets.glob("features/*/*.partial"),
    ]
    packs = [file.parent for file in home.datasets.glob(f"*/{DESCRIPTION_FILE}") if file.parent not in drafts]
    features = [*home.datasets.glob("features/*/*.npy"), *checkpoints.glob("@features/*")]
    candidates = {
        "packed datasets that no sweep uses": packs,
        "features that no sweep uses": features,
        "starting weights that no sweep uses": list(home.datasets.glob("weights/*.safetensors")),
        "files that an interrupted command left half written": drafts,
    }
    unused = {
        what: [path for path in paths if path not in in_use and _is_named_by_a_hash(path)]
        for what, paths in candidates.items()
    }
    unused["folders of checkpoints that belong to no sweep"] = [
        folder
        for folder in checkpoints.glob("*")
        if folder.name.partition("@")[0] not in names and _holds_only_checkpoints(folder)
    ]
    return [path_item(what, path) for what, paths in unused.items() for path in sorted(paths)]


def _datasets_of_models(client: MlflowClient) -> Iterator[str]:
    """Yield the fingerprints of the packed datasets from which `evaluate` learns what a model has seen.

    Only a model of release 0.1.0 needs one, and it goes on needing it after its sweep has been deleted.
    """
    for version in runs.all_pages(client.search_model_versions):
        if "trial_id" not in version.tags:
            continue  # ordsweep did not register it.
        repository = runs.artifact_repository(client, address_of(client, version))
        files = {Path(file.path).name: file.path for file in repository.list_artifacts("artifacts")}
        if WEIGHTS_FILE in files and SEEN_IMAGES_FILE not in files:
            with tempfile.TemporaryDirectory() as scratch:
                weights = Path(repository.download_artifacts(files[WEIGHTS_FILE], scratch))
                yield read_trial(weights.read_bytes()).fingerprint


def _is_named_by_a_hash(path: Path) -> bool:
    """Tell ordsweep's files from a user's. The home can be a project's own folder, with `datasets` of its own."""
    return re.match(r"[0-9a-f]{16,}\b", path.name) is not None


def _holds_only_checkpoints(folder: Path) -> bool:
    files = list(folder.iterdir()) if folder.is_dir() else []
    return bool(files) and all(_is_named_by_a_hash(file) and ".safetensors" in file.name for file in files)

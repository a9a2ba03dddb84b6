"""List the files in a home's folder that sweeps share, and that none of them uses now. All can be made again."""

from analysis.results.stored_plan import StoredPlan
from orchestrator.store.home import Home, as_file_name
from orchestrator.tidying.items import Item, path_item
from trainables.data.dataset import DESCRIPTION_FILE


def unused_files(home: Home, plans: list[StoredPlan], other_fingerprints: set[str]) -> list[Item]:
    """Call this only while no other command uses the home. `plans` holds the latest plan of every sweep."""
    datasets = [dataset for plan in plans for dataset in plan.datasets.values()]
    fingerprints = {dataset.fingerprint for dataset in datasets}
    fingerprints |= {external.fingerprint for dataset in datasets for external in dataset.external.values()}
    in_use = {home.datasets / path for plan in plans for path in plan.cached_files}
    in_use |= {home.datasets / fingerprint for fingerprint in fingerprints | other_fingerprints}
    checkpoints = home.folder / "checkpoints"
    in_use |= {checkpoints / "@features" / path.stem for path in in_use}
    names = {"", *(as_file_name(plan.name) for plan in plans)}  # The folder @features has an empty name.
    drafts = [
        *home.datasets.glob("*.partial"),
        *home.datasets.glob("*/*.partial"),
        *home.datasets.glob("features/*/*.partial"),
    ]
    candidates = {
        "packed datasets that no sweep uses": [
            file.parent for file in home.datasets.glob(f"*/{DESCRIPTION_FILE}") if file.parent not in drafts
        ],
        "features that no sweep uses": [*home.datasets.glob("features/*/*.npy"), *checkpoints.glob("@features/*")],
        "starting weights that no sweep uses": list(home.datasets.glob("weights/*.safetensors")),
        "folders of checkpoints that belong to no sweep": [
            each for each in checkpoints.glob("*") if each.name.partition("@")[0] not in names
        ],
        "files that an interrupted command left half written": drafts,
    }
    return [path_item(what, path) for what, paths in candidates.items() for path in sorted(paths) if path not in in_use]

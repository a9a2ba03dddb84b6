"""Pack a planned sweep into one file in S3, from which the head node runs it without any of the user's own files."""

import io
import json
from typing import Any

from analysis.errors import InputError
from analysis.results.stored_plan import StoredDataset
from orchestrator.planning.cells import resolve_cells
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.source_files import code_digest
from orchestrator.store.storage import Storage
from orchestrator.sweep.sweep_file import load_submitted_sweep
from trainables.settings import content_hash
from trainables.trial import Plugin

UPDATE_ADVICE = (
    "To update the cluster, run `ordsweep cluster init` and then `ray up` again. "
    "That stops any running sweep, which you can resume with `ordsweep submit`."
)


def upload_plan(plan: Plan, storage: Storage, command: str, retrain: str | None) -> str:
    """Upload the plan and return its key. The file needs no format version, because only identical code may use it."""
    bundle: dict[str, Any] = {
        "code": code_digest(),
        "settings": plan.stored().settings,
        "plugins": [vars(plugin) for plugin in plan.sweep.library.plugins],
        "datasets": {name: dataset.model_dump(mode="json") for name, dataset in plan.datasets.items()},
        "weights": plan.weights,
        "trials": _trials_digest(plan),
        "start": {"command": command, "retrain": retrain},
    }
    key = f"jobs/{content_hash(bundle)}.json"
    storage.put(key, io.BytesIO(json.dumps(bundle).encode()))
    return key


def download_plan(key: str, storage: Storage) -> tuple[Plan, dict[str, Any]]:
    """Rebuild the plan on the head node. Return it with the keyword arguments for `run_plan`.

    Raise an InputError if this node has different code, or would plan different trials, from the machine that sent it.
    """
    if not storage.get(key, content := io.BytesIO()):
        raise InputError(f"the head node cannot find {key}, so it was started with another bucket. {UPDATE_ADVICE}")
    bundle = json.loads(content.getvalue())
    if bundle["code"] != code_digest():
        raise InputError(f"the cluster's ordsweep is not the same as yours. {UPDATE_ADVICE}")
    sweep = load_submitted_sweep(bundle["settings"], [Plugin(**plugin) for plugin in bundle["plugins"]])
    datasets = {name: StoredDataset(**dataset) for name, dataset in bundle["datasets"].items()}
    plan = make_plan(sweep, resolve_cells(sweep, bundle["weights"]), datasets)
    if _trials_digest(plan) != bundle["trials"]:
        raise InputError(f"the cluster's libraries differ from yours, so it would train other trials. {UPDATE_ADVICE}")
    return plan, bundle["start"]


def _trials_digest(plan: Plan) -> str:
    return content_hash([row.model_dump() for row in plan.rows])

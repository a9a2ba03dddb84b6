"""A planned sweep as one file in S3, from which the head runs it without any of the laptop's files."""

import io
import json
from typing import Any

from analysis.errors import InputError
from analysis.results.stored_plan import StoredDataset
from orchestrator.planning.cells import resolve_cells
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.source_files import code_digest
from orchestrator.store.storage import Storage
from orchestrator.sweep.sweep_file import shipped_sweep
from trainables.settings import content_hash
from trainables.trial import Plugin

UPDATE = "Run `ordsweep cluster init`, then `ray up` again. That stops any running sweep, which `submit` resumes."


def upload_plan(plan: Plan, storage: Storage, command: str, retrain: str | None) -> str:
    """Returns its key. It needs no format version, since only the very same code reads it."""
    bundle: dict[str, Any] = {
        "code": code_digest(),
        "settings": plan.stored().settings,
        "plugins": [vars(plugin) for plugin in plan.sweep.library.plugins],
        "datasets": {name: dataset.model_dump(mode="json") for name, dataset in plan.datasets.items()},
        "trials": _digest(plan),
        "start": {"command": command, "retrain": retrain},
    }
    key = f"jobs/{content_hash(bundle)}.json"
    storage.put(key, io.BytesIO(json.dumps(bundle).encode()))
    return key


def download_plan(key: str, storage: Storage) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the keywords of `run_plan`."""
    if not storage.get(key, content := io.BytesIO()):
        raise InputError(f"the head does not find {key}, so it was started with another bucket. {UPDATE}")
    bundle = json.loads(content.getvalue())
    if bundle["code"] != code_digest():
        raise InputError(f"the cluster's ordsweep is not the same as yours. {UPDATE}")
    sweep = shipped_sweep(bundle["settings"], [Plugin(**plugin) for plugin in bundle["plugins"]])
    datasets = {name: StoredDataset(**dataset) for name, dataset in bundle["datasets"].items()}
    plan = make_plan(sweep, resolve_cells(sweep), datasets)
    if _digest(plan) != bundle["trials"]:
        raise InputError(f"the cluster would train other trials than you planned: its libraries differ. {UPDATE}")
    return plan, bundle["start"]


def _digest(plan: Plan) -> str:
    return content_hash([row.model_dump() for row in plan.rows])

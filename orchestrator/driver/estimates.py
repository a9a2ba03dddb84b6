"""How long the rest of a sweep will take on this machine, and how much disk it needs."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from mlflow.entities import Run

from analysis.results.runs import is_finished
from orchestrator.console import say
from orchestrator.driver.dispatch import resource_requests
from orchestrator.lanes.messages import Layout
from orchestrator.planning.plan import Plan, PlannedTrial
from trainables.data.dataset import Dataset
from trainables.training.timing import Timing, time_an_epoch

BYTES_OF_A_RUN = 60_000  # its rows in the store, and its small files
COPIES_IN_A_CHECKPOINT = 4  # the weights, the best weights, and Adam's two moments


@dataclass(frozen=True)
class Estimate:
    """`seconds` is a range where early stopping has yet to show how long trials run, and None without the hardware."""

    seconds: tuple[float, float] | None
    disk_bytes: int
    basis: str


def estimate(
    plan: Plan, tuning: list[PlannedTrial], found: dict[str, Run], layout: Layout | None, packed: Path
) -> Estimate:
    finished: defaultdict[object, list[dict[str, float]]] = defaultdict(list)
    missing, requests = [], resource_requests(plan.sweep)
    for planned in plan.trials:
        if not is_finished(found.get(planned.id)):
            missing.append(planned)
            continue
        for key in (planned.cell_id, _kind(planned)):
            finished[key].append(found[planned.id].data.metrics)
    examples = {_kind(planned): planned for planned in reversed(missing)}

    @cache
    def timing(kind: tuple[str, str]) -> Timing:
        if runs := finished[kind]:
            per_epoch = sum(run["seconds"] for run in runs) / max(1, sum(run["epochs"] for run in runs))
            return Timing(per_epoch, int(runs[0]["model_bytes"]))
        trial, shape = examples[kind].trial, layout and layout.shapes[requests[kind[1]]]
        say(f"Timing {kind[1]} on {kind[0]}")
        device, threads = "cuda" if shape and shape.gpus else "cpu", max(1, int(shape.cpus if shape else 1))
        return time_an_epoch(trial, Dataset.open(packed / trial.fingerprint), device, threads)

    least = most = longest = 0.0
    weights: dict[str, int] = {}
    disk, guessed = 0, False
    for planned in missing + tuning:
        recipe, (per_epoch, model_bytes) = planned.trial.recipe, timing(_kind(planned))
        if planned.trial.tuning:
            per_epoch *= plan.sweep.splits.tuning_part or 1
        fewest, limit = min(recipe.max_epochs, (recipe.patience or recipe.max_epochs) + 1), recipe.max_epochs
        epochs: tuple[float, float] = fewest, limit
        if alike := finished[planned.cell_id] or finished[_kind(planned)]:
            epochs = (min(max(fmean(run["epochs"] for run in alike), fewest), limit),) * 2
        guessed |= not alike
        at_once = layout.room[layout.shapes[requests[planned.row.architecture]]] if layout else 1
        least, most = least + epochs[0] * per_epoch / at_once, most + epochs[1] * per_epoch / at_once
        longest = max(longest, epochs[0] * per_epoch)
        counts = plan.datasets[planned.row.dataset].counts
        disk += BYTES_OF_A_RUN + int(sum(counts) * (2 + 0.3 * (4 * len(counts) + 8)))  # the split, and saved outputs
        keep = "none" if planned.trial.tuning else plan.sweep.keep_models
        if keep == "all" or (keep == "best" and not finished[planned.cell_id]):
            weights[planned.id if keep == "all" else planned.cell_id] = model_bytes
    if missing and plan.sweep.resources.checkpoint_seconds is not None:
        lanes = min(len(missing), max(layout.room.values()) if layout else 1)
        disk += lanes * COPIES_IN_A_CHECKPOINT * max(timing(kind).model_bytes for kind in examples)
    seconds = (max(least, longest), max(most, longest)) if layout else None
    return Estimate(seconds, disk + sum(weights.values()), "a short timing run" if guessed else "finished trials")


def _kind(planned: PlannedTrial) -> tuple[str, str]:
    return planned.row.dataset, planned.row.architecture

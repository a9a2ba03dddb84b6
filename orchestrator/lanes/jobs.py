"""The work that lanes do. The queue, the rule for retries and the watch for stalls treat all jobs alike.

A job only describes its work, and a `Worker` does it. So the processes that pass a job along need not load torch.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.lanes.messages import Layout, ResourceRequest
from trainables.features.feature_set import Shard
from trainables.trial import Trial


@dataclass(frozen=True)
class Job:
    """One piece of work for one lane."""

    id: str
    title: str
    request: ResourceRequest
    split: int  # The queue keeps the work on different splits level.
    # Jobs with the same key can be done together, in groups of up to `max_group`.
    group_key: str | None = field(default=None, kw_only=True)
    max_group: int = field(default=1, kw_only=True)


@dataclass(frozen=True)
class Train(Job):
    """Train a trial, from its checkpoint if it has one, and apply it to the external sets with these records' ids."""

    trial: Trial
    external: tuple[str, ...]
    checkpoint_folder: str  # the name of the sweep's folder of checkpoints in the storage
    keep_weights: bool


@dataclass(frozen=True)
class Predict(Job):
    """Apply weights that are in the storage to the external sets with these records' ids."""

    weights_key: str
    external: tuple[str, ...]


@dataclass(frozen=True)
class Extract(Job):
    """Compute a shard of a frozen trunk's features, and put it in the storage."""

    shard: Shard


class Round(NamedTuple):
    """The jobs that the driver sends together. It sends the next round only when all of these have ended."""

    jobs: list[Job]
    searches: list[list[str]] | None = None  # In a round of tuning, this lists the ids of each search's jobs.


def form_groups(jobs: list[Job], layout: Layout) -> list[list[Job]]:
    """Divide a round into the groups that lanes take, in the order of their first jobs. Most jobs are a group of one.

    No group has more than one lane's share of the round, so that grouping leaves no lane without work.
    """
    n_jobs, alike = Counter(layout.resources[job.request] for job in jobs), defaultdict(list)
    for job in jobs:
        alike[job.group_key or job.id, layout.resources[job.request]].append(job)
    groups = []
    for (_, resources), members in alike.items():
        share = math.ceil(n_jobs[resources] / max(1, min(layout.capacity[resources], layout.max_lanes)))
        n_groups = math.ceil(len(members) / min(share, members[0].max_group))
        groups += [members[len(members) * i // n_groups : len(members) * (i + 1) // n_groups] for i in range(n_groups)]
    position = {job.id: number for number, job in enumerate(jobs)}
    return sorted(groups, key=lambda group: position[group[0].id])

"""Run a round of tuning under Ray Tune. Each of Tune's trials is one search, or as many as keep the lanes busy.

Tune decides when a search's candidates enter the queue. Lanes then train them like any job, and the queue retries them.
"""

import logging
import math
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune

MAX_TUNE_TRIALS_AT_ONCE = 8  # Each is a process on the driver's node.
POLL_SECONDS = 0.1


class Search(tune.Trainable):
    def setup(self, config: dict[str, Any], queue: Any = None) -> None:
        self._queue = queue

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # This lets Tune reuse the process.

    def step(self) -> dict[str, Any]:
        self._queue.release.remote(self.config["candidates"])
        while not ray.get(self._queue.have_ended.remote(self.config["candidates"])):
            time.sleep(POLL_SECONDS)
        return {"done": True}


def join_searches(searches: list[list[str]], groups: list[list[str]], n_groups: int) -> list[list[str]]:
    """List the jobs of each of Tune's trials, which gets searches until it has `n_groups`. No group is divided."""
    group_of_first, n_in_last = {group[0]: group for group in groups}, n_groups
    joined: list[list[str]] = []
    for search in searches:
        if its_groups := [group_of_first[job_id] for job_id in search if job_id in group_of_first]:
            if n_in_last >= n_groups:
                joined.append([])
                n_in_last = 0
            joined[-1] += [job_id for group in its_groups for job_id in group]
            n_in_last += len(its_groups)
    return joined


def run_searches(searches: list[list[str]], groups: list[list[str]], queue: Any, n_lanes: int) -> None:
    """Return when the jobs of all searches have ended. `groups` has the ids of those that a lane takes together."""
    logging.getLogger("ray.tune").setLevel(logging.ERROR)  # It would warn that its own logs hold no results.
    # A search lasts until its slowest candidate ends, so twice as many groups are released as would fill the lanes.
    n_at_once = min(max(2, n_lanes // 2), MAX_TUNE_TRIALS_AT_ONCE)
    candidates = join_searches(searches, groups, math.ceil(2 * n_lanes / n_at_once))
    this_node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    # Ray gives every node a resource of its own. Asking for a trace of it keeps a search here, and takes no CPU.
    here = {name: 0.001 for name in this_node["Resources"] if name.startswith("node:")}
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(Search, queue=queue), here),
        param_space={"candidates": tune.grid_search(candidates)},
        tune_config=tune.TuneConfig(
            reuse_actors=True, max_concurrent_trials=n_at_once, trial_dirname_creator=lambda trial: trial.trial_id
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").absolute()),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if results.errors:
        raise results.errors[-1]

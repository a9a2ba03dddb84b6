"""Run a round of tuning under Ray Tune. Each of Tune's trials is one search, or several if there are many lanes.

Tune decides when a search's candidates enter the queue. Lanes then train them like any job, and the queue retries them.
"""

import logging
import math
import time
from itertools import chain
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


def run_searches(searches: list[list[str]], queue: Any, n_lanes: int) -> None:
    """Return when the jobs of all searches have ended."""
    logging.getLogger("ray.tune").setLevel(logging.ERROR)  # It would warn that its own logs hold no results.
    # A search lasts until its slowest candidate ends, so twice as many run as it would take to fill the lanes.
    n_wanted = min(math.ceil(2 * n_lanes / min(map(len, searches))), len(searches))
    per_trial = math.ceil(n_wanted / MAX_TUNE_TRIALS_AT_ONCE)
    candidates = [list(chain(*searches[first : first + per_trial])) for first in range(0, len(searches), per_trial)]
    n_at_once = max(2, math.ceil(n_wanted / per_trial))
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

"""Run a round of tuning under Ray Tune. Each of Tune's trials is one search.

Tune decides when a search's candidates enter the queue. Lanes then train them like any job, and the queue retries them.
"""

import logging
import math
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune

MAX_SEARCHES_AT_ONCE = 24  # Each is a small process on the driver's node.
SECONDS_BETWEEN_LOOKS = 0.1


class Search(tune.Trainable):
    def setup(self, config: dict[str, Any], queue: Any = None) -> None:
        self._queue = queue

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # This lets Tune reuse the process.

    def step(self) -> dict[str, Any]:
        self._queue.release.remote(self.config["candidates"])
        while not ray.get(self._queue.have_ended.remote(self.config["candidates"])):
            time.sleep(SECONDS_BETWEEN_LOOKS)
        return {"done": True}


def run_searches(searches: list[list[str]], queue: Any, n_lanes: int) -> None:
    """Return when the jobs of all searches have ended. One more search runs than it takes to fill the lanes."""
    logging.getLogger("ray.tune").setLevel(logging.ERROR)  # It would warn that its own logs hold no results.
    n_at_once = min(math.ceil(n_lanes / min(map(len, searches))) + 1, MAX_SEARCHES_AT_ONCE)
    this_node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    # Ray gives every node a resource of its own. Asking for a trace of it keeps a search here, and takes no CPU.
    here = {name: 0.001 for name in this_node["Resources"] if name.startswith("node:")}
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(Search, queue=queue), here),
        param_space={"candidates": tune.grid_search(searches)},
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

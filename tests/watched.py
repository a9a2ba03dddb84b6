"""A sweep whose workers each say where they run, and then wait in the middle of their first trial until let go."""

import json
from pathlib import Path

import yaml

from tests.support import small_sweep, wait_until

PLUGIN = """
import itertools, json, os, pathlib, time, psutil, torch, ordsweep

FOLDER, CALLS = pathlib.Path({folder!r}), itertools.count(1)

def watched(outputs, labels, weights):
    # The plan's dry run has another number of classes. A trial has saved a checkpoint long before the 30th call.
    if outputs.shape[1] == 5 and outputs.requires_grad and next(CALLS) == 30:
        node = next(parent.pid for parent in psutil.Process().parents() if parent.name() == "raylet")
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        with (FOLDER / "workers").open("a") as workers:
            print(json.dumps([os.getpid(), node, ranks]), file=workers)
        while not any((FOLDER / name).exists() for name in ("everyone", str(os.getpid()))):
            time.sleep(0.05)
    return weights @ -outputs.gather(1, labels[:, None])[:, 0]

METHODS = {{"watched": ordsweep.Method(loss=watched)}}
"""


class WatchedSweep:
    def __init__(self, n_trials, **resources):
        (folder := Path("watched").absolute()).mkdir()
        self._folder, self._workers = folder, folder / "workers"
        self._workers.touch()
        Path("watched.py").write_text(PLUGIN.format(folder=str(folder)))
        sweep = small_sweep(
            plugins=["watched.py"],
            methods=["watched"],
            splits={"count": n_trials},
            training={"max_epochs": 6, "patience": None, "lr": 0.01, "batch_size": 8},
            resources={"cpus": 1, "checkpoint_seconds": 0} | resources,
        )
        Path("sweep.yaml").write_text(yaml.safe_dump(sweep))

    def workers(self, at_least=0):
        """List each worker that has trained: its process, its node's process, and the size of its process group."""
        wait_until(lambda: self._workers.read_text().count("\n") >= at_least, seconds=400)
        return [json.loads(line) for line in self._workers.read_text().splitlines()]

    def let_go(self, *pids):
        """Let these workers go on, or all if none is named."""
        for name in pids or ["everyone"]:
            (self._folder / str(name)).touch()

"""Fixed costs, and memory over 2,000 trivial trials. Run: python benchmarks/many_trials.py [TRIALS]"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
from hardware import hardware

METHODS = ["nominal", "qwk", "clm", "obd"]
ROLES = {"RayTrainWorker": "lanes", "JobQueue": "queue", "orchestrator.lanes": "Ray's driver"}


def memory_by_role(driver: psutil.Process) -> dict[str, float]:
    """The largest resident size in each role, in MB."""
    found: defaultdict[str, float] = defaultdict(float, driver=driver.memory_info().rss / 1e6)
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline()[:4])
            for role in (role for mark, role in ROLES.items() if mark in command):
                found[role] = max(found[role], process.memory_info().rss / 1e6)
    return found


def timed(command: list[str], folder: str) -> tuple[float, str]:
    started = time.monotonic()
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return time.monotonic() - started, said


def main(n_trials: int) -> None:
    sweep = {
        "name": "many",
        "datasets": {"drawn": {"format": "synthetic", "patients": 60, "size": 16}},
        "architectures": ["tiny"],
        "methods": METHODS,
        "splits": {"count": n_trials // len(METHODS)},
        "training": {"max_epochs": 1},
    }
    marks, times = {n_trials * tenths // 10 for tenths in (1, 3, 5, 7, 9)}, {}
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "orchestrator", "run", "sweep.yaml"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as run:
            follow = ["tail", "-F", "-n", "+1", "-s", "0.1", f"--pid={run.pid}", "ordsweep-runs/logs/many.log"]
            for line in subprocess.Popen(follow, cwd=folder, stdout=subprocess.PIPE, text=True).stdout or []:
                if (progress := re.search(r" \[(\d+)/", line)) and (done := int(progress[1])) in marks:
                    times[done], memory = time.monotonic(), memory_by_role(psutil.Process(run.pid))
                    print(f"after {done:>5,}: " + ", ".join(f"{role} {size:.0f} MB" for role, size in memory.items()))
            print(next(line for line in run.stdout or [] if "planned" in line).strip())
        seconds, _ = timed(command, folder)
        n_starts = Path(folder, "ordsweep-runs/logs/many.log").read_text().count("Starting Ray")
        print(f"a rerun with nothing to train: {seconds:.1f} s, Ray {'started' if n_starts > 1 else 'not started'}")
        print(f"--help: {median(timed([*command[:3], '--help'], folder)[0] for _ in range(5)):.2f} s")
    first, last = min(times), max(times)
    print(f"one more trial, tracking included: {(times[last] - times[first]) / (last - first):.3f} s")
    sys.exit(run.returncode)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)

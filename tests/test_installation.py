import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

from tests.support import CHECKOUT


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_installation_outside_the_checkout(origin):
    run(sys.executable, "-m", "venv", "env")
    if origin == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", CHECKOUT)
    run("env/bin/pip", "install", "--no-deps", next(Path().glob("*.whl"), f"git+{CHECKOUT.as_uri()}"))
    # Borrow the dependencies, which take gigabytes. The checkout itself stays off the path.
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(CHECKOUT) not in run("env/bin/python", "-c", "import orchestrator; print(orchestrator.__file__)")

    assert "models:/demo-synthetic@champion" in run("env/bin/ordsweep", "run", "demo")
    subprocess.run(["env/bin/ordsweep", "cluster", "init"], capture_output=True)  # which stops to ask for `ssh_from`
    assert Path("cluster.yaml").read_text() == (CHECKOUT / "cluster.yaml").read_text()
    status = json.loads(run("env/bin/ordsweep", "status", "demo", "--json"))
    assert status["finished"] == status["planned"] == 80
    assert pd.read_csv("ordsweep-runs/reports/demo/comparisons.csv").query("metric == 'qwk'").p.notna().all()

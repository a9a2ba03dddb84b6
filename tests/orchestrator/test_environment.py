"""Every way into ordsweep sets MLflow's variables before MLflow is imported."""

import json
import os
import subprocess
import sys

import pytest

from orchestrator.environment import MLFLOW_SETTINGS

# The process ends where it would import MLflow, which therefore never runs without its settings.
STOP_AT_MLFLOW = """
import json, os, sys

class Stop:
    def find_spec(self, name, *_):
        if name == "mlflow":
            print(json.dumps({key: value for key, value in os.environ.items() if "MLFLOW" in key}), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Stop())
"""


@pytest.mark.parametrize(
    "entry",
    [
        "import ordsweep; ordsweep.status",
        "import runpy; sys.argv = ['ordsweep', 'status', 'small']; runpy.run_module('orchestrator')",
    ],
)
def test_an_entry_point_sets_what_the_user_has_not(entry):
    own = {"MLFLOW_LOGGING_LEVEL": "DEBUG"}
    environment = {name: value for name, value in os.environ.items() if "MLFLOW" not in name} | own
    found = json.loads(subprocess.check_output([sys.executable, "-c", STOP_AT_MLFLOW + entry], env=environment))
    assert found == MLFLOW_SETTINGS | own
    assert (found["MLFLOW_DISABLE_TELEMETRY"], found["MLFLOW_HTTP_REQUEST_MAX_RETRIES"]) == ("true", "0")

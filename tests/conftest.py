import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import packed

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

for name in ("MLFLOW_TRACKING_URI", "ORDSWEEP_HOME", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ORDSWEEP_TEST_DATA"):
        pytest.skip("ORDSWEEP_TEST_DATA does not name the folder of real data")
    return Path(os.environ["ORDSWEEP_TEST_DATA"])


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    return packed({"format": "synthetic", "patients": 60}, cache=tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from orchestrator.home import Home

    home = Home(tmp_path_factory.mktemp("empty store"))
    home.client(create=True)
    return home.folder


@pytest.fixture
def home(empty_store, tmp_path):
    """The default home, with a real store. Copying one is quicker than MLflow's migrations."""
    from orchestrator.home import Home

    return Home(shutil.copytree(empty_store, tmp_path / "ordsweep-runs"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: (exit status, standard output, standard error)."""
    from orchestrator.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ordsweep", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from orchestrator.environment import set_environment
from tests.support import CHECKOUT, DINOV2, own_network, packed

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

for name in ("MLFLOW_TRACKING_URI", "ORDSWEEP_HOME", "ORDSWEEP_STORAGE", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
set_environment()


# The libraries make millions of lasting objects. Searching them again and again for cycles took a sixth of the time.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    """A test marked `isolated` runs in a pytest of its own, whose network, mounts and processes all end with it."""
    if not item.get_closest_marker("isolated") or os.environ.get("ORDSWEEP_TEST_IS_ISOLATED"):
        return

    def run_inside():
        prefix = own_network("--pid", "--fork", "--mount-proc", "--kill-child")
        # The shell stays as process 1, to reap orphans.
        command = [*prefix, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "pytest", "-q", item.nodeid]
        environment = os.environ | {"ORDSWEEP_TEST_IS_ISOLATED": "1"}
        done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        if "1 skipped" in done.stdout:
            pytest.skip(done.stdout.splitlines()[-2])

    item.setup, item.runtest = lambda: None, run_inside
    return


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ORDSWEEP_TEST_DATA"):
        pytest.skip("ORDSWEEP_TEST_DATA does not name the folder of real data")
    return Path(os.environ["ORDSWEEP_TEST_DATA"])


@pytest.fixture(scope="session")
def model_hub():
    """Skip unless the published weights that the tests use are cached or can be downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        for name in ("timm/resnet18.a1_in1k", DINOV2):
            hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"published weights cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    return packed({"format": "synthetic", "patients": 60}, cache=tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from orchestrator.store.home import Home

    home = Home(tmp_path_factory.mktemp("empty store"))
    home.client(create=True)
    return home.folder


@pytest.fixture
def home(empty_store, tmp_path):
    """The default home, with a real store. Copying one is quicker than MLflow's migrations."""
    from orchestrator.store.home import Home

    return Home(shutil.copytree(empty_store, tmp_path / "ordsweep-runs"))


@pytest.fixture
def lanes(home):
    from tests.lanes import lanes_in_this_process

    with lanes_in_this_process() as in_process:
        yield in_process


@pytest.fixture
def scratch():
    """A short TMPDIR, whose name marks every process that is started with it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.fixture
def aws(monkeypatch, tmp_path_factory):
    from tests.aws import running_aws

    with running_aws(monkeypatch, tmp_path_factory.mktemp("aws")) as running:
        yield running


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: (exit status, standard output, standard error)."""
    from orchestrator.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ordsweep", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import requests
import torch
import yaml

import ordsweep
from analysis.wording.findings import Finding
from orchestrator.cli.app import main
from tests.results_tables import made_up_runs
from tests.support import CHECKOUT, ORDSWEEP, free_port, record_without_ray, runs_of, small_sweep, wait_until, write_npz


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainig": {}}, "Did you mean 'training'"),
        ({"methods": ["odb"]}, "unknown method 'odb'"),
        ({"datasets": {"d": {"format": "npz", "path": "absent.npz"}}}, "absent.npz does not exist"),
        ({"architectures": ["vgg11"]}, "16 x 16 pixels are too small for vgg11. Give the dataset `size: 32`"),
        ({"datasets": {"d": {"format": "npz", "path": "rare.npz"}}}, "class '2' has 2 images: too small to split"),
        ({"splits": {"official": True, "test": 0.3}}, "the dataset itself says which images are tested"),
        ({"resources": {"cpus": 4096}}, "needs 4096 CPUs"),
        pytest.param(
            {"resources": {"gpus": 1}},
            "asks for a GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, change, message):
    write_npz("rare.npz", counts=(12, 12, 2))
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep(**change)))
    status, output, error = cli("run", "sweep.yaml")
    error = error.removeprefix("Reading and checking the datasets\n")
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert {path.name for path in Path().iterdir()} == {"rare.npz", "sweep.yaml"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "no sweep file absent.yaml"),
        (["run", "demo", "--address", f"127.0.0.1:{free_port()}"], "no Ray cluster answers"),
        (["run", "demo", "--address", "ray://127.0.0.1:1"], "HOST:PORT"),
        (["init", "dmo"], "Did you mean 'demo'"),
        (["status", "demo"], "no runs in"),
        (["report", "demo"], "no runs in"),
        (["ui"], "no runs in"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, message):
    status, _, error = cli(*arguments)
    assert status == 2
    assert message in error
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("arguments", "file", "trials"), [([], "sweep.yaml", 120), (["demo"], "demo.yaml", 80)])
def test_init_writes_a_sweep_that_can_be_planned_and_never_overwrites(cli, arguments, file, trials):
    assert cli("init", *arguments)[0] == 0
    assert json.loads(cli("plan", file, "--json")[1]).items() >= {"planned": trials, "finished": 0, "failed": 0}.items()
    assert cli("init", *arguments)[0] == 2


def test_the_version_is_the_projects(cli):
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert (cli("--version")[:2], ordsweep.__version__) == ((0, f"ordsweep {version}\n"), version)


def test_list_shows_every_kind_of_name(cli):
    assert set(cli("list")[1].split()) >= {"obd", "vgg11", "nearest_code", "gms", "npz", "synthetic", "demo"}


def test_status_and_report_of_a_stored_sweep(cli, home):
    record_without_ray(small_sweep(methods=["nominal", {"name": "[red]:x:", "method": "obd"}]), home, only=slice(4))
    assert json.loads(cli("status", "small", "--json")[1]).items() >= {"planned": 6, "finished": 4}.items()
    assert "Did you mean 'small'" in cli("status", "smal")[2]
    status, output, _ = cli("report", "small", "--out", "there")
    assert status == 0
    assert "[red]:x:" in output
    assert {path.stem for path in Path("there").glob("*.csv")} >= {"runs", "summary", "anova", "tukey", "groups"}


def test_where_tukeys_subsets_cannot_be_trusted_those_of_the_permutation_test_are_printed(cli):
    runs = made_up_runs(splits=20)
    runs.assign(rmse=runs.rmse + 5 * (runs.split == 0)).to_csv("results.csv", index=False)  # an outlier in each cell
    for metric, by_permutation in {"qwk": False, "rmse": True}.items():
        caption = Finding(
            "subsets_caption", by_permutation=by_permutation, test_set=None, scope=None, is_approximate=False
        )
        assert str(caption).partition(".")[0] in cli("report", "results.csv", "--metrics", metric)[1]


def modules_loaded_by(code):
    """Return the names of the modules that a new Python process has imported after running `code`."""
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_imports_nothing_heavy():
    assert not modules_loaded_by("import ordsweep, orchestrator.cli.app") & {
        "torch",
        "ray",
        "mlflow",
        "pandas",
        "numpy",
    }


@pytest.mark.long
def test_a_report_needs_neither_torch_nor_ray_and_ignores_a_users_analysis_module(home):
    record_without_ray(small_sweep(), home, only=slice(2))
    Path("analysis.py").write_text("raise SystemExit('this is the user, not ordsweep')")
    assert not modules_loaded_by("import ordsweep; ordsweep.report('small')") & {"torch", "ray"}


@pytest.mark.long
def test_listing_and_tidying_sweeps_loads_no_slow_library(home):
    record_without_ray(small_sweep(), home, only=slice(2))
    code = "import ordsweep as o; o.status('small'); o.sweeps(); o.rename('small', 'old'); o.delete('old'); o.clean()"
    assert not modules_loaded_by(code) & {"torch", "ray", "scipy.stats"}


@pytest.mark.long
def test_the_ui_serves_a_moved_homes_runs_on_loopback(home):
    record_without_ray(small_sweep(), home, only=slice(1))
    run_id, port = runs_of(home)[0].info.run_id, free_port()
    Path("new place").mkdir()
    home.folder.rename("new place/ordsweep-runs")

    def listening_addresses():
        return {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port}

    with subprocess.Popen([ORDSWEEP, "ui", "--port", str(port)], cwd="new place") as server:
        try:
            assert wait_until(lambda: listening_addresses() if server.poll() is None else {"ended"}) == {"127.0.0.1"}
            page = requests.get(f"http://127.0.0.1:{port}/get-artifact?path=curves.csv&run_uuid={run_id}", timeout=60)
            assert page.text.startswith("epoch,train_loss")
        finally:
            server.terminate()
    wait_until(lambda: not listening_addresses(), seconds=30)


def test_a_library_that_cannot_be_loaded_under_a_limit_shows_its_cause(monkeypatch, capsys):
    def fail():
        raise ImportError("undefined symbol: abc")

    monkeypatch.setattr("orchestrator.cli.app.app", fail)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("resource.getrlimit", lambda _: (2**40, 2**40))
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "ImportError: undefined symbol: abc\nThere may be too little memory" in capsys.readouterr().err

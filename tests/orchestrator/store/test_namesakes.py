"""Sweeps with one name, and stores with one home or storage, do not harm each other."""

import shutil
from pathlib import Path

import pytest
import yaml

import ordsweep
from orchestrator.store import database
from orchestrator.store.home import Home
from orchestrator.store.namesakes import checkpoints_name
from orchestrator.store.storage import checkpoint_key
from tests.orchestrator.store.sweeps import quick_sweep
from tests.support import contents_of, record_without_ray, write_npz


def on_other_data(key="eyes", **changes):
    path = write_npz("other.npz", counts=(20, 20, 20), seed=1)
    return quick_sweep(datasets={key: {"format": "npz", "path": str(Path(path).absolute())}}, **changes)


def by_name(folder):
    return {path.name: content for path, content in contents_of(folder).items()}


def test_the_report_on_earlier_data_is_kept_until_the_sweep_is_deleted(lanes, home):
    usual = ordsweep.run(quick_sweep()).report.folder
    first = by_name(usual)
    assert ordsweep.run(on_other_data()).report.folder == usual
    second = by_name(usual)
    ordsweep.run(quick_sweep())
    ordsweep.run(quick_sweep(splits={"count": 3}))
    assert len(list(home.artifacts.glob("small/plan-*"))) == 1
    ordsweep.clean()
    assert first != second
    assert [by_name(folder) for folder in sorted(usual.parent.glob("small@*"))] == [first, second]
    ordsweep.delete("small")
    assert list(usual.parent.iterdir()) == []


def test_another_study_cannot_take_a_name_but_a_study_may_change_its_data(lanes):
    def file_of(sweep, name):
        Path(name).write_text(yaml.safe_dump(sweep))
        return name

    ordsweep.run(file_of(quick_sweep(), "eyes.yaml"))
    other_method = file_of(quick_sweep(methods=["clm"]), "clm.yaml")
    for other in (on_other_data("knees"), file_of(on_other_data(), "knees.yaml"), other_method):
        with pytest.raises(ordsweep.InputError, match=r"belongs to another study, on eyes.*another `name:`"):
            ordsweep.run(other)
    assert (ordsweep.status("small").finished, [each for each in ordsweep.clean() if "runs" in each.what]) == (2, [])
    assert ordsweep.run(file_of(on_other_data("knees"), "eyes.yaml")).trained == 2


def test_a_copy_of_a_project_may_change_its_data(lanes, tmp_path, tmp_path_factory, monkeypatch):
    Path("sweep.yaml").write_text(yaml.safe_dump(quick_sweep()))
    ordsweep.run("sweep.yaml")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "copy"))
    Path("sweep.yaml").write_text(yaml.safe_dump(on_other_data()))
    assert ordsweep.plan("sweep.yaml").finished == 0


def test_a_sweep_that_was_renamed_in_mlflow_leaves_nothing_under_its_first_name(lanes, home):
    ordsweep.run(quick_sweep())
    home.client().rename_experiment(home.client().get_experiment_by_name("small").experiment_id, "final")
    ordsweep.delete("final")
    assert [path for folder in ("reports", "logs", "cache") for path in (home.folder / folder).iterdir()] == []


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_clean_spares_another_stores_sweep(lanes, home, monkeypatch, is_of_an_earlier_release):
    database.create_or_migrate(Path("other.db").absolute())
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", database.uri_of(Path("other.db").absolute()))
        ordsweep.run(quick_sweep())
        name = checkpoints_name(Home().client().get_experiment_by_name("small"))
        home.storage.put_chunks(checkpoint_key(name, "ab" * 8), [b"in progress"])
        if is_of_an_earlier_release:
            shutil.rmtree(home.folder / "claims")
            (plan,) = home.artifacts.glob("*/plan-*.json")
            plan.write_text(plan.read_text().replace('"format_version": 3', '"format_version": 2'))
        else:
            ordsweep.rename("small", "final")
    assert ordsweep.clean() == []


@pytest.mark.parametrize(
    ("own_comes_first", "victim"),
    [
        (False, "own"),
        (True, "other"),
        pytest.param(True, "own", marks=pytest.mark.long),
        pytest.param(False, "other", marks=pytest.mark.long),
    ],
)
def test_two_stores_in_one_home(lanes, home, monkeypatch, own_comes_first, victim):
    database.create_or_migrate(Path("other.db").absolute())
    uris = {"own": home.tracking_uri, "other": database.uri_of(Path("other.db").absolute())}
    sweeps, checkpoints = {"own": quick_sweep(), "other": on_other_data()}, {}

    def use(store):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uris[store])

    for store in ("own", "other") if own_comes_first else ("other", "own"):
        use(store)
        ordsweep.run(sweeps[store])
        name = checkpoints_name(Home().client().get_experiment_by_name("small"))
        home.storage.put_chunks(checkpoint_key(name, "ab" * 8), [b"in progress"])
        checkpoints[store] = checkpoint_key(name, "ab" * 8)
    (survivor,) = uris.keys() - {victim}
    use(survivor)
    report, log = ordsweep.report("small").folder, Home().log_file("small")
    assert (report == home.report_folder("small")) == (survivor == "own")
    before = contents_of(report), log.read_bytes()

    use(victim)
    ordsweep.run(sweeps[victim] | {"splits": {"count": 1}})
    ordsweep.delete("small")
    use("own")
    ordsweep.clean()
    use(survivor)
    assert (contents_of(report), log.read_bytes()) == before
    assert (list(report.parent.iterdir()), list(log.parent.iterdir())) == ([report], [log])
    assert list(home.storage.states("checkpoints/")) == [checkpoints[survivor]]
    assert len(list(home.datasets.glob("*/dataset.json"))) == 1
    assert len(ordsweep.report("small").tables["runs"]) == 2


def test_two_homes_with_one_storage(lanes, home, empty_store, aws, monkeypatch):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket/study")

    def run(sweep, home):
        home.upload_inputs(record_without_ray(sweep, home)[0].input_files)

    run(quick_sweep(), Home())
    before = aws.keys("bucket")
    run(on_other_data(), Home(shutil.copytree(empty_store, "other")))
    ordsweep.delete("small", home="other")
    ordsweep.clean(home="other")
    assert aws.keys("bucket") == before
    assert len(ordsweep.report("small").tables["runs"]) == 2
    ordsweep.delete("small")
    ordsweep.clean()
    assert aws.keys("bucket") == []


def test_sweeps_that_an_earlier_release_put_into_one_folder_keep_their_plans(lanes, home, monkeypatch):
    ordsweep.run(quick_sweep())
    database.create_or_migrate(Path("other.db").absolute())
    other = Home(tracking_uri=database.uri_of(Path("other.db").absolute()))
    other.client().create_experiment("small", (home.artifacts / "small").as_uri(), {"ordsweep.format_version": "1"})
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", other.tracking_uri)
        ordsweep.run(on_other_data())
        ordsweep.delete("small")
    assert len(ordsweep.report("small").tables["runs"]) == 2

"""A home is private, can be read where it cannot be written, and needs file locks."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import ordsweep
from orchestrator.lanes.file_transfer import fetch_cached
from orchestrator.store.home import Home
from orchestrator.store.storage import LocalStorage
from tests.support import contents_of, graded_well, record_without_ray, write_image, write_npz


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_a_new_home_is_private_and_one_in_use_keeps_its_permissions():
    Path("runs.csv").write_text("method,split,qwk\na,0,0.41\na,1,0.43\nb,0,0.50\nb,1,0.53\n")
    for name in ("empty", "shared/logs"):
        Path(name).mkdir(parents=True)
    for name in ("empty", "shared"):
        Path(name).chmod(0o775)
    for name in ("new/home", "empty", "shared"):
        ordsweep.data(graded_well(), home=name)
    ordsweep.report("runs.csv", home="of a report")
    assert [mode_of(name) for name in ("new/home", "empty", "of a report", "shared")] == [0o700, 0o700, 0o700, 0o775]


def test_a_workers_cache_is_private(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    (storage := LocalStorage(Path("driver"))).put_chunks("datasets/a/images.uint8", [b"pixels"])
    assert fetch_cached(Path("unreachable"), storage, "a/images.uint8").read_bytes() == b"pixels"
    assert mode_of("cache/ordsweep") == 0o700


def test_a_file_system_without_locks_is_named(home, cli, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    Path("sweep.yaml").write_text(yaml.safe_dump(graded_well()))
    monkeypatch.setattr("fcntl.flock", refuse)
    for command in ("plan sweep.yaml", "run sweep.yaml", "submit sweep.yaml --slurm=", "status small", "clean"):
        status, _, error = cli(*command.split())
        assert (status, "has no file locks" in error, "Set ORDSWEEP_HOME" in error) == (2, True, True), command


IN_A_READ_ONLY_HOME = """
import sys
from orchestrator.cli.app import main

for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as ended:
        print(f"=> {ended.code or 0} {command}")
"""


def test_a_read_only_home_is_read_through_a_copy_of_its_store(home, monkeypatch):
    record_without_ray(graded_well(splits={"count": 1}), home)
    before = contents_of(home.folder.rename("archive"))
    monkeypatch.setattr(Home, "is_read_only", True)
    assert ordsweep.status("small", home="archive").finished == 1
    with pytest.raises(ordsweep.InputError, match="read-only"):
        ordsweep.delete("small", home="archive")
    assert contents_of("archive") == before


@pytest.mark.long
def test_an_archived_home_can_be_read_wherever_it_is_mounted(lanes, home):
    mount = "mount --bind archive mounted && mount -o remount,ro,bind mounted"
    Path("sweep.yaml").write_text(yaml.safe_dump(graded_well(register=True)))
    ordsweep.run("sweep.yaml")
    write_image("a.png")
    before = contents_of(home.folder.rename("archive"))
    Path("mounted").mkdir()
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")

    model = "models:/small-eyes/1"
    reading = ["status small", "sweeps", "plan sweep.yaml", "report small --out out", f"predict {model} a.png"]
    reading += [f"export {model} --out model", f"evaluate {model} {write_npz('b.npz', seed=1)} --out scored"]
    writing = ["run sweep.yaml", "report small", "register small", "rename small a", "delete small -y", "clean -y"]
    read_only = ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    done = subprocess.run(
        [*read_only, sys.executable, "-c", IN_A_READ_ONLY_HOME, *reading, *writing],
        env=os.environ | {"ORDSWEEP_HOME": "mounted"},
        capture_output=True,
        text=True,
    )
    expected = [f"=> 0 {command}" for command in reading] + [f"=> 2 {command}" for command in writing]
    assert [line for line in done.stdout.splitlines() if line.startswith("=> ")] == expected, done.stderr
    assert done.stderr.count("is read-only, and this command writes to it") == len(writing)
    assert contents_of("archive") == before


def test_only_a_sweep_that_the_store_lacks_counts_as_new(home):
    assert Home("unused").surely_lacks("small") and not Path("unused").exists()
    home.client(create=True).create_experiment("small")
    assert (home.surely_lacks("small"), home.surely_lacks("other")) == (False, True)
    assert not Home("unused", "http://127.0.0.1:1").surely_lacks("other")
    Path("damaged").mkdir()
    Path("damaged/mlflow.db").write_text("This is no database.")
    assert not Home("damaged").surely_lacks("other")

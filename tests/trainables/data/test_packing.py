import os
import subprocess
import sys
from pathlib import Path

import pytest

from analysis.errors import InputError
from tests.support import CHECKOUT, packed, write_image
from trainables.data.dataset import Dataset

FOLDER = {"format": "folder", "path": "scans", "size": 8}


@pytest.fixture(autouse=True)
def scans():
    for number in range(6):
        write_image(f"scans/{number % 2}/{number}.bmp")


def test_an_unchanged_source_is_not_read_again(monkeypatch):
    first = packed(FOLDER)
    monkeypatch.setattr("trainables.data.files.folders.LocalFolder.read", None)
    assert packed(FOLDER).folder == first.folder


def test_a_changed_image_is_noticed_even_with_the_same_size_and_date():
    first, status = packed(FOLDER), Path("scans/0/0.bmp").stat()
    os.utime(write_image("scans/0/0.bmp", seed=1), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Path("scans/0/0.bmp").stat().st_size == status.st_size
    assert packed(FOLDER).fingerprint != first.fingerprint


def test_every_preprocessing_setting_is_part_of_the_fingerprint():
    changes = [{"size": [8, 9]}, {"fundus": "crop"}, {"fundus": "graham"}]
    changes += [{"resize": how} for how in ("crop", "pad", "stretch")]
    assert len({packed(FOLDER | change).fingerprint for change in changes}) == len(changes)


def test_skipping_an_unreadable_image_is_like_not_having_it():
    without = packed(FOLDER, Path("other cache"))
    Path("scans/0/1a.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"(?s)0/1a.jpg.*skip_unreadable"):
        packed(FOLDER)
    assert not Path("cache").exists()
    skipped = packed(FOLDER | {"skip_unreadable": True})
    assert (skipped.fingerprint, skipped.images.tobytes()) == (without.fingerprint, without.images.tobytes())
    with pytest.raises(InputError, match=r"1a\.jpg"):
        packed(FOLDER)


PACKING_SCRIPT = f"from tests.support import packed; print(packed({FOLDER}).fingerprint)"


def start_packing_process(setup_code=""):
    return subprocess.Popen(
        [sys.executable, "-c", setup_code + PACKING_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={"PYTHONPATH": CHECKOUT},
    )


def test_of_two_processes_that_start_together_one_packs_and_the_other_waits():
    slow_down = "import os, time; os.fsync = lambda _: time.sleep(2); "
    (first, first_log), (second, second_log) = (
        process.communicate() for process in [start_packing_process(slow_down), start_packing_process(slow_down)]
    )
    assert first.strip() == second.strip() == packed(FOLDER).fingerprint
    assert (first_log + second_log).count("Packing") == 1


def test_a_packer_that_is_killed_leaves_no_half_dataset():
    killed = start_packing_process("import os; os.fsync = lambda _: os.kill(os.getpid(), 9); ")
    killed.communicate()
    assert killed.returncode == -9
    assert [path.name for path in Path("cache").iterdir()] == ["index"]
    assert packed(FOLDER).images.tobytes() == packed(FOLDER, Path("other cache")).images.tobytes()
    assert not list(Path("cache").rglob("*.partial"))


def test_a_damaged_or_newer_pack_is_refused(monkeypatch):
    folder = packed(FOLDER).folder
    os.truncate(folder / "images.uint8", 10)
    with pytest.raises(InputError, match="damaged"):
        Dataset.open(folder)
    monkeypatch.setattr("trainables.data.dataset.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade"):
        Dataset.open(folder)


def test_a_disk_error_is_neither_skipped_nor_cached_as_an_unreadable_image(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Is a directory"):
        patch.setattr("trainables.data.files.folders.LocalFolder.read", lambda *_: Path("scans").read_bytes())
        packed(FOLDER | {"skip_unreadable": True})
    assert len(packed(FOLDER).samples) == 6

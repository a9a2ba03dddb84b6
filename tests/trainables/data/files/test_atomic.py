from pathlib import Path

import pytest

from trainables.data.files.atomic import atomic_write


def test_the_old_file_stays_until_the_new_one_is_whole():
    Path("file").write_text("old")
    with atomic_write(Path("file")) as draft:
        draft.write_text("new")
        assert Path("file").read_text() == "old"
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file": "new"}


def test_an_interrupted_write_of_a_folder_leaves_nothing():
    with pytest.raises(KeyboardInterrupt), atomic_write(Path("folder")) as draft:
        draft.mkdir()
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == []


def test_two_writers_at_once_do_not_mix_their_bytes():
    with atomic_write(Path("file")) as slower:
        slower.write_text("slower")
        with atomic_write(Path("file")) as quicker:
            quicker.write_text("quicker")
        assert Path("file").read_text() == "quicker"
    assert Path("file").read_text() == "slower"


def test_the_holder_of_a_lock_clears_away_the_draft_of_a_killed_writer():
    Path("folder.partial/stale").mkdir(parents=True)
    with atomic_write(Path("folder"), holding_lock=True) as draft:
        draft.mkdir()
    assert list(Path().rglob("*")) == [Path("folder")]

import tempfile
import tracemalloc

import pytest
import torch

from orchestrator.lanes.checkpoints import TrialCheckpoints
from orchestrator.store.storage import LocalStorage
from tests.support import saved_bytes
from trainables.training.checkpoint import BestEpoch, Checkpoint


def checkpoint_of(weights):
    return Checkpoint("trial", BestEpoch(1, 0.5, {"weights": weights}), state={"moment": weights.T})


def test_a_checkpoint_reaches_the_storage_without_being_held_as_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.store.storage.CHUNK_BYTES", 2**16)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    checkpoints = TrialCheckpoints(LocalStorage(tmp_path), "key", 0, pytest.fail)
    checkpoint = checkpoint_of(weights := torch.rand(2000, 1000))
    expected = saved_bytes(checkpoint)
    tracemalloc.start()
    checkpoints.save(checkpoint)
    weights.zero_()  # Training goes on during the upload.
    checkpoints.close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(expected) / 10
    assert (tmp_path / "key").read_bytes() == expected
    assert list((tmp_path / tempfile.tempdir).iterdir()) == []


def test_a_temporary_folder_that_cannot_be_written_costs_only_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    checkpoints = TrialCheckpoints(LocalStorage(tmp_path), "key", 0, (notices := []).append)
    checkpoints.save(checkpoint_of(torch.rand(2, 2)))
    assert len(notices) == 1 and "a checkpoint was not saved" in notices[0]
    assert checkpoints.is_due() and checkpoints.latest() is None

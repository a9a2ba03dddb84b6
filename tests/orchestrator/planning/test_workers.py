import pytest

from analysis.errors import InputError
from orchestrator.planning.cells import resolve_cells
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import FROZEN_TINY, small_sweep


def trials(**changes):
    return [cell.trial for cell in resolve_cells(load_sweep(small_sweep(**{"methods": ["nominal"]} | changes)))]


def test_only_several_workers_make_another_trial_and_it_keeps_the_seeds():
    (unset,), (one,), (two,), (three,) = trials(), *(trials(resources={"workers": n}) for n in (1, 2, 3))
    assert one == unset and one.workers is None
    assert len({one.id, two.id, three.id}) == 3
    assert one.for_tuning(1).id != two.for_tuning(1).id
    assert one.seed("trunk") == two.seed("trunk")


def test_the_sweeps_workers_apply_to_each_trained_architecture_without_its_own():
    entries = ["tiny", {"name": "alone", "architecture": "tiny", "resources": {"workers": 1}}, FROZEN_TINY]
    sweep = load_sweep(small_sweep(architectures=entries, methods=["nominal"], resources={"workers": 4, "gpus": 1}))
    assert [sweep.workers_of(entry.name) for entry in sweep.architectures] == [4, 1, 1]
    assert [cell.trial.workers for cell in resolve_cells(sweep)] == [4, None, None]
    assert sweep.resources_of("tiny") == (None, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resources": {"gpus": 4}}, "write `workers: 4`"),
        ({"architectures": [{"name": "tiny", "resources": {"gpus": 2}}]}, "write `workers: 2`"),
        ({"resources": {"workers": 0}}, "workers: should be greater than or equal to 1"),
        ({"resources": {"workers": 1.5}}, "workers: should be a"),
        ({"resources": {"workers": 2, "gpus": 0.5}}, "cannot share a GPU"),
        (
            {"resources": {"gpus": 0.25}, "architectures": [{"name": "tiny", "resources": {"workers": 2}}]},
            "tiny has `workers: 2` and `gpus: 0.25`",
        ),
        ({"architectures": ["tiny", FROZEN_TINY | {"resources": {"workers": 2}}]}, "cannot speed up `frozen: true`"),
        ({"architectures": [FROZEN_TINY], "resources": {"workers": 2}}, "cannot speed up `frozen: true`"),
        ({"resources": {"workers": 5}, "training": {"batch_size": 4}}, "`workers: 5`.* batches of only 4 images"),
        (
            {"resources": {"workers": 3}, "methods": ["nominal", {"name": "obd", "training": {"batch_size": 2}}]},
            "method obd: .* batches of only 2 images",
        ),
        ({"resources": {"workers": 3}, "tune": {"training": {"batch_size": [2, 8]}}}, "batches of only 2 images"),
    ],
)
def test_workers_that_cannot_train_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        trials(**changes)

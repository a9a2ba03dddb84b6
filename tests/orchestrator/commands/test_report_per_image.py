from pathlib import Path

import pandas as pd
import pytest

import ordsweep
from tests.support import record_without_ray, small_sweep, write_npz


def test_a_real_model_gets_an_interval_that_counts_patients(real_data, cli):
    status, printed, _ = cli("report", real_data / "lumbar-predictions.csv", "--per-image", "--metrics", "qwk")
    (kappa,) = pd.read_csv("ordsweep-runs/reports/lumbar-predictions/estimates.csv").itertuples()
    assert (status, round(kappa.value, 4), kappa.images, kappa.groups) == (0, 0.8207, 8433, 597)
    # Resampling the patients gives these limits. Resampling the images would give 0.810 to 0.831.
    assert (kappa.low, kappa.high) == pytest.approx((0.805, 0.834), abs=0.002)
    assert f"{kappa.low:.3f} to {kappa.high:.3f}" in printed


def test_a_sweeps_predictions_read_back_to_its_own_estimates(home):
    sweep = small_sweep(
        datasets=small_sweep()["datasets"] | {"three": {"format": "npz", "path": str(write_npz(Path("three.npz")))}},
        methods=["nominal", "obd", "regression"],
        splits={"folds": 2, "repeats": 2},
    )
    record_without_ray(sweep, home)
    metrics = ["qwk", "ms", "rps", "sensitivity_from_1"]
    original = ordsweep.report("small", metrics=metrics)
    saved = (predictions := original.folder / "predictions.csv").read_bytes()

    again = ordsweep.report(predictions, per_image=True, metrics=metrics, out=original.folder)
    assert predictions.read_bytes() == saved
    assert original.tables["comparisons"].p.notna().any()
    for name in ("estimates", "comparisons"):
        pd.testing.assert_frame_equal(again.tables[name], original.tables[name], atol=1e-6)


def test_the_command_takes_grades_in_words_and_names_its_folder_after_the_rule(cli):
    Path("t.csv").write_text("who,label,p_low,p_high\na,low,.9,.1\na,high,.8,.2\nb,high,.3,.7\nc,low,.6,.4\n")
    options = ["--group", "who", "--classes", "low,high", "--rule", "median", "--metrics", "ccr"]
    assert cli("report", "t.csv", "--per-image", *options)[0] == 0
    estimates = pd.read_csv("ordsweep-runs/reports/t@median/estimates.csv")
    assert estimates[["value", "images", "groups"]].to_numpy().tolist() == [[0.75, 4, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["small", "--per-image"], "a sweep's name, leave the option out"),
        (["absent.csv", "--per-image"], "cannot read absent.csv"),
        (["estimates.csv", "--group", "patient"], "add --per-image"),
        (["estimates.csv"], "Add --per-image"),
        (["estimates.csv", "--per-image", "--out", "."], "overwrite its own input"),
    ],
)
def test_a_mistaken_command_is_refused(cli, arguments, message):
    Path("estimates.csv").write_text(content := "label,prediction\n0,0\n1,1\n1,0\n")
    status, _, error = cli("report", *arguments)
    assert status == 2 and message in error
    assert Path("estimates.csv").read_text() == content

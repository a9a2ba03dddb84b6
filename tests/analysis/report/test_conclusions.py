"""What a report says about new patients, from answers for single images."""

import itertools
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.multitest import multipletests

import ordsweep
from analysis.clinical.findings import Findings, Request
from analysis.report import folder, predictions_file
from analysis.report.overview import Overview
from analysis.scoring.metrics import DEFAULT_METRICS
from analysis.scoring.predictions import Predictions
from analysis.stats.comparison import Comparison
from analysis.stats.evidence import gather_evidence
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from tests.lanes import lanes_in_this_process
from tests.support import record_without_ray, small_sweep

PREDICTION_COLUMNS = ["dataset", "architecture", "method", "split", "part", "image", "group", "label", "prediction"]


def parts_of(noises, splits=10, fixed=False, dataset="eyes", part="test", architectures=("net",), patients=200):
    """Return the answers of methods with these levels of noise, for patients with two images each."""
    random = np.random.default_rng(list(f"{dataset}{part}".encode()))
    labels, parts = random.integers(0, 4, patients).repeat(2), []
    fold_of = [random.permutation(patients).repeat(2) % 5 for _ in range(splits)]
    for split, architecture, method in itertools.product(range(splits), architectures, noises):
        rows = np.flatnonzero(fixed | (fold_of[split // 5] == split % 5))
        predicted = np.rint(labels[rows] + random.normal(0, noises[method], len(rows))).clip(0, 3)
        graded = Predictions.given(labels[rows], predicted, 4)
        images = replace(graded, ids=np.char.add("=i", rows.astype(str)), patients=(rows // 2).astype(str))
        parts.append(Part(dataset, architecture, method, split, part, lambda images=images: images))
    return parts


@pytest.fixture
def report(monkeypatch):
    """Write a report without its page and figures, which take most of the time."""
    monkeypatch.setattr("analysis.report.documents.render_documents", lambda *_: {})

    def write(parts, **options):
        classes = {part.dataset: list(map(str, range(part.load().n_classes))) for part in parts}
        results = study_of_parts("study", parts, classes, ReportOptions(**{"metrics": ["qwk"]} | options), [])
        return folder.write_report(results, Path("out"))

    return write


def test_the_opening_quotes_the_tables(report):
    written = report(parts_of({"poor": 1.2, "good": 0.5}, architectures=("small", "large")))
    (pair,), estimates = written.tables["comparisons"].itertuples(), written.tables["estimates"]
    quoted = re.search(r"good has the best mean quadratic weighted kappa \((0\.\d{2,3}), 95%", written.answer[0])[1]
    assert float(quoted) == round(estimates.value[1::2].mean(), len(quoted) - 2)
    assert "from 400 images of 200 patients" in written.answer[0]
    claim = r"beat poor on new patients of this kind \(.*good minus poor is \+(\S+), 95% \w+ interval (\S+) to ([\d.]+)"
    quoted = list(map(float, re.search(claim, written.answer[0]).groups()))
    assert quoted == pytest.approx([-pair.difference, -pair.high, -pair.low], abs=0.005)
    assert "averages over architectures" in written.answer[1]
    assert "Tukey" not in " ".join(written.answer)
    assert " ".join(estimates) == "metric dataset architecture method part value low high images groups"
    assert " ".join(written.tables["comparisons"]) == (
        "metric dataset part a b difference standard_error df low high p p_holm"
    )


@pytest.mark.parametrize(
    ("design", "needed"),
    [({"splits": 5}, "at least 2 whole repeats"), ({"splits": 4, "fixed": True}, "at least 5 seeds")],
)
def test_too_few_splits_support_no_claim_however_large_the_difference(report, design, needed):
    written = report(parts_of({"poor": 3, "good": 0.3}, **design))
    assert needed in written.answer[0]
    assert "beat" not in written.answer[0]
    assert written.tables["comparisons"][["low", "high", "p", "p_holm"]].isna().all(axis=None)
    assert written.tables["estimates"].low.notna().all()


def test_p_values_are_adjusted_over_all_datasets_and_external_sets(report):
    noises = {"a": 0.8, "b": 0.75, "c": 0.7}
    external = parts_of(noises, fixed=True, part="clinic")
    written = report(parts_of(noises) + parts_of(noises, dataset="knees") + external)
    comparisons, text = written.tables["comparisons"], " ".join(written.answer)
    assert comparisons.p_holm.tolist() == pytest.approx(multipletests(comparisons.p, method="holm")[1])
    t = stats.t(comparisons.df, scale=comparisons.standard_error)
    assert comparisons.p.tolist() == pytest.approx(2 * t.sf(comparisons.difference.abs()))
    assert comparisons.low.tolist() == pytest.approx((comparisons.difference + t.ppf(0.025)).tolist())
    assert "for all 9 comparisons on 3 test sets" in text
    assert "The figures on eyes's external set clinic allow for new patients" in text
    assert "this one training set only" in text


def test_equivalence_is_claimed_only_from_the_interval(report):
    parts = parts_of({"a": 0.5, "b": 0.5})
    (pair,) = report(parts).tables["comparisons"].itertuples()
    reach = max(-pair.low, pair.high)
    assert pair.p > 0.05
    assert "equivalent" not in report(parts, margin={"qwk": reach * 0.99}).answer[0]
    assert "practically equivalent" in report(parts, margin={"qwk": reach * 1.01}).answer[0]


def test_many_datasets_share_a_paragraph(report):
    parts = [part for n in range(6) for part in parts_of({"poor": 1.5, "good": 0.4}, dataset=f"d{n}", patients=100)]
    assert "on 6 datasets, and on 6 of those it is significantly better" in report(parts).answer[0]
    assert "No claim is made about any single dataset" in report([p for p in parts if p.split < 5]).answer[0]


def test_datasets_or_architectures_can_be_what_is_compared(report):
    parts = [part for name in "xy" for part in parts_of({"m": 1}, dataset=name, architectures=("small", "large"))]
    by_dataset, by_architecture = (report(parts, compare=factor).tables for factor in ("dataset", "architecture"))
    assert (len(by_dataset["estimates"]), len(by_dataset["comparisons"])) == (4, 0)
    assert by_architecture["comparisons"][["a", "b"]].to_numpy().tolist() == [["small", "large"]] * 2


def test_past_the_limit_predictions_are_parquet_and_replace_the_csv(report, monkeypatch):
    report(parts := parts_of({"a": 1}))
    as_csv = pd.read_csv("out/predictions.csv", dtype={"group": str})
    assert as_csv.image[0].startswith("'=i")
    monkeypatch.setattr(predictions_file, "MAX_CSV_ROWS", len(as_csv) - 1)
    report(parts, metrics=["mae"])
    assert not Path("out/predictions.csv").exists()
    pd.testing.assert_frame_equal(pd.read_parquet("out/predictions.parquet"), as_csv.assign(image=as_csv.image.str[1:]))


def test_a_sweeps_report_holds_every_answer_and_an_interval_for_every_metric(home):
    datasets = {"eyes": {"format": "synthetic", "patients": 100, "size": 16}}
    methods, splits = ["nominal", "regression"], {"folds": 2, "repeats": 2}
    record_without_ray(small_sweep(datasets=datasets, methods=methods, splits=splits), home)
    written = ordsweep.report("small")
    predictions, estimates = pd.read_csv(written.folder / "predictions.csv"), written.tables["estimates"]
    assert list(predictions) == PREDICTION_COLUMNS + [f"p_{rank}" for rank in range(5)] + ["grade_low", "grade_high"]
    assert set(predictions.groupby(["method", "image"]).size()) == {2}
    assert predictions.groupby("method").p_0.count().to_dict() == {"nominal": 400, "regression": 0}
    kappas = predictions.groupby(["method", "split"]).apply(
        lambda rows: cohen_kappa_score(rows.label, rows.prediction, labels=range(5), weights="quadratic")
    )
    assert estimates.query("metric == 'qwk'").value.tolist() == pytest.approx(kappas.groupby("method").mean().tolist())
    nominal = estimates.query("method == 'nominal'").set_index("metric")
    assert nominal.value.to_dict() == pytest.approx(
        written.tables["runs"].query("method == 'nominal'")[DEFAULT_METRICS].mean().to_dict()
    )
    assert (set(estimates.images), set(estimates.groups)) == ({200}, {100})
    assert "calibrated by simulation and is not derived" in written.page.read_text()

    next(home.artifacts.rglob("test_outputs.npz")).unlink()
    with pytest.raises(ordsweep.InputError, match=r"(?i)cannot read the saved outputs.*run the sweep again"):
        ordsweep.report("small", metrics=["qwk"])


def test_runs_of_the_first_release_get_their_patients_from_the_packed_dataset(home, report):
    record_without_ray(small_sweep(splits={"count": 2}), home)
    with_groups = ordsweep.report("small").tables["estimates"]
    for path in home.artifacts.rglob("*_outputs.npz"):
        arrays = {name: array for name, array in np.load(path).items() if name != "groups"}
        np.savez(path, **arrays | {"format_version": 1})
    pd.testing.assert_frame_equal(ordsweep.report("small").tables["estimates"], with_groups)

    shutil.rmtree(home.datasets)
    written = ordsweep.report("small")
    assert written.tables["estimates"].value.tolist() == pytest.approx(with_groups.value.tolist())
    assert written.tables["estimates"][["low", "high", "groups"]].isna().all(axis=None)
    assert "no patient-level intervals for eyes" in " ".join(written.notes)
    assert pd.read_csv(written.folder / "predictions.csv").group.isna().all()


def test_one_training_is_not_said_to_allow_for_chance_in_training(home):
    external = {"new": {"format": "synthetic", "patients": 30, "seed": 1, "same_patients": False}}
    datasets = {"eyes": {"format": "synthetic", "patients": 60, "size": 8, "external": external}}
    with lanes_in_this_process():
        ordsweep.run(small_sweep(datasets=datasets, splits={"count": 1}))
    written = ordsweep.report("small", metrics=["mmae", "qwk"])
    paragraphs = (written.folder / "paragraphs.txt").read_text()
    assert "and for chance in training" not in " ".join([*written.answer, paragraphs])
    assert "do not allow for chance in training" in " ".join(written.answer)
    assert "sampling of patients (by a bootstrap)" in paragraphs
    assert "subgroups" not in paragraphs
    sizes = re.search(r"had (\d+) in its training part, (\d+) in its validation part and (\d+) in its test", paragraphs)
    assert f"The dataset eyes had {sum(map(int, sizes.groups()))} images" in paragraphs


def test_a_metric_without_intervals_still_decides_which_model_the_page_shows_first():
    parts = parts_of({"good": 0.3, "poor": 3})
    results = study_of_parts("study", parts, {"eyes": list("abcd")}, ReportOptions(metrics=["qwk"]), [])
    results = replace(results, runs=results.runs.assign(mine=-results.runs.qwk))
    evidence = gather_evidence(parts, ["qwk"])
    findings = Findings(evidence, {"eyes": list("abcd")}, Request())
    for metric, best in (("qwk", "good"), ("mine", "poor")):
        overview = Overview(Comparison(results, metric, evidence), findings)
        assert (overview.test_sets[0].best.method, overview.names_any_patients) == (best, True)

"""Every drafted sentence must be true of the figures beside it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.report.clinical.recipe import describe_preprocessing
from analysis.report.figures.canvas import Panels, Picture
from analysis.report.folder import write_report
from analysis.scoring.predictions import Predictions
from analysis.stored.plan import FROZEN_DECAY_TIMES_IMAGES, StoredDataset, StoredExternal
from analysis.stored.runs import StoredSweep
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from analysis.wording.numbers import format_estimate
from orchestrator.models.choosing import default_choices
from tests.support import FROZEN_TINY, record_without_ray, small_sweep
from trainables.recipe import Recipe

LABELS = np.arange(400) % 4


@pytest.fixture(autouse=True)
def without_drawing(monkeypatch):
    """Rendering the figures takes most of a report's time."""
    monkeypatch.setattr(Panels, "to_picture", lambda _, name, caption, *__, **___: Picture(name, caption, 1, b"", b""))


def answers(method, predicted, labels=LABELS, probabilities=None, patients=None, **names):
    ids = np.arange(len(labels)).astype(str)
    graded = Predictions.given(labels, np.asarray(predicted), 4, probabilities)
    images = replace(graded, ids=ids, patients=ids if patients is None else patients)
    names = {"dataset": "eyes", "architecture": "net", "split": 0, "part": "test"} | names
    return Part(method=method, load=lambda: images, **names)


def noisy(noise, seed=0):
    return np.rint(LABELS + np.random.default_rng(seed).normal(0, noise, len(LABELS))).clip(0, 3)


def report(parts, **changes):
    results = study_of_parts("study", parts, {"eyes": list("0123")}, ReportOptions(metrics=["qwk", "mae"]), [])
    return write_report(replace(results, **changes), Path("out"))


def paragraphs(written):
    return (written.folder / "paragraphs.txt").read_text().split("\n\n")[1::2]


def sentences(paragraph):
    return re.split(r"(?<=[^A-Z]\.) (?=[A-Z])", paragraph.strip())


def kappa(predicted):
    return cohen_kappa_score(LABELS, predicted, weights="quadratic")


def test_a_lead_that_comes_from_the_decision_rule_is_called_so():
    # Row k has the mean k, but in the middle rows the most probable class is k - 1.
    with_mean = np.array([[1, 0, 0, 0], [0.4, 0.25, 0.3, 0.05], [0, 0.45, 0.15, 0.4], [0, 0, 0, 1]])
    rounded_mean, rivals_mean = noisy(0.25).astype(int), noisy(0.35, seed=1).astype(int)
    probabilities = with_mean[rounded_mean]
    by_mode = answers("by_mode", probabilities.argmax(axis=1), probabilities=probabilities)
    rival = answers("by_mean", rivals_mean, probabilities=with_mean[rivals_mean])
    written = report([by_mode, rival])

    assert "It can be expected to beat by_mode" in written.answer[0]
    for text in (written.answer[0], paragraphs(written)[1]):
        assert "The place of by_mean comes from the decision rules" in text and "by_mode comes first" in text
        assert "The lead of by_mean over by_mode depends on the decision rules" in text
    expected = [kappa(rounded_mean), kappa(rivals_mean)]
    assert written.tables["shared_rule_estimates"].value.tolist() == pytest.approx(expected)
    assert written.tables["shared_rule_comparisons"].difference.item() == pytest.approx(expected[0] - expected[1])
    assert "Every method under one decision rule" in written.page.read_text()
    assert "Because the rules may differ" in paragraphs(written)[0]

    alike = report([answers("by_mode", rounded_mean, probabilities=probabilities), rival])
    assert alike.tables["shared_rule_estimates"].empty and "rule" not in " ".join(alike.answer)
    assert report([by_mode, rival, answers("grades_only", noisy(1))]).tables["shared_rule_estimates"].empty


def test_any_of_tied_probabilities_is_the_most_probable():
    tied = np.tile([0.4, 0.1, 0.1, 0.4], (400, 1))
    parts = [answers(name, 3 * (noisy(1, seed) > 1), probabilities=tied) for seed, name in enumerate("ab")]
    assert report(parts).tables["shared_rule_estimates"].empty


def test_a_difference_that_rounds_to_zero_has_no_sign():
    written = [format_estimate(value, -0.06, 0.05, signed=True) for value in (-0.006, -0.004, 0.004, 0.006)]
    assert written == ["-0.01", "0.00", "0.00", "+0.01"]


def test_a_tie_is_called_a_tie():
    written = report([answers(name, noisy(0.5)) for name in "ab"])
    assert "a and b share the best" in written.answer[0] and " its " not in written.answer[0]
    assert "a and b shared the best quadratic weighted kappa" in paragraphs(written)[1]


def test_one_patient_is_the_reason_for_making_no_claim():
    patient = np.full(400, "p")
    written = report([answers("a", noisy(0.5), patients=patient), answers("b", noisy(2), patients=patient)])
    methods, results = paragraphs(written)
    assert "of 1 patient)" in results and "because all the images are of one patient" in results
    assert "1 patients" not in methods and "intervals" not in methods


def test_kappa_has_no_value_on_a_set_with_one_grade():
    twos = np.full(40, 2)
    clinic = [answers(name, [right] * 39 + [1], twos, part="clinic") for name, right in (("good", 2), ("poor", 0))]
    written = report([answers("good", noisy(0.5)), answers("poor", noisy(2)), *clinic])
    assert set(written.tables["estimates"].query("part == 'clinic'").metric) == {"mae"}
    for text in (written.answer[1], paragraphs(written)[1]):
        assert "because all its images have the same grade" in text


def test_a_difference_of_averages_stands_beside_the_average():
    noises = {("a", "small"): 0.3, ("a", "large"): 2, ("b", "small"): 0.6, ("b", "large"): 0.6}
    parts = [answers(method, noisy(noise), architecture=net) for (method, net), noise in noises.items()]
    first, second, third, *_ = sentences(paragraphs(report(parts))[1])
    assert "a on small had the best" in first
    quoted = re.match(r"Averaged over architectures, b had the best quadratic weighted kappa, (\S+)", second)[1]
    assert float(quoted) == pytest.approx(kappa(noisy(0.6)), abs=0.005)
    assert "(averaged over architectures, b minus a is" in third


def test_every_method_is_named_and_nothing_is_said_of_referral_without_it():
    names = [f"m{n}" for n in range(11)]
    parts = [answers(name, noisy(1, 2 * n + split), split=split) for n, name in enumerate(names) for split in (0, 1)]
    methods, results = paragraphs(report(parts))
    assert "m9 and m10" in methods
    assert "others" not in methods + results and "referral" not in methods + results


@pytest.mark.parametrize(
    ("part", "facts", "clause"),
    [
        ("test", {"group_leak": 0.85}, "85% of the scored images were of a patient who was also seen in training"),
        ("test", {"group_leak": 0.0, "duplicate_leak": 1.0}, "100% of the scored images had a copy"),
        (
            "clinic",
            {"external": {"clinic": StoredExternal(fingerprint="", counts=[100] * 4, shared_images=200)}},
            "50% of the scored images had a copy",
        ),
    ],
)
def test_every_sentence_with_a_score_or_a_claim_states_a_leak(part, facts, clause):
    dataset = StoredDataset(fingerprint="", classes=list("0123"), counts=[100] * 4, **facts)
    parts = [answers("good", noisy(0.5), part=part), answers("poor", noisy(2), part=part)]
    written = report(parts, datasets={"eyes": dataset})
    methods, results = paragraphs(written)
    with_figures = [each for each in sentences(f"{written.answer[0]} {results}") if re.search(r"\d\.\d|%", each)]
    assert len(with_figures) >= 5 and all(clause in each for each in with_figures)
    assert "on new" not in results
    assert clause in methods and "no patient both" not in methods and "nothing was trained" not in methods
    assert clause.replace("%", r"\%") in (written.folder / "tables.tex").read_text()


def test_a_table_whose_test_patients_were_trained_on_supports_no_claim():
    rows = pd.DataFrame({"patient": np.arange(400) // 2, "label": LABELS})
    tested = [rows.assign(method=name, prediction=noisy(noise), part="test") for name, noise in (("a", 0.3), ("b", 3))]
    pd.concat([*tested, tested[0][:20].assign(part="train")]).to_csv("t.csv", index=False)
    written = ordsweep.report("t.csv", per_image=True, metrics=["qwk"], out="out")
    assert written.tables["health"].set_index("check").status["Leakage"] == "warning"
    assert written.tables["comparisons"].p.isna().all() and "beat" not in written.answer[0]
    assert all("10 of the 200 scored patients" in each for each in sentences(written.answer[0]))


def test_images_taken_out_of_training_and_the_plans_cautions_are_shown():
    taken_out = {"it is a copy of a test image": 3}
    dataset = StoredDataset(fingerprint="", classes=list("0123"), counts=[100] * 4, taken_out_of_training=taken_out)
    written = report([answers("a", noisy(1))], datasets={"eyes": dataset}, cautions=["dataset eyes: a class is rare"])
    assert "In eyes, 3 images were each taken out of training" in paragraphs(written)[0]
    assert "Dataset eyes: a class is rare." in written.notes


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"resize": "crop"}, ["cropped at the centre"]),
        ({"resize": "pad", "fundus": "graham"}, ["cropped to the fundus", "Graham", "padded"]),
        ({"resize": "stretch", "window": [40, 400], "bits": 12}, ["stretched", "centre of 40", "of 400", "12 bits"]),
    ],
)
def test_the_preprocessing_is_described_as_it_was(settings, words):
    text = " ".join(describe_preprocessing({"height": 16, "width": 32} | settings))
    assert all(each in text for each in ["16 x 32 pixels", *words])


def test_the_methods_paragraph_of_a_sweep_gives_its_rules_and_decay_and_the_report_names_the_model_to_register(home):
    training = {"augment": {"flip": "horizontal"}}
    datasets = {"eyes": {"format": "synthetic", "patients": 100, "size": 16}}
    architectures = [FROZEN_TINY, {"name": "whole", "architecture": "tiny", "training": training}]
    record_without_ray(small_sweep(datasets=datasets, architectures=architectures, splits={"count": 1}), home)
    written, stored = ordsweep.report("small", metrics=["qwk"]), StoredSweep(home.client(), "small")
    methods, results = paragraphs(written)
    n_training = int(re.search(r"(\d+) in its training part", methods)[1])
    assert n_training > FROZEN_DECAY_TIMES_IMAGES
    assert f"on frozen features came to {Recipe().weight_decay_for(n_training):.3g} for eyes" in methods
    assert "rule of nominal was mode" in methods and "rule of obd was nearest_code" in methods
    assert "augmentation was: flip horizontal." in methods
    chosen = default_choices(stored)["eyes"].trial
    assert f"favour {chosen.method} on {chosen.architecture} for eyes, which" in " ".join(written.answer)
    assert f"on validation images, was {chosen.method} on {chosen.architecture}" in results

    next(home.artifacts.rglob("details.json")).write_text("{")
    again = ordsweep.report("small", metrics=["qwk"])
    assert again.tables["cuts"].equals(written.tables["cuts"]) and again.answer == written.answer


def test_pictures_of_patients_stay_out_of_mlflow(home):
    record_without_ray(small_sweep(methods=["nominal"], splits={"count": 1}, report={"pictures": True}), home)
    warning = "holds pictures of patients"
    assert warning in ordsweep.report("small").page.read_text()
    (logged,) = home.artifacts.rglob("report.html")
    assert warning not in logged.read_text() and not list(home.artifacts.rglob("worst-errors*"))

"""The figures on a model's card, what it says about them, and its example."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.report.card import Card, shorten
from analysis.studies.model_options import RegisterOptions
from analysis.wording import markdown
from analysis.wording.findings import in_words
from orchestrator.models.card import licence_of, make_card
from orchestrator.models.choosing import candidates_by_dataset, choose_run
from orchestrator.models.description import ModelDescription
from orchestrator.models.members import Members
from tests.support import trial_for, write_image

URI = "models:/small-eyes/1"


@pytest.fixture
def card_of(stored, exported):
    def make(**keywords):
        options = RegisterOptions(**keywords)
        choice = choose_run(stored, candidates_by_dataset(stored, options)["eyes"], options)
        description = ModelDescription.read(exported).model_copy(update={"calibration": None})
        return make_card(Members(stored, choice.members), choice, description)

    return make


def sections_of(text):
    return dict(section.split("\n", 1) for section in text.split("\n### ")[1:])


def cautions_of(card):
    """Return the values of the cautions by their codes, once it is clear that the text has them."""
    assert in_words(card.cautions, markdown.MARKDOWN) in card.text(URI)
    return {caution.code: caution.values for caution in card.cautions}


def kappa_in(section):
    """Return the value and the limits in a table's row for kappa."""
    return [float(number) for number in re.search(r"kappa\W+?\| (\S+) \((\S+) to ([^)]+)\)", section).groups()]


def test_the_card_scores_each_splits_own_winner_with_an_interval_over_patients(stored, runs, card_of):
    winners = runs[runs.method == runs.split.map({0: "obd", 1: "regression", 2: "nominal"})]
    for trial_id in winners.trial_id:
        stored.runs[trial_id].data.metrics["best_epoch_val_qwk"] = 1.0
    influences = []
    for winner in winners.itertuples():
        trial = next(t for t in stored.plan.trials if (t.method, t.split) == (winner.method, winner.split))
        graded, patients = stored.decided(trial, stored.scored_file), stored.outputs(trial, "test_outputs.npz").patients
        without = {
            patient: cohen_kappa_score(
                graded.labels[patients != patient],
                graded.predicted[patients != patient],
                labels=range(5),
                weights="quadratic",
            )
            for patient in set(patients)
        }
        influences.append((winner.qwk - pd.Series(without)) / 3)
    influences, mean = pd.concat(influences, axis=1).fillna(0), winners.qwk.mean()
    of_patients = (1.5 + 2 * max(0.55 - mean, 0)) * (influences.sum(axis=1) ** 2).sum()
    of_training = max(winners.qwk.var() / 3 - (influences**2).sum().sum(), 0)
    df_a, df_b = (
        min(len(x) - 1, 2 * len(x) * np.mean(x**2) ** 2 / np.var(x**2))
        for x in (influences.sum(axis=1).to_numpy(), winners.qwk.to_numpy() - mean)
    )
    df = (of_patients + of_training) ** 2 / (of_patients**2 / df_a + of_training**2 / df_b)
    half_width = stats.t.ppf(0.975, df) * np.sqrt(of_patients + of_training)
    low, high = mean - 1.5 * half_width, min(mean + half_width, 1)

    card = card_of()
    kappa = card.expected["qwk"]
    assert (kappa.value, *kappa.interval()) == pytest.approx((mean, low, mean + half_width))
    assert (kappa.n_images, kappa.n_patients) == (2 * len(influences), len(influences))
    section = sections_of(card.text(URI))["Expected performance"]
    assert kappa_in(section) == pytest.approx([mean, low, high], abs=0.0051)
    assert f"{2 * len(influences)} images of {len(influences)} patients" in section
    cautions = cautions_of(card)
    assert list(cautions) == ["card_intervals", "card_intervals_too_narrow"]
    assert cautions["card_intervals_too_narrow"]["because"].values == {"needed": 10, "found": 3}


def test_mlflow_shows_the_models_own_scores_and_those_of_the_runs_that_pass_the_filter(stored, runs, exported):
    version, whole = stored.client.get_model_version("small-eyes", "1"), (exported / "MODEL_CARD.md").read_text()
    shown, nominal = sections_of(version.description), runs[runs.method == "nominal"].set_index("run_id")
    assert list(shown)[:4] == ["How to call it", "This model's own scores", "Expected performance", "When it is unsure"]
    assert kappa_in(shown["This model's own scores"])[0] == pytest.approx(nominal.qwk[version.run_id], abs=0.0051)
    assert kappa_in(shown["Expected performance"])[0] == pytest.approx(nominal.qwk.mean(), abs=0.0051)
    matrix = pd.read_csv(
        stored.client.download(stored.client.get_run(version.run_id).info.artifact_uri, "confusion_matrix.csv", ".")
    )
    n_images = matrix.iloc[:, 1:].to_numpy().sum()
    assert f"{n_images} images of {n_images // 2} patients" in shown["This model's own scores"]
    assert f"| {' | '.join(map(str, matrix.iloc[-1]))} |" in whole
    assert all(text in whole for text in ("300 images", "20% for testing", "lr 0.003"))
    assert len(version.description) <= 5000 < len(whole) and "MODEL_CARD.md" in version.description.splitlines()[-1]
    assert "&emsp;" not in whole + version.description


def test_the_cards_examples_run(copied, cli, monkeypatch):
    description = copied.client().get_model_version("small-eyes", "1").description
    program, command = re.findall(r"```\w+\n(.*?)```", description, re.S)
    write_image("image.png")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", copied.tracking_uri)
    exec(program, variables := {})
    (answer,) = variables["answers"].itertuples()
    status, output, _ = cli(*shlex.split(command)[1:])
    assert (status, answer.error) == (0, None)
    assert output.splitlines()[1].startswith(f"image.png,{answer.label},{answer.rank},")


def test_the_card_says_what_limits_its_figures(stored, runs, card_of):
    assert cautions_of(card_of(method="obd"))["card_candidates_limited"] == {"architecture": None, "method": "obd"}
    picked = sections_of(card_of(run=runs.run_id[runs.qwk.idxmax()]).text(URI))
    assert "Results of this architecture and method" in picked and "Expected performance" not in picked

    for trial_id in runs[runs.split == 0].trial_id:
        stored.runs[trial_id].data.tags["collapsed_on_validation"] = "true"
    del stored.runs[runs.query("method == 'obd' and split == 2").trial_id.item()]
    stored.plan.repeats_are_seeds = True
    card = card_of(metric="rmse")
    assert card.expected["rmse"].n_splits == 3, "a split in which every run collapsed must still count"
    cautions = cautions_of(card)
    assert cautions["card_incomplete_splits"] == {"splits": 1} and "card_one_training_set" in cautions
    assert card.facts.history[-1].values == {"finished": 11, "planned": 12}

    stored.plan.scored_on_validation = True
    sections = sections_of((card := card_of()).text(URI))
    assert "Results on validation images" in sections and "Expected performance" not in sections and not card.own


def test_a_users_text_stays_text_and_many_classes_leave_room_for_the_example(card_of):
    facts = card_of().facts
    facts.plan.name = "<b>[x](y)"
    dataset = facts.plan.datasets["eyes"]
    dataset.classes, dataset.counts = [f"*{number}* `a|b` " * 3 for number in range(256)], [1] * 256
    text = Card(facts, None, None).text(URI)
    assert not re.search(r"<b>|\[x\]|\*\d|a\|b", text)
    assert "How to call it" in sections_of(shorten(text))


def test_registering_again_brings_the_card_up_to_date_but_keeps_a_persons_edits(copied, runs):
    client, nominal = copied.client(), runs[runs.method == "nominal"]
    others = nominal[nominal.run_id != client.get_model_version("small-eyes", "1").run_id]
    client.delete_run(others.run_id.iloc[0])
    (model,) = ordsweep.register("small", method="nominal")
    assert (model.version, model.is_new) == (1, False)
    assert "2 splits" in sections_of(client.get_model_version("small-eyes", "1").description)["Expected performance"]

    client.update_model_version("small-eyes", "1", "Approved by the ethics board.")
    client.restore_run(others.run_id.iloc[0])
    ordsweep.register("small", method="nominal")
    assert client.get_model_version("small-eyes", "1").description == "Approved by the ethics board."
    assert "3 splits" in sections_of((ordsweep.export(URI) / "MODEL_CARD.md").read_text())["Expected performance"]


def test_a_version_whose_registration_was_interrupted_has_a_card_and_no_alias(copied, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("orchestrator.models.registering._write_card", interrupt)
        ordsweep.register("small", method="obd", alias="champion")
    version, uri = copied.client().get_model_version("small-eyes", "2"), "models:/small-eyes/2"
    card = (ordsweep.export(uri) / "MODEL_CARD.md").read_text()
    assert (version.aliases, version.description) == ([], shorten(card)) and "Expected performance" in sections_of(card)

    (model,) = ordsweep.register("small", method="obd", alias="champion")
    assert (model.uri, model.aliases) == (uri, ["champion"])
    assert uri in copied.client().get_model_version("small-eyes", "2").description


def test_mlflow_shows_the_caveats_of_the_figures_that_it_shows_and_net_benefit_is_the_reports(stored, exported):
    stored.plan.settings["report"] = {"referral_risk": 0.25, "refer_from": "moderate"}
    stored.plan.datasets["eyes"].group_leak = None
    options, description = RegisterOptions(method="nominal"), ModelDescription.read(exported)
    choice = choose_run(stored, candidates_by_dataset(stored, options)["eyes"], options)
    members = Members(stored, choice.members)
    assert members.study(description.calibration).options.targets.refer_from is None
    description.calibration = replace(description.calibration, refer_from=2, sensitivity=0.9, cut_off=0.0)
    card = make_card(members, choice, description)
    share_in_need = np.mean(members.answers(stored.scored_file).labels >= 2)
    assert card.referral["test"].value["net_benefit"] == pytest.approx(share_in_need - (1 - share_in_need) / 3)
    shown = sections_of(shorten(card.text(URI)))
    assert "no patients" in shown["This model's own scores"] and "to be familiar" in shown["When it is unsure"]


def test_the_card_names_the_licence_of_the_starting_weights(card_of):
    def licence(architecture, pretrained=True):
        changes = {"architecture": architecture, "pretrained": pretrained, "weights": "0123"}
        return licence_of(trial.model_copy(update=changes))

    trial = trial_for(None)
    assert licence_of(trial) is None
    assert licence("resnet18", pretrained=False).code == "licence_unknown"
    assert licence("resnet18").values == {"licence": "apache-2.0"}
    assert "SWAG" in licence("vit_h_14").values["licence"] and not licence("vgg11").values["licence"]
    facts = replace(card_of().facts, licence=licence("timm/convnextv2_tiny.fcmae_ft_in22k_in1k"))
    assert "cc-by-nc-4.0" in sections_of(shorten(Card(facts, None, None).text(URI)))["Licence"]

"""The clinical tables of a report, against scikit-learn, statsmodels and real predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special
from sklearn.metrics import cohen_kappa_score, log_loss, precision_score, recall_score, roc_auc_score
from statsmodels.stats.proportion import proportion_confint

import ordsweep
from analysis.clinical.pooled import Pooled
from analysis.report.analyse import analyse
from analysis.studies.attributes import Attribute
from analysis.studies.from_predictions.reading import study_of_predictions
from analysis.studies.options import ReportOptions

P = ["p_0", "p_1", "p_2", "p_3"]
NASTY = "=<script>alert(1)</script> $x_1$ 50% \\input{a}"


def predictions(n_patients=150, n_classes=4, seed=0):
    random = np.random.default_rng(seed)
    level = np.repeat(random.normal(0.3, 0.25, n_patients), 3) * n_classes + random.normal(0, 0.4, 3 * n_patients)
    logits = -0.9 * (np.arange(n_classes) - level[:, None]) ** 2
    labels = (special.softmax(logits, axis=1).cumsum(axis=1) < random.random((len(level), 1))).sum(axis=1)
    table = pd.DataFrame(special.softmax(logits.clip(-9) * 1.5, axis=1)).add_prefix("p_")
    patients = np.arange(len(level)) // 3
    return table.assign(label=labels, image=table.index, patient=patients, age=20 + patients % 60, sex=patients % 2)


def results_of(table, folder=Path(), **options):
    table.to_csv(path := folder / "predictions.csv", index=False)
    return analyse(study_of_predictions(path, ReportOptions.parse({"per_image": True, **options}))).clinical


def notes_of(results):
    return {note.code: note.values for note in results.notes()}


@pytest.fixture(scope="module")
def table():
    table = predictions()
    return table.assign(site=np.where((table.label == 0) & (table.patient < 20), NASTY, "north"))


@pytest.fixture(scope="module")
def results(table, tmp_path_factory):
    return results_of(table, tmp_path_factory.mktemp("report"), refer_from=2, subgroups=["sex", "age:40:60", "site"])


@pytest.mark.parametrize("unit", ["image", "group"])
def test_referral_agrees_with_scikit_learn(table, results, unit):
    cases = table.assign(risk=table.p_2 + table.p_3, given=table[P].to_numpy().argmax(axis=1))
    cases = cases.groupby("patient").max() if unit == "group" else cases
    sick, referred = cases.label >= 2, cases.given >= 2
    expected = {
        "auc": roc_auc_score(sick, cases.risk),
        "sensitivity": recall_score(sick, referred),
        "specificity": recall_score(~sick, ~referred),
        "ppv": precision_score(sick, referred),
        "npv": precision_score(~sick, ~referred),
        "net_benefit": (sick & referred).mean() - (~sick & referred).mean() / 9,
        "net_benefit_of_referring_all": sick.mean() - (~sick).mean() / 9,
    }
    rows = results.tables["referral"].query("unit == @unit and threshold == 'rule'").set_index("measure")
    assert rows.value.to_dict() == pytest.approx(expected)
    assert ((rows.low < rows.value) & (rows.value < rows.high)).all()
    assert (rows.hits["sensitivity"], rows.out_of["sensitivity"]) == ((sick & referred).sum(), sick.sum())


def test_calibration_agrees_with_statsmodels_and_its_clustered_errors(table, results):
    rows = results.tables["calibration"].query("scaling == 'before'").set_index(["from_class", "measure"])
    assert rows.value["", "log_loss"] == pytest.approx(log_loss(table.label, table[P]))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": table.patient}}
    for rank in (1, 2, 3):
        logit, is_above = special.logit(table[P[rank:]].sum(axis=1).to_numpy()), (table.label >= rank).to_numpy(float)
        slope = sm.GLM(is_above, sm.add_constant(logit), sm.families.Binomial()).fit(**clustered)
        intercept = sm.GLM(is_above, np.ones(len(logit)), sm.families.Binomial(), offset=logit).fit(**clustered)
        for measure, fit in {"slope": slope, "intercept": intercept}.items():
            row = rows.loc[str(rank), measure]
            assert row.value == pytest.approx(fit.params[-1], abs=1e-4)
            assert (row.high - row.low) / 4 == pytest.approx(fit.bse[-1], rel=0.12)


def test_subgroups_agree_with_scikit_learn_and_one_of_a_single_grade_has_no_kappa(table, results):
    rows = results.tables["subgroups"].query("metric == 'qwk'").set_index(["attribute", "subgroup"])
    masks = {("sex", "1"): table.sex == 1, ("age", "40 to under 60"): table.age.between(40, 59)}
    for key, mask in masks.items():
        kappa = cohen_kappa_score(table.label[mask], table[P][mask].to_numpy().argmax(axis=1), weights="quadratic")
        assert (rows.value[key], rows.images[key], rows.small[key]) == (pytest.approx(kappa), mask.sum(), False)
    assert np.isnan(rows.value["site", NASTY]) and rows.small["site", NASTY]
    assert notes_of(results)["subgroup_of_one_grade"]["names"] == [f"site {NASTY}"]


def test_with_validation_rows_nothing_is_fitted_on_the_test_rows(table):
    table = table.assign(part=np.where(table.patient < 75, "validation", "test"))
    first = results_of(table, refer_from=2).tables
    second = results_of(table.assign(label=np.where(table.part == "test", 3 - table.label, table.label)), refer_from=2)
    for name, column in {"referral": "cut_off", "calibration": "temperature"}.items():
        assert set(first[name][column].dropna()) == set(second.tables[name][column].dropna())
    assert first["ranges"].fitted_on.tolist() == np.bincount(table.label[table.part == "validation"]).tolist()


def test_an_external_set_takes_its_threshold_from_the_validation_rows(table):
    tables = results_of(table.assign(part=np.where(table.patient < 75, "validation", "clinic"))).tables
    assert tables["ranges"].query("part == 'clinic'").fitted_on.sum() == 225


def test_unusable_validation_rows_cost_only_the_fitting_on_them(table):
    table = table.assign(part=np.where(table.patient < 75, "validation", "test"))
    results = results_of(table.assign(label=table.label.mask(table.index == 0)))
    assert all(cell.is_cross_fitted for cell in results.cells.values())
    assert results.tables["ranges"].images.sum() == 225


def test_many_images_of_few_patients_give_no_threshold(table):
    is_sick = table.label >= 2
    results = results_of(table.assign(patient=table.patient.mask(is_sick, 1000 + table.index % 6)), refer_from=2)
    assert notes_of(results)["no_threshold"]["patients"] == 9
    assert set(results.tables["referral"].threshold) == {"rule"}


def test_an_image_has_one_number_by_which_the_page_can_call_it(table):
    methods = [table.assign(method="a"), table.assign(method="b")[::-1]]
    results = results_of(pd.concat(methods).assign(image=lambda rows: "smith" + rows.image.astype(str)))
    errors = pd.concat([results.tables["worst_errors"], results.tables["suspect_labels"]])
    assert errors.image.str.startswith("smith").all()
    assert len(errors[["image", "number"]].drop_duplicates()) == errors.image.nunique() == errors.number.nunique()


def test_the_files_keep_names_as_text_and_the_documents_name_no_image(table, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    table.assign(image="smith" + table.image.astype(str)).to_csv("predictions.csv", index=False)
    report = ordsweep.report("predictions.csv", per_image=True, out="out", metrics=["qwk"], subgroups=["site"])
    assert "'" + NASTY in Path("out/subgroups.csv").read_text() and "smith" in Path("out/worst_errors.csv").read_text()
    assert "smith" not in report.page.read_text() + Path("out/tables.tex").read_text() + report.summary
    assert "whose images all have one grade" in report.summary


def test_a_method_without_probabilities_gets_no_made_up_number(table):
    results = results_of(
        table[["label", "patient"]].assign(prediction=table[P].to_numpy().argmax(axis=1)), refer_from=2
    )
    assert results.tables["ranges"].empty and results.tables["calibration"].empty
    assert "auc" not in set(results.tables["referral"].measure) and set(results.tables["referral"].threshold) == {
        "rule"
    }
    assert "no_probabilities" in notes_of(results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refer_from": "7"}, "grade '7'"),
        ({"refer_from": 0}, "lowest grade"),
        ({"subgroups": ["sx"]}, "attribute 'sx'"),
        ({"subgroups": ["site:3"]}, "cannot be divided into bands"),
        ({"subgroups": ["age:60:40"]}, "must rise"),
        ({"coverage": 90}, "between 0 and 1"),
        ({"sensitivity": 0.8}, "needs --refer-from"),
        ({"pictures": True}, "does not apply to a table"),
    ],
)
def test_bad_options_are_named(table, options, message):
    table.to_csv("predictions.csv", index=False)
    with pytest.raises(ordsweep.InputError, match=message):
        ordsweep.report("predictions.csv", per_image=True, out="out", **options)


def test_many_numbers_are_put_into_bands_and_blanks_stand_apart():
    subgroups = Attribute("age").subgroups([*map(str, range(20, 81)), "", "NA"])
    assert list(dict.fromkeys(subgroups.values())) == [
        *("under 35", "35 to under 50", "50 to under 65", "65 or more", "(missing)")
    ]
    assert len(set(Attribute("day").subgroups([str(20190101 + day) for day in range(28)]).values())) == 4
    assert set(Attribute("sex").subgroups(["F", "f", "M"]).values()) == {"F", "M"}


def one_model(patients):
    return Pooled("one_model", 0.8, 0.05, True, np.zeros(len(patients), int), patients, np.arange(len(patients)))


@pytest.mark.parametrize("hits", [0, 3, 20, 39, 40])
def test_independent_images_get_clopper_and_pearsons_interval(hits):
    figure = one_model(np.arange(40)).share(np.arange(40) < hits)
    assert figure[1:3] == pytest.approx(proportion_confint(hits, 40, method="beta"), abs=0.005)


def test_a_shares_interval_covers_although_a_patients_images_are_alike():
    random, pooled = np.random.default_rng(0), one_model(np.arange(300) // 6)
    figures = [pooled.share(random.random(300) < np.repeat(random.beta(0.9, 0.1, 50), 6)) for _ in range(500)]
    assert 0.93 <= np.mean([figure.low <= 0.9 <= figure.high for figure in figures]) <= 0.995


def test_only_labels_that_every_method_contradicts_are_flagged():
    labels = np.arange(60) % 5
    tables = [
        pd.DataFrame({"method": name, "image": range(60), "label": labels, "prediction": labels}) for name in "ab"
    ]
    for table, changes in zip(tables, ({0: 2, 1: 4, 2: 0, 3: 2}, {0: 3, 2: 4, 3: 2}), strict=True):
        table.loc[list(changes), "prediction"] = list(changes.values())
    tables = results_of(pd.concat(tables)).tables
    assert tables["suspect_labels"].image.tolist() == ["0"]
    assert tables["worst_errors"].query("method == 'a'").image.tolist() == ["1", "0", "2", "3"]


def test_the_lumbar_predictions(real_data):
    options = ReportOptions(per_image=True, refer_from="2", subgroups=["side"], metrics=["qwk"])
    tables = analyse(study_of_predictions(real_data / "lumbar-predictions.csv", options)).clinical.tables
    by_rule = tables["referral"].query("unit == 'image' and threshold == 'rule'").set_index("measure").value
    assert by_rule[["auc", "sensitivity", "specificity"]].round(4).tolist() == [0.9601, 0.7261, 0.9553]
    assert tables["subgroups"].query("metric == 'qwk' and subgroup == 'left'").value.round(4).tolist() == [0.8106]
    assert len(tables["ranges"]) == 4 and tables["ranges"].coverage.min() >= 0.87

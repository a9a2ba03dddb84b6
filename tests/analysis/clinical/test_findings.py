"""The clinical tables of a report, against scikit-learn, statsmodels and real predictions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from PIL import Image
from scipy import special
from sklearn.metrics import cohen_kappa_score, log_loss, precision_score, recall_score, roc_auc_score
from statsmodels.stats.proportion import proportion_confint

import ordsweep
from analysis.clinical.pooled import Pooled
from analysis.report.figures.canvas import COLOURS
from analysis.studies.attributes import Attribute
from tests.support import chromium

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


def report_of(table, folder=None, **options):
    path = f"{folder or '.'}/predictions.csv"
    table.to_csv(path, index=False)
    return ordsweep.report(path, per_image=True, out=f"{folder or '.'}/report", **options)


@pytest.fixture(scope="module")
def table():
    table = predictions()
    return table.assign(site=np.where((table.label == 0) & (table.patient < 20), NASTY, "north"))


@pytest.fixture(scope="module")
def report(table, tmp_path_factory):
    return report_of(table, tmp_path_factory.mktemp("report"), refer_from=2, subgroups=["sex", "age:40:60", "site"])


@pytest.mark.parametrize("unit", ["image", "group"])
def test_referral_agrees_with_scikit_learn(table, report, unit):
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
    rows = report.tables["referral"].query("unit == @unit and threshold == 'rule'").set_index("measure")
    assert rows.value.to_dict() == pytest.approx(expected)
    assert ((rows.low < rows.value) & (rows.value < rows.high)).all()
    assert (rows.hits["sensitivity"], rows.out_of["sensitivity"]) == ((sick & referred).sum(), sick.sum())


def test_calibration_agrees_with_statsmodels_and_its_clustered_errors(table, report):
    rows = report.tables["calibration"].query("scaling == 'before'").set_index(["from_class", "measure"])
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


def test_subgroups_agree_with_scikit_learn_and_one_of_a_single_grade_has_no_kappa(table, report):
    rows = report.tables["subgroups"].query("metric == 'qwk'").set_index(["attribute", "subgroup"])
    masks = {("sex", "1"): table.sex == 1, ("age", "40 to under 60"): table.age.between(40, 59)}
    for key, mask in masks.items():
        kappa = cohen_kappa_score(table.label[mask], table[P][mask].to_numpy().argmax(axis=1), weights="quadratic")
        assert (rows.value[key], rows.images[key], rows.small[key]) == (pytest.approx(kappa), mask.sum(), False)
    assert np.isnan(rows.value["site", NASTY]) and rows.small["site", NASTY]
    assert any("whose images all have one grade" in note for note in report.notes)


def test_the_results_paragraph_gives_the_sensitivity_for_each_grade(table, report):
    shares = recall_score(table.label, table[P].to_numpy().argmax(axis=1), average=None)
    expected = "exactly that grade was {:.0%} for 0, {:.0%} for 1, {:.0%} for 2 and {:.0%} for 3.".format(*shares)
    assert expected in (report.folder / "paragraphs.txt").read_text()


def test_a_method_keeps_its_colour_in_the_figures_that_show_only_the_best():
    table = predictions(n_patients=60)
    noise = np.random.default_rng(0).dirichlet(np.ones(4), len(table))
    methods = [table.assign(method=f"m{n}") for n in range(5)]
    methods[0][P] = noise  # The first method is the worst, and the ROC figure has room for the other four.
    folder = report_of(pd.concat(methods), refer_from=2).folder
    for name in ("roc", "deferral"):
        (file,) = folder.glob(f"figures/{name}*.png")
        drawn = {
            "#{:02x}{:02x}{:02x}".format(*colour) for _, colour in Image.open(file).convert("RGB").getcolors(10**6)
        }
        assert drawn & set(COLOURS[:5]) == set(COLOURS[1:5])


def test_an_attributes_value_stays_text(report):
    assert "'" + NASTY in (report.folder / "subgroups.csv").read_text()
    latex = (report.folder / "tables.tex").read_text()
    assert "alert(1)" in latex and "\\input{a}" not in latex and "$x_1$" not in latex
    with chromium() as browser:
        (page := browser.new_page()).goto(report.page.as_uri())
        assert NASTY in page.locator("#subgroups").text_content()
        assert page.locator("script").count() == 0


def test_with_validation_rows_nothing_is_fitted_on_the_test_rows(table):
    table = table.assign(part=np.where(table.patient < 75, "validation", "test"))
    first = report_of(table, refer_from=2).tables
    second = report_of(table.assign(label=np.where(table.part == "test", 3 - table.label, table.label)), refer_from=2)
    for name, column in {"referral": "cut_off", "calibration": "temperature"}.items():
        assert set(first[name][column].dropna()) == set(second.tables[name][column].dropna())
    assert first["ranges"].fitted_on.tolist() == np.bincount(table.label[table.part == "validation"]).tolist()


def test_an_external_set_takes_its_threshold_from_the_validation_rows(table):
    tables = report_of(table.assign(part=np.where(table.patient < 75, "validation", "clinic"))).tables
    assert tables["ranges"].query("part == 'clinic'").fitted_on.sum() == 225


def test_unusable_validation_rows_cost_only_the_fitting_on_them(table):
    table = table.assign(part=np.where(table.patient < 75, "validation", "test"))
    report = report_of(table.assign(label=table.label.mask(table.index == 0)))
    assert any("Nothing is fitted on the validation rows" in note for note in report.notes)
    assert report.tables["ranges"].images.sum() == 225


def test_many_images_of_few_patients_give_no_threshold(table):
    is_sick = table.label >= 2
    report = report_of(table.assign(patient=table.patient.mask(is_sick, 1000 + table.index % 6)), refer_from=2)
    assert any("needs 9 patients" in note for note in report.notes)
    assert set(report.tables["referral"].threshold) == {"rule"}


def test_the_page_numbers_the_images_that_the_files_name(table):
    methods = [table.assign(method="a"), table.assign(method="b")[::-1]]
    report = report_of(pd.concat(methods).assign(image=lambda rows: "smith" + rows.image.astype(str)))
    errors = pd.concat([report.tables["worst_errors"], report.tables["suspect_labels"]])
    assert errors.image.str.startswith("smith").all()
    assert len(errors[["image", "number"]].drop_duplicates()) == errors.image.nunique() == errors.number.nunique()
    assert "smith" not in report.page.read_text() + (report.folder / "tables.tex").read_text()


def test_a_method_without_probabilities_gets_no_made_up_number(table):
    report = report_of(table[["label", "patient"]].assign(prediction=table[P].to_numpy().argmax(axis=1)), refer_from=2)
    assert report.tables["ranges"].empty and report.tables["calibration"].empty
    assert "auc" not in set(report.tables["referral"].measure) and set(report.tables["referral"].threshold) == {"rule"}
    assert any("give no probabilities" in note for note in report.notes)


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
        ({"pictures": True}, "needs the images"),
    ],
)
def test_bad_options_are_named(table, options, message):
    with pytest.raises(ordsweep.InputError, match=message):
        report_of(table, **options)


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
    tables = report_of(pd.concat(tables)).tables
    assert tables["suspect_labels"].image.tolist() == ["0"]
    assert tables["worst_errors"].query("method == 'a'").image.tolist() == ["1", "0", "2", "3"]


def test_a_hundred_classes_fit_on_a_phone():
    report = report_of(predictions(n_classes=100), refer_from=40)
    with chromium() as browser:
        (page := browser.new_page(viewport={"width": 400, "height": 800})).goto(report.page.absolute().as_uri())
        width, height = page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]")
        links = page.eval_on_selector_all("nav a", "links => links.map(link => link.hash)")
        assert {"#referral", "#calibration", "#ranges", "#errors"} <= set(links)
        assert all(page.locator(link).count() == 1 for link in links)
    assert width == 400 and height < 12_000


def test_the_lumbar_predictions(real_data):
    options = {"per_image": True, "refer_from": "2", "subgroups": ["side"]}
    tables = ordsweep.report(real_data / "lumbar-predictions.csv", **options).tables
    by_rule = tables["referral"].query("unit == 'image' and threshold == 'rule'").set_index("measure").value
    assert by_rule[["auc", "sensitivity", "specificity"]].round(4).tolist() == [0.9601, 0.7261, 0.9553]
    assert tables["subgroups"].query("metric == 'qwk' and subgroup == 'left'").value.round(4).tolist() == [0.8106]
    assert len(tables["ranges"]) == 4 and tables["ranges"].coverage.min() >= 0.87

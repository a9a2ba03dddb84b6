from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ordsweep
from analysis.scoring.predictions import Predictions
from analysis.stats.anova import FactorialModel
from analysis.stats.evidence import measure
from analysis.stats.settling import is_precise_enough, is_settled, replay
from analysis.stats.tukey import tukey
from analysis.stored.plan import Settling, planned_looks
from analysis.studies.parts import Part
from tests.results_tables import made_up_runs

FACTORS = ["dataset", "architecture", "method"]


def test_the_runs_of_barbero_gomez_et_al_settle_at_15_splits_with_the_subsets_of_all_30(real_data, cli):
    options = ["--metrics", "qwk", "--settle", "qwk:0.01", "--out", "out"]
    status, output, _ = cli("report", real_data / "ecoc-2022-results.xlsx", *options)
    assert (status, "after 15 of 30 splits" in " ".join(output.split())) == (0, True)
    assert pd.read_csv("out/settled.csv")[["metric", "splits"]].to_numpy().tolist() == [["qwk", 15]]
    runs, at_30 = pd.read_csv("out/runs.csv"), pd.read_csv("out/groups.csv", dtype=str)
    early = runs[runs.split.isin(sorted(runs.split.unique())[:15])]
    at_15 = tukey(FactorialModel(early, "qwk", FACTORS), "method", alpha=0.05 / 6).ranking
    assert at_15[["level", "subsets"]].to_numpy().tolist() == at_30[["level", "subsets"]].to_numpy().tolist()


@pytest.mark.long
def test_with_no_true_difference_at_most_one_study_in_twenty_separates_a_pair():
    runs, random = made_up_runs(["d"], ["a"], "abcd", splits=30), np.random.default_rng(0)
    settling, false_findings, unadjusted = Settling(metric="qwk", margin=0.01, looks=planned_looks(30)), 0, 0
    for _ in range(400):
        runs["qwk"] = random.normal(0.5, 0.03, len(runs))
        models = [FactorialModel(runs[runs.split < look], "qwk", ["method"]) for look in settling.looks]
        pairs = pd.concat(tukey(model, "method", alpha=settling.alpha).pairs for model in models)
        # A false difference counts at any check, even if the sweep would not have stopped there.
        false_findings += ((pairs.low > 0) | (pairs.high < 0)).any()
        unadjusted += (pairs.p < 0.05).any()
    assert false_findings / 400 <= 0.05 < 0.1 < unadjusted / 400


@pytest.mark.parametrize("difference", [0.0, 0.004, 0.012, 0.03])
def test_two_methods_settle_when_a_t_interval_says_so(difference):
    runs = made_up_runs(["d"], ["a"], "ab", splits=30)
    runs["qwk"] += (difference - 0.05) * (runs.method == "b")

    def settles_by_t_interval(look):
        a, b = (runs.qwk[(runs.method == name) & (runs.split < look)] for name in "ab")
        low, high = stats.ttest_ind(a, b).confidence_interval(1 - 0.05 / 6)
        return low > 0 or high < 0 or -0.01 < low < high < 0.01

    shuffled = runs.sample(frac=1, random_state=0).astype({"split": str})
    assert replay(shuffled, FACTORS, "split", "qwk", 0.01).splits == next(
        filter(settles_by_t_interval, range(5, 31, 5)), None
    )


def test_what_cannot_be_tested_is_not_settled():
    runs, settling = made_up_runs(), Settling(metric="qwk", margin=0.01, looks=[5])
    assert is_settled(runs, FACTORS, settling)
    assert not is_settled(runs.assign(qwk=0.5), FACTORS, settling)
    assert not is_settled(runs.assign(qwk=runs.qwk.where(runs.method != "c")), FACTORS, settling)
    runs.drop(columns="split").to_csv("unpaired.csv", index=False)
    with pytest.raises(ordsweep.InputError, match="--settle needs to know"):
        ordsweep.report("unpaired.csv", settle={"qwk": 0.01})


@pytest.mark.parametrize(("effect", "splits"), [(0.0, 5), (0.1, None)])
def test_opposite_effects_on_two_datasets_are_not_alike(effect, splits):
    runs = made_up_runs(["d", "e"], ["a"], "ab", splits=10).rename(columns={"dataset": "cohort"})
    noise = np.random.default_rng(0).normal(0, 0.001, len(runs))
    runs["qwk"] = 0.5 + noise + effect * ((runs.method == "a") == (runs.cohort == "d"))
    assert replay(runs, ["cohort", "method"], "split", "qwk", 0.01, dataset=None).splits == 5  # Their mean is alike.
    runs.sample(frac=1, random_state=0).to_csv("runs.csv", index=False)
    report = ordsweep.report("runs.csv", metrics=["qwk"], dataset="cohort", settle={"qwk": 0.01})
    assert report.tables["settled"].splits.fillna(0).item() == (splits or 0)


def repeats_of_two_folds(dataset, method, flipped_share):
    """Make two repeats in which a method errs on the same images, and on a further share of them at random."""
    random, labels = np.random.default_rng([ord(method), 1]), np.arange(400) % 2
    usual = labels ^ (random.random(400) < 0.2)
    for split, rows in enumerate(np.split(np.r_[0:400, 0:400:4, 1:400:4, 2:400:4, 3:400:4], 4)):
        answers = Predictions.given(labels[rows], usual[rows] ^ (random.random(200) < flipped_share), 2)
        images = replace(answers, ids=rows.astype(str), patients=rows.astype(str))
        yield measure(Part(dataset, "net", method, split, "test", None), ["qwk"], images)


def test_precision_must_be_reached_by_every_pair_on_every_dataset():
    settling = Settling(metric="qwk", rule="precision", margin=None, looks=[4, 6, 8, 10, 12])
    steady = [run for dataset in "de" for method in "ab" for run in repeats_of_two_folds(dataset, method, 0)]
    assert is_precise_enough(steady, "folds", 2, settling)
    assert not is_precise_enough([*steady, *repeats_of_two_folds("e", "c", 0.5)], "folds", 2, settling)

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ordsweep
from analysis.results.settling import alpha_per_look, is_settled, planned_looks, replay
from analysis.results.stored_plan import Settling
from analysis.stats.anova import FactorialModel
from analysis.stats.tukey import tukey
from tests.results_tables import made_up_runs

FACTORS = ["dataset", "architecture", "method"]


def test_the_runs_of_barbero_gomez_et_al_settle_at_15_splits_with_the_subsets_of_all_30(real_data, cli):
    options = ["--metrics", "qwk", "--settle", "qwk:0.01", "--out", "out"]
    status, output, _ = cli("report", real_data / "ecoc-2022-results.xlsx", *options)
    assert (status, "would have stopped after 15 of 30 splits" in output) == (0, True)
    assert pd.read_csv("out/settled.csv")[["metric", "splits"]].to_numpy().tolist() == [["qwk", 15]]
    runs, at_30 = pd.read_csv("out/runs.csv"), pd.read_csv("out/groups.csv", dtype=str)
    early = runs[runs.split.isin(sorted(runs.split.unique())[:15])]
    at_15 = tukey(FactorialModel(early, "qwk", FACTORS), "method", alpha=0.05 / 6).ranking
    assert at_15[["level", "subsets"]].to_numpy().tolist() == at_30[["level", "subsets"]].to_numpy().tolist()


def test_with_no_true_difference_at_most_one_study_in_twenty_separates_a_pair():
    runs, random = made_up_runs(["d"], ["a"], "abcd", splits=30), np.random.default_rng(0)
    settling, false_findings, unadjusted = Settling(metric="qwk", margin=0.01, looks=planned_looks(30)), 0, 0
    for _ in range(400):
        runs["qwk"] = random.normal(0.5, 0.03, len(runs))
        models = [FactorialModel(runs[runs.split < look], "qwk", ["method"]) for look in settling.looks]
        pairs = pd.concat(tukey(model, "method", alpha=alpha_per_look(settling)).pairs for model in models)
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

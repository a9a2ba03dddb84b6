"""Whatever is done to a home, in any order, every registered model predicts and every remaining sweep reports."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ordsweep
from orchestrator.store.home import Home
from tests.support import collect_garbage, graded_well, runs_of, write_image

NAMES = ["first", "holders", "study.csv"]
PICKS = st.integers(0, 100)
has_a_sweep = precondition(lambda self: self.sweeps)


def pick(number, options):
    return sorted(options)[number % len(options)]


class LifeOfAHome(RuleBasedStateMachine):
    def __init__(self, empty_store, steps):
        super().__init__()
        self.home = Home(shutil.copytree(empty_store, Path(tempfile.mkdtemp(dir="."), "home")))
        self.steps = steps
        self.sweeps = {}  # by name: the kappa of each trial that its report must show, by trial id
        self.kappas = {}  # by trial id, since a trial must give the same result whether it is trained or reused
        self.answers = {}  # by model's URI
        self.names_in_the_bin = set()

    @initialize()
    def begin_with_a_model(self):
        self.run(0, "nominal", 2)
        self.register(0)

    @rule(name=PICKS, method=st.sampled_from(["nominal", "obd"]), count=st.integers(2, 3))
    def run(self, name, method, count):
        name = pick(name, NAMES)
        if name in self.names_in_the_bin:
            ordsweep.delete(name, home=self.home.folder)
            self.names_in_the_bin.remove(name)
        sweep = graded_well(name=name, methods=[method], splits={"count": count}, keep_models="all")
        runs = ordsweep.run(sweep, home=self.home.folder).report.tables["runs"]
        self.sweeps[name] = {row.trial_id: self.kappas.setdefault(row.trial_id, row.qwk) for row in runs.itertuples()}
        assert len(runs) == count
        self.steps.add("run")

    @has_a_sweep
    @rule(name=PICKS)
    def register(self, name):
        (model,) = ordsweep.register(pick(name, self.sweeps), home=self.home.folder)
        self.answers.setdefault(model.uri, self.predict(model.uri))

    @precondition(lambda self: self.sweeps and {*self.sweeps, *self.names_in_the_bin} != set(NAMES))
    @rule(name=PICKS, new_name=PICKS)
    def rename(self, name, new_name):
        name, new_name = pick(name, self.sweeps), pick(new_name, set(NAMES) - {*self.sweeps, *self.names_in_the_bin})
        ordsweep.rename(name, new_name, home=self.home.folder)
        self.sweeps[new_name] = self.sweeps.pop(name)
        self.steps.add("rename")

    @has_a_sweep
    @rule(name=PICKS)
    def delete(self, name):
        ordsweep.delete(name := pick(name, self.sweeps), home=self.home.folder)
        del self.sweeps[name]
        self.steps.add("delete")

    @rule()
    def clean(self):
        ordsweep.clean(home=self.home.folder)
        self.names_in_the_bin.clear()
        self.steps.add("clean")

    @rule()
    def move_the_home(self):
        self.home = Home(self.home.folder.rename(Path(tempfile.mkdtemp(dir="."), "moved home")))
        self.steps.add("move")

    @has_a_sweep
    @rule(name=PICKS, trial=PICKS, whole_sweep=st.booleans(), for_good=st.booleans())
    def delete_in_mlflow(self, name, trial, whole_sweep, for_good):
        name, client = pick(name, self.sweeps), self.home.client()
        if whole_sweep or len(self.sweeps[name]) == 1:
            client.delete_experiment(client.get_experiment_by_name(name).experiment_id)
            self.names_in_the_bin.add(name)
            del self.sweeps[name]
        else:
            del self.sweeps[name][trial := pick(trial, self.sweeps[name])]
            client.delete_run(
                next(run.info.run_id for run in runs_of(self.home, name) if run.data.tags["trial_id"] == trial)
            )
        if for_good:
            collect_garbage(self.home)
            self.names_in_the_bin.clear()
        self.steps.add("delete in MLflow")

    @invariant()
    def models_predict_and_sweeps_report(self):
        assert {uri: self.predict(uri) for uri in self.answers} == self.answers
        listed = {each.name for each in ordsweep.sweeps(home=self.home.folder)}
        assert listed == {*self.sweeps, *self.names_in_the_bin}
        for name, kappas in self.sweeps.items():
            runs = ordsweep.report(name, metrics=["qwk"], home=self.home.folder).tables["runs"]
            assert dict(zip(runs.trial_id, runs.qwk, strict=True)) == kappas

    def predict(self, uri):
        return ordsweep.predict(uri, write_image("a.png"), home=self.home.folder).expected_rank.item()


@pytest.mark.parametrize("n_lives", [3, pytest.param(15, marks=pytest.mark.slow)])
def test_every_model_predicts_and_every_sweep_reports_after_each_step(lanes, empty_store, n_lives):
    steps = set()
    effort = settings(max_examples=n_lives, stateful_step_count=16, phases=[Phase.generate])
    run_state_machine_as_test(lambda: LifeOfAHome(empty_store, steps), settings=effort)
    assert steps == {"run", "rename", "delete", "clean", "move", "delete in MLflow"}

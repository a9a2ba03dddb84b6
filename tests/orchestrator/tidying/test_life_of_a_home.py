"""Whatever is done to a home, in any order, every registered model predicts and every remaining sweep reports."""

import random
import tempfile
from pathlib import Path

import pytest

import ordsweep
from orchestrator.store.home import Home
from tests.orchestrator.store.sweeps import quick_sweep
from tests.support import collect_garbage, runs_of, write_image

NAMES = ["first", "holders", "study.csv", "é é"]


class LifeOfAHome:
    """Does random things to a home, and keeps its own record of what the home must then hold."""

    def __init__(self, home, seed):
        self.home, self.random = home, random.Random(seed)
        self.sweeps = {}  # by name: the kappa of each trial that its report must show, by trial id
        self.kappas = {}  # by trial id, since a trial must give the same result whether it is trained or reused
        self.answers = {}  # by model's URI
        self.names_in_the_bin = set()

    def pick(self, options):
        return self.random.choice(sorted(options))

    def some_sweep(self):
        if not self.sweeps:
            self.run()
        return self.pick(self.sweeps)

    def free_name(self, name):
        if name in self.names_in_the_bin:
            ordsweep.delete(name, home=self.home.folder)
            self.names_in_the_bin.remove(name)
        return name

    def run(self):
        name, method, count = self.free_name(self.pick(NAMES)), self.pick(["nominal", "obd"]), self.pick([2, 3])
        sweep = quick_sweep(name=name, methods=[method], splits={"count": count}, keep_models="all")
        runs = ordsweep.run(sweep, home=self.home.folder).report.tables["runs"]
        self.sweeps[name] = {row.trial_id: self.kappas.setdefault(row.trial_id, row.qwk) for row in runs.itertuples()}
        assert len(runs) == count

    def register(self):
        (model,) = ordsweep.register(self.some_sweep(), home=self.home.folder)
        self.answers.setdefault(model.uri, self.predict(model.uri))

    def rename(self):
        name = self.some_sweep()
        new_name = self.free_name(self.pick(set(NAMES) - set(self.sweeps)))
        ordsweep.rename(name, new_name, home=self.home.folder)
        self.sweeps[new_name] = self.sweeps.pop(name)

    def delete(self):
        ordsweep.delete(name := self.some_sweep(), home=self.home.folder)
        del self.sweeps[name]

    def clean(self):
        ordsweep.clean(home=self.home.folder)
        self.names_in_the_bin.clear()

    def move_the_home(self):
        self.home = Home(self.home.folder.rename(Path(tempfile.mkdtemp(dir="."), "moved home")))

    def delete_a_sweep_in_mlflow(self):
        name, client = self.some_sweep(), self.home.client()
        client.delete_experiment(client.get_experiment_by_name(name).experiment_id)
        self.names_in_the_bin.add(name)
        del self.sweeps[name]

    def delete_a_run_in_mlflow(self):
        trials = self.sweeps[name := self.some_sweep()]
        if len(trials) > 1:
            del trials[trial := self.pick(trials)]
            (run,) = (run for run in runs_of(self.home, name) if run.data.tags["trial_id"] == trial)
            self.home.client().delete_run(run.info.run_id)

    def collect_garbage(self):
        collect_garbage(self.home)
        self.names_in_the_bin.clear()

    def assert_models_predict_and_sweeps_report(self):
        assert {uri: self.predict(uri) for uri in self.answers} == self.answers
        listed = {each.name for each in ordsweep.sweeps(home=self.home.folder)}
        assert listed == {*self.sweeps, *self.names_in_the_bin}
        for name, kappas in self.sweeps.items():
            runs = ordsweep.report(name, metrics=["qwk"], home=self.home.folder).tables["runs"]
            assert dict(zip(runs.trial_id, runs.qwk, strict=True)) == kappas

    def predict(self, uri):
        return ordsweep.predict(uri, write_image("a.png"), home=self.home.folder).expected_rank.item()


@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.long), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))],
)
def test_every_model_predicts_and_every_sweep_reports_after_each_step(lanes, home, seed):
    life = LifeOfAHome(home, seed)
    steps = [life.run, life.register, life.rename, life.clean, life.move_the_home, life.delete_a_run_in_mlflow] * 2
    steps += [life.delete, life.delete_a_sweep_in_mlflow, life.collect_garbage]
    life.random.shuffle(steps)
    for step in [life.register, *steps]:
        print(step.__name__)  # A failure then shows the steps that led to it.
        step()
        life.assert_models_predict_and_sweeps_report()

from pathlib import Path

import pytest

from analysis.errors import InputError
from orchestrator.planning.cells import resolve_cells
from orchestrator.sweep.sweep_file import load_sweep

CLEAN = """\
name: étude
datasets:
  eyes: {format: npz, path: a.npz, classes: [no, 010, None]}
architectures: [tiny]
methods:
  - nominal
  - {name: fast, method: obd, training: {lr: 1e-2}}
training:
  lr: 1e-3
  patience: null
"""


def load(content):
    Path("sweep.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_sweep("sweep.yaml")


def test_values_take_the_type_of_their_setting():
    sweep = load(CLEAN)
    assert sweep.datasets["eyes"].classes == ["no", "010", "None"]
    recipes = [cell.trial.recipe for cell in resolve_cells(sweep)]
    assert [(recipe.lr, recipe.patience) for recipe in recipes] == [(0.001, None), (0.01, None)]


def test_the_defaults_are_those_of_barbero_gomez_et_al():
    sweep = load("{name: a, datasets: {d: {format: synthetic}}, architectures: [resnet18], methods: [obd]}")
    recipe = resolve_cells(sweep)[0].trial.recipe
    assert (recipe.lr, recipe.batch_size, recipe.max_epochs, recipe.patience) == (1e-4, 72, 200, 5)
    assert (recipe.weight_decay, recipe.class_weight_constant, recipe.reduction) == (1e-4, 3e-5, "sum")
    assert (sweep.splits.count, sweep.splits.test, sweep.splits.validation) == (30, 0.2, 0.1)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("  lr: 1e-3", "  <<: {lr: 0.001, patience: 3}"),
    ],
)
def test_a_file_as_editors_save_it_is_the_same_sweep(saved):
    assert load(saved).model_dump() == load(CLEAN).model_dump()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("architectures", "architectres", r"yaml: line 4, .*unknown key 'architectres'. Did you mean 'architectures'"),
        ("patience", "patiense", r"line 10, training.patiense: .*Did you mean 'patience'"),
        ("path:", "paht:", r"line 3, datasets.eyes.paht: .*Did you mean 'path'"),
        ("nominal", "nomnal", r"line 6, .*unknown method 'nomnal'. Did you mean 'nominal'"),
        ("nominal", "cross_entropy", r"unknown method 'cross_entropy'. Did you mean 'nominal'"),
        ("[tiny]", "[resnet-18]", r"line 4, .*Did you mean 'resnet18'"),
        ("format: npz", "format: npy", r"line 3, .*unknown format 'npy'. Did you mean 'npz'"),
        ("1e-3", "0,001", r"line 9, training.lr: should be a number with a decimal point.*'0,001'"),
        ("1e-3", "nan", r"line 9, training.lr: should be a finite number"),
        ("1e-3", "-1", r"line 9, training.lr: should be greater than 0"),
        ("1e-3", "", r"line 9, training.lr: .* but is empty"),
        ("null", "None", "write null"),
        ("  patience: null", "  lr: 1", r"line 10: 'lr' is already set on line 9"),
        ("  patience", "\tpatience", r"line 10: .*spaces, not tabs"),
        ("name: fast", "name: nominal", "'nominal' is listed 2 times"),
        ("étude", "../up", r"line 1, name: "),
        ("method: obd", "method: clm, lnk: probit", r"line 7, methods.lnk: .*Did you mean 'link'"),
        ("method: obd", "method: clm, link: cauchy", r"line 7, methods.link: should be 'logit', 'probit' or 'cloglog'"),
        (
            "method: obd",
            "method: obd, loss: emd",
            "line 7, .*emd takes distribution outputs, and the head gives exceedance",
        ),
        (
            "method: obd",
            "method: learn_a, rule: mode",
            "line 7, .*mode needs probabilities.*rounded_mean or cut_points",
        ),
        ("[tiny]", "[{name: tiny, pretrained: yes}]", "line 4, .*tiny has no published weights"),
        ("[tiny]", "[timm/resnet18.a1_in1k]", "line 4, .*Add `pretrained: true`"),
        ("[tiny]", "[squeezenet1_0]", "line 4, .*no fully connected classifier"),
        ("[tiny]", "[]", "line 4, architectures"),
        ("training:\n", "splits: {count: 1000000}\ntraining:\n", "the limit is 100,000"),
        ("training:\n", "register: best\ntraining:\n", "yaml: line 8, register: should be true, false or ensemble"),
        ("training:\n", "register: ensemble\ntraining:\n", "Set `keep_models: all`"),
        ("training:\n", "register: ensemble\nsplits: {count: 1}\ntraining:\n", "needs two or more"),
        (CLEAN, "", "holds no keys"),
        (CLEAN, "a: &a [*a]", "contains itself"),
        (CLEAN, "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "expands to"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(InputError, match=message):
        load(CLEAN.replace(old, new))


def test_all_mistakes_are_listed_together():
    with pytest.raises(InputError, match=r"(?s)2 problems.*line 6.*line 10"):
        load(CLEAN.replace("nominal", "x").replace("patience", "y"))

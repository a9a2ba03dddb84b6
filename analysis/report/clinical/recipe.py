"""Write the sentences of the Methods paragraph that a reader needs in order to train the same models."""

import ast
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.scoring.decisions import RULES
from analysis.stored.plan import FROZEN_DECAY, FROZEN_DECAY_TIMES_IMAGES
from analysis.studies.study import SHARED_RULE, Study
from analysis.wording.numbers import join_with_and

RESIZING = {
    "pad": "scaled to fit {size}, and padded if they had another shape",
    "crop": "scaled to cover {size}, and cropped at the centre if they had another shape",
    "stretch": "resized to {size}, and stretched if they had another shape",
}
SETTING_NAMES = {
    "optimizer": "optimiser",
    "lr": "learning rate",
    "schedule": "schedule",
    "weight_decay": "weight decay",
    "batch_size": "batch size",
    "max_epochs": "epochs at most",
    "patience": "patience",
    "class_weights": "class weights",
    "sampling": "sampling",
}


def describe_preprocessing(settings: dict[str, Any]) -> Iterator[str]:
    """Describe the steps of `trainables.data.preprocessing`, from the settings that were stored with the plan."""
    if window := settings.get("window"):
        yield f"Its DICOM images were windowed with a centre of {window[0]:g} and a width of {window[1]:g}."
    if settings.get("bits", 16) != 16:
        yield f"Any 16-bit files were read as holding {settings['bits']} bits."
    fundus, size = settings.get("fundus", "none"), f"{settings['height']} x {settings['width']} pixels"
    steps = ["cropped to the fundus"] if fundus != "none" else []
    if fundus == "graham":
        steps.append("filtered to bring out local contrast (Graham 2015)")
    yield f"Its images were {', '.join([*steps, RESIZING[settings['resize']].format(size=size)])}."


def describe_training(results: Study) -> Iterator[str]:
    methods = list(dict.fromkeys(results.runs.method))
    if len(methods) > 1:
        yield f"We compared {len(methods)} methods ({join_with_and(methods)})."
        yield "[Give each method's full name and source.]"
    if not (results.training.settings if results.training else {}):
        yield "[Describe the networks, their training and the rule that turned their outputs into grades.]"
    for architecture in dict.fromkeys(name for name, _ in (results.training.settings if results.training else {})):
        by_method = {
            method: settings
            for (name, method), settings in (results.training.settings if results.training else {}).items()
            if name == architecture
        }
        yield from _describe_network(pd.DataFrame.from_dict(by_method, orient="index"))
    if any(
        settings.get("weight_decay") == FROZEN_DECAY
        for settings in (results.training.settings if results.training else {}).values()
    ):
        yield from _describe_frozen_decay(results)
    if results.training and len(results.training.tuned):
        settings = join_with_and(list(results.training.tuned.setting.unique()))
        yield f"We tuned {settings} on validation images, with a separate search for each method."
    if results.training.settings if results.training else {}:
        for rule, names in results.runs.groupby("rule", sort=False).method.unique().items():
            yield f"The decision rule of {join_with_and(list(names))} was {rule}: {RULES[rule].description}."
    if results.shared_rule_metric:
        yield (
            f"Because the rules {results.rules_differ}, the methods were also compared under one rule that was fixed "
            f"beforehand, {SHARED_RULE}, which takes the class nearest to the expected grade."
        )


def _describe_network(settings: pd.DataFrame) -> Iterator[str]:
    """Describe one architecture. `settings` has a row for each method, and NaN where a setting is not in use."""
    first = settings.iloc[0].dropna()
    start = (
        "published weights" if "pretrained" in first else "given weights" if "weights" in first else "random weights"
    )
    trained = (
        f"was frozen at its {start}, and only its head was trained"
        if "frozen" in first
        else f"was trained from {start}"
    )
    recipe = [f"{name}: {_by_method(settings[key])}" for key, name in SETTING_NAMES.items() if key in settings]
    yield f"The network {first['network']} {trained} ({'; '.join(recipe)})."
    if "monitor" in settings:
        yield f"The epoch was chosen on validation images, by {_by_method(settings.monitor)}."
    if "augment" in settings:
        yield f"Its augmentation was: {_by_method(settings.augment.map(_augmentation, na_action='ignore'))}."
    if "standardize" in settings and len(methods := settings.index[settings.standardize == "True"]):
        whose = "" if len(methods) == len(settings) else f" for {join_with_and(list(methods))}"
        yield f"Each channel of each image was scaled to zero mean and unit variance{whose}."


def _by_method(values: pd.Series) -> str:
    """Return a setting's value, or each of its values with the methods that had it."""
    methods_by_value = values.groupby(values.fillna("none"), sort=False).groups
    if len(methods_by_value) == 1:
        return str(next(iter(methods_by_value)))
    return ", and ".join(f"{value} for {join_with_and(list(names))}" for value, names in methods_by_value.items())


def _augmentation(logged: str) -> str:
    """Put the setting `augment`, which runs log as a dictionary, into words."""
    in_use = {name: value for name, value in ast.literal_eval(logged).items() if value and value != "none"}
    steps = [f"{name} {value}" for name, value in in_use.items() if name != "crop"]
    if crop := in_use.get("crop"):
        steps.append(f"a random crop to {crop[0]} x {crop[1]} pixels, which was central for grading")
    return ", ".join(steps) or "none"


def _describe_frozen_decay(results: Study) -> Iterator[str]:
    decays = [
        f"{min(1, FROZEN_DECAY_TIMES_IMAGES / sum(dataset.first_split['train'].counts)):.3g} for {name}"
        for name, dataset in results.datasets.items()
        if "train" in dataset.first_split
    ]
    if decays:
        yield f"In the first split, the weight decay on frozen features came to {join_with_and(decays)}."
